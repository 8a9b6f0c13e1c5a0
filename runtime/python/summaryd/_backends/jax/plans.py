"""Works out what each leaf that a step takes and gives is: a weight, a loss, a batch."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from summaryd import _native
from summaryd._backends.jax import calls, carries, internals, losses, modules, pairs, stages, sums
from summaryd._backends.jax.flow import Flow, Flows, Pass
from summaryd._backends.jax.stages import Stage
from summaryd._process import guard
from summaryd._process.errors import Refused
from summaryd._watch.backend import STOPPING
from summaryd._watch.checks import Phase, Sites, Subject
from summaryd._watch.examine import replaying
from summaryd._watch.quiet import quietly
from summaryd._watch.watch import Watch

ROLES = "the step's outputs are now told apart only by their names and their structure"
CARRIED = "a bad value from a skipped step is in the state"
OF_OPTIMIZER = re.compile(r"(^|[/_])opt(im|imizer)?([/_]|$)|/(mu|nu|trace)/")


class Plan:
    """For the calls that have one form. It holds nothing of the job's."""

    def __init__(self, call: calls.Call, sites: Sites, layout: _Layout, settings: int) -> None:
        self.input_names, self.untraceable = layout.input_names, layout.untraceable
        self.settings = settings
        self.is_provisional = layout.is_provisional  # The step has not been traced for it.
        # From each output to the argument that a skipped step returns in its place.
        self.restored = layout.restored
        self.replaced = layout.old  # The same, with guesses where the flow leaves a doubt.
        self.loose = layout.loose  # The outputs that are state if the job passes them back in.
        self.floats = [i for i, leaf in enumerate(call.new) if sums.is_float(leaf)]
        roles = layout.roles_of(self.floats)
        self.sites = {i: sites.get(name, subject) for i, (name, subject, _) in roles.items()}
        places = [(self.sites[i], roles[i][2]) for i in self.floats]
        self.sums = sums.Sums(places, [call.new[i] for i in self.floats])
        # The arguments that are state, with their sites, and the other arrays.
        self.state = {old: self.sites[i] for i, old in layout.old.items() if i in self.sites}
        # The weights of a step that leaves their update to the job.
        self.weights = {i: sites.get(self.input_names[i], Subject.WEIGHT) for i in layout.weights}
        self.state |= self.weights
        self.batch = sorted(set(call.array_indexes()) - {*layout.old.values(), *self.weights})
        self.has_one_batch = layout.has_one_batch
        # Optax keeps the rate in its state under `inject_hyperparams`.
        self.rates = [
            n
            for n, i in enumerate(self.floats)
            if not call.new[i].ndim and roles[i][0].endswith(("/learning_rate", "/lr"))
        ]
        found = (n for n, i in enumerate(self.floats) if roles[i][1] is Subject.LOSS)
        self.loss = next((n for n in found if not call.new[self.floats[n]].ndim), None)


class Planner:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._plans: dict[int, Plan] = {}
        self._told: set[str] = set()
        self._carries = carries.Carries()
        # By the key of a plan, the outputs that the job has passed back in, each with its argument.
        self._carried: dict[int, dict[int, int]] = {}
        self._has_noted_all = False
        self._mode = watch.options.on_nonfinite

    def plan_for(self, call: calls.Call) -> Plan:
        """May raise `Refused`."""
        try:
            return self._plan_for(call)
        except Refused as refusal:
            if not call.function.is_found:
                call.replace_outputs({o: call.old[i] for o, i in _variables_of(call).items()})
                raise
            # The script made no wrong call, so it runs on, and the watch says what it cannot do.
            if self._mode == "skip":
                self._tell(STOPPING, str(refusal))
            self._watch.guard.off.add(STOPPING)
            self._mode = "alert"
        return self._plan_for(call)

    def note_outputs(self, call: calls.Call) -> None:
        """The first healthy call tests the pairs. Later, a job may swap its models as it likes."""
        if self._mode == "skip":
            every = range(len(call.new) - call.variable_count)
            self._carries.note(call, call.plan.loose if self._has_noted_all else every)
            self._has_noted_all |= not call.bad_outputs

    def _plan_for(self, call: calls.Call) -> Plan:
        key = hash((call.form, call.new_structure, len(call.sums)))
        if self._mode == "skip":
            self._learn_carries(call, key)
        plan, is_bad = self._plans.get(key), not np.isfinite(call.sums).all()
        # That key is cheap, and says too little to act on or to log by.
        if plan is None or is_bad or self._watch.is_due_to_log():
            exact = hash((key, _signature_of(call)))
            carried = self._carried.get(key, {})
            stops = self._watch.options.stops_damage
            settings = hash((call.settings(), *carried.items())) if stops else 0
            plan = self._plans.get(exact)
            if plan is None or (is_bad and (plan.is_provisional or plan.settings != settings)):
                plan = self._make(call, is_bad, settings, carried)
            calls.remember(self._plans, exact, plan)
            calls.remember(self._plans, key, plan)
        if is_bad and plan.untraceable:
            self._tell(ROLES, f"the step cannot be traced: {plan.untraceable}")
        return plan

    def _learn_carries(self, call: calls.Call, key: int) -> None:
        for earlier, sources in self._carries.into(call):
            if earlier.form == call.form and (swap := earlier.swap_in(sources)):
                _Layout(call).refuse_swap(*swap)
            carried = self._carried.get(key, {})
            for output, index in earlier.news_in(sources):
                if output not in earlier.bad:
                    carried[output] = index
                elif any(earlier.dropped) and CARRIED not in self._told:
                    name = call.input_names()[index]
                    why = f'an output that was taken for a metric came back as "{name}"'
                    self._tell(CARRIED, f"{why}. Pass all state as one dict or dataclass")
            calls.remember(self._carried, key, carried)

    def _tell(self, what: str, why: str) -> None:
        if what not in self._told:
            self._told.add(what)
            _native.report_unchecked(self._watch.port.writer, what, why, self._watch.next_step)

    def _make(
        self, call: calls.Call, is_bad: bool, settings: int, carried: Mapping[int, int]
    ) -> Plan:
        watch, layout, mode = self._watch, _Layout(call), self._mode
        # To trace a function that is not jitted runs its code again, which a healthy job is spared.
        if call.function.is_jitted or is_bad or mode != "alert":
            layout.is_provisional = False
            part = STOPPING if mode == "skip" else ROLES
            watch.guard.run(part, layout.follow_flow, mode, carried)
        return Plan(call, watch.sites, layout, settings)


def of_update(
    call: calls.Call, sites: Sites, weights: Sequence[int], gradients: Sequence[int]
) -> tuple[Plan, dict[int, bool]]:
    """Returns the plan, and the outputs that may be `weights` after an update with `gradients`.

    Each has True if the flow leaves no doubt, since the output is the weight plus something.
    """
    layout, mask = _Layout(call), sum(1 << i for i in gradients)
    layout.follow_flow("alert", {})
    updated = {}
    for output, flow in enumerate(layout.flows):
        if (index := layout.old.get(output, -1)) in weights and flow.reads & mask:
            share = flow.shares.get(index) if output in layout.restored else None
            updated[output] = share is not None and share.is_linear and share.is_mixed
    return Plan(call, sites, layout, 0), updated


def _variables_of(call: calls.Call) -> dict[int, int]:
    """Each NNX variable replaces itself."""
    count = call.variable_count
    return dict(enumerate(range(len(call.old) - count, len(call.old)), len(call.new) - count))


def _signature_of(call: calls.Call) -> int:
    shapes = (x.shape if sums.is_array(x) else None for x in (*call.old, *call.new))
    return hash((*call.input_names(), *call.output_names(), *shapes))


class _Layout:
    """It begins as a guess from structures and names, which is never used to put anything back."""

    def __init__(self, call: calls.Call) -> None:
        self._call = call
        self.input_names, self._output_names = call.input_names(), call.output_names()
        self._inputs = pairs.Tree(call.old, call.structure())
        self._outputs = pairs.Tree(call.new, call.new_structure)
        self.variables = _variables_of(call)
        self.old = pairs.guess(self._inputs, self._outputs, self.variables)
        self.restored: dict[int, int] = {}
        self.loose: list[int] = []
        self.flows: Sequence[Flow] = ()  # For each output, once the flow is known.
        self._passes: Sequence[Pass] = ()  # The same.
        self._stages: Sequence[Stage] = ()  # The same.
        self._differentiated: list[int] | None = None  # Of the outputs. None if that is unknown.
        self.weights: list[int] = []  # The arguments of which the step returns only the gradients.
        self.has_one_batch = False  # The first axis of an input counts samples.
        self.is_provisional, self.untraceable = True, ""

    def follow_flow(self, mode: str, carried: Mapping[int, int]) -> None:
        traced = self._trace()
        if traced is None:
            self._do_without_flow(mode)
            return
        flows, self._stages = Flows(*traced), stages.of_outputs(traced[0])
        self.has_one_batch = internals.has_one_backward(traced[0])
        self._differentiated = losses.among_outputs(traced[0])
        pairing = pairs.Pairing(self._inputs, self._outputs, flows, self.variables)
        unpaired = dict(pairing.unpaired())
        if mode != "alert":
            self._refuse_doubts(mode, pairing, unpaired)
        keys, passes = pairing.random_state(), [flow.made_in for flow in flows.outputs]
        # Where the flow leaves a doubt, a guess still gives the output a name.
        guessed = {
            o: self.old[o]
            for o, x in unpaired.items()
            if self.old.get(o) in x and passes[o] is not Pass.BACKWARD
        }
        guessed |= {
            o: self.old[o] if self.old.get(o) in x else x[0] for o, x in pairing.ambiguous.items()
        }
        replaced = {*guessed.values(), *pairing.old.values()}
        self.weights = [
            i
            for o, i in self.old.items()
            if self._stages[o] is Stage.GRADIENT and i not in replaced
            if sums.is_float(self._call.old[i])
        ]
        self.restored = {o: i for o, i in pairing.old.items() if o not in keys}
        self.old, self.flows, self._passes = guessed | pairing.old, flows.outputs, passes
        self.loose, added = pairing.loose(), pairing.completed_by(carried)
        self.restored |= added
        # A loss that the next call takes is put back, and is still the loss.
        floats = (o for o, leaf in enumerate(self._call.new) if sums.is_float(leaf))
        found = self._losses_among([o for o in floats if o not in self.old])
        self.old |= {o: i for o, i in added.items() if o not in found}

    def _trace(self) -> tuple[Any, list[int]] | None:
        """Returns the jaxpr and its arguments' indexes, or None if it needs concrete values."""
        call, function = self._call, self._call.function
        # A Python number may be state, such as a count. It may also be static, as in Equinox.
        attempts = [
            call.array_indexes(
                with_numbers=not internals.is_equinox_transform(type(function.original))
            )
        ]
        if (arrays_only := call.array_indexes()) != attempts[0]:
            attempts.append(arrays_only)
        for indexes in attempts:
            given = [_abstract(call.old[i]) for i in indexes]
            try:
                with replaying(), quietly():
                    jaxpr = jax.make_jaxpr(call.as_pure(function.original, indexes))(given)
            except Exception as error:  # The job's code may raise anything on a tracer.
                is_ours = function.is_jitted and indexes is attempts[-1]
                if is_ours or guard.is_from_signal_handler(error):
                    raise
                self.untraceable = f"{type(error).__name__}: {error}".partition("\n")[0]
            else:
                self.untraceable = ""
                return jaxpr, indexes
        return None

    def _do_without_flow(self, mode: str) -> None:
        """NNX variables can still be put back, since each replaces itself."""
        new = self._call.new
        returns_arrays = any(sums.is_float(x) and x.ndim for x in new[: len(self._output_names)])
        if mode == "skip" and (returns_arrays or not self.variables):
            raise Refused(
                'on_nonfinite="skip" must trace the step to learn which argument each output '
                f"replaces, and could not ({self.untraceable}). Watch the jitted function itself"
            )
        are_random = modules.random_leaves(self._call.variables)
        variables = zip(self.variables.items(), are_random, strict=True)
        self.restored = dict(pair for pair, is_random in variables if not is_random)

    def _refuse_doubts(
        self, mode: str, pairing: pairs.Pairing, unpaired: dict[int, list[int]]
    ) -> None:
        for output, options in pairing.ambiguous.items():
            raise Refused(
                f'on_nonfinite="{mode}" cannot tell which argument "{self._name_of(output)}" '
                f"replaces: {self._list(options)}. Pass the state as one dict or dataclass and "
                "return it in the same form, or also return, unchanged, the arguments that the "
                "step does not update"
            )
        if mode != "skip":  # Under "raise" the job never gets the outputs of a bad step.
            return
        returns_state = any(self._outputs.kinds[o] == "float" for o in pairing.old)
        needs = 'on_nonfinite="skip" needs a step that returns its state'
        for output, sources in unpaired.items():
            raise Refused(
                f'{needs}. "{self._name_of(output)}" may be state, or an update to it, but does '
                f"not plainly replace {self._list(sources)}. Apply the update inside the step, "
                "pass all state as one dict or dataclass, and return it in the same form. If that "
                "output is a metric, reduce it to a scalar or compute it outside the step"
            )
        if not returns_state:
            raise Refused(f"{needs}, and no output is an argument with an update applied")

    def refuse_swap(self, output: int, made_from: int, passed_as: int) -> None:
        raise Refused(
            f'on_nonfinite="skip" cannot tell which argument "{self._name_of(output)}" replaces: '
            f"it is made from {self._list([made_from])}, but came back as "
            f"{self._list([passed_as])}. Return the state in the order of the arguments, and swap "
            "it outside the step"
        )

    def _name_of(self, output: int) -> str:
        return f"output/{self._output_names[output]}".rstrip("/")

    def _list(self, indexes: Sequence[int]) -> str:
        return " or ".join(f'"{self.input_names[i]}"' for i in indexes[:4])

    def roles_of(self, floats: Sequence[int]) -> dict[int, tuple[str, Subject, Phase]]:
        """The name, subject and phase of each of those outputs."""
        found = self._losses_among([i for i in floats if i not in self.old])
        return {
            i: (found[i], Subject.LOSS, Phase.LOSS)
            if i in found
            else self._role_of_state(i)
            if i in self.old
            else (self._name_of(i), *self._role_of_other(i))
            for i in floats
        }

    def _losses_among(self, outputs: Sequence[int]) -> dict[int, str]:
        names, shapes = self._output_names, self._outputs.shapes
        named = [i for i in outputs if "loss" in names[i].lower() and "scale" not in names[i]]
        sure = [i for i in self._differentiated or () if i in outputs]
        # A script that placed no watch has not agreed to have its metrics judged by their names.
        is_strict = self._call.function.is_found and self._differentiated is not None
        if is_strict and sure:
            named = [i for i in named if i in sure or names[i].rpartition("/")[2] == "loss"]
        if named:
            return {i: names[i].lstrip("0123456789/") for i in named}
        if sure or is_strict:
            return dict.fromkeys(sure[:1], "loss")
        # Under pmap or vmap, a scalar has the leading axis that all of the state has.
        leading = {shapes[i][:1] for i in self.old}
        scalars = [i for i in outputs if not shapes[i]] or [
            i for i in outputs if leading == {shapes[i]}
        ]
        if self._passes:
            scalars.sort(key=lambda i: (self._passes[i], self._stages[i] is not Stage.LOSS))
            # A loop of updates stacks its losses.
            stacked = (i for i in outputs if self._stages[i] is Stage.LOSS and self._passes[i])
            if not any(self._stages[i] is Stage.LOSS for i in scalars):
                scalars = sorted(stacked, key=lambda i: math.prod(shapes[i])) or scalars
        elif len(scalars) > 1 and not self.is_provisional:
            return {}  # To take a metric for the loss would report damage where there is none.
        return dict.fromkeys(scalars[:1], "loss")

    def _role_of_state(self, output: int) -> tuple[str, Subject, Phase]:
        name = self.input_names[self.old[output]]
        if any(self._passes) and not self._stages[output].is_of_update:
            return name, Subject.BUFFER, Phase.FORWARD
        return name, Subject.STATE if OF_OPTIMIZER.search(name) else Subject.WEIGHT, Phase.UPDATE

    def _role_of_other(self, output: int) -> tuple[Subject, Phase]:
        if not self._passes or not self._stages[output].is_of_update:
            return Subject.OUTPUT, Phase.LOSS
        if not self._outputs.shapes[
            output
        ]:  # Such as a norm of gradients, which a scaler may discard.
            return Subject.FLOW, Phase.BACKWARD
        if self._stages[output] is Stage.GRADIENT:
            return Subject.GRADIENT, Phase.BACKWARD
        return Subject.WEIGHT, Phase.UPDATE


def _abstract(leaf: Any) -> Any:
    """A donated array has only its type left."""
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if sums.is_deleted(leaf) else leaf
