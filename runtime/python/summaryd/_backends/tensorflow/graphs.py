"""Questions about the code that is being traced, and helpers that add to its graph."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import tensorflow as tf

from summaryd._backends.tensorflow import internals

F = TypeVar("F", bound=Callable[..., Any])
_thread = threading.local()


def plain(function: F) -> F:
    """Keeps AutoGraph from rewriting the function, and the functions that it calls."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def current() -> Any:
    """The graph that is being traced, or None in eager code."""
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def is_v1() -> bool:
    return not tf.compat.v1.executing_eagerly_outside_functions()


def is_xla() -> bool:
    return internals.is_in_xla_context(current())


def _nesting() -> list[Any]:
    graphs = [current()]
    while getattr(graphs[-1], "building_function", False) and hasattr(graphs[-1], "outer_graph"):
        graphs.append(graphs[-1].outer_graph)
    return [graph for graph in graphs if getattr(graph, "building_function", False)]


def is_scratch() -> bool:
    """Whether Keras is tracing a layer only to learn its shapes, and will never run the result."""
    return any(graph.name.startswith("scratch_graph") for graph in _nesting())


def outlives_scratch() -> bool:
    """Whether a tf.function is being traced inside a scratch graph. That trace will run later."""
    inner = itertools.takewhile(
        lambda graph: not graph.name.startswith("scratch_graph"), _nesting()
    )
    return not all(map(_is_branch, inner))


def _is_branch(graph: Any) -> bool:
    return type(graph).__name__.startswith(("While", "Cond"))


@contextlib.contextmanager
def as_root() -> Iterator[None]:
    """Assumes that the tape is in the current graph, so loops around that graph are ignored."""
    outer = getattr(_thread, "root", None)
    _thread.root = outer or current()
    try:
        yield
    finally:
        _thread.root = outer


def is_in_control_flow() -> bool:
    root = getattr(_thread, "root", None)
    inner = itertools.takewhile(lambda graph: graph is not root, _nesting())
    return any(map(_is_branch, inner))


def is_exporting() -> bool:
    """Whether a SavedModel is being made, which can hold neither our variables nor callbacks."""
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(
            ("keras.src.export", "tensorflow.python.saved_model.save")
        ):
            return True
        frame = frame.f_back
    return False


def kept(graph: Any, name: str, make: Callable[[], Any]) -> Any:
    """Returns an attribute of the graph, and first sets it to `make()` if it is missing."""
    if not hasattr(graph, name):
        setattr(graph, name, make())
    return getattr(graph, name)


def variable(value: Any, owner: object = None) -> Any:
    """Makes a variable. The function that is being traced keeps it and `owner` alive."""
    graphs = _nesting()
    with tf.init_scope():
        made = internals.unmirrored_variable(value)
    for graph in graphs:
        kept(graph, "_summaryd_variables", list).append((made, owner))
    return made


def dense(x: Any) -> Any:
    """The plain tensor that holds the values of `x`."""
    if isinstance(x, tf.RaggedTensor):
        return x.flat_values
    if isinstance(x, (tf.SparseTensor, tf.IndexedSlices)):
        return x.values
    return x if isinstance(x, tf.Tensor) else tf.convert_to_tensor(x)


def is_float(x: Any) -> bool:
    return tf.is_tensor(x) and hasattr(x, "dtype") and tf.as_dtype(x.dtype).is_floating


def on_gradient(x: Any, hook: Callable[[Any], object]) -> Any:
    """Returns an identity of `x` that passes its gradient to `hook`, or else `x` itself."""
    if not isinstance(x, tf.Tensor) or not x.dtype.is_floating or is_in_control_flow():
        return x
    # Keras's cross-entropy looks behind such an op for the logits.
    if (
        tf.is_symbolic_tensor(x)
        and x.op.type in ("Softmax", "Sigmoid")
        and not hasattr(x, internals.KERAS_LOGITS)
    ):
        return x

    def forward(x: Any) -> tuple[Any, Callable[[Any], Any]]:
        def backward(gradient: Any) -> Any:
            if gradient is not None:
                hook(dense(gradient))
            return gradient

        return tf.identity(x), plain(backward)

    stand_in = tf.custom_gradient(plain(forward))(x)
    for name in (internals.KERAS_MASK, internals.KERAS_LOGITS):
        if getattr(x, name, None) is not None:
            setattr(stand_in, name, getattr(x, name))
    return stand_in
