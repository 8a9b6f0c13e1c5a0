"""The search for a value's origin, among arrays that never change and that NumPy can read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from summaryd import _native
from summaryd._watch.checks import NAN, NEG_INF, POS_INF, Phase, Site
from summaryd._watch.origins import Origin, Origins, Place

_TESTS: dict[int, Any] = {NAN: np.isnan, POS_INF: np.isposinf, NEG_INF: np.isneginf}
_SPELLINGS = {"realdiv": "div", "integer_pow": "pow"}
_MAX_WRITTEN = 200_000


def is_inexact(array: Any) -> bool:
    kind = str(getattr(array, "dtype", ""))
    # JAX gives the gradient of an integer the type float0, which holds no values.
    return ("float" in kind and "float0" not in kind) or "complex" in kind


def _values(array: Any) -> Any:
    values = np.asarray(array)
    if values.dtype.kind == "c":
        return np.abs(values)
    return values.astype(np.float32) if values.dtype.isbuiltin == 2 else values


class ArrayOrigins(Origins):
    def __init__(self) -> None:
        super().__init__()
        self._sites: dict[int, Site] = {}

    def name(self, array: Any, site: Site) -> None:
        """For an array that the step was given."""
        self._sites[self.storage_of(array)] = site

    def inherit(self, array: Any, origin: Origin) -> None:
        """For a copy that no followed op made."""
        self._written[self.storage_of(array)] = dict.fromkeys(_TESTS, origin)

    def pass_on(self, results: Sequence[Any], sources: Sequence[Any]) -> None:
        """For parts of the sources, or for arrays that are put together from them."""
        self.follow(
            results, list(filter(is_inexact, sources)), False, Place(None, Phase.LOSS, "scan")
        )

    def repeat(self, array: Any, earlier: Any) -> None:
        """The array's bad values have the origins of another's."""
        origins = self._written.get(self.storage_of(earlier))
        self.forget(array)
        if origins:
            self._written[self.storage_of(array)] = origins.copy()

    def made_by_an_op(self, array: Any) -> list[Origin]:
        return list(self._written.get(self.storage_of(array), {}).values())

    def follow(
        self,
        results: Sequence[Any],
        operands: Sequence[Any],
        is_elementwise: bool,
        place: Place,
        used: Sequence[Any] = (),
    ) -> list[Origin]:
        """Returns the origins of an op's bad values.

        For an op that selects, `used` has the operands with 0 in place of what it discards.
        """
        if len(self._written) > _MAX_WRITTEN:
            self.forget()
        found = []
        for result in results:
            if any(result is operand for operand in operands):
                continue
            self.forget(result)
            if (stats := self.bad_stats(result)) is not None:
                originals = [self._as_operand(x) for x in operands]
                pairs = zip(originals, used or originals, strict=True)
                seen = [x if isinstance(x, float) and self.bad_stats(y) else y for x, y in pairs]
                origins = self.note(result, stats, seen, originals, is_elementwise, place)
                for origin in origins:
                    if origin.place is place:
                        origin.inputs = operands
                found += origins
        return found

    def _as_operand(self, array: Any) -> Any:
        """A scalar that came from nowhere is a constant, as in where(mask, x, -inf)."""
        storage = self.storage_of(array)
        if np.shape(array) or storage in self._written or storage in self._sites:
            return array
        number = float(_values(array))
        return array if math.isfinite(number) else number

    def spelling_of(self, op: str) -> str:
        return _SPELLINGS.get(op.lower(), op.lower())

    def storage_of(self, array: Any) -> int:
        return id(array)

    def site_of(self, array: Any) -> Site | None:
        return self._sites.get(self.storage_of(array))

    def type_of(self, array: Any) -> tuple[str, tuple[int, ...]]:
        return array.dtype.name, tuple(array.shape)

    def stats_of(self, array: Any) -> _native.Stats:
        return _native.stats("operand", _values(array))

    def bad_stats(self, array: Any) -> _native.Stats | None:
        stats = _native.check_array("operand", _values(array)) if is_inexact(array) else None
        return stats if stats and stats.kinds else None

    def places_of(self, array: Any, kind: int) -> Any:
        return _TESTS[kind](_values(array))

    def at(self, array: Any, mask: Any) -> Any:
        return np.broadcast_to(_values(array), np.shape(mask))[mask]

    def where_finite(self, array: Any, mask: Any) -> Any:
        return mask & np.isfinite(_values(array))
