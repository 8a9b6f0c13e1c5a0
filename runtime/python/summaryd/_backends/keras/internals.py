"""Every private Keras API that summaryd uses."""

from __future__ import annotations

from typing import Any


def sublayers(layer: Any) -> list[Any]:
    return list(layer._layers)


def step_counter(optimizer: Any) -> Any:
    """The variable behind `iterations`. With gradient accumulation it counts micro-batches."""
    return optimizer._iterations


def trained_variables(optimizer: Any) -> list[Any]:
    return list(optimizer._trainable_variables)
