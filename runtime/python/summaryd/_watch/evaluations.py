"""Judges the calls that belong to no training step: those of evaluation, generation and inference.

Each such call is checked in a step of its own, so the masks of a thousand batches use up no room.
"""

from __future__ import annotations

import collections
import dataclasses
import time
from collections.abc import Callable
from typing import Any

from summaryd import _native
from summaryd._watch.checks import NAN, POS_INF, Check, Site
from summaryd._watch.step import Step

_MAX_WAITING = 64  # Of the calls that wait for a device, this many can still be replayed.
_HELD_SECONDS = 10
_MAX_REPLAYS = 20  # After this many, an output keeps the cause that it last had.


@dataclasses.dataclass
class Apart:
    step: Step
    number: int
    output: Check | None  # Of what the outermost module returned, if that may be bad.
    subject: Any  # What the backend needs for a replay, or None.


class Evaluations:
    """A bad value may go on to damage the step under way, as a teacher's or a rollout's does.

    That step's incident then tells of it. So in training, a report is held until the step ends.
    """

    def __init__(
        self,
        verdict_on: Callable[[Step], _native.Verdict],
        replay: Callable[[Step, Check, Any], object],
        report: Callable[[Step, int], object],
    ) -> None:
        self._verdict_on, self._replay, self._report = verdict_on, replay, report
        self._waiting: collections.deque[Apart] = collections.deque()
        self._held: dict[Site, tuple[Step, int]] = {}
        self._held_since, self._replays_left = 0.0, _MAX_REPLAYS
        self.may_recover = False  # It has had a bad call, so it must hear of the clean ones too.
        # By output, its kinds and whether its inputs were clean: the op that a replay has blamed.
        self._blamed: dict[tuple[Site, int, bool], list[tuple[Check, _native.Stats]]] = {}

    def add(self, call: Apart) -> None:
        self._waiting.append(call)
        if len(self._waiting) > _MAX_WAITING:
            self._waiting[-_MAX_WAITING].subject = None

    def catch_up(self, may_hold: bool, may_replay: bool) -> None:
        while self._waiting and self._waiting[0].step.receive():
            call = self._waiting.popleft()
            step, number = call.step, call.number
            if call.output in step.bad and call.output and call.subject and may_replay:
                self._find_op(step, call.output, call.subject)
            if step.bad and (cause := self._verdict_on(step).cause) is not None:
                self._held_since = self._held_since if self._held else time.monotonic()
                self._held.setdefault(cause.site, (step, number))
                self.may_recover = True
            elif step.bad or not self._held:
                if self._replays_left > 0 and not any(stats.nan for stats in step.bad.values()):
                    self._blamed.clear()  # The next bad call may have another cause.
                self._report(step, number)
        if self._held and (not may_hold or time.monotonic() > self._held_since + _HELD_SECONDS):
            self.release()

    def _find_op(self, step: Step, output: Check, subject: Any) -> None:
        if kinds := step.bad[output].kinds & (NAN | POS_INF):
            key = output.site, kinds, not any(given in step.bad for given in output.given)
            if key not in self._blamed:
                self._replays_left -= 1
                self._replay(step, output, subject)
                self._blamed[key] = [item for item in step.bad.items() if item[0].blamed]
            else:
                step.bad.update(self._blamed[key])

    def wait(self, seconds: float) -> None:
        if self._waiting:
            self._waiting[-1].step.wait(seconds)

    def release(self, is_told: bool = False, number: int | None = None) -> bool:
        """Returns whether it held any report. With `is_told`, it drops them.

        `number` is the step at which the job has just logged a bad value.
        """
        held, self._held = self._held, {}
        for step, own_number in () if is_told else held.values():
            self._report(step, own_number if number is None else number)
        return bool(held)
