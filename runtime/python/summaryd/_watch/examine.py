"""Decides whether a bad step is searched for its op, and puts the answer into the step.

There are three answers: an op made the value, or it came in with a tensor, or it was not seen.
"""

from __future__ import annotations

import contextlib
import linecache
import time
from collections.abc import Iterator
from typing import Any

from summaryd import _native
from summaryd._process import guard
from summaryd._watch.backend import EVIDENCE, Backend, NotSeen, Question
from summaryd._watch.checks import OUTSIDE_NAMES, STATE, Check, Phase, Replay, Sites, Subject
from summaryd._watch.origins import Origin
from summaryd._watch.step import Step

_LONGEST_SECONDS = 60
_TOO_LATE = "the device showed the value only after its step had ended."
_NO_ANSWER = "the device did not answer in time for a replay."
_MAY_ALWAYS_DIFFER = "something that it reads has changed, or a kernel is not deterministic"
_DEVICE_FAILED = (
    "after a device-side assert nothing more runs. To find the op, run the step with ops=True, or "
    "on the CPU."
)


class Deadline:
    def __init__(self) -> None:
        self._end = time.monotonic() + _LONGEST_SECONDS

    def check(self) -> None:
        if time.monotonic() > self._end:
            raise NotSeen(f"the replay took more than {_LONGEST_SECONDS} s")


@contextlib.contextmanager
def replaying() -> Iterator[None]:
    """On this thread, writers and taps do nothing meanwhile. They have seen the values already."""
    was_replaying = _native.is_replaying()
    try:
        _native.set_replaying(True)
        yield
    finally:
        _native.set_replaying(was_replaying)


class Examiner:
    def __init__(self, backend: Backend, sites: Sites, own_guard: guard.Guard) -> None:
        self._backend, self._sites, self._guard = backend, sites, own_guard
        self._has_seen_harmless_nan = False

    def examine(
        self,
        step: Step,
        verdict: _native.Verdict,
        is_scaled: bool,
        is_last_chance: bool = True,
        crashed: bool = False,
    ) -> None:
        """Looks for the op behind a new cause, once in a step. All results must have arrived."""
        backend, finder = self._backend, self._backend.finders[0]
        is_news = verdict.has_new_cause or (crashed and not verdict.damaged)
        is_harmless_nan = verdict.cause is not None and not (verdict.damaged or verdict.skipped)
        is_first_harmless_nan = is_harmless_nan and not self._has_seen_harmless_nan
        self._has_seen_harmless_nan |= is_harmless_nan
        step.is_troubled |= is_news or verdict.damaged or is_first_harmless_nan
        if is_news:
            backend.checker.count_exactly(step)
            if not step.evidence.weights:
                old_weights = self._guard.run(EVIDENCE, backend.snapshot.old_weights, step)
                step.evidence.weights = old_weights or {}

        if finder.is_live:  # It loses nothing by waiting for the loss, which may be the damage.
            is_due = is_last_chance and verdict.cause is not None and (is_news or is_harmless_nan)
        else:
            is_due = is_news
        if not is_due:
            return
        step.is_examined = is_news
        # If the loss or the state is bad too, ignore gradient overflows, which the scaler discards.
        gradients = [] if is_scaled and verdict.damaged else [(Subject.GRADIENT,)]
        cause = verdict.cause if verdict.has_new_cause or finder.is_live else None
        self._ask(
            step, Question(cause, verdict.damaged, crashed, [(Subject.LOSS,), *gradients, STATE])
        )

    def examine_apart(self, step: Step, cause: Check, subject: Any) -> None:
        """For the bad output of an evaluation, or a bad copy of a weight."""
        self._ask(step, Question(cause, False, False, [(cause.site.subject,)], subject))

    def origin_of(self, step: Step, subject: Any) -> Origin | None:
        with contextlib.suppress(NotSeen):
            return self._find(step, Question(None, False, False, [], subject))
        return None

    def _find(self, step: Step, question: Question) -> Origin | None:
        try:
            with replaying():
                return self._backend.finders[0].find(step, question)
        except Exception as error:  # A replay runs the job's code, which may raise anything.
            if guard.is_from_signal_handler(error):
                raise
            raise NotSeen(f"the replay raised {type(error).__name__}: {error}") from error

    def _ask(self, step: Step, question: Question) -> None:
        finder = self._backend.finders[0]
        try:
            origin = self._find(step, question)
        except NotSeen as not_seen:
            step.replay, step.note = not_seen.replay, _sentence(str(not_seen))
            return
        if not finder.is_live:
            step.replay = Replay.REPRODUCED if origin else Replay.NOT_REPRODUCED
        if origin is not None:
            self._answer(step, origin, question.cause)
        elif not finder.is_live:
            reasons = [*finder.reasons_to_stay_finite(step, question), _MAY_ALWAYS_DIFFER]
            step.note = f"the step stayed finite when it ran again. So {', or '.join(reasons)}."

    def _answer(self, step: Step, origin: Origin, cause: Check | None) -> None:
        place = origin.place
        is_input = origin.site is None or origin.site.subject is Subject.INPUT
        if (
            cause is not None
            and cause.evaluating
            and (origin.intended or (is_input and not place.op))
        ):
            return  # The model was handed the value, or it is a mask.
        if cause is not None and not place.op and origin.site is None:
            # If the value came from an unnamed input, keep the cause that the layer checks found.
            # A later cause gives way only to a finder that knows when the input was read.
            if cause.phase <= Phase.FORWARD or not place.order:
                cause.batch = place.batch
                return
        elif cause is not None and place.op and cause.site.subject in STATE:
            subjects = {check.site.subject for check in step.bad_checks()}
            is_only_damage = subjects.isdisjoint((Subject.LOSS, Subject.WEIGHT))
            if place.phase is Phase.UPDATE or is_only_damage:  # The op goes by the state's name.
                origin.site = origin.site or cause.site
        blame(step, self._sites, origin, cause)

    def give_up(self, step: Step, verdict: _native.Verdict, crashed: bool = False) -> None:
        """The device has failed, or has not answered in time."""
        if step.is_examined:
            return
        step.is_examined, step.note = True, _DEVICE_FAILED if step.lost else _NO_ANSWER
        if self._replays():
            step.replay = Replay.UNAVAILABLE
        if crashed and not verdict.damaged:
            with_nan = (check for check, stats in step.bad.copy().items() if stats.nan)
            if cause := verdict.cause or min(with_nan, key=step.order_of, default=None):
                cause.fatal = True

    def note_lateness(self, step: Step) -> None:
        """The step ends before its last results have arrived."""
        if self._replays() and not step.is_examined:
            step.replay, step.note = Replay.UNAVAILABLE, _TOO_LATE

    def _replays(self) -> bool:
        finder = self._backend.finders[0]
        return finder.needs_old_weights and not finder.is_live


def _sentence(reason: str) -> str:
    return f"{reason.rstrip('.')}."


def blame(step: Step, sites: Sites, origin: Origin, cause: Check | None) -> None:
    """Adds a check that names the origin as the step's cause.

    `cause` is what the other checks blamed. With none, the job has crashed on the value.
    """
    place, site = origin.place, origin.site
    phase = place.phase if place.op else Phase.INPUT
    subject = Subject.FLOW if phase is Phase.BACKWARD else Subject.INNER
    if not place.op and site is None:
        site = sites.get("target" if place.module is None else place.module, Subject.INPUT)
    elif phase is Phase.INPUT:
        subject = Subject.INPUT
    name = place.module or OUTSIDE_NAMES[Phase.LOSS if phase is Phase.BACKWARD else phase]
    position = cause.position if cause else 0
    check = Check(site or sites.get(name, subject), phase, origin.dtype, origin.shape, position)
    check.blamed, check.fatal = True, cause is None
    # An op with no order, or from an earlier step, goes before any tap that saw its value.
    check.order = max(place.order, step.first_order)
    if cause is not None:
        check.order = min(check.order, step.order_of(cause))
    check.op, check.facts, check.batch = place.op, origin.facts, place.batch
    check.op_inputs, check.stack = origin.inputs, place.stack
    check.is_data, check.sample = origin.is_data, origin.sample
    check.evaluating = cause is not None and cause.evaluating
    stats = origin.stats
    if place.op and cause is not None and site is cause.site and not cause.uncounted:
        # The op's own result may be a scratch tensor, which the name does not describe.
        check.dtype, check.shape, stats = cause.dtype, cause.shape, step.bad.get(cause, stats)
    if place.source is not None:
        check.source = f"{place.source[0][-500:]}:{place.source[1]}"
        check.code = linecache.getline(*place.source).strip()
    step.add(check, stats)
