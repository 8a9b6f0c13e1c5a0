"""Every private TensorFlow API that taps and watches use. A missing one costs a warning."""

from __future__ import annotations

import contextlib
import functools
import importlib
import random
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import numpy as np
import tensorflow as tf

from summaryd import _native


@functools.cache
def _find(module: str, name: str, otherwise: str) -> Any:
    """Returns None if this TensorFlow lacks it."""
    try:
        return getattr(importlib.import_module(f"tensorflow.python.{module}"), name)
    except (ImportError, AttributeError):
        _native.warn(f"TensorFlow {tf.__version__} has no {module}.{name}, so {otherwise}")
        return None


def is_in_xla_context(graph: Any) -> bool:
    otherwise = "every traced tap needs a callback or a watch"
    ask = _find("ops.control_flow_util", "GraphOrParentsInXlaContext", otherwise)
    return ask is None or bool(ask(graph))


def is_recording() -> bool:
    """Whether a GradientTape may be recording."""
    ask = _find(
        "eager.record", "could_possibly_record", "evaluation is watched as if it were training"
    )
    return ask is None or bool(ask())


def unmirrored_variable(value: Any) -> Any:
    """A variable that no strategy mirrors, since each replica traces its own checks."""
    make = _find("ops.resource_variable_ops", "ResourceVariable", "tf.distribute cannot be watched")
    return (make or tf.Variable)(initial_value=tf.convert_to_tensor(value), trainable=False)


def op_callbacks(verb: str) -> Any:
    """The function that can "add" or "remove" a callback for each eager op, or None."""
    return _find(
        "framework.op_callbacks", f"{verb}_op_callback", "the watch names layers and no ops"
    )


@functools.cache
def gradient_code() -> CodeType:
    """The function in which a tape runs the derivative of one op.

    There is no default for it, nor for its variables: a replay without them would blame wrongly.
    """
    backprop = importlib.import_module("tensorflow.python.eager.backprop")
    return backprop._gradient_function.__code__  # type: ignore[no-any-return]


def differentiated_in(frame: FrameType) -> tuple[str, list[Any]]:
    """For a frame of `gradient_code`: the type of the op, and the tensors that it took and gave."""
    known = frame.f_locals
    return known["op_name"], [*(known["inputs"] or ()), *(known["outputs"] or ())]


@contextlib.contextmanager
def other_op_seeds() -> Iterator[None]:
    """After `tf.random.set_seed`, each eager random op draws its seed from one generator."""
    context = _find("eager.context", "context", "a replay may change the job's random numbers")
    own = vars(context()) if context else {}
    generator, other = own.get("_rng"), random.Random()
    if generator is not None:
        own["_rng"] = other
    try:
        yield
    finally:
        if own.get("_rng") is other:
            own["_rng"] = generator


def global_generators() -> list[Any]:
    """The result of `tf.random.get_global_generator`, if anything has asked for it yet."""
    module = importlib.import_module("tensorflow.python.ops.stateful_random_ops")
    return [] if module.global_generator is None else [module.global_generator]


def bytes_of(x: Any) -> int:
    """The size of an eager tensor or a NumPy array. Anything else counts as 0."""
    if isinstance(x, tf.__internal__.EagerTensor):
        return x._num_elements() * _size_of_type(x._datatype_enum())  # type: ignore[no-any-return]
    return x.nbytes if isinstance(x, np.ndarray) else 0


@functools.cache
def _size_of_type(number: int) -> int:
    return tf.as_dtype(number).size  # type: ignore[no-any-return]


def tensor_id(x: Any) -> int:
    return getattr(x, "_id", None) or id(x)


def is_in_v1_control_flow(op: Any) -> bool:
    return getattr(op, "_control_flow_context", None) is not None


def jit_compile_of(function: Any) -> Any:
    return getattr(function, "_jit_compile", None)


# Attributes that Keras sets on a tensor, which a stand-in for that tensor must keep.
KERAS_MASK, KERAS_LOGITS = "_keras_mask", "_keras_logits"
