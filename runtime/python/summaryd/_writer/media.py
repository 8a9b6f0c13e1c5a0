"""Logs hyperparameters, graphs and embeddings, as PyTorch's writer does."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from summaryd import _native
from summaryd._process.errors import warn_once
from summaryd._process.import_lock import importing
from summaryd._writer import lazy
from summaryd._writer.summaries import check_str


def hparams(
    given: Any, metrics: Any, domains: Any, step: Any
) -> tuple[Any, list[str], list[float], int]:
    """Checks the arguments of `add_hparams`, and returns them as `_native` takes them."""
    checked = lazy.plugins.hparams(given, domains)
    if not isinstance(metrics, Mapping):
        raise TypeError("metric_dict must be a dict")
    for tag in metrics:
        check_str(tag, "the tag", tag)
    values = [lazy.arrays.to_scalar(tag, value, "value") for tag, value in metrics.items()]
    return (
        checked,
        list(metrics),
        values,
        lazy.arrays.to_step("hparams", 0 if step is None else step),
    )


def graph(writer: _native.Writer, *arguments: Any) -> None:
    with importing:
        from torch.utils.tensorboard import _pytorch_graph
    trace: Any = _pytorch_graph.graph
    definition, run_metadata = trace(*arguments)
    _native.add_graph(writer, definition.SerializeToString(), False)
    _native.add_graph(writer, run_metadata.SerializeToString(), True)


def onnx_graph(writer: _native.Writer, path: Any) -> None:
    with importing:
        from torch.utils.tensorboard import _onnx_graph

        load: Any = _onnx_graph.load_onnx_graph
        definition = load(path)
    _native.add_graph(writer, definition.SerializeToString(), False)


def embedding(writer: _native.Writer, folder: str, tag: str, step: Any, *contents: Any) -> None:
    _native.check_call(tag, None, None)
    step = step or 0  # It is only a part of a name, so it may be any text.
    label = str(step.item() if hasattr(step, "item") else step).zfill(5)
    if rank := _native.rank(writer):
        folder = os.path.join(folder, f"rank_{rank}")
    try:
        lazy.projector.add(folder, tag, label, *contents)
    except OSError as error:
        _native.warn(f"the embedding {tag!r} was not written: {error}")
        return
    if _native.has_address(writer):
        warn_once(
            "embeddings are side files, which do not reach the daemon. They are in "
            f"{folder!r} on this host; point TensorBoard there to see them"
        )
