"""Under `summaryd run`: stands in for the ops behind `tf.summary`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from summaryd import _native
from summaryd._backends.tensorflow import graphs
from summaryd._process import patches
from summaryd._process.errors import warn_once
from summaryd._run import redirect
from summaryd._writer import options as writer_options
from summaryd._writer import port
from summaryd._writer.writer import SummaryWriter

_LOST = "the summaries of this tf.summary writer are no longer logged"


def install() -> None:
    from tensorflow.python.ops import summary_ops_v2
    from tensorflow.python.summary.writer import writer as v1_writer

    ops = summary_ops_v2.gen_summary_ops
    for name in ("create_summary_file_writer", "write_summary", "flush_summary_writer"):
        getattr(ops, name)
    patches.replace(summary_ops_v2, "gen_summary_ops", _Ops(ops))
    redirect.replace_event_files(v1_writer)


class _File:
    def __init__(self, writer: SummaryWriter, create: Callable[[], object]) -> None:
        self.writer, self.guard = writer, port.guard_for(port.key_of(writer))
        self.create_original = functools.cache(create)


class _Ops:
    """Replaces TensorFlow's summary ops. Unknown ops and other writers' ops pass through."""

    def __init__(self, ops: Any) -> None:
        self._ops = ops
        self._writers: dict[str, SummaryWriter] = {}

    def create_summary_file_writer(self, resource: Any, **options: Any) -> Any:
        create = functools.partial(self._ops.create_summary_file_writer, resource, **options)
        logdir = tf.get_static_value(options["logdir"])
        folder = None if logdir is None else os.fsdecode(np.asarray(logdir).item())
        if folder is None or redirect.is_remote(folder):
            return create()
        # TensorFlow's writers are often made anew for each use, and never closed.
        key = os.path.abspath(writer_options.local_folder(folder) or ".")
        if key not in self._writers:
            self._writers[key] = SummaryWriter(folder)
            os.makedirs(key, exist_ok=True)
        resource._summaryd_file = _File(self._writers[key], create)
        return tf.no_op()

    def __getattr__(self, name: str) -> Any:
        original, handler = getattr(self._ops, name), _HANDLERS.get(name)
        if handler is None and not name.startswith(("write_", "import_")):
            return original

        def op(resource: Any, *args: Any, **kwargs: Any) -> Any:
            file: _File | None = getattr(resource, "_summaryd_file", None)
            if file is None:
                return original(resource, *args, **kwargs)
            if handler is None:
                warn_once(f"{name} stays TensorFlow's own, and raises no alert")
                with tf.init_scope():
                    file.create_original()
                return original(resource, *args, **kwargs)

            def call(*values: Any) -> None:
                file.guard.run(_LOST, _log, handler, file.writer, *values)

            if tf.executing_eagerly():
                return call(*(x.numpy() if tf.is_tensor(x) else x for x in args))
            return tf.numpy_function(
                graphs.plain(call), [tf.convert_to_tensor(x) for x in args], []
            )

        return graphs.plain(op)


def _log(handler: Callable[..., object], writer: Any, *args: Any) -> None:
    """Only warns of a bad summary, because TensorFlow's own writer would not have raised."""
    try:
        handler(writer, *args)
    except (TypeError, ValueError) as error:
        warn_once(f"a summary was left out: {error}")


def _bytes(value: Any) -> bytes:
    value = value.item() if isinstance(value, np.ndarray) else value
    return value.encode() if isinstance(value, str) else bytes(value)


@functools.lru_cache(4096)
def _metadata(encoded: bytes) -> Any:
    return tf.compat.v1.SummaryMetadata.FromString(encoded)


def _write(writer: Any, step: Any, tensor: Any, tag: Any, metadata: Any) -> None:
    about = _metadata(_bytes(metadata))
    array = np.asarray(tensor, object if isinstance(tensor, bytes) else None)
    writer.file_writer._add_array(_bytes(tag).decode(errors="replace"), about, array, step)


def _write_raw(writer: Any, step: Any, messages: Any) -> None:
    for message in np.asarray(messages, object).flat:
        writer.file_writer.add_summary(tf.compat.v1.Summary.FromString(message), step)


_HANDLERS: dict[str, Callable[..., object]] = {
    "write_summary": _write,
    "write_raw_proto_summary": _write_raw,
    "write_scalar_summary": lambda w, step, tag, x: w.add_scalar(_bytes(tag).decode(), x, step),
    "write_histogram_summary": lambda w, step, tag, x: w.add_histogram(
        _bytes(tag).decode(), x, step
    ),
    "write_graph_summary": lambda w, step, graph: _native.add_graph(w, _bytes(graph), False),
    # A `with writer.as_default()` flushes at each end, and the spool has made that needless.
    "flush_summary_writer": lambda w: None,
    "close_summary_writer": lambda w: w.flush(),
}
