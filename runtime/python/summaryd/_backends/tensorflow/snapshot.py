"""Reads the values of variables, so that they can be put back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf


def reader_of(variables: Sequence[Any]) -> Callable[[], list[Any]]:
    """A read shares the variable's memory, until the next write makes the copy."""
    traced = tf.function(lambda: [x.read_value() for x in variables], autograph=False)
    function = traced.get_concrete_function()

    def read() -> list[Any]:
        # In its first trace a tf.function makes variables with no values, and it is traced again.
        with contextlib.suppress(tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
            return function()  # type: ignore[no-any-return]
        return []

    return read
