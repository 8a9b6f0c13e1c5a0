"""Keeps a step's batches, and saves them if the step goes wrong."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple

from summaryd import _native

_MAX_BATCHES = 256


class Batch(NamedTuple):
    """The inputs of one call of the model. They are kept by reference, not copied."""

    inputs: dict[str, Any]
    rng: dict[str, Any]
    order: int
    flagged: int  # How many checks of the step may have been bad before this batch.
    evaluating: bool
    size: int


class Format(NamedTuple):
    """How a backend stores evidence."""

    suffix: str
    copy_of: Callable[[Any], Any]  # Returns a plain copy, or None if the value cannot be read.
    size_of: Callable[[Any], int]
    write: Callable[[dict[str, Any], IO[bytes]], object]  # Takes the manifest.


class Evidence:
    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self.weights: dict[str, Any] = {}  # Copies from before the update, if they fit.

    def keep(self, batch: Batch, cap: int) -> None:
        """Over the cap, the batches after which nothing went bad are the first to be dropped."""
        batches = self.batches
        if batches and batches[-1].evaluating and batches[-1].flagged == batch.flagged:
            batches.pop()
        batches.append(batch)
        while len(batches) > 1 and (
            len(batches) > _MAX_BATCHES or sum(b.size for b in batches) > cap
        ):
            healthy = (i for i, b in enumerate(batches[:-1]) if b.flagged == batches[i + 1].flagged)
            del batches[next(healthy, -2)]

    def save(self, folder: str, step: int, cause_order: int, cap: int, form: Format) -> str:
        """Returns the file's path, or an empty string. The batch of the cause goes first."""
        if not self.batches or cap <= 0:
            return ""
        guilty = max((i for i, b in enumerate(self.batches) if b.order <= cause_order), default=0)
        left_out: list[str] = []

        def copies_of(values: Mapping[str, Any]) -> dict[str, Any]:
            nonlocal cap
            copies = {}
            for name in sorted(values, key=lambda name: form.size_of(values[name])):
                size = form.size_of(values[name])
                if size <= cap and (copy := form.copy_of(values[name])) is not None:
                    copies[name], cap = copy, cap - size
                else:
                    left_out.append(name)
            return {name: copies[name] for name in values if name in copies}

        first, *others = [self.batches[guilty], *self.batches[:guilty], *self.batches[guilty + 1 :]]
        batches = [{"inputs": copies_of(first.inputs), "rng": first.rng}]
        fits = sum(map(form.size_of, self.weights.values())) <= cap
        weights = copies_of(self.weights) if fits else {}
        batches += [{"inputs": copies_of(batch.inputs), "rng": batch.rng} for batch in others]
        manifest = {"step": step, "batches": batches, "weights": weights, "left_out": left_out}
        path = ""
        try:
            os.makedirs(folder, exist_ok=True)
            descriptor, path = tempfile.mkstemp(
                form.suffix, f"summaryd-evidence-step{step}-", folder
            )
            with os.fdopen(descriptor, "wb") as file:
                form.write(manifest, file)
        except (OSError, RuntimeError) as error:
            _native.warn(f"the batch of step {step} was not saved: {error}")
            with contextlib.suppress(OSError):
                os.unlink(path)
            return ""
        return path
