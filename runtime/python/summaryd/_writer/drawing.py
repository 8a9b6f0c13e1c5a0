"""Pictures that need Pillow or Matplotlib: boxes, videos, sprites and figures."""

from __future__ import annotations

import importlib
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from summaryd import _native
from summaryd._process.import_lock import importing
from summaryd._writer import arrays

Pixels = NDArray[np.uint8]


def _need(module: str, package: str) -> Any:
    try:
        with importing:
            return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this call needs `pip install {package}`: {error}") from None


def render(
    tag: str, values: Any, dataformats: str, columns: int = 8
) -> tuple[Pixels, _native.Stats]:
    """The pixels as HWC, and the stats of the values."""
    *shape, pixels, stats = _native.render(tag, values, dataformats, columns)
    return np.frombuffer(pixels, np.uint8).reshape(shape), stats


def with_boxes(
    tag: str, pixels: Pixels, boxes: Any, labels: Sequence[Any] | None, rescale: float
) -> Pixels:
    """Draws as PyTorch does, to the pixel. A box that is not finite is left out."""
    corners = arrays.to_floats(tag, boxes)
    shape = arrays.to_array(tag, boxes)[0].shape
    if corners.size and (len(shape) != 2 or shape[1] < 4):
        raise ValueError(f'tag "{tag}": the boxes must have shape (N, 4), not {shape}')
    if not 0 < rescale < math.inf:
        raise ValueError(f'tag "{tag}": rescale must be positive, not {rescale}')
    if pixels.size == 0:
        return pixels
    pil = _need("PIL.Image", "pillow")
    picture = pil.fromarray(pixels)
    pen = _need("PIL.ImageDraw", "pillow").Draw(picture)
    font = _need("PIL.ImageFont", "pillow").load_default()
    rows: Any = corners.reshape(shape)[:, :4] if corners.size else []
    # PyTorch, too, leaves out labels that do not pair with the boxes.
    texts = labels if labels is not None and len(labels) == len(rows) else [""] * len(rows)
    for box, text in zip(rows, texts, strict=True):
        if not np.isfinite(box).all():
            continue
        x0, y0, x1, y1 = box.clip(-1e6, 1e6).tolist()
        pen.line([(x0, y0), (x0, y1), (x1, y1), (x1, y0), (x0, y0)], fill="red", width=2)
        if text is not None and (text := str(text)):
            left, top, right, bottom = font.getbbox(text)
            margin = math.ceil((bottom - top) / 20)
            above = y1 - (bottom - top) - margin
            pen.rectangle([(x0, above - margin), (x0 + right - left, y1)], fill="red")
            pen.text((x0 + margin, above), text, fill="black", font=font)
    size = [max(int(side * rescale), 1) for side in picture.size]
    return np.asarray(picture.resize(size, pil.Resampling.LANCZOS))


def gif(tag: str, video: Any, fps: float) -> tuple[bytes, tuple[int, ...], _native.Stats] | None:
    """Returns a batch of videos as one GIF, a frame's shape, and the stats. None if it is empty."""
    array, is_bfloat16 = arrays.to_array(tag, video)
    if is_bfloat16:
        array = arrays.to_floats(tag, video).reshape(array.shape)
    if array.ndim != 5 or array.shape[2] not in (1, 3, 4):
        raise ValueError(
            f'tag "{tag}": a video is (N, T, C, H, W) with 1, 3 or 4 channels, not {array.shape}'
        )
    if not 0 < fps < math.inf:
        raise ValueError(f'tag "{tag}": fps must be positive, not {fps}')
    if array.size == 0:
        return None
    # PyTorch's grid: the batch is padded to a power of two, and is no higher than it is wide.
    count, _, _, height, _ = array.shape
    rows = 2 ** ((count.bit_length() - 1) // 2)
    columns = 2 ** (count - 1).bit_length() // rows
    pil = _need("PIL.Image", "pillow")
    frames = []
    for moment in array.swapaxes(0, 1):
        pixels = render(tag, moment, "NCHW", columns)[0]
        missing = (rows * height - pixels.shape[0], columns * array.shape[4] - pixels.shape[1])
        pixels = np.pad(pixels, [(0, missing[0]), (0, missing[1]), (0, 0)])
        frames.append(pil.fromarray(pixels))
    file = io.BytesIO()
    with importing:  # Pillow imports its formats when it first saves.
        pil.init()
    duration = min(max(1000 / fps, 10), 600_000)
    frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0)
    return file.getvalue(), pixels.shape, _native.stats(tag, array)


def save_sprite(tag: str, images: Any, path: str) -> None:
    """Saves a batch of NCHW images as the square grid that the projector wants."""
    count, _, height, width = arrays.to_array(tag, images)[0].shape
    side = math.ceil(math.sqrt(count))
    pixels = render(tag, images, "NCHW", side)[0]
    pixels = np.pad(
        pixels, [(0, side * height - pixels.shape[0]), (0, side * width - pixels.shape[1]), (0, 0)]
    )
    with importing:
        _need("PIL.Image", "pillow").fromarray(pixels).save(path, "PNG")


def of_figures(tag: str, figures: Sequence[Any], close: bool) -> Pixels:
    """Renders the figures as a batch of images, NHWC."""
    if not figures or not all(hasattr(figure, "canvas") for figure in figures):
        raise TypeError(f'tag "{tag}": the figure must be one of Matplotlib, or a list of them')
    agg = _need("matplotlib.backends.backend_agg", "matplotlib")
    pictures = []
    for figure in figures:
        own_canvas = figure.canvas
        canvas = agg.FigureCanvasAgg(figure)
        with importing:
            canvas.draw()
        pictures.append(np.array(canvas.buffer_rgba())[..., :3])
        figure.set_canvas(own_canvas)
        if close:
            _need("matplotlib.pyplot", "matplotlib").close(figure)
    if len({picture.shape for picture in pictures}) > 1:
        raise ValueError(f'tag "{tag}": the figures in a list must have one size')
    return np.stack(pictures)
