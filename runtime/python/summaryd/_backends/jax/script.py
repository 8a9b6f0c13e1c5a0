"""Finds the steps of a script that places no watch: its jitted functions that take a gradient."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax

from summaryd import _native
from summaryd._backends.jax import backend, calls, internals, sums
from summaryd._backends.jax.tape import Tape
from summaryd._process import guard, patches, weak
from summaryd._watch.options import Options
from summaryd._watch.watch import watch_of
from summaryd._writer.writer import SummaryWriter

_TAPING = "a bad value is no longer followed into the functions that ran before the step"
_MAX_PROBES = 16  # An argument such as a name or a count may be new at every call.
_SWITCHES = (bool, str, enum.Enum)


@dataclasses.dataclass
class _Known:
    """What is known of one function. It holds nothing of the job's."""

    # By `_form_of`, and then by `_setting_of` the arguments.
    takes_gradient: dict[int, dict[int, bool]] = dataclasses.field(default_factory=dict)
    traits: calls.Traits = dataclasses.field(default_factory=calls.Traits)
    runner: backend.Runner | None = None


class Script:
    def __init__(
        self,
        options: Options,
        writer_for: Callable[[str], SummaryWriter],
        note_own: Callable[[], None],
        own_guard: guard.Guard,
    ) -> None:
        """`writer_for` takes a function's name. `note_own` hears of a watch of the script's."""
        self._options, self._writer_for, self._note_own = options, writer_for, note_own
        self._guard, self._tape = own_guard, Tape(options.evidence_bytes * options.replay)
        self._known: weak.WeakMap[dict[int, _Known]] = weak.WeakMap()
        # The functions that each open watch serves, as `_identity_of` gives them.
        self._owners: dict[backend.Runner, list[weakref.ref[Any]]] = {}
        self._lock = threading.RLock()

    def runner_for(self, jitted: Any, args: Any, kwargs: Any) -> Callable[..., Any] | None:
        """Returns what makes the call, as `Runner.run` does, or None if it is left alone."""
        if not internals.is_outside_traces() or _native.is_replaying():
            return None
        if backend.thread.is_in_step:
            self._note_own()
            return None
        owner, key = _identity_of(jitted)
        if owner not in self._known:
            self._known[owner] = {}
        known = self._known[owner].get(key) or self._known[owner].setdefault(key, _Known())
        if not _is_step(known, jitted, args, kwargs):
            return self._runner_beside_steps(jitted, known.traits, args, kwargs)
        if watch_of(jitted):
            return None
        with self._lock:
            if known.runner is None or not known.runner.watch.is_open:
                known.runner = self._runner_to_go_on_with(jitted, args, kwargs) or self._open(
                    jitted
                )
                self._owners.setdefault(known.runner, []).append(weakref.ref(owner))
        function = calls.Function(jitted, known.runner.cap, None, known.traits, self._tape)
        return functools.partial(known.runner.run, function)

    def _runner_beside_steps(
        self, jitted: Any, traits: calls.Traits, args: Any, kwargs: Any
    ) -> Callable[..., Any] | None:
        """For a function that takes no gradient. It may feed a step, or be its update."""
        record = self._guard.run(_TAPING, self._tape.recorder, jitted, args, kwargs)
        check = None
        for runner in list(self._owners):
            if check is None and runner.updates.has_gradients:
                function = calls.Function(jitted, runner.cap, None, traits, self._tape)
                check = runner.updates.before(calls.Call(function, args, kwargs))
        return (record or check) and functools.partial(self._run_and_record, record, check)

    def _runner_to_go_on_with(self, jitted: Any, args: Any, kwargs: Any) -> backend.Runner | None:
        """A script may build its step anew, as for each epoch. The new one takes the old weights.

        Two steps that the script uses side by side share a watch only if the weights are bad, so
        that the damage is told once. This also closes the watches that nothing can go on with.
        """
        given, found = set(map(id, calls.Call(calls.Function(jitted, 0), args, kwargs).old)), None
        for runner, owners in list(self._owners.items()):
            owners[:] = [owner for owner in owners if owner() is not None]
            weights = runner.last_weights()
            if not (runner.watch.is_open and (owners or weights)):
                del self._owners[runner]
                runner.watch.close()
            elif not given.isdisjoint(map(id, weights)):
                found = runner if runner.watch.has_bad_state or not owners else found
        return found

    def _open(self, jitted: Any) -> backend.Runner:
        named = getattr(jitted, "_summaryd_body", jitted)
        writer = self._writer_for(getattr(named, "__name__", type(named).__name__))
        return backend.Runner([], dataclasses.replace(self._options, writer=writer))

    @patches.unseen
    def _run_and_record(self, record: Any, check: Any, run: Any, args: Any, kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        if record:
            self._guard.run(_TAPING, record, result)
        if check:
            check(result)
        return result


def _identity_of(jitted: Any) -> tuple[Any, int]:
    """An object that lives as long as the function does, and the function's key in it.

    A script may jit one function anew at every step, as in `jax.jit(self.step)(batch)`.
    """
    owner = getattr(jitted, "_summaryd_body", None) or internals.identity_of(jitted)
    key = id(getattr(jitted, "__code__", None))  # It tells `vmap(f)` from `grad(f)`.
    if inspect.ismethod(owner):
        key = hash((key, id(owner.__func__)))
        owner = owner.__self__
    return (owner, key) if type(owner).__weakrefoffset__ else (jitted, 0)


def _form_of(args: Any, kwargs: Any) -> int:
    """One function may train or evaluate, as an argument such as `train=True` tells it."""
    values = (*args, *kwargs.values())
    return hash((*kwargs, *[x if isinstance(x, _SWITCHES) else x is None for x in values]))


def _setting_of(value: Any) -> int:
    """A hash of what may be static, such as a config or a number of updates."""
    if type(value) is tuple:
        return hash(tuple(map(_setting_of, value)))
    is_traced = isinstance(value, float) or sums.is_array(value)
    is_plain = not is_traced and isinstance(value, Hashable) and jax.tree_util.all_leaves([value])
    return hash(value) if is_plain else 0


def _is_step(known: _Known, jitted: Any, args: Any, kwargs: Any) -> bool:
    forms, form = known.takes_gradient, _form_of(args, kwargs)
    if form not in forms and len(forms) >= _MAX_PROBES:
        return any(any(answers.values()) for answers in list(forms.values()))
    answers, setting = forms.setdefault(form, {}), _setting_of((*args, *kwargs.values()))
    if (answer := answers.get(setting)) is not None:
        return answer
    if len(answers) >= _MAX_PROBES:
        return any(answers.values())
    if jax.config.jax_disable_jit:  # To trace the function would show its code tracers.
        return False
    answers[setting] = _takes_gradient(jitted, args, kwargs)
    return answers[setting]


def _takes_gradient(jitted: Any, args: Any, kwargs: Any) -> bool:
    """JAX keeps the trace for the call that follows, so the function's code still runs once."""
    call = calls.Call(calls.Function(jitted, 0), args, kwargs)
    try:
        jaxpr = jax.make_jaxpr(call.as_pure(jitted, []))([])
    except Exception as error:
        if guard.is_from_signal_handler(error):
            raise
        return False  # The call will raise the job's error, from the job's own line.
    return internals.has_backward(jaxpr)
