"""Questions about the code that is being traced, and the way to what is private in TensorFlow."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import tensorflow as tf

from summaryd import _native

F = TypeVar("F", bound=Callable[..., Any])
_thread = threading.local()


def plain(function: F) -> F:
    """Keeps AutoGraph from rewriting it, and what it calls."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


@functools.cache
def private(module: str, name: str, otherwise: str) -> Any:
    """None if this TensorFlow lacks it, which is said once."""
    try:
        return getattr(importlib.import_module(f"tensorflow.python.{module}"), name)
    except (ImportError, AttributeError):
        _native.warn(f"TensorFlow {tf.__version__} has no {module}.{name}, so {otherwise}")
        return None


def current() -> Any:
    """None in eager code."""
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def is_v1() -> bool:
    return not tf.compat.v1.executing_eagerly_outside_functions()


def is_xla() -> bool:
    ask = private(
        "ops.control_flow_util",
        "GraphOrParentsInXlaContext",
        "every traced tap needs a callback or a watch",
    )
    return ask is None or bool(ask(current()))


def is_recording() -> bool:
    """Whether a GradientTape may be."""
    ask = private(
        "eager.record", "could_possibly_record", "evaluation is watched as if it were training"
    )
    return ask is None or bool(ask())


def _nesting() -> list[Any]:
    graphs = [current()]
    while getattr(graphs[-1], "building_function", False) and hasattr(graphs[-1], "outer_graph"):
        graphs.append(graphs[-1].outer_graph)
    return [graph for graph in graphs if getattr(graph, "building_function", False)]


def is_scratch() -> bool:
    """Keras traces a layer to learn its shapes, and never runs the result."""
    return any(graph.name.startswith("scratch_graph") for graph in _nesting())


def outlives_scratch() -> bool:
    """A tf.function that is first traced there keeps that trace, and runs it later anywhere."""
    inner = itertools.takewhile(
        lambda graph: not graph.name.startswith("scratch_graph"), _nesting()
    )
    return not all(map(_is_branch, inner))


def _is_branch(graph: Any) -> bool:
    return type(graph).__name__.startswith(("While", "Cond"))


@contextlib.contextmanager
def as_root() -> Iterator[None]:
    """The tape is taken to be in this graph, so loops around it do not matter."""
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
    """A SavedModel could hold neither our variables nor our callbacks."""
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(
            ("keras.src.export", "tensorflow.python.saved_model.save")
        ):
            return True
        frame = frame.f_back
    return False


def kept(graph: Any, name: str, make: Callable[[], Any]) -> Any:
    """What the graph holds for us under that name."""
    if not hasattr(graph, name):
        setattr(graph, name, make())
    return getattr(graph, name)


def variable(value: Any, owner: object = None) -> Any:
    """One that lives, as does `owner`, for as long as the function that is being traced."""
    graphs = _nesting()
    # No strategy mirrors it: each replica traces for itself.
    make = private(
        "ops.resource_variable_ops", "ResourceVariable", "tf.distribute cannot be watched"
    )
    with tf.init_scope():
        made = (make or tf.Variable)(initial_value=tf.convert_to_tensor(value), trainable=False)
    for graph in graphs:
        kept(graph, "_summaryd_variables", list).append((made, owner))
    return made


def dense(x: Any) -> Any:
    """The tensor that holds its values."""
    if isinstance(x, tf.RaggedTensor):
        return x.flat_values
    if isinstance(x, (tf.SparseTensor, tf.IndexedSlices)):
        return x.values
    return x if isinstance(x, tf.Tensor) else tf.convert_to_tensor(x)


def is_float(x: Any) -> bool:
    return tf.is_tensor(x) and hasattr(x, "dtype") and tf.as_dtype(x.dtype).is_floating


def on_gradient(x: Any, hook: Callable[[Any], object]) -> Any:
    """A stand-in for `x` that shows its gradient to `hook`, or `x` itself where none would do."""
    if not isinstance(x, tf.Tensor) or not x.dtype.is_floating or is_in_control_flow():
        return x
    # Keras's cross-entropy looks behind such an op for the logits.
    if (
        tf.is_symbolic_tensor(x)
        and x.op.type in ("Softmax", "Sigmoid")
        and not hasattr(x, "_keras_logits")
    ):
        return x

    def forward(x: Any) -> tuple[Any, Callable[[Any], Any]]:
        def backward(gradient: Any) -> Any:
            if gradient is not None:
                hook(dense(gradient))
            return gradient

        return tf.identity(x), plain(backward)

    stand_in = tf.custom_gradient(plain(forward))(x)
    for name in ("_keras_mask", "_keras_logits"):
        if getattr(x, name, None) is not None:
            setattr(stand_in, name, getattr(x, name))
    return stand_in
