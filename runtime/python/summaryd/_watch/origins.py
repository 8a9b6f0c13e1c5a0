"""Follows each non-finite value from the op that made it, through the ops that pass it on.

An op made a value if its operands do not explain it. For an elementwise op that is decided at each
element, so a mask's -Inf does not hide an overflow beside it.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from summaryd import _native
from summaryd._process.frames import Frame
from summaryd._watch.checks import NAN, NEG_INF, POS_INF, Phase, Site

_KINDS = (NAN, POS_INF, NEG_INF)
_ARITHMETIC = ("add", "sub", "mul", "div", "pow")  # An infinite number in one of these is no mask.
_serials = itertools.count()


class Place(NamedTuple):
    """Where an op ran."""

    module: str | None
    phase: Phase
    op: str = ""
    source: tuple[str, int] | None = None  # A file and a line.
    batch: int | None = None
    order: int = 0
    stack: tuple[Frame, ...] = ()
    is_explicit: bool = False  # In the backward pass, the op is the job's own and no derivative.


@dataclasses.dataclass(eq=False)
class Origin:
    """Where a non-finite value was born. With no op, it was in a tensor that the step was given."""

    place: Place
    stats: _native.Stats
    dtype: str
    shape: tuple[int, ...]
    storage: int
    facts: _native.Facts | None = None
    # With no op: the input, weight or buffer that held the value. Else the state that the op wrote.
    site: Site | None = None
    intended: bool = False  # It is the infinity of a mask.
    inputs: Sequence[Any] = ()  # Those of the op, for the evidence.
    is_data: bool = False  # With no op: it came from a loader, a file or NumPy.
    is_number: bool = False  # With no op: an op was given it as a Python number.
    sample: int | None = None  # With no op: the index in the batch of the first bad sample.
    serial: int = dataclasses.field(default_factory=_serials.__next__)


def likeliest(origins: Iterable[Origin | None]) -> Origin | None:
    """A mask is the last to be blamed, and given data next to last, since it may be harmless."""
    known = (origin for origin in origins if origin is not None)
    return min(known, key=lambda o: (o.intended, not o.place.op, o.serial), default=None)


def is_made(origin: Origin | None) -> bool:
    """Whether an op made the value, and not as a mask."""
    return origin is not None and bool(origin.place.op) and not origin.intended


class ForwardOp(NamedTuple):
    """An op of the forward pass, to which its derivative's bad values are put down."""

    place: Place
    origin: Origin | None = None  # Of the bad value that it made, if any.

    def place_of_derivative(self, **changes: Any) -> Place:
        return self.place._replace(phase=Phase.BACKWARD, is_explicit=False, **changes)


def made_at(place: Place, found: Iterable[Origin], forward: ForwardOp | None) -> Origin | None:
    """The bad value that the op at `place` made itself, given the origins of all its bad values.

    If that op is the derivative of `forward`, whose own result was bad and was then discarded, the
    forward op takes the blame.
    """
    own = likeliest(origin for origin in found if origin.place is place)
    if own and forward and forward.origin and not forward.origin.intended:
        vars(own).update(vars(forward.origin))
    return own


class Origins:
    """A backend subclasses this with the methods that read its arrays, which come last."""

    def __init__(self) -> None:
        # For each storage that an op has written bad values to, the origin of each kind.
        self._written: dict[int, dict[int, Origin]] = {}

    def forget(self, array: Any = None) -> None:
        """For a new array, whose memory may have been a bad one's. With none, forgets all."""
        if array is None:
            self._written.clear()
        elif self._written:
            self._written.pop(self.storage_of(array), None)

    def of(self, array: Any, place: Place) -> Origin | None:
        """The origin of the array's bad values, if it has any. `place` is where it is read."""
        stats = self.bad_stats(array)
        if stats is None:
            return None
        return likeliest(
            self._parent(array, array, kind, place) for kind in _KINDS if kind & stats.kinds
        )

    def note(
        self,
        result: Any,
        stats: _native.Stats,
        operands: Sequence[Any],
        originals: Sequence[Any],
        is_elementwise: bool,
        place: Place,
    ) -> list[Origin]:
        """Finds the origins of an op's bad result.

        `operands` are the op's arrays and numbers as they were before it ran. `originals` are the
        same, but with the op's own array in place of the copy of one that it overwrote.
        """
        is_elementwise = is_elementwise and all(
            _is_number(x) or self.broadcasts(x, result) for x in operands
        )
        found = {}
        for kind in _KINDS:
            if kind & stats.kinds:
                where = self.places_of(result, kind) if is_elementwise else None
                found[kind] = self._explain(
                    result, stats, kind, where, list(zip(operands, originals, strict=True)), place
                )
        self._written.setdefault(self.storage_of(result), {}).update(found)
        return list(found.values())

    def _explain(
        self,
        result: Any,
        stats: _native.Stats,
        kind: int,
        where: Any,
        operands: list[tuple[Any, Any]],
        place: Place,
    ) -> Origin:
        unexplained = where
        parents: dict[int, list[Origin]] = {NAN: [], POS_INF: [], NEG_INF: []}
        for operand, original in operands:
            if not _is_number(operand):
                bad = self.bad_stats(operand if where is None else self.at(operand, where))
                if bad is not None:
                    for one in (one for one in _KINDS if one & bad.kinds):
                        parents[one].append(self._parent(operand, original, one, place))
                    if unexplained is not None:
                        unexplained = self.where_finite(operand, unexplained)
            elif not math.isfinite(operand):  # A constant, as in masked_fill(mask, -inf).
                constant = self._origin_in(result, stats, place)
                constant.intended = not (math.isnan(operand) or place.op in _ARITHMETIC)
                if not constant.intended:  # No op made it. It came in as a number.
                    constant.place, constant.is_number = place._replace(op=""), True
                unexplained = None
                own = NAN if math.isnan(operand) else NEG_INF if operand < 0 else POS_INF
                parents[own].append(self.known(operand, original, own) or constant)

        def made(at: Any, took_mask: bool = False) -> Origin:
            origin = self._origin_in(result, stats, place)
            values = [x if at is None or _is_number(x) else self.at(x, at) for x, _ in operands]
            origin.facts = _native.Facts(
                op=self.spelling_of(place.op),
                backward=place.phase is Phase.BACKWARD and not place.is_explicit,
                dtype=origin.dtype,
                made=stats if at is None else self.stats_of(self.at(result, at)),
                operands=[
                    _native.stats("operand", float(x)) if _is_number(x) else self.stats_of(x)
                    for x in values
                ],
                took_mask=took_mask,
                ends_in_count=bool(values) and self._is_count(values[-1]),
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
        if parent.intended and stats.size == 1 and parent.facts is None:
            # If this goes on to be the loss, this op is where the mask got into it.
            origin = made(where, took_mask=True)
            origin.intended = True
            return origin
        return parent

    def known(self, operand: Any, original: Any, kind: int) -> Origin | None:
        """The origin of an array's or a number's values of that kind, if an op has written them."""
        if _is_number(operand):
            return None
        return self._written.get(self.storage_of(original), {}).get(kind)

    def _parent(self, operand: Any, original: Any, kind: int, place: Place) -> Origin:
        origin = self.known(operand, original, kind)
        if origin is None:
            stats = self.stats_of(operand)
            origin = self._origin_in(original, stats, place._replace(op=""))
            origin.site = self.site_of(original)
            origin.intended = _looks_like_mask(stats) and (stats.finite > 0 or stats.size == 1)
        return origin

    def _origin_in(self, array: Any, stats: _native.Stats, place: Place) -> Origin:
        return Origin(place, stats, *self.type_of(array), self.storage_of(array))

    def _is_count(self, value: Any) -> bool:
        return (
            isinstance(value, int) if _is_number(value) else "float" not in self.type_of(value)[0]
        )

    def spelling_of(self, op: str) -> str:
        """As facts.cc knows it."""
        return op

    def storage_of(self, array: Any) -> int:
        """The same number for all views of an array."""
        raise NotImplementedError

    def site_of(self, array: Any) -> Site | None:
        """For an array that the step was given."""
        raise NotImplementedError

    def type_of(self, array: Any) -> tuple[str, tuple[int, ...]]:
        raise NotImplementedError

    def stats_of(self, array: Any) -> _native.Stats:
        raise NotImplementedError

    def bad_stats(self, array: Any) -> _native.Stats | None:
        """None if the array is finite."""
        raise NotImplementedError

    def broadcasts(self, operand: Any, result: Any) -> bool:
        (_, own), (_, shape) = self.type_of(operand), self.type_of(result)
        sizes = zip(reversed(own), reversed(shape), strict=False)
        return len(own) <= len(shape) and all(a in (1, b) for a, b in sizes)

    def places_of(self, array: Any, kind: int) -> Any:
        """A mask of the values of that kind."""
        raise NotImplementedError

    def at(self, array: Any, mask: Any) -> Any:
        raise NotImplementedError

    def where_finite(self, array: Any, mask: Any) -> Any:
        """The part of the mask in which the array is finite."""
        raise NotImplementedError


def _is_number(value: Any) -> bool:
    return type(value) in (bool, int, float)


def _looks_like_mask(stats: _native.Stats) -> bool:
    return stats.kinds == NEG_INF and stats.magnitude == 0
