"""Every private TensorFlow API that taps and watches use. A missing one costs a warning."""

from __future__ import annotations

import functools
import importlib
from typing import Any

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


def tensor_id(x: Any) -> int:
    return getattr(x, "_id", None) or id(x)


def is_in_v1_control_flow(op: Any) -> bool:
    return getattr(op, "_control_flow_context", None) is not None


def jit_compile_of(function: Any) -> Any:
    return getattr(function, "_jit_compile", None)


# Attributes that Keras sets on a tensor, which a stand-in for that tensor must keep.
KERAS_MASK, KERAS_LOGITS = "_keras_mask", "_keras_logits"
