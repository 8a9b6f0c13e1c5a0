"""`summaryd.jax.watch`. A step is one call of a function, so the watch sees only its end."""

from __future__ import annotations

import functools
import math
import threading
import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from summaryd._backends.jax import calls, checker, sums
from summaryd._backends.jax.replay import Replayer
from summaryd._backends.jax.snapshot import Snapshot
from summaryd._process import guard, patches
from summaryd._process.errors import warn_once
from summaryd._process.guard import EVERYTHING, guarded
from summaryd._watch.backend import Backend, Finder
from summaryd._watch.options import Options
from summaryd._watch.watch import Watch
from summaryd._writer import arrays


def make_backend(watch: Watch) -> Backend:
    finder = Replayer(watch.sites) if watch.options.replay else Finder()
    return Backend(checker.Checker(watch), [finder], Snapshot())


class WatchedStep:
    """The watch opens at the first call, since a decorator may run before there is a writer."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._runner: _Runner | None = None
        self._lock = threading.RLock()

    def _opened(self) -> _Runner:
        with self._lock:
            if self._runner is None or not self._runner.watch.is_open:
                self._runner = _Runner(self._function, self._options)
                self._runner.watch.ends_with([self])
            return self._runner

    @patches.unseen
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Whatever fails of ours, the job's function runs once. It runs outside the guard."""
        runner = self._opened()
        call, with_sums = runner.begin(args, kwargs) or (None, None)
        if call is None:
            return self._function(*args, **kwargs)
        if with_sums is None:
            return runner.end(call, self._function(*args, **kwargs), None)
        try:
            result, summed = with_sums(*args, **kwargs)
        except Exception as error:
            if not runner.may_run_alone(call, error, lambda: with_sums.lower(*args, **kwargs)):
                raise
            failures = [error]
        else:
            return runner.end(call, result, summed)
        try:
            result = self._function(*args, **kwargs)  # If this raises too, the error is the job's.
            if not runner.guard.contains(EVERYTHING, failures[0]):
                raise failures[0]
        finally:
            failures.clear()  # The error's traceback refers to this frame.
        return result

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


class _Runner:
    """Our work before and after the job's function. The watch does not refer to this."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        models = [function] if type(function).__weakrefoffset__ else []
        self.watch = Watch(models, options, make_backend)
        self.guard = self.watch.guard
        self._lock = threading.RLock()  # Several threads may call the function at once.
        self._function = self._wrap(function)

    @guarded(EVERYTHING)
    def _wrap(self, function: Callable[..., Any]) -> calls.Function:
        options = self.watch.options
        cap = options.evidence_bytes if options.replay else 0
        run: Any = self.guard.run
        with_sums = functools.partial(run, EVERYTHING, sums.with_sums)
        return calls.Function(function, math.inf if options.stops_damage else cap, with_sums)

    @guarded(EVERYTHING)
    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[calls.Call, Any] | None:
        """Returns the call, and the function with its sums if there is one."""
        assert self._function is not None
        watch, call = self.watch, calls.Call(self._function, args, kwargs)
        if any(isinstance(x, jax.core.Tracer) for x in call.old):
            warn_once("a watched step does not check inside jit or scan. Watch the outer function")
            return None
        watch.follow_writer(steps_back=1)
        if not watch.numbers.count:
            call.bad_at_start = checker.bad_among(call.old, watch.step.first_order)
            self._take_up_count(call)
        return call, call.keep_arguments()

    def _take_up_count(self, call: calls.Call) -> None:
        """A resumed TrainState knows the number of its step."""
        for state in call.arguments:
            step: Any = getattr(state, "step", None)
            is_count = sums.is_array(step) and not step.ndim and not sums.is_deleted(step)
            if is_count and not self.watch.next_step:
                self.watch.numbers.shift(int(np.asarray(step)))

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
        with self._lock:
            try:
                self.watch.begin(call)
                self.watch.end()
                result = call.returned
            finally:
                if self.watch.step is call:
                    self.watch.begin()
                call.forget_the_job()
        self.watch.port.raise_stop()
        return result

    @guarded(EVERYTHING)
    def _take_result(self, call: calls.Call, result: Any, summed: Any) -> bool:
        try:
            call.take_result(result, summed)
            jax.effects_barrier()  # The step's taps belong to it.
        except jax.errors.JaxRuntimeError:
            if _has_failed(call.new):
                return False  # The job learns of its own error when it reads a result.
            raise
        return True


def _has_failed(outputs: list[Any]) -> bool:
    try:
        jax.block_until_ready([x for x in outputs if isinstance(x, jax.Array)])
        jax.effects_barrier()
    except jax.errors.JaxRuntimeError:
        return True
    return False
