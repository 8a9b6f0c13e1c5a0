"""Checks an update that is a jitted function of its own, as part of the step before it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from summaryd._backends.jax import calls, checker, plans, sums
from summaryd._process.guard import guarded
from summaryd._watch.checks import Check, Phase, Subject
from summaryd._watch.watch import Watch

_UPDATES = "an update outside the step is no longer checked until a step reads its weights"
_MAX_GRADIENTS = 20_000  # The job may go on for long without another step.
_FROM_BACKWARD = (Subject.FLOW, Subject.GRADIENT, Subject.WEIGHT)


class _Arrays:
    """Knows arrays by their identity, and keeps none alive."""

    def __init__(self) -> None:
        self.by_id: dict[int, weakref.ref[Any]] = {}

    def add(self, leaves: Iterable[Any]) -> None:
        self.by_id.update((id(x), weakref.ref(x)) for x in leaves if type(x).__weakrefoffset__)

    def indexes_in(self, leaves: list[Any]) -> list[int]:
        references = (self.by_id.get(id(x)) for x in leaves)
        return [i for i, x in enumerate(references) if x and x() is leaves[i]]


class Updates:
    """An update takes the last step's gradients, and returns that step's weights anew.

    What any other function makes of the gradients, as by clipping them, counts as gradients too.
    """

    def __init__(self, watch: Watch) -> None:
        self._watch, self.guard = watch, watch.guard
        self._weights, self._gradients = _Arrays(), _Arrays()  # Of the last step.
        # The rest is by the form of a call.
        self._plans: dict[int, plans.Plan] = {}
        self._is_update: dict[int, bool] = {}
        # Outputs that count as new weights once the next step takes them.
        self._doubtful: dict[int, _Arrays] = {}
        self._bad_at_start: dict[int, set[int]] = {}  # Such as a best loss that begins as Inf.
        self._was_bad: dict[int, bool] = {}  # At the last call.

    def note_step(self, call: calls.Call) -> None:
        while self._doubtful:
            form, outputs = self._doubtful.popitem()
            if outputs.indexes_in(call.given):
                self._is_update[form] = True
        plan = call.plan
        made = (i for i, site in plan.sites.items() if site.subject in _FROM_BACKWARD)
        gradients = [call.new[i] for i in made if i not in plan.replaced]
        self._weights, self._gradients = _Arrays(), _Arrays()
        if shapes := {x.shape for x in gradients}:
            # NNX gives a variable a new array even if the step has only read it.
            given = call.given + call.new[len(call.new) - call.variable_count :]
            self._weights.add(x for x in given if sums.is_array(x) and x.shape in shapes)
            self._gradients.add(gradients)

    @property
    def has_gradients(self) -> bool:
        return bool(self._gradients.by_id) and self._watch.is_open

    @guarded(_UPDATES)
    def before(self, call: calls.Call) -> Callable[[Any], None] | None:
        """For a function that takes no gradient itself. Returns what then takes its result."""
        gradients = self._gradients.indexes_in(call.given)
        if not gradients:
            return None
        weights = self._weights.indexes_in(call.given)
        settings = call.settings() if call.function.jit_options else 0
        form = hash((call.form, settings, *gradients))
        if not weights or not self._is_update.get(form, True):
            return self._pass_on
        if form not in self._bad_at_start:
            with jax.transfer_guard("allow"):
                calls.remember(self._bad_at_start, form, set(checker.bad_among(call.old, 0)))
        call.keep_arguments()
        return functools.partial(self._after, call, form, weights, gradients)

    @guarded(_UPDATES)
    def _pass_on(self, result: Any) -> None:
        if len(self._gradients.by_id) < _MAX_GRADIENTS:
            self._gradients.add(jax.tree.leaves(result))

    @guarded(_UPDATES)
    def _after(
        self, call: calls.Call, form: int, weights: list[int], gradients: list[int], result: Any
    ) -> None:
        if not call.take_result(result, None):
            return
        key = hash((form, call.new_structure, len(call.sums)))
        if key not in self._plans:
            plan, updated = plans.of_update(call, self._watch.sites, weights, gradients)
            calls.remember(self._plans, key, plan)
            calls.remember(self._is_update, form, any(updated.values()))
            self._doubtful.setdefault(form, _Arrays()).add(call.new[i] for i in updated)
        call.plan = self._plans[key]
        if not self._is_update.get(form):
            self._pass_on(result)
        elif not self._watch.has_bad_state:
            with jax.transfer_guard("allow"):
                checks = _check_state(call, {*gradients, *self._bad_at_start.get(form, ())})
                is_news = not self._was_bad.get(form)
                calls.remember(self._was_bad, form, bool(checks))
                if checks:
                    self._report(call, *next(iter(checks.items())), is_news)

    def _report(self, call: calls.Call, output: int, cause: Check, is_news: bool) -> None:
        """Damage that no step reads, as in the optimizer's state, is reported while it lasts."""
        watch, number = self._watch, self._watch.next_step - 1
        call.bad_outputs = [output]
        call.evidence.weights = watch.backend.snapshot.old_weights(call)
        watch.report_write(call, cause, call if is_news else None, number)
        watch.has_bad_state = True
        if watch.options.on_nonfinite == "raise":
            cause = next((x for x in call.bad if x.op), cause)
            place = f", from {cause.op} at {cause.source}" if cause.op else ""
            watch.raise_nonfinite(f'"{cause.site.name}" is not finite at step {number}{place}')


def _check_state(call: calls.Call, ignored: set[int]) -> dict[int, Check]:
    """The bad outputs that replace an argument which is not `ignored`. The weights come last."""
    plan = call.plan
    outputs = [plan.floats[n] for n in np.flatnonzero(~np.isfinite(call.sums))]
    state = [o for o in outputs if o in plan.replaced and plan.replaced[o] not in ignored]
    state.sort(key=lambda o: plan.sites[o].subject is Subject.WEIGHT)
    checks = {o: sums.add_exact(call, plan.sites[o], Phase.UPDATE, call.new[o]) for o in state}
    return {o: check for o, check in checks.items() if check in call.bad}  # A sum may overflow.
