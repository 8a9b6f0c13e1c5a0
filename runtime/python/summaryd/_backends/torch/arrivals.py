"""Describes a bad value that no op made: its tensor's name, its sample, and whether it is data."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor

from summaryd._backends.torch import tensors
from summaryd._watch import variables
from summaryd._watch.checks import Phase, Sites, Subject
from summaryd._watch.origins import Origin


@dataclasses.dataclass
class _Holder:
    """A tensor with no gradient that held the value on its way into the step."""

    values: Tensor
    jobs_own: Any  # None if the job has dropped it.
    field: str | None  # Its name in a loader's batch.
    argument: str | None  # Its name as an input of a model.


class Arrivals:
    """Each value is known by the storage in which a replay first met it."""

    def __init__(self) -> None:
        self._holders: dict[int, list[_Holder]] = {}
        self._data: set[int] = set()

    def note(
        self,
        origin: Origin,
        values: Tensor,
        jobs_own: Any = None,
        field: str | None = None,
        argument: str | None = None,
    ) -> None:
        holders = self._holders.setdefault(origin.storage, [])
        if not any(holder.argument for holder in holders):  # Beyond that it is no longer a batch.
            holders.append(_Holder(values.detach(), jobs_own, field, argument))
        if field is not None:
            self.note_data(origin)

    def note_data(self, origin: Origin) -> None:
        self._data.add(origin.storage)

    def is_data(self, origin: Origin) -> bool:
        return origin.storage in self._data

    def is_loaded(self, origin: Origin) -> bool:
        return any(holder.field for holder in self._holders.get(origin.storage, ()))

    def so_far(self) -> set[int]:
        return {*self._holders, *self._data}

    def describe(self, origin: Origin, sites: Sites) -> None:
        """Of the holders that have a name, the last is nearest to what the user calls the batch."""
        if origin.site is not None and origin.site.subject is not Subject.INPUT:
            return
        origin.is_data = self.is_data(origin)
        holders = self._holders.get(origin.storage, [])[::-1]
        names = variables.names_of(x.jobs_own for x in holders if x.jobs_own is not None)
        named = [(x.argument, x) for x in holders] + [(x.field, x) for x in holders]
        named += [(names.get(id(x.jobs_own)), x) for x in holders if x.values.ndim]
        name, holder = next((pair for pair in named if pair[0]), (None, None))
        unnamed = "target" if origin.place.phase is Phase.LOSS else "a tensor"
        is_number = origin.is_number and not origin.is_data
        origin.site = origin.site or sites.get(
            name or ("a number" if is_number else unnamed), Subject.INPUT
        )
        holder = holder or next(iter(holders), None)
        if holder is not None and (stats := tensors.bad_stats(values := holder.values)):
            origin.site = sites.get(name, Subject.INPUT) if name else origin.site
            origin.stats, origin.dtype = stats, tensors.dtype_of(values)
            origin.shape, origin.sample = tensors.shape_of(values), first_bad_sample(values)


def first_bad_sample(batch: Tensor) -> int | None:
    """NaN goes first, since an infinity beside it may be a mask."""
    values = tensors.floats_of(batch)
    if values is None or not batch.ndim or values.shape != batch.shape:
        return None
    is_bad = values.isnan() if values.isnan().any() else values.isinf()
    return next(iter(is_bad.reshape(len(batch), -1).any(1).nonzero()[:1, 0].tolist()), None)
