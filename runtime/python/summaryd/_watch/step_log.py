"""All that was seen of one training step, until it is judged."""

from __future__ import annotations

import bisect
import collections
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from summaryd import _native
from summaryd._watch.checks import Check, Phase, Replay, Subject
from summaryd._watch.evidence import Evidence, IsClean
from summaryd._writer.deferred import Copy, Lost
from summaryd._writer.port import Counted

# Traced code cannot ask for an order, so each step reserves this many for its traced checks.
ORDERS_PER_STEP = 1 << 20
# These keep a loop that never ends its step from growing without bound.
_MAX_EVALUATION_CHECKS = 200
_MAX_FORWARD_CHECKS = 4000
_MAX_CHECKS = 20_000


class StepLog:
    """Results may still be on a device, so the log is itself a copy that a writer can wait for."""

    def __init__(self) -> None:
        self.trace = _native.Trace()
        self.bad: dict[Check, _native.Stats] = {}
        self.evidence = Evidence()
        self.count = 0  # Of the checks so far.
        self.first_order = _native.next_order(ORDERS_PER_STEP)  # Of the traced checks.
        self.last_order = 0
        self.scale: float | None = None  # A loss scaler's, after the step.
        self.updated = True
        self.dropped = [0, 0]  # The updates that the watch dropped for damage, and for spikes.
        # For each optimizer, its loss and its gradients' norm. NaN for one that is not known.
        self.sizes: list[tuple[float, float]] = []
        self.lost = ""  # Why some results will never arrive.
        self.replay, self.note = Replay.NONE, ""
        # The histograms to log, by "weight" or "gradient" and then by name.
        self.histograms: dict[str, dict[str, Counted]] = collections.defaultdict(dict)
        self._copies: collections.deque[tuple[Copy, Callable[[Any], object]]] = collections.deque()

    def add(self, check: Check, stats: _native.Stats) -> None:
        """Notes the result of a check, good or bad."""
        limit = _MAX_FORWARD_CHECKS if check.phase <= Phase.FORWARD else _MAX_CHECKS
        if not stats.kinds:
            self.trace.note_finite(check.site.number, stats.magnitude)
        elif check.blamed or len(self.bad) < (
            _MAX_EVALUATION_CHECKS if check.evaluating else limit
        ):
            self.bad[check] = stats

    def add_min_max(self, group: CheckGroup, values: list[float]) -> None:
        """`values` has each tensor's maximum, then each negated minimum, then each NaN flag."""
        for index, stats in self.trace.note_min_max(group.sites, group.sizes, values):
            group.checks[index].uncounted = stats.size != 1
            self.add(group.checks[index], stats)

    def expect(self, copy: Copy, receive: Callable[[Any], object]) -> None:
        """Has `receive` called with the copy's result before the step is judged."""
        self._copies.append((copy, receive))

    def receive(self) -> bool:
        """Takes the results that have arrived, in order. Returns whether those are all."""
        while self._copies and self._copies[0][0].ready():
            copy, receive = self._copies.popleft()
            try:
                receive(copy.result())
            except Lost as lost:
                self.lost = str(lost)
        return not self._copies

    def ready(self) -> bool:
        return all(copy.ready() for copy, _ in tuple(self._copies))

    def wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        return all(copy.wait(deadline - time.monotonic()) for copy, _ in tuple(self._copies))

    def give_up(self) -> None:
        for copy, _ in self._copies:
            copy.give_up()

    def result(self) -> StepLog:
        self.receive()
        return self

    def known_through(self) -> float:
        """The results of all checks before this order have arrived."""
        return math.inf

    def verdicts(self) -> IsClean:
        """For the evidence: tells whether all was finite between two orders, or None if unknown."""
        known, orders = self.known_through(), sorted(map(self.order_of, self.bad))

        def is_clean(start: float, end: float) -> bool | None:
            if bisect.bisect_left(orders, start) != bisect.bisect_left(orders, end):
                return False
            return True if end <= known else None

        return is_clean

    def order_of(self, check: Check) -> int:
        return check.order or self.first_order + check.position % ORDERS_PER_STEP

    def fill_trace(self, watcher: _native.Watcher) -> list[Check]:
        """Gives C++ the bad checks that have arrived. Returns them in execution order."""
        self.result().trace.forget_checks()
        if not self.bad:
            return []
        # A value between two modules matters only if a module that took it gave a bad output.
        taken = {given for check in self.bad for given in check.given}
        checks = [
            c
            for c in self.bad
            if c.site.subject is not Subject.INNER or c.op or c.blamed or c in taken
        ]
        checks.sort(key=lambda c: (c.is_last, self.order_of(c), not c.blamed, c.position))
        # A loss that was handed over late was computed before the backward pass.
        later = next(
            (
                i
                for i, c in enumerate(checks)
                if not c.at_start and (c.phase > Phase.LOSS or c.is_last)
            ),
            len(checks),
        )
        latest = self.order_of(checks[later]) if later < len(checks) else math.inf
        checks[later:] = sorted(checks[later:], key=lambda check: not check.is_late)
        order = 0
        for check in checks:
            order = max(
                order, int(min(self.order_of(check), latest if check.is_late else math.inf))
            )
            given = check.given_kinds
            for other in check.given:
                given |= self.bad[other].kinds if other in self.bad else 0
            watcher.add_check(self.trace, check, self.bad[check], order=order, given=given)
        return checks


class CheckGroup:
    """Checks whose results arrive together, from a device or from traced code."""

    def __init__(self, checks: Sequence[Check]) -> None:
        self.checks = checks
        self.sites = [check.site.number for check in checks]
        self.sizes = [math.prod(size or 0 for size in check.shape) for check in checks]
