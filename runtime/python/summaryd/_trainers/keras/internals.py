"""Every private Keras API that summaryd uses."""

from __future__ import annotations

import contextlib
import sys
from types import CellType
from typing import Any

import keras
from keras.src import backend

# The class of a layer's weights. In 3.4, `keras.Variable` is only a subclass of it.
Variable = backend.Variable


def sublayers(layer: Any) -> list[Any]:
    return list(getattr(layer, "_layers", ()))


def step_counter(optimizer: Any) -> Any:
    """The variable behind `iterations`. With gradient accumulation it counts micro-batches."""
    optimizer = inner_of(optimizer)
    # In 3.4, `iterations` is that variable.
    return optimizer._iterations if hasattr(optimizer, "_iterations") else optimizer.iterations


def inner_of(optimizer: Any) -> Any:
    """The optimizer that a loss scaler wraps, or else the optimizer itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def trained_variables(optimizer: Any) -> list[Any]:
    return list(getattr(optimizer, "_trainable_variables", ()))


def global_seeds() -> list[Any]:
    """The state of the generator that `keras.random` uses when it is given no seed, if it has."""
    state = sys.modules["keras.src.backend.common.global_state"]
    generator = state.get_global_attribute("global_seed_generator")
    return [] if generator is None else [generator.state]


def trainer() -> Any:
    """The base class of a model that has this backend's `fit`, `evaluate` and `predict`."""
    return next(kind for kind in keras.Model.__mro__ if "fit" in vars(kind))


def body_of(method: Any) -> CellType | None:
    """The cell in which the innermost decorator of a method holds the method's own code."""
    found = None
    while (inner := getattr(method, "__wrapped__", None)) is not None:
        for cell in getattr(method, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                found = cell if cell.cell_contents is inner else found
        method = inner
    return found


def learning_rate_of(optimizer: Any, step: int) -> Any:
    """None if it cannot be read, as while `fit` on JAX holds the variables' values apart."""
    rate = getattr(inner_of(optimizer), "_learning_rate", None)
    if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        return rate(step // (getattr(optimizer, "gradient_accumulation_steps", None) or 1))
    value = getattr(rate, "_value", None)
    return None if value is None or getattr(value, "is_deleted", bool)() else rate
