"""`summaryd run --ops`: decides whether a non-finite value that an op made matters.

Such a value is a suspect, and each array that holds it is a carrier. A suspect is reported when it
reaches a result: a loss, the weights, a read by the script, or an op that fails. Not every read can
be seen, so a carrier that no op has used counts as a result when it ends, and so does a suspect
that ends without having been dropped. An op drops a suspect by making floats without it, as
`nanmean` does.
"""

from __future__ import annotations

import collections
import dataclasses
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from summaryd import _native
from summaryd._process import patches
from summaryd._process.guard import Guard
from summaryd._run.op_reports import Line, Reports, When, line_of
from summaryd._watch.checks import NEG_INF
from summaryd._watch.origins import Origin

# A NaN from these means that a row is masked throughout, however the mask was made.
_TAKES_A_MASK = re.compile("softmax|attention", re.IGNORECASE)
_DIVIDES = re.compile("div|reciprocal|rsqrt", re.IGNORECASE)
# To divide by the infinity of one of these gives the true limit, as in 1 / (1 + exp(x)).
_HAS_A_LIMIT = re.compile("div|reciprocal|rsqrt|exp|cosh|log", re.IGNORECASE)
_TESTS_VALUES = re.compile("^(is_?(nan|inf|finite)|ne|eq)$|non_finite_check", re.IGNORECASE)


class Work(NamedTuple):
    """What an op is a part of."""

    is_trained: bool = False  # It is differentiated, or it computes a gradient.
    is_backward: bool = False
    is_scaled: bool = False  # It works on a loss that a scaler has scaled, or on its gradients.


@dataclasses.dataclass(eq=False)
class _Suspect:
    origin: Origin
    cause: Origin  # The same, unless this is what an op has made of a seeming mask.
    when: When
    made_in: Work
    is_scaled: bool  # A loss scaler answers for it, so it matters only if an update takes it.
    is_dropped: bool = False
    carriers: int = 0

    @property
    def may_be_mask(self) -> bool:
        return self.origin.intended and not self.made_in.is_backward

    @property
    def is_overflow(self) -> bool:
        is_excused = self.is_scaled or self.made_in.is_backward or self.origin.intended
        return not (is_excused or self.origin.stats.nan or _HAS_A_LIMIT.search(self.cause.place.op))

    @property
    def is_constant(self) -> bool:
        """The script wrote the infinity itself, and an op took it into a single number."""
        return self.origin.intended and self.origin.stats.finite == 0


class _Carrier(weakref.ref[Any]):
    """A weak reference to a holder. Calling it gives the holder."""

    def __init__(self, holder: Any, on_end: Callable[[_Carrier], object]) -> None:
        self.key = id(holder)
        self.suspects: dict[Line, _Suspect] = {}
        self.is_used = False
        self.is_masked = False  # A mask's -Inf is still only a mask here.


class Bad(NamedTuple):
    """An op's result that is not finite."""

    holder: Any
    stats: _native.Stats
    origins: list[Origin]
    is_by_product: bool = False  # The script may well ignore it, as a layer norm's mean.


class Fates:
    """Any thread may call it. It knows an array by its holder, which dies with the values."""

    def __init__(self, reports: Reports) -> None:
        self._reports = reports
        self._forget()
        os.register_at_fork(after_in_child=self._forget)  # The parent reports what it has made.

    def _forget(self) -> None:
        self._carriers: dict[int, _Carrier] = {}
        self._ended: collections.deque[_Carrier] = collections.deque()
        self._seen: weakref.WeakSet[Origin] = weakref.WeakSet()
        self._lock = threading.RLock()

    def __bool__(self) -> bool:
        return bool(self._carriers)

    def end_with_process(self, guard: Guard, part: str) -> None:
        """Reports what is left, before the writers close and before a crash is reported."""

        def shutdown(original: Callable[[], None]) -> None:
            try:
                original()
            finally:
                guard.run(part, self._finish)

        def fail(original: Callable[..., None], *args: Any) -> None:
            guard.run(part, self._finish)
            original(*args)

        # Unlike an exit handler, this runs in a child of multiprocessing too.
        patches.wrap(threading, "_shutdown", shutdown)
        patches.wrap(_native, "fail", fail)

    def carries(self, holder: Any) -> bool:
        carrier = self._carriers.get(id(holder))
        return carrier is not None and carrier() is holder

    def origins_in(self, holder: Any) -> list[Origin]:
        with self._lock:
            return [suspect.cause for suspect in _suspects_in(self._carriers_of([holder]))]

    def follow(
        self,
        op: str,
        operands: Iterable[Any],
        results: Sequence[Bad],
        work: Work,
        makes_floats: bool,
        cleaned: Iterable[Any] = (),
    ) -> None:
        """Takes each op. `cleaned` are the operands that it has left with only finite values."""
        with self._lock:
            used = self._carriers_of(operands)
            given, passed = _suspects_in(used), set()
            for carrier in used:
                carrier.is_used = True
            masks = [x for x in given if x.origin.intended and not x.is_constant]
            for result in results:
                kinds = result.stats.kinds
                held = [x for x in given if x.origin in result.origins or _kinds_of(x) & kinds]
                for origin in (x for x in result.origins if x.facts and x not in self._seen):
                    self._seen.add(origin)
                    was_no_mask = masks and not (origin.intended or _TAKES_A_MASK.search(op))
                    cause = masks[-1].cause if was_no_mask else origin
                    held.append(_Suspect(origin, cause, self._reports.now(), work, work.is_scaled))
                if held:
                    has_other_cause = not all(origin.intended for origin in result.origins)
                    is_masked = has_other_cause or (kinds == NEG_INF and result.stats.finite > 0)
                    self._hold(result.holder, held, result.is_by_product, is_masked)
                passed.update(held)
            if _DIVIDES.search(op):  # An overflowed norm leaves zeros, which are finite and wrong.
                self._report(x for x in given if x.is_overflow and x not in passed)
            for suspect in given:
                suspect.is_dropped |= makes_floats and suspect not in passed
                # Every loss scaler, whoever wrote it, tests its gradients for an overflow.
                is_half = suspect.made_in.is_backward and suspect.origin.dtype == "float16"
                suspect.is_scaled |= is_half and bool(_TESTS_VALUES.search(op))
            for holder in filter(self.carries, cleaned):
                self._end(self._carriers[id(holder)])

    def share(self, holders: Sequence[Any]) -> None:
        """For a collective, after which any of its arrays may hold the values of any other."""
        with self._lock:
            if carriers := self._carriers_of(holders):
                suspects, is_masked = _suspects_in(carriers), all(x.is_masked for x in carriers)
                for holder in holders:
                    self._hold(holder, suspects, True, is_masked)

    def _hold(self, holder: Any, suspects: list[_Suspect], is_used: bool, is_masked: bool) -> None:
        if not self.carries(holder):
            self._carriers[id(holder)] = _Carrier(holder, self._ended.append)
        carrier = self._carriers[id(holder)]
        carrier.is_used, carrier.is_masked = is_used, is_masked
        for suspect in suspects:
            line = line_of(suspect.origin)
            if line not in carrier.suspects:
                carrier.suspects[line] = suspect
                suspect.carriers += 1
            elif carrier.suspects[line] is not suspect:  # An earlier one stands for it from here.
                suspect.is_dropped = True

    def _carriers_of(self, holders: Iterable[Any]) -> list[_Carrier]:
        while self._ended:
            self._end(self._ended.popleft())
        return [self._carriers[id(holder)] for holder in holders if self.carries(holder)]

    def _end(self, carrier: _Carrier) -> None:
        if self._carriers.get(carrier.key) is carrier:
            del self._carriers[carrier.key]
        if not carrier.is_used:
            self._report(_telling(carrier))
        suspects, carrier.suspects = carrier.suspects.values(), {}
        for suspect in suspects:
            suspect.carriers -= 1
        self._report(
            x for x in suspects if not (x.carriers or x.is_dropped or x.is_scaled or x.may_be_mask)
        )

    def read(self, holder: Any, is_bad: bool) -> None:
        """The script takes values out of the framework. They may be the holder's finite part."""
        with self._lock:
            for carrier in self._carriers_of([holder]):
                carrier.is_used = True
                if is_bad:
                    self._report(_telling(carrier))
                for suspect in carrier.suspects.values():
                    suspect.is_dropped = True

    def overwrite(self, holder: Any) -> None:
        """The script has replaced the values outside the framework, which drops them."""
        with self._lock:
            self.read(holder, is_bad=False)
            for carrier in self._carriers_of([holder]):
                self._end(carrier)

    def train_on(self, loss: Any) -> None:
        with self._lock:
            suspects = _suspects_in(self._carriers_of([loss]))
            causes = [x for x in suspects if not x.may_be_mask]
            self._report((x for x in causes or suspects if not x.is_scaled), is_damage=True)

    def update(self, holders: Iterable[Any]) -> None:
        """Takes weights, and other state that lasts from step to step."""
        with self._lock:
            for carrier in self._carriers_of(holders):
                self._report(_telling(carrier, even_scaled=True), is_damage=True)

    def _finish(self) -> None:
        with self._lock:
            self._carriers_of([])
            for carrier in list(self._carriers.values()):
                self._end(carrier)
            self._reports.catch_up(is_last=True)

    def _report(self, suspects: Iterable[_Suspect], is_damage: bool = False) -> None:
        for suspect in sorted(suspects, key=lambda x: x.origin.serial):
            may_be_damage = is_damage or suspect.made_in.is_trained
            self._reports.report(suspect.cause, suspect.when, may_be_damage)


def _kinds_of(suspect: _Suspect) -> int:
    return NEG_INF if suspect.origin.intended else suspect.origin.stats.kinds


def _suspects_in(carriers: Iterable[_Carrier]) -> list[_Suspect]:
    return list(dict.fromkeys(x for carrier in carriers for x in carrier.suspects.values()))


def _telling(carrier: _Carrier, even_scaled: bool = False) -> list[_Suspect]:
    """The suspects to report if the carrier is a result."""
    return [
        suspect
        for suspect in carrier.suspects.values()
        if (even_scaled or not suspect.is_scaled)
        and not (suspect.may_be_mask and (carrier.is_masked or suspect.is_constant))
    ]
