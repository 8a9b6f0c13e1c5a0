"""Traced code, on each backend."""

from __future__ import annotations

import contextlib
import sys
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


def eagerly() -> contextlib.AbstractContextManager[object]:
    """On this thread, compiled functions run as Python, even those that were traced before."""
    backend = keras.backend.backend()
    if backend == "tensorflow":
        from summaryd._backends.tensorflow import functions

        return functions.eagerly()
    return sys.modules["jax"].disable_jit() if backend == "jax" else contextlib.nullcontext()


@contextlib.contextmanager
def set_for_a_while(model: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(model, name)
    setattr(model, name, value)
    try:
        yield
    finally:
        setattr(model, name, before)


def made_anew(model: Any, kind: str) -> Any:
    """A new "train" or "test" function, with the model's present step. The model keeps its own."""
    with set_for_a_while(model, f"{kind}_function", None):
        getattr(model, f"make_{kind}_function")()
        return getattr(model, f"{kind}_function")
