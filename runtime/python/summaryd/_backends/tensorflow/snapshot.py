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

    has_values = False

    def read() -> list[Any]:
        nonlocal has_values
        if has_values:
            return function()  # type: ignore[no-any-return]
        # In its first trace a tf.function makes variables with no values, and it is traced again.
        # To read one fails, or gives an empty tensor.
        with contextlib.suppress(tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
            values = function()
            pairs = zip(variables, values, strict=True)
            has_values = all(x.shape.is_compatible_with(value.shape) for x, value in pairs)
        return values if has_values else []

    return read
