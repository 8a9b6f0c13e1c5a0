"""Keeps a step's batches, and saves them if the step goes wrong."""

from __future__ import annotations

import contextlib
import itertools
import os
import tempfile
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from summaryd import _native
from summaryd._process.guard import is_from_signal_handler
from summaryd._watch import activations
from summaryd._watch.keeping import Kept

_MAX_BATCHES = 256
# A training batch whose checks are still on a device is kept over the cap, up to this many bytes.
_MAX_UNJUDGED_BYTES = 512 << 20
# Whether all checks between two orders were finite. None while that is not known.
IsClean = Callable[[float, float], bool | None]


class Batch(NamedTuple):
    """The inputs of one call of the model."""

    inputs: dict[str, Any]  # A value may be a `Kept`.
    rng: dict[str, Any]
    order: int = 0
    size: int = 0

    @property
    def is_gone(self) -> bool:
        """It was held weakly, and the job has dropped it."""
        kept = [x for x in self.inputs.values() if type(x) is Kept]
        return bool(kept) and all(x.storage is None and x.get() is None for x in kept)


class Format(NamedTuple):
    """How a backend stores evidence."""

    suffix: str
    copy_of: Callable[[Any], Any]  # Returns a plain copy, or None if the value cannot be read.
    size_of: Callable[[Any], int]
    write: Callable[[dict[str, Any], IO[bytes]], object]  # Takes the manifest.


def _to_array(tensor: Any) -> Any:
    try:
        return np.asarray(tensor)
    except (TypeError, ValueError, RuntimeError) as error:
        if is_from_signal_handler(error):
            raise
        return None


def _size_of(tensor: Any) -> int:
    return getattr(tensor if hasattr(tensor, "nbytes") else _to_array(tensor), "nbytes", 0)


def _write_npz(manifest: dict[str, Any], file: IO[bytes]) -> None:
    inputs = {name: x for batch in manifest["batches"] for name, x in batch["inputs"].items()}
    weights = {f"weights/{name}": x for name, x in manifest["weights"].items()}
    activations.save_arrays(file, inputs | weights)


NPZ = Format(".npz", _to_array, _size_of, _write_npz)


class Evidence:
    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self.weights: dict[str, Any] = {}  # Copies from before the update, if they fit.

    def keep(self, batch: Batch, cap: int, cleanness: Callable[[], IsClean]) -> None:
        """Over the cap, the batches after which nothing went bad are the first to be dropped."""
        batches = self.batches
        batches.append(batch)
        size = sum(b.size for b in batches)
        is_over = size > cap or len(batches) > _MAX_BATCHES
        if len(batches) == 1 or not is_over:
            return
        is_clean = cleanness()
        rows = [(b, is_clean(b.order, later.order)) for b, later in itertools.pairwise(batches)]
        dropped: set[Any] = set()
        # The most dispensable first: clean ones, then unjudged ones, then the latest bad ones.
        for b, verdict in sorted(rows, key=_dispensable):
            limit = cap if verdict is not None else max(cap, _MAX_UNJUDGED_BYTES)
            too_many = len(batches) - len(dropped) > _MAX_BATCHES
            if too_many or size > limit:
                dropped.add(b.order)
                size -= b.size
            elif verdict is None:
                break
        self.batches = [b for b in batches if b.order not in dropped]

    def replace(self, batch: Batch, new: Batch) -> None:
        self.batches = [new if old is batch else old for old in self.batches]

    def save(self, folder: str, step: int, cause_order: int, cap: int, form: Format) -> str:
        """Returns the file's path, or an empty string. The batch of the cause goes first."""
        self.batches = [batch for batch in self.batches if not batch.is_gone]
        if not self.batches or cap <= 0:
            return ""
        guilty = max((i for i, b in enumerate(self.batches) if b.order <= cause_order), default=0)
        left_out: list[str] = []

        def copies_of(values: Mapping[str, Any]) -> dict[str, Any]:
            nonlocal cap
            values = {name: x.get() if type(x) is Kept else x for name, x in values.items()}
            copies = {}
            for name in sorted(values, key=lambda name: form.size_of(values[name])):
                size, is_gone = form.size_of(values[name]), values[name] is None
                if size <= cap and not is_gone and (copy := form.copy_of(values[name])) is not None:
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
        except BaseException as error:
            with contextlib.suppress(OSError):
                os.unlink(path)
            if not isinstance(error, (OSError, RuntimeError)) or is_from_signal_handler(error):
                raise
            _native.warn(f"the batch of step {step} was not saved: {error}")
            return ""
        return path


def _dispensable(row: tuple[Batch, bool | None]) -> tuple[int, int]:
    batch, is_clean = row
    return (2, -batch.order) if is_clean is False else (int(is_clean is None), batch.order)
