"""`summaryd.jax.watch`. A step is one call of a function, so the watch sees only its end."""

from __future__ import annotations

import functools
import math
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax

from summaryd._backends.jax import calls, checker, counts, sums
from summaryd._backends.jax.replay import Replayer
from summaryd._backends.jax.snapshot import Snapshot
from summaryd._backends.jax.updates import Updates
from summaryd._process import guard, patches
from summaryd._process.errors import warn_once
from summaryd._process.guard import EVERYTHING, guarded
from summaryd._watch.backend import Backend, Finder
from summaryd._watch.checks import Subject
from summaryd._watch.options import Options
from summaryd._watch.watch import Watch
from summaryd._writer import arrays


def make_backend(watch: Watch) -> Backend:
    finder = Replayer(watch.sites) if watch.options.replay else Finder()
    return Backend(checker.Checker(watch), [finder], Snapshot(), framework="jax")


class _Thread(threading.local):
    is_in_step = False  # A watched step is running, so `run --watch` leaves its calls alone.


thread = _Thread()


@patches.unseen
def as_step(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    was_in_step = thread.is_in_step
    try:
        thread.is_in_step = True
        return function(*args, **kwargs)
    finally:
        thread.is_in_step = was_in_step


class WatchedStep:
    """The watch opens at the first call, since a decorator may run before there is a writer."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        if hasattr(type(function), "_summaryd_take_over"):  # It stands in for `run --watch`.
            function = function._summaryd_take_over()  # type: ignore[attr-defined]
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._runner: Runner | None = None
        self._wrapped: calls.Function | None = None
        self._lock = threading.RLock()

    def _opened(self) -> Runner:
        with self._lock:
            if self._runner is None or not self._runner.watch.is_open:
                models = [self._function] if type(self._function).__weakrefoffset__ else []
                self._runner = Runner(models, self._options)
                self._wrapped = self._runner.wrap(self._function)
                self._runner.watch.ends_with([self])
            return self._runner

    @patches.unseen
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._opened().run(self._wrapped, self._function, args, kwargs)

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        return self if owner is None else types.MethodType(self, owner)

    def __getattr__(self, name: str) -> Any:
        """Such as `lower` and `trace`."""
        return getattr(vars(self).get("_function"), name)

    @property
    def next_step(self) -> int:
        """The number of the next call. Set it when you resume a run."""
        return self._opened().watch.next_step

    @next_step.setter
    def next_step(self, step: Any) -> None:
        self._opened().watch.numbers.next = arrays.to_step("watch", step)

    @property
    def skipped(self) -> int:
        """How many updates it has dropped."""
        return self._runner.watch.skipped if self._runner else 0

    def close(self) -> None:
        """Ends the count of steps. A later call starts another."""
        if self._runner is not None:
            self._runner.watch.close()


class Runner:
    """Our work before and after the job's function. The watch does not refer to this."""

    def __init__(self, models: list[Any], options: Options) -> None:
        self.watch = Watch(models, options, make_backend)
        self.guard = self.watch.guard
        self._lock = threading.RLock()  # Several threads may call the function at once.
        # How many bytes of donated arguments are kept.
        self.cap = math.inf if options.stops_damage else options.evidence_bytes * options.replay
        self._weights: list[weakref.ref[Any]] = []  # Those that the last call returned.
        self.updates = Updates(self.watch)

    def last_weights(self) -> list[Any]:
        """Those that the job still has."""
        return [x for reference in self._weights if (x := reference()) is not None]

    @guarded(EVERYTHING)
    def wrap(self, function: Callable[..., Any]) -> calls.Function:
        run: Any = self.guard.run
        return calls.Function(
            function, self.cap, functools.partial(run, EVERYTHING, sums.with_sums)
        )

    @patches.unseen
    def run(self, function: Any, alone: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Whatever fails of ours, the job's function runs once. It runs outside the guard.

        `function` describes it, and `alone` calls it.
        """
        call, with_sums = self.begin(function, args, kwargs) or (None, None)
        if call is None:
            return as_step(alone, *args, **kwargs)
        if with_sums is None:
            return self.end(call, as_step(alone, *args, **kwargs), None)
        try:
            result, summed = with_sums(*args, **kwargs)
        except Exception as error:
            if not self.may_run_alone(call, error, lambda: with_sums.lower(*args, **kwargs)):
                raise
            failures = [error]
        else:
            return self.end(call, result, summed)
        try:
            result = alone(*args, **kwargs)  # If this raises too, the error is the job's.
            if not self.guard.contains(EVERYTHING, failures[0]):
                raise failures[0]
        finally:
            failures.clear()  # The error's traceback refers to this frame.
        return result

    @guarded(EVERYTHING)
    def begin(
        self, function: calls.Function, args: Any, kwargs: Any
    ) -> tuple[calls.Call, Any] | None:
        """Returns the call, and the function with its sums if there is one."""
        watch, call = self.watch, calls.Call(function, args, kwargs)
        if any(isinstance(x, jax.core.Tracer) for x in call.old):
            warn_once("a watched step does not check inside jit or scan. Watch the outer function")
            return None
        watch.follow_writer(steps_back=1)
        if not watch.numbers.count:
            with jax.transfer_guard("allow"):
                call.bad_at_start = checker.bad_among(call.old, watch.step.first_order)
                if not watch.next_step:
                    watch.numbers.shift(counts.count_in(call))
        return call, call.keep_arguments()

    def may_run_alone(self, call: calls.Call, error: Exception, lower: Callable[[], Any]) -> bool:
        """Whether the function with its sums failed before any of the job's step had run."""
        if guard.is_from_signal_handler(error) or call.function.has_raised(error):
            return False
        if any(map(sums.is_deleted, call.old)):
            return False
        try:
            lower().compile()
        except Exception:
            return True
        return "RESOURCE_EXHAUSTED" in str(error)  # What we keep from being donated takes room.

    def end(self, call: calls.Call, result: Any, summed: Any) -> Any:
        """Returns what the job gets."""
        if not self._take_result(call, result, summed):
            return result
        with self._lock, jax.transfer_guard("allow"):
            try:
                self.watch.begin(call)
                self.watch.end()
                result = call.returned
                self._note_outputs(call)
            finally:
                if self.watch.step is call:
                    self.watch.begin()
                call.forget_the_job()
        self.watch.port.raise_stop()
        return result

    @guarded(EVERYTHING)
    def _note_outputs(self, call: calls.Call) -> None:
        if call.function.is_found and call.plan:
            sites = call.plan.sites.items()
            weights = [call.new[i] for i, site in sites if site.subject is Subject.WEIGHT]
            self._weights = [weakref.ref(x) for x in weights if type(x).__weakrefoffset__]
            self.updates.note_step(call)

    @guarded(EVERYTHING)
    def _take_result(self, call: calls.Call, result: Any, summed: Any) -> bool:
        return call.take_result(result, summed)
