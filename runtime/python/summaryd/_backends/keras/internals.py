"""Every private Keras API that summaryd uses."""

from __future__ import annotations

from typing import Any


def sublayers(layer: Any) -> list[Any]:
    return list(getattr(layer, "_layers", ()))


def step_counter(optimizer: Any) -> Any:
    """The variable behind `iterations`. With gradient accumulation it counts micro-batches."""
    # In 3.4, `iterations` is that variable.
    return optimizer._iterations if hasattr(optimizer, "_iterations") else optimizer.iterations


def trained_variables(optimizer: Any) -> list[Any]:
    return list(getattr(optimizer, "_trainable_variables", ()))
