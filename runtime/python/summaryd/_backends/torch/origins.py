"""Follows each non-finite value from the op that made it, through the ops that pass it on.

An op made a value if its operands do not explain it. For an elementwise op that is decided at each
element, so a mask's -Inf does not hide an overflow beside it.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from summaryd import _native
from summaryd._backends.torch import tensors
from summaryd._watch.checks import NAN, NEG_INF, POS_INF, Phase, Site
from summaryd._writer import device

_TESTS = {NAN: torch.isnan, POS_INF: torch.isposinf, NEG_INF: torch.isneginf}
_serials = itertools.count()


class Place(NamedTuple):
    """Where an op ran."""

    module: str | None
    phase: Phase
    op: str = ""
    source: tuple[str, int] | None = None  # A file and a line.
    batch: int | None = None
    order: int = 0


@dataclasses.dataclass(eq=False)
class Origin:
    """Where a non-finite value was born. With no op, it was in a tensor that the step was given."""

    place: Place
    stats: _native.Stats
    dtype: str
    shape: tuple[int, ...]
    storage: int
    facts: _native.Facts | None = None
    site: Site | None = None  # For a given tensor, if it is a known input, weight or buffer.
    intended: bool = False  # It is the infinity of a mask.
    serial: int = dataclasses.field(default_factory=_serials.__next__)


def likeliest(origins: Iterable[Origin | None]) -> Origin | None:
    """A mask is the last to be blamed, and given data next to last, since it may be harmless."""
    known = (origin for origin in origins if origin is not None)
    return min(known, key=lambda o: (o.intended, not o.place.op, o.serial), default=None)


class Origins:
    def __init__(self, site_of: Callable[[Tensor], Site | None]) -> None:
        self._site_of = site_of
        # For each storage that an op has written bad values to, the origin of each kind.
        self._written: dict[int, dict[int, Origin]] = {}

    def forget(self, tensor: Tensor | None = None) -> None:
        """For a new tensor, whose memory may have been a bad tensor's. With none, forgets all."""
        if tensor is None:
            self._written.clear()
        elif self._written:
            self._written.pop(tensors.storage_of(tensor), None)

    def of(self, tensor: Tensor, place: Place) -> Origin | None:
        """The origin of the tensor's bad values, if it has any. `place` is where it is read."""
        stats = tensors.bad_stats(tensor)
        if stats is None:
            return None
        return likeliest(
            self._parent(tensor, tensor, kind, place) for kind in _TESTS if kind & stats.kinds
        )

    def note(
        self,
        result: Tensor,
        stats: _native.Stats,
        operands: list[Any],
        originals: list[Any],
        is_elementwise: bool,
        place: Place,
    ) -> list[Origin]:
        """Finds the origins of an op's bad result.

        `operands` are the op's tensors and numbers as they were before it ran. `originals` are the
        same, but with the op's own tensor in place of the copy of one that it overwrote.
        """
        is_elementwise = is_elementwise and all(_broadcasts(x, result) for x in operands)
        found = {}
        for kind, test in _TESTS.items():
            if kind & stats.kinds:
                where = test(result) if is_elementwise else None
                found[kind] = self._explain(
                    result, stats, kind, where, list(zip(operands, originals, strict=True)), place
                )
        self._written.setdefault(tensors.storage_of(result), {}).update(found)
        return list(found.values())

    def _explain(
        self,
        result: Tensor,
        stats: _native.Stats,
        kind: int,
        where: Tensor | None,
        operands: list[tuple[Any, Any]],
        place: Place,
    ) -> Origin:
        unexplained = where
        parents: dict[int, list[Origin]] = {NAN: [], POS_INF: [], NEG_INF: []}
        for operand, original in operands:
            if isinstance(operand, Tensor):
                values = operand if where is None else operand.expand(where.shape)[where]
                if kinds := tensors.kinds_in(values):
                    for one in (one for one in _TESTS if one & kinds):
                        parents[one].append(self._parent(operand, original, one, place))
                    if unexplained is not None:
                        unexplained = unexplained & operand.isfinite()
            elif not math.isfinite(operand):  # A constant, as in masked_fill(mask, -inf).
                constant = _origin_in(result, stats, place)
                constant.intended, unexplained = not math.isnan(operand), None
                parents[NAN if math.isnan(operand) else NEG_INF if operand < 0 else POS_INF].append(
                    constant
                )

        def made(at: Tensor | None, took_mask: bool = False) -> Origin:
            origin = _origin_in(result, stats, place)
            values = [
                x.expand(at.shape)[at] if at is not None and isinstance(x, Tensor) else x
                for x, _ in operands
            ]
            own = stats if at is None else _stats_of(result[at])
            origin.facts = _native.Facts(
                op=place.op,
                backward=place.phase is Phase.BACKWARD,
                dtype=origin.dtype,
                made=own,
                operands=list(map(_stats_of, values)),
                took_mask=took_mask,
                ends_in_count=bool(values) and _is_integer(values[-1]),
            )
            # Any op may build a mask, as log(tril) does.
            is_constant = not any(getattr(x, "requires_grad", False) for _, x in operands)
            origin.intended = is_constant and _looks_like_mask(stats) and stats.finite > 0
            return origin

        infinities = likeliest(parents[POS_INF] + parents[NEG_INF])
        parent = likeliest(parents[NAN]) if kind == NAN and parents[NAN] else infinities
        if parent is None:
            return made(where)
        if unexplained is not None and bool(unexplained.any()):
            return likeliest([parent, made(unexplained)]) or parent
        if parent.intended and kind == NAN:
            return made(where, took_mask=True)
        if parent.intended and where is None and not parents[kind]:
            return made(None, took_mask="loss" in place.op)
        if parent.intended and result.numel() == 1 and parent.facts is None:
            # If this goes on to be the loss, this op is where the mask got into it.
            origin = made(where, took_mask=True)
            origin.intended = True
            return origin
        return parent

    def _parent(self, operand: Tensor, original: Tensor, kind: int, place: Place) -> Origin:
        origin = self._written.get(tensors.storage_of(original), {}).get(kind)
        if origin is None:
            stats = _stats_of(operand)
            origin = _origin_in(original, stats, place._replace(op="", source=None))
            origin.site, origin.intended = self._site_of(original), _looks_like_mask(stats)
        return origin


def _origin_in(tensor: Tensor, stats: _native.Stats, place: Place) -> Origin:
    return Origin(
        place, stats, tensors.dtype_of(tensor), tensors.shape_of(tensor), tensors.storage_of(tensor)
    )


def _is_integer(value: Any) -> bool:
    return not value.is_floating_point() if isinstance(value, Tensor) else isinstance(value, int)


def _looks_like_mask(stats: _native.Stats) -> bool:
    return stats.kinds == NEG_INF and stats.magnitude == 0


def _broadcasts(operand: Any, result: Tensor) -> bool:
    if not isinstance(operand, Tensor):
        return True
    if any(
        x.layout is not torch.strided or x.is_nested or x.is_complex() for x in (operand, result)
    ):
        return False
    sizes = zip(reversed(operand.shape), reversed(result.shape), strict=False)
    return operand.ndim <= result.ndim and all(own in (1, size) for own, size in sizes)


def _stats_of(value: Any) -> _native.Stats:
    values = tensors.floats_of(value) if isinstance(value, Tensor) else None
    if values is None:
        values = (
            value.float()
            if isinstance(value, Tensor)
            else torch.tensor(float(value), dtype=torch.float64, device="cpu")
        )
    if values.is_cpu or values.numel() == 0:
        return _native.stats("operand", values)
    return device.to_stats(device.stats(values.detach()))
