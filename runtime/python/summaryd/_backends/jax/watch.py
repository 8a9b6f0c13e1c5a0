"""`summaryd.jax.watch`."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from summaryd import _native
from summaryd._backends.jax import flow, modules, replay, steps, sums
from summaryd._backends.jax.layout import Layout
from summaryd._process.errors import warn_once
from summaryd._watch import replays
from summaryd._watch.backend import Question
from summaryd._watch.checks import Check, Phase, Site, Subject
from summaryd._watch.engine import Engine, Options
from summaryd._watch.evidence import Batch
from summaryd._watch.origins import Origin
from summaryd._watch.step_log import StepLog

_DAMAGE = ((Subject.LOSS,), (Subject.GRADIENT,), replays.STATE)


class _Plan:
    """For calls with one structure of inputs and outputs."""

    def __init__(self, watch: Engine, layout: Layout, new: list[Any]) -> None:
        self.layout = layout
        self.sites = {i: watch.sites.get(*role[:2]) for i, role in layout.roles.items()}
        places = [(self.sites[i], layout.roles[i][2]) for i in layout.floats]
        self.sums = sums.Sums(places, [new[i] for i in layout.floats])
        self.state = {old: self.sites[i] for i, old in layout.old.items() if i in self.sites}
        self.batch = sorted(set(range(len(layout.input_names))) - set(layout.old.values()))
        losses = (n for n, i in enumerate(layout.floats) if self.sites[i].subject is Subject.LOSS)
        self.loss = next((n for n in losses if new[layout.floats[n]].ndim == 0), None)


class _JaxWatch(Engine):
    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        super().__init__([function], options, StepLog())
        cap = options.evidence_bytes if options.replay else 0
        self._step = steps.Step(function, cap if options.on_nonfinite == "alert" else math.inf)
        self._plans: dict[Any, _Plan] = {}
        self.open()

    def train(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = steps.Call(self._step, args, kwargs)
        log: Any = StepLog()
        if any(isinstance(x, jax.core.Tracer) for x in call.old):
            warn_once("a watched step does not check inside jit or scan. Watch the outer function")
            return self._step.function(*args, **kwargs)
        self.follow_writer(1)
        self.log, given = log, None if self.steps else self._look_at_start(call)
        outputs, summed = self._step.run(call)
        new, structure = jax.tree.flatten(outputs)
        key = call.structure, structure
        if key not in self._plans:
            self._plans[key] = self._make_plan(call, outputs, new)
        plan, summed = self._plans[key], np.asarray(summed)
        jax.effects_barrier()  # The step's taps belong to it.
        for index, (check, stats) in (given or {}).items():
            if index in plan.state:
                check.site, check.at_start = plan.state[index], True
                log.add(check, stats)
        floats = plan.layout.floats
        bad = [floats[i] for i in plan.sums.add(log, summed, [new[i] for i in floats])]
        log.sizes = [(math.nan if plan.loss is None else float(summed[plan.loss]), math.nan)]
        self._keep_evidence(call, plan, with_weights=bool(bad))
        is_damaged = replays.examine(self, functools.partial(self._replay, call, plan, bad))
        if is_damaged and self.options.on_nonfinite != "alert":
            for index, old in plan.layout.old.items():
                if not sums.is_random_state(new[index]):
                    new[index] = call.old[old]
            outputs = structure.unflatten(new)
            call.put_back(outputs[1])
            self.count_skip(log)
        if self.is_due_to_log():
            self._count_histograms(plan, new)
        self.log = StepLog()
        if (cause := self.end_step(log)) and self.options.on_nonfinite == "raise":
            self.raise_error(cause)
        self.port.raise_stop()
        return outputs[0]

    def _look_at_start(self, call: steps.Call) -> dict[int, tuple[Check, _native.Stats]]:
        """Returns the bad inputs, by index. Takes up the count of a resumed TrainState."""
        for state in call.arguments.values():
            step: Any = getattr(state, "step", None)
            if sums.is_array(step) and np.ndim(step) == 0 and not self.next_step:
                self.shift_step(int(np.asarray(step)))
        log: Any = StepLog()
        entries = ((Site("", Subject.INPUT, i), Phase.UPDATE, x) for i, x in enumerate(call.old))
        sums.add_bad(log, entries, self.log.first_order)
        return {check.site.number: (check, stats) for check, stats in log.bad.items()}

    def _make_plan(self, call: steps.Call, outputs: Any, new: list[Any]) -> _Plan:
        arrays = [
            jax.ShapeDtypeStruct(x.shape, x.dtype) if sums.is_deleted(x) else x
            for x in call.old
            if sums.is_array(x)
        ]
        try:
            passes = flow.passes_of(jax.make_jaxpr(call.as_pure(self._step.function))(arrays))
        except Exception:  # It is not jitted as a whole. A replay will say so.
            passes = [flow.Pass.FORWARD] * len(new)
        layout = Layout(call.inputs, outputs, passes)
        if self.options.on_nonfinite == "skip" and not layout.old:
            raise ValueError(
                'on_nonfinite="skip" needs a step that returns its state with the structure that '
                "it had as an argument"
            )
        return _Plan(self, layout, new)

    def _keep_evidence(self, call: steps.Call, plan: _Plan, with_weights: bool) -> None:
        names = plan.layout.input_names
        log: Any = self.log
        alive = (i for i in plan.batch if sums.is_array(call.old[i]))
        batch = {names[i]: call.old[i] for i in alive if not sums.is_deleted(call.old[i])}
        log.evidence.batches = [Batch(batch, {})] if batch else []
        if with_weights:
            entries = ((self.sites.get(n, Subject.INPUT), Phase.INPUT, x) for n, x in batch.items())
            sums.add_bad(log, entries, log.first_order)
            log.evidence.weights = {
                site.name: call.old[i]
                for i, site in plan.state.items()
                if site.subject is not Subject.STATE and not sums.is_deleted(call.old[i])
            }

    def _replay(
        self, call: steps.Call, plan: _Plan, bad: list[int], cause: Check, damaged: bool
    ) -> Origin | None:
        if any(map(sums.is_deleted, call.old)):
            raise replays.Unavailable(
                "the step donates its arguments, and to keep them would double their memory. With "
                'on_nonfinite="skip" or "raise", or an evidence_mb above their size, they are kept'
            )
        indexes = [i for i, x in enumerate(call.old) if sums.is_array(x)]
        sites = [
            plan.state.get(i) or self.sites.get(plan.layout.input_names[i], Subject.INPUT)
            for i in indexes
        ]
        question = Question(cause, damaged, False, _DAMAGE)
        suspects = {i: plan.sites[i].subject for i in bad}
        with modules.hearing_calls(modules.in_scope):
            pure = call.as_pure(self._step.uncompiled())
            return replay.find_origin(
                pure, [call.old[i] for i in indexes], sites, question, suspects
            )

    def _count_histograms(self, plan: _Plan, new: list[Any]) -> None:
        for index, site in plan.sites.items():
            is_logged = site.subject in (Subject.WEIGHT, Subject.GRADIENT)
            if (
                is_logged
                and new[index].size
                and new[index].dtype.kind != "c"
                and _is_local(new[index])
            ):
                counted = _native.count(site.name, np.asarray(new[index]))
                self.log.histograms[site.subject.name.lower()][site.name] = counted


def _is_local(array: Any) -> bool:
    return bool(getattr(array, "is_fully_addressable", True) or array.is_fully_replicated)


class WatchedStep:
    """The watch opens at the first call, since a decorator may run before there is a writer."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._watch: _JaxWatch | None = None

    def _opened(self) -> _JaxWatch:
        if self._watch is None or not self._watch.is_open:
            self._watch = _JaxWatch(self._function, self._options)
        return self._watch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._opened().train(args, kwargs)

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        return self if owner is None else types.MethodType(self, owner)

    def __getattr__(self, name: str) -> Any:
        """Such as `lower` and `trace`."""
        return getattr(vars(self).get("_function"), name)

    @property
    def next_step(self) -> int:
        """The number of the next call. Set it when you resume a run."""
        return self._opened().next_step

    @next_step.setter
    def next_step(self, step: int) -> None:
        self._opened().next_step = step

    @property
    def skipped(self) -> int:
        """How many updates it has dropped."""
        return self._watch.skipped if self._watch else 0

    def close(self) -> None:
        """Ends the count of steps. A later call starts another."""
        if self._watch is not None:
            self._watch.close()
