"""The side files of TensorBoard's projector, which reads them from the disk by itself."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from summaryd._writer import arrays, drawing

_config_lock = threading.Lock()


def add(
    log_dir: str,
    tag: str,
    step: str,
    matrix: Any,
    labels: Any,
    header: Sequence[Any] | None,
    images: Any,
) -> None:
    """Checks everything before it writes anything. Raises OSError if the disk fails."""
    shape = arrays.to_array(tag, matrix)[0].shape
    if len(shape) != 2:
        raise ValueError(f'tag "{tag}": mat must have a row for each point, not shape {shape}')
    label_lines = None if labels is None else _label_lines(tag, labels, header, shape[0])
    image_shape = None if images is None else arrays.to_array(tag, images)[0].shape
    if image_shape is not None and (
        len(image_shape) != 4 or image_shape[0] != shape[0] or image_shape[1] > 4
    ):
        raise ValueError(f'tag "{tag}": label_img must be ({shape[0]}, C, H, W), not {image_shape}')

    folder = f"{_escaped(step)}/{_escaped(tag)}"
    path = Path(log_dir, folder)
    path.mkdir(parents=True, exist_ok=True)
    entry = [_field("tensor_name", f"{tag}:{step}")]
    if label_lines is not None:
        _write(path / "metadata.tsv", label_lines)
        entry.append(_field("metadata_path", f"{folder}/metadata.tsv"))
    if image_shape is not None and all(image_shape):
        drawing.save_sprite(tag, images, str(path / "sprite.png"))
        sides = [f"  single_image_dim: {side}" for side in image_shape[:1:-1]]
        entry += ["sprite {", "  " + _field("image_path", f"{folder}/sprite.png"), *sides, "}"]
    rows = arrays.to_floats(tag, matrix).reshape(shape)
    _write(path / "tensors.tsv", ("\t".join(map(repr, row.tolist())) for row in rows))
    entry.append(_field("tensor_path", f"{folder}/tensors.tsv"))
    _add_to_config(Path(log_dir, "projector_config.pbtxt"), entry)


def _escaped(name: str) -> str:
    return re.sub(r"[%/\\\0]|^\.\.?$", lambda m: "".join(f"%{ord(c):02x}" for c in m[0]), name)


def _label_lines(tag: str, labels: Any, header: Sequence[Any] | None, count: int) -> list[str]:
    rows = list(labels.tolist() if hasattr(labels, "detach") else labels)
    if len(rows) != count:
        raise ValueError(f'tag "{tag}": there are {count} points and {len(rows)} labels')
    if header is None or len(header) == 0:
        rows = [[row] for row in rows]
    elif any(not hasattr(row, "__len__") or len(row) != len(header) for row in rows):
        raise ValueError(
            f'tag "{tag}": each label must have the {len(header)} columns of the header'
        )
    else:
        rows.insert(0, header)
    # A tab or a line break in a label would shift all that follow it.
    return ["\t".join(re.sub(r"[\t\r\n]", " ", str(cell)) for cell in row) for row in rows]


def _field(name: str, text: str) -> str:
    escaped = re.sub(r'["\\\x00-\x1f]', lambda match: f"\\{ord(match[0]):03o}", text)
    return f'{name}: "{escaped}"'


def _write(path: Path, lines: Iterable[str]) -> None:
    """A running TensorBoard sees the old file or the new, never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with draft.open("w", encoding="utf-8", errors="replace", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)
    draft.replace(path)


def _add_to_config(path: Path, entry: list[str]) -> None:
    """Keeps what an earlier writer listed, except under the same name."""
    with _config_lock:
        old = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
        blocks = re.split(r"(?m)^(?=embeddings \{)", old)
        kept = [block.rstrip() for block in blocks if block and entry[0] not in block]
        _write(path, [*kept, "embeddings {", *(f"  {line}" for line in entry), "}"])
