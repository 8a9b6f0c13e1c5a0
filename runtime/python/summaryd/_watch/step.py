"""All that is known of one training step. It is thrown away when the step has been judged."""

from __future__ import annotations

import bisect
import collections
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from summaryd import _native
from summaryd._watch.checks import Check, Phase, Replay, Site
from summaryd._watch.evidence import Evidence, IsClean
from summaryd._writer.deferred import Copy, Lost
from summaryd._writer.port import Counted

_max_bad_checks = functools.cache(_native.max_bad_checks)


class Step:
    """A backend may add fields in a subclass. Any thread may call `add`.

    Results may still be on a device, so a step is itself a copy that a writer can wait for.
    """

    def __init__(self) -> None:
        # What the checks have seen. C++ reads `bad` and `first_order` by name.
        self.trace = _native.Trace()
        self.bad: dict[Check, _native.Stats] = {}
        self.count = 0  # Of the checks so far.
        self.first_order = _native.next_order(_native.ORDERS_PER_STEP)  # Of the traced checks.
        self.last_order = 0
        self.scale: float | None = None  # A loss scaler's, after the step.
        # For each optimizer, its loss and its gradients' norm. NaN for one that is not known.
        self.sizes: list[tuple[float, float]] = []
        self.learning_rates: list[float] = []  # By optimizer. Empty if they are not known.
        self.data_seconds: float | None = None  # How long it waited for data, if that is known.
        # The histograms to log, by "weight" or "gradient" and then by name.
        self.histograms: dict[str, dict[str, Counted]] = collections.defaultdict(dict)
        self.evidence = Evidence()
        self.lost = ""  # Why some results will never arrive.
        self._copies: collections.deque[tuple[Copy, Callable[[Any], object]]] = collections.deque()

        # How far the step has come.
        self.forward_ends: list[int] = []  # The order at which each outermost call returned.
        self.updated_at = 0  # The order at which its last update ended, if the watch saw that.
        self.updates = True  # False for an evaluation, and while gradients only accumulate.
        self.is_vetted = False  # Its results had all arrived before its last update.
        self.is_risky = False  # Its update may have done damage that no earlier check foretold.
        self.has_agreed = False  # The ranks have been asked about it.

        # What has been made of it.
        self.is_examined = False
        self.is_troubled = False  # It has damage, or something else whose batch must be saved.
        self.replay, self.note = Replay.NONE, ""
        self.dropped = [0, 0]  # The updates that the watch dropped for damage, and for spikes.

    def add(self, check: Check, stats: _native.Stats) -> None:
        """Notes the result of a check, good or bad."""
        if not stats.kinds:
            self.trace.note_finite(check.site.number, stats.magnitude)
        elif check.blamed or len(self.bad) < _max_bad_checks(check.phase, check.evaluating):
            self.bad[check] = stats

    def check_array(self, site: Site, phase: Phase, array: Any, **more: Any) -> Check:
        """Checks an array now, and returns the check. `more` are fields of the check."""
        self.count += 1
        dtype = getattr(array.dtype, "name", None) or str(array.dtype).removeprefix("torch.")
        order = _native.next_order()
        check = Check(site, phase, dtype, tuple(array.shape), self.count, order, **more)
        self.add(check, _native.check_array(site.name, array))
        return check

    def add_min_max(self, group: CheckGroup, values: list[float]) -> None:
        """`values` has each tensor's maximum, then each negated minimum, then each NaN flag."""
        for index, stats in self.trace.note_min_max(group.sites, group.sizes, values):
            group.checks[index].uncounted = stats.size != 1
            self.add(group.checks[index], stats)

    def bad_checks(self) -> list[Check]:
        """A list that no other thread changes."""
        return list(self.bad)

    def let_go(self) -> None:
        """Drops the job's tensors, except for the evidence of a bad value."""
        if not self.bad:
            self.evidence = Evidence()

    def expect(self, copy: Copy, receive: Callable[[Any], object]) -> None:
        """Has `receive` called with the copy's result before the step is judged."""
        self._copies.append((copy, receive))

    def send(self) -> None:
        """Starts to copy the results that a device holds."""

    def receive(self) -> bool:
        """Takes the results that have arrived, in order. Returns whether those are all."""
        while self._copies:
            try:
                copy, receive = self._copies.popleft()
            except IndexError:  # Another thread has taken the last one.
                break
            if not copy.ready():
                self._copies.appendleft((copy, receive))
                return False
            try:
                receive(copy.result())
            except Lost as lost:
                self.lost = str(lost)
        return True

    def ready(self) -> bool:
        return all(copy.ready() for copy, _ in tuple(self._copies))

    def wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        return all(copy.wait(deadline - time.monotonic()) for copy, _ in tuple(self._copies))

    def give_up(self) -> None:
        for copy, _ in tuple(self._copies):
            copy.give_up()

    def result(self) -> Step:
        self.receive()
        return self

    def known_through(self) -> float:
        """The results of all checks before this order have arrived."""
        return math.inf

    def cleanness(self) -> IsClean:
        """For the evidence: tells whether all was finite between two orders, or None if unknown."""
        known, orders = self.known_through(), sorted(map(self.order_of, self.bad_checks()))

        def is_clean(start: float, end: float) -> bool | None:
            if bisect.bisect_left(orders, start) != bisect.bisect_left(orders, end):
                return False
            return True if end <= known else None

        return is_clean

    def order_of(self, check: Check) -> int:
        return check.order or traced_order(self.first_order, check.position)


def traced_order(first_order: int, position: int) -> int:
    """Traced code cannot ask for an order, so it takes one of those that its step has reserved."""
    return first_order + position % _native.ORDERS_PER_STEP


class CheckGroup:
    """Checks whose results arrive together, from a device or from traced code."""

    def __init__(self, checks: Sequence[Check]) -> None:
        self.checks = checks
        self.sites = [check.site.number for check in checks]
        self.sizes = [math.prod(size or 0 for size in check.shape) for check in checks]
