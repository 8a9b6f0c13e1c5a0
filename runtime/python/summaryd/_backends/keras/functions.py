"""Traced code, on each backend."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import keras


def is_traced(value: Any) -> bool:
    """Whether it is a placeholder of traced code, with no values."""
    backend = keras.backend.backend()
    if backend == "tensorflow":
        return bool(sys.modules["tensorflow"].is_symbolic_tensor(value))
    if backend == "jax":
        return isinstance(value, sys.modules["jax"].core.Tracer)
    return bool(getattr(value, "is_meta", False))


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Compiled functions run as Python, even those that were traced before."""
    backend = keras.backend.backend()
    with contextlib.ExitStack() as stack:
        if backend == "tensorflow":
            config = sys.modules["tensorflow"].config
            stack.callback(config.run_functions_eagerly, config.functions_run_eagerly())
            config.run_functions_eagerly(True)
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings(
                "ignore", "Even though the `tf.config.experimental_run_functions"
            )
        elif backend == "jax":
            stack.enter_context(sys.modules["jax"].disable_jit())
        yield


@contextlib.contextmanager
def set_for_a_while(model: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(model, name)
    setattr(model, name, value)
    try:
        yield
    finally:
        setattr(model, name, before)


def made_anew(model: Any, kind: str) -> Any:
    """The model's "train" or "test" function, with the step that the model has now."""
    getattr(model, f"make_{kind}_function")(force=True)
    return getattr(model, f"{kind}_function")


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Hides a method behind an attribute, which Keras's tracking does not see."""
    own = vars(owner)
    before = own.get(name)
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        if before is not None:
            own[name] = before
