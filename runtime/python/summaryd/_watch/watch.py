"""The watch. A step reads from top to bottom: `begin`, `before_update`, `after_update`, `end`.

A backend's hooks add checks to `step` at any time. A trainer, or the user, says when a step ends.
Where a framework runs a whole step in one call, only `end` is called, and it undoes a bad update.
"""

from __future__ import annotations

import collections
import contextlib
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from summaryd import _native
from summaryd._process import endings, weak
from summaryd._process.errors import NonFiniteError, Stopped
from summaryd._process.guard import EVERYTHING, Guard, guarded
from summaryd._watch import variables
from summaryd._watch.backend import FINDING, HISTOGRAMS, RANKS, STOPPING, Backend, Trouble, Update
from summaryd._watch.checks import Check, Sites
from summaryd._watch.evaluations import Apart, Evaluations
from summaryd._watch.examine import Examiner
from summaryd._watch.options import Options
from summaryd._watch.origins import Origin
from summaryd._watch.reports import Reporter
from summaryd._watch.step import Step
from summaryd._writer import deferred, port
from summaryd._writer.writer import writers

# Under "alert", the longest wait for a device before an update. After it there is no replay.
_REPLAY_WAIT_SECONDS = 60
_STEPS_TO_FIND_COUNTER = 3
# The errors with which a job may crash on a NaN, as BCELoss and torch.distributions do.
_CRASHES = (RuntimeError, ValueError, AssertionError, FloatingPointError)
# The watches whose models the job has dropped. The collector may notice that in the middle of any
# code, so they are closed later.
dropped: collections.deque[Watch] = collections.deque()
_by_model: weak.WeakMap[weakref.ref[Watch]] = weak.WeakMap()


def watch_of(model: Any) -> Watch | None:
    watch = _by_model[model]() if model in _by_model else None
    return watch if watch is not None and watch.is_open else None


def open_watches() -> list[Watch]:
    every = [watch for writer in list(writers.values()) for watch in port.Port(writer).watches]
    return [watch for watch in every if isinstance(watch, Watch)]


def close_dropped() -> None:
    with contextlib.suppress(IndexError):
        while True:
            dropped.popleft().close()


class Watch:
    """Any thread may call it. It holds the job's models weakly, and so must its backend."""

    _any_has_stepped = False  # A later model is one of a sweep, whose loop counts no steps.

    def __init__(
        self, models: Iterable[Any], options: Options, make_backend: Callable[[Watch], Backend]
    ) -> None:
        """`make_backend` hooks the framework, and puts in `undo` whatever removes its hooks.

        It may set `step`, with checks of the model as it is before the first step.
        """
        close_dropped()
        self._models = [weakref.ref(model) for model in models]
        # A second watch on a model replaces the first, as when a notebook runs a cell again.
        for other in filter(None, map(watch_of, self.models)):
            other.close()
        self.options = options
        self.port = port.Port(port.given_or_newest(options.writer))
        self.guard = Guard(self._tell_of_failure)
        self.watcher = _native.Watcher()
        self.sites = Sites(self.watcher)
        self.numbers = _native.StepNumbers()
        self.undo = contextlib.ExitStack()
        self.step: Any = Step()
        self.skipped = 0  # How many updates it has dropped.
        self.is_scaled = False  # A loss scaler discards the updates whose gradients are not finite.
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._lives: list[list[weakref.ref[Any]]] = []
        self._unraised = ""  # A cause that came too late to be raised in its own step.
        self.has_bad_state = False
        # The step of what the job has last logged, and the same until the numbers have followed it.
        self._logged: int | None = None
        self._unfollowed: int | None = None
        # For each of the first steps, how far the job's counters were ahead of `numbers`.
        self._counter_leads: list[set[tuple[str, int]]] = []
        self.evaluations = Evaluations(self.verdict_on, self._examine_apart, self._report_apart)
        self._use(Backend())
        for model in self.models:
            _by_model[model] = weakref.ref(self)
        self.is_open, self.stepped_at = True, _native.next_order()
        self.port.watches.append(self)
        _native.open_watch(self.port.writer)
        try:
            self._open(make_backend)
        except BaseException:
            self.step = Step()
            self.close()
            raise
        if not self.guard.is_on(EVERYTHING):
            self._remove_hooks()

    @guarded(EVERYTHING)
    def _open(self, make_backend: Callable[[Watch], Backend]) -> None:
        self._use(make_backend(self))
        at_start = self.step
        self.begin(at_start if at_start.count or at_start.bad else None)
        self.step.first_order = _native.next_order(_native.ORDERS_PER_STEP)

    def _use(self, backend: Backend) -> None:
        self.backend = backend
        self._examiner = Examiner(backend, self.sites, self.guard)
        self._reporter = Reporter(self.port, self.watcher, self.guard, backend, self.options)
        # Whether a step's results are needed before its update.
        self.waits = self.options.stops_updates or backend.finders[0].needs_old_weights

    # A step.

    def begin(self, step: Step | None = None) -> None:
        self.step = step = step or self.backend.checker.new_step()
        for finder in self.backend.finders:
            if self.guard.run(FINDING, finder.begin, step):
                break
        self.backend.checker.begin(step)

    @guarded(EVERYTHING)
    def check_inputs(self, batch: Any) -> None:
        if self.is_open:
            self.backend.checker.check_inputs(self.step, batch)

    @guarded(EVERYTHING)
    def check_losses(self, losses: Any) -> None:
        if self.is_open:
            self.backend.checker.check_losses(self.step, losses)

    @guarded(EVERYTHING)
    def examine_now(self) -> None:
        """For a job with no optimizer, whose next op may write to the weights."""
        with self._lock:
            if self.is_open and self.waits:
                self._wait_and_examine(self.step, is_last_chance=False)

    def before_update(self, update: Update) -> None:
        """Runs between the backward pass and the update, while the weights are the old ones."""
        with self._lock:
            if not self.is_open:
                return
            step = self.step
            trouble = self._look_before_update(step, update) or Trouble()
            if not self.options.stops_updates:
                return
            trouble = self._agree(step, trouble)
            if trouble.damaged and self.options.on_nonfinite == "raise":
                self._finish(step, trouble)
            elif trouble.damaged or trouble.spikes:
                self._drop(step, update, for_spike=not trouble.damaged)

    @guarded(EVERYTHING)
    def _look_before_update(self, step: Step, update: Update) -> Trouble:
        self.backend.checker.check_gradients(step, update)
        if self.waits:
            step.is_vetted = self._wait_and_examine(step, self.options.stops_damage)
            self._catch_up()
        sizes = step.sizes[update.slot : update.slot + 1]
        spikes = bool(sizes) and self.watcher.is_spike(update.slot, *sizes[0])
        step.is_troubled |= spikes
        if not self.options.stops_updates:
            return Trouble()
        return self._trouble_of(step)._replace(spikes=spikes and self.options.skip_spikes)

    @guarded(STOPPING)
    def _drop(self, step: Step, update: Update, for_spike: bool) -> None:
        self.backend.snapshot.drop(step, update)
        self._count_skip(step, for_spike)

    def answer_peers(self) -> None:
        """For an update that the backend has failed to describe. Other ranks may be waiting."""
        if self.is_open and self.options.stops_updates:
            self._agree(self.step, Trouble())

    def after_update(self) -> None:
        self.step.updated_at = _native.next_order()

    def end(self, losses: Any = None) -> None:
        """May raise `NonFiniteError`. The caller then asks `port.raise_stop()`, when it can."""
        with self._lock:
            if not self.is_open:
                return
            step = self.step
            trouble = self._look_at_end(step, losses) or Trouble()
            must_agree = self.options.on_nonfinite == "raise" and not step.has_agreed
            self._finish(step, self._agree(step, trouble) if must_agree else Trouble())
        if dropped:
            close_dropped()

    @guarded(EVERYTHING)
    def _look_at_end(self, step: Step, losses: Any) -> Trouble:
        checker = self.backend.checker
        if losses is not None:
            checker.check_losses(step, losses)
        checker.check_state(step)
        step.send()
        if self.waits and (step.is_risky or step.is_troubled or not step.is_vetted):
            self._wait_and_examine(step)
        elif step.receive():
            self._examine(step)
        else:
            self._examiner.note_lateness(step)
        return self._trouble_of(step) if self.options.stops_damage else Trouble()

    def _finish(self, step: Step, agreed: Trouble) -> None:
        """Has the step judged, begins the next, and raises if it was asked to."""
        number = self.numbers.next
        cause = self._judge_and_begin(step)
        if cause is None or self.options.on_nonfinite != "raise":
            return
        unraised, self._unraised = self._unraised, ""
        cause = unraised or cause
        if step.has_agreed and not agreed.damaged:
            self._unraised = cause  # To raise alone would leave the other ranks in a collective.
        elif agreed.other_rank is not None:
            self.raise_nonfinite(
                f"a tensor on rank {agreed.other_rank} is not finite at step {number}"
            )
        elif agreed.damaged or cause:
            self.raise_nonfinite(cause)

    @guarded(EVERYTHING)
    def _judge_and_begin(self, step: Step) -> str:
        """Returns the cause of the step's damage, if it did any and its results have arrived."""
        checker, options = self.backend.checker, self.options
        checker.read_scale(step)
        # The evidence is saved when the step is judged, so that must precede the next batch.
        if step.is_troubled and self.waits and self._wait(step) and step.is_examined:
            checker.count_exactly(step)
        is_damaged = options.stops_damage and step.receive() and self.is_damaged(step)
        has_undone = is_damaged and self.guard.run(STOPPING, self.backend.snapshot.put_back, step)
        if has_undone and options.on_nonfinite == "skip":
            self._count_skip(step, for_spike=False)
        is_due_to_log = self.is_due_to_log()
        if is_due_to_log:
            self.guard.run(HISTOGRAMS, checker.count_histograms, step)
        step.send()

        self.has_bad_state = is_told = self.is_damaged(step)
        self.evaluations.catch_up(may_hold=True, may_replay=False)
        self.evaluations.release(is_told)
        number, ended = self.numbers.end(), time.time()
        if not Watch._any_has_stepped:
            Watch._any_has_stepped = True
        step.last_order = step.last_order or _native.next_order()
        self.begin()
        self.stepped_at = _native.next_order()
        may_skip = options.on_nonfinite == "skip" or options.skip_spikes
        if any(step.dropped) or (may_skip and is_due_to_log):
            self._reporter.log_skips(self.skipped, number)
        if options.stops_damage and step.receive():
            return self._reporter.judge(step, number, ended)
        self.port.defer((), step, lambda _: self._judge_on_arrival(step, number, ended))
        return ""

    @guarded(EVERYTHING)
    def _judge_on_arrival(self, step: Step, number: int, ended: float) -> None:
        cause = self._reporter.judge(step, number, ended)
        if self.options.on_nonfinite == "raise":
            self._unraised = self._unraised or cause

    # What belongs to no step.

    @property
    def has_trained(self) -> bool:
        return bool(self.numbers.count) or self.backend.checker.is_training(self.step)

    @guarded(EVERYTHING)
    def end_evaluation(self, step: Step, output: Check | None, subject: Any) -> None:
        """`step` has the checks of one call with no gradient, some of which may be bad."""
        self._take_logged_step()
        number = self.numbers.next if self._logged is None else self._logged
        step.send()
        with self._lock:
            self.evaluations.add(Apart(step, number, output, subject))
            self._catch_up()

    def _catch_up(self) -> None:
        self.evaluations.catch_up(self.has_trained, may_replay=not self.has_bad_state)

    def report_write(self, step: Step, cause: Check, subject: Any, number: int) -> None:
        """For a write that has spoiled a weight or its copy, perhaps after the end of a step."""
        with self._lock:
            if not self.has_bad_state:
                if subject is not None:
                    self._examine_apart(step, cause, subject)
                self._report_apart(step, number)

    def origin_of(self, subject: Any) -> Origin | None:
        """Replays what the backend has kept of one bad tensor, and reports nothing."""
        with self._lock:
            self._number_first_step()  # The job may be about to leave its loop.
            return None if self.has_bad_state else self._examiner.origin_of(self.step, subject)

    @guarded(FINDING)
    def _examine_apart(self, step: Step, cause: Check, subject: Any) -> None:
        self._examiner.examine_apart(step, cause, subject)

    def _report_apart(self, step: Step, number: int) -> None:
        self._reporter.judge_apart(step, number)

    def _release_evaluations(self, seconds: float) -> bool:
        self.evaluations.wait(seconds)
        self.evaluations.catch_up(may_hold=True, may_replay=not self.has_bad_state)
        return self.evaluations.release()

    # Helpers for the methods above.

    def _wait(self, step: Step) -> bool:
        """Returns whether all results have arrived. An update must not be let through unchecked."""
        step.send()
        if not step.receive():
            deferred.wait_for(
                step, math.inf if self.options.stops_updates else _REPLAY_WAIT_SECONDS
            )
        self.port.catch_up()
        return step.receive() and not step.lost

    def _wait_and_examine(self, step: Step, is_last_chance: bool = True) -> bool:
        if has_arrived := self._wait(step):
            self._examine(step, is_last_chance)
        else:
            self._examiner.give_up(step, self.verdict_on(step))
        return has_arrived

    @guarded(FINDING)
    def _examine(self, step: Step, is_last_chance: bool = True, crashed: bool = False) -> None:
        if (step.bad or crashed) and not step.is_examined:
            verdict = self.verdict_on(step)
            if verdict.damaged:
                self._number_first_step()
            self._examiner.examine(step, verdict, self.is_scaled, is_last_chance, crashed)

    def verdict_on(self, step: Step) -> _native.Verdict:
        """What the step has done so far, by the results that have arrived."""
        step.receive()
        return self.watcher.verdict_on(step, scaled=self.is_scaled)

    def is_damaged(self, step: Step) -> bool:
        return bool(step.bad) and self.verdict_on(step).damaged

    def _trouble_of(self, step: Step) -> Trouble:
        verdict = self.verdict_on(step)
        damaged = self.options.stops_damage and (verdict.damaged or bool(self._unraised))
        return Trouble(damaged, is_own=not (verdict.cause and verdict.cause.exchanged))

    def _agree(self, step: Step, own: Trouble) -> Trouble:
        """A rank goes on answering after its checks have failed, or the others would hang."""
        if RANKS in self.guard.off:
            return own
        agreed = self.guard.attempt(RANKS, self.backend.peers.ask, own)
        step.has_agreed = agreed is not None
        return agreed or own

    def _count_skip(self, step: Step, for_spike: bool) -> None:
        self.skipped += 1
        step.dropped[for_spike] += 1

    def raise_nonfinite(self, cause: str) -> None:
        self.port.writer.flush(10)  # The incident is recorded first.
        raise NonFiniteError(cause)

    def is_due_to_log(self) -> bool:
        return self.options.log_every > 0 and self.numbers.count % self.options.log_every == 0

    def use_scaler(self, on: bool = True) -> None:
        if on != self.is_scaled:
            self.is_scaled = on
            _native.watch_scaler(self.port.writer, on)

    @property
    def next_step(self) -> int:
        return self.numbers.next

    @guarded(EVERYTHING)
    def follow_writer(self, steps_back: int) -> None:
        """What the job has logged since the last call belongs to the step `steps_back` ago."""
        self._take_logged_step()
        logged, self._unfollowed = self._unfollowed, None
        if not self.numbers.is_set and logged is not None:
            self.numbers.follow(logged, steps_back)
        if self.numbers.count < _STEPS_TO_FIND_COUNTER and self.options.by_flags:
            self._follow_counter()

    def _follow_counter(self) -> None:
        """A job that has resumed may log rarely or never, but counts its steps in a variable.

        The variable must lead our count by the same number at two steps. A lead of 1 is ignored,
        since that job only counts from 1.
        """
        count, leads = self.numbers.count, self._counter_leads
        if len(leads) == count == self.numbers.next and not self.numbers.is_set:
            leads.append({(name, x - count) for name, x in variables.step_counters()})
            steady = leads[-1] & leads[-2] if count else ()
            self.numbers.shift(max((lead for _, lead in steady if lead > 1), default=0))

    def _number_first_step(self) -> None:
        """Numbers a bad first step by the loop's counter, since `_follow_counter` needs two."""
        numbers = self.numbers
        if self.options.by_flags and not (numbers.is_set or Watch._any_has_stepped or numbers.next):
            # A job that has not resumed may count from 1, and may count its micro-batches.
            fresh = max(1, len(self.step.forward_ends))
            resumed = [number for number in variables.loop_counters() if number > fresh]
            numbers.shift(resumed[0] if len(resumed) == 1 else 0)  # Of two, either may be right.

    def _take_logged_step(self) -> None:
        if (logged := self.port.take_logged_step()) is not None:
            self._logged = self._unfollowed = logged

    @guarded(EVERYTHING)
    def before_flush(self, seconds: float | None) -> None:
        """The writer calls this before it flushes, which may be in the middle of a step."""
        self.watcher.report_skips(self.port.writer)
        with self._lock:
            self._release_evaluations(deferred.PATIENCE_SECONDS if seconds is None else seconds)
        if self.is_scaled:
            step = self.step
            step.send()
            step.wait(deferred.PATIENCE_SECONDS if seconds is None else seconds)
            if self.verdict_on(step).skipped:  # The values that wait for this step are harmless.
                _native.excuse_held(self.port.writer)

    @guarded(EVERYTHING)
    def tell_early(self, logged_step: int, loss: float | None) -> bool | None:
        """The job has logged a bad value, and may be killed before the step ends.

        Returns True if the watch has reported the cause, False if it has seen nothing that could be
        the cause, and None if it cannot tell until the step ends.
        """
        if self.port.writer._awaits_device or not self._lock.acquire(blocking=False):
            return None
        try:
            step, checker = self.step, self.backend.checker
            if checker.cannot_explain(step, loss):
                return self.evaluations.release(number=logged_step)
            with checker.as_it_stands(step, loss) as can_judge:
                if not (can_judge and self._wait(step) and self.is_damaged(step)):
                    return (can_judge and self.evaluations.release(number=logged_step)) or None
                self._examine(step)
                number = logged_step if self.numbers.is_set else self.numbers.next
                return self._reporter.judge_early(step, number, self.is_scaled) or None
        finally:
            self._lock.release()

    # The end of the watch.

    @property
    def models(self) -> list[Any]:
        return [model for reference in self._models if (model := reference()) is not None]

    def ends_with(self, objects: Iterable[Any], parts: Iterable[Any] = ()) -> None:
        """Ends the watch once the job has dropped all `objects`, and one of `parts` if given."""

        def note_death(_: weakref.ref[Any]) -> None:
            is_in_use = any(x() is not None for x in wholes) or (
                pieces and all(x() is not None for x in pieces)
            )
            if not is_in_use and self.is_open and self not in dropped:
                self.step.let_go()
                dropped.append(self)

        callback = weak.callback(note_death)
        wholes, pieces = ([weakref.ref(x, callback) for x in one] for one in (objects, parts))
        self._lives += wholes, pieces

    def _tell_of_failure(self, part: str, why: str) -> None:
        _native.report_unchecked(self.port.writer, part, why, self.numbers.next)
        if part in (EVERYTHING, FINDING):
            self.guard.attempt(part, self.step.let_go)

    def raise_late_error(self) -> None:
        """For a watch that has closed, and so has no next step in which to raise."""
        if self._unraised:
            self.raise_nonfinite(self._unraised)

    def close(self) -> None:
        """Reports what it has seen since the last step, and removes every hook."""
        is_forked = self._pid != os.getpid()  # The parent reports the step, and may hold the lock.
        with contextlib.nullcontext() if is_forked else self._lock:
            if not self.is_open:
                return
            self.is_open = False
            self.port.watches.remove(self)
            self._lives.clear()
            step = self.step
            try:
                if not is_forked:
                    self._look_at_unfinished(step)
                    self.guard.attempt(EVERYTHING, self.port.defer, (), step, self._report_last)
            finally:
                self._remove_hooks()
                self.guard.attempt(EVERYTHING, step.let_go)
                self.step = Step()

    @guarded(EVERYTHING)
    def _look_at_unfinished(self, step: Step) -> None:
        self.port.wait_for_devices()
        error = sys.exc_info()[1] or endings.failure
        crashed = isinstance(error, _CRASHES) and not isinstance(error, (NonFiniteError, Stopped))
        crashed &= "OutOfMemory" not in type(error).__name__
        self.backend.checker.check_unfinished(step, crashed)
        step.updates, step.last_order = False, _native.next_order()
        step.scale = 1 if self.is_scaled else None
        step.send()
        if isinstance(error, KeyboardInterrupt):
            return
        deferred.wait_for(step)
        if step.receive() and not step.lost:
            self._examine(step, crashed=crashed)
        else:
            self._examiner.give_up(step, self.verdict_on(step), crashed)
        self.evaluations.wait(deferred.PATIENCE_SECONDS * (not step.lost))
        self._catch_up()
        self.evaluations.release(is_told=self.is_damaged(step))

    def _report_last(self, step: Step) -> None:
        try:
            self._judge_last(step)
        finally:
            self.guard.attempt(EVERYTHING, self.use_scaler, False)
            self.guard.attempt(EVERYTHING, _native.close_watch, self.port.writer)

    @guarded(EVERYTHING)
    def _judge_last(self, step: Step) -> None:
        if step.bad:
            self._reporter.judge(step, self.numbers.next, time.time())
        self._reporter.finish(self.numbers.next - 1)

    def _remove_hooks(self) -> None:
        self.guard.attempt(EVERYTHING, self.undo.close)
