"""Runs a step's jaxpr one primitive at a time, and follows each non-finite value."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from summaryd._backends.jax import (
    equations,
    inputs,
    internals,
    modules,
    rules,
    shards,
    stages,
    sums,
)
from summaryd._backends.jax.calls import Call, Function
from summaryd._backends.jax.internals import Frame
from summaryd._backends.jax.loops import Iteration, Loops
from summaryd._backends.jax.stages import Stage
from summaryd._backends.jax.tape import Tape
from summaryd._process import frames
from summaryd._watch.array_origins import ArrayOrigins
from summaryd._watch.backend import Finder, NotSeen, Question
from summaryd._watch.checks import STATE, Phase, Site, Sites, Subject
from summaryd._watch.examine import Deadline
from summaryd._watch.origins import ForwardOp, Origin, Place, made_at
from summaryd._watch.quiet import quietly


class _Context(NamedTuple):
    """What the equations of a jaxpr inherit from the equation that holds it."""

    stack: tuple[Any, ...] = ()
    source: Frame | None = None
    frames: tuple[Frame, ...] = ()  # From the innermost outwards.
    iterations: tuple[Iteration, ...] = ()  # From the outermost inwards.
    for_backward: Sequence[bool] = ()  # For each output: only the backward pass needs it.
    stages: Sequence[Stage] = ()  # Of each operand.


class Replayer(Finder):
    def __init__(self, sites: Sites) -> None:
        self._sites = sites

    def find(self, call: Any, question: Question) -> Origin | None:
        origin = self._find(call, question)
        if origin and origin.place.op and question.subject:  # The call is an update by itself.
            origin.place, origin.site = origin.place._replace(module=None, phase=Phase.UPDATE), None
        return origin

    def _find(self, call: Any, question: Question) -> Origin | None:
        if not isinstance(call, Call) or call.plan is None:
            raise NotSeen("the step did not return")
        if any(map(sums.is_deleted, call.old)):
            raise NotSeen(
                "the step donates its arguments, and to keep them would double their memory. With "
                'on_nonfinite="skip" or "raise", or an evidence_mb above their size, they are kept'
            )
        plan, indexes = call.plan, _replayed_indexes(call)
        sites = [
            plan.state.get(i) or self._sites.get(plan.input_names[i], Subject.INPUT)
            for i in indexes
        ]
        suspects = {i: plan.sites[i] for i in call.bad_outputs}
        origin = _replay(call, sites, question, suspects)
        if origin and question.damaged:  # A bad metric is then not told as "made here".
            for check, stats in call.bad.items():
                check.given_kinds = stats.kinds if check.site.subject is Subject.OUTPUT else 0
        if origin is None or origin.place.op:
            return origin
        if origin.site is not None and origin.site in sites:
            index, tape = indexes[sites.index(origin.site)], call.function.tape
            if tape and (made := self._find_before(tape, call.given[index], origin.site, question)):
                return made
            if index in plan.state and index not in call.bad_at_start:
                if index not in plan.weights:  # The checker has added those.
                    sums.add_exact(
                        call,
                        origin.site,
                        Phase.INPUT,
                        jnp.asarray(call.old[index]),
                        call.first_order,
                    )
                raise NotSeen(
                    f'"{origin.site.name}" was already not finite when the step took it. Look at '
                    "the code that changes or loads it between steps"
                )
        # What is no argument is a number in the step's code, or an array in its closure.
        origin.site = origin.site or self._sites.get("constant", Subject.INPUT)
        origin.is_data, origin.sample = inputs.describe(call, origin.site.name)
        return origin

    def _find_before(self, tape: Tape, array: Any, site: Site, question: Question) -> Origin | None:
        """Follows an argument of the step, which has `site`, into the calls that made it."""
        is_state = site.subject is not Subject.INPUT
        while (earlier := tape.maker_of(array)) is not None:
            call = Call(Function(earlier.function, 0), earlier.args, earlier.kwargs)
            if any(map(sums.is_deleted, call.old)):
                return None
            names, indexes = call.input_names(), _replayed_indexes(call)
            sites = [self._sites.get(names[i], Subject.INPUT) for i in indexes]
            asked = question._replace(groups=[(site.subject,)])
            origin = _replay(call, sites, asked, {earlier.output: site}, is_whole_step=False)
            if origin is not None and origin.place.op:
                if site.subject in (Subject.WEIGHT, Subject.STATE):
                    origin.place = origin.place._replace(module=None, phase=Phase.UPDATE)
                origin.site = site if is_state else None
                return origin
            if origin is None or origin.site not in sites:
                return None
            array = call.old[indexes[sites.index(origin.site)]]
            if isinstance(array, np.ndarray) and not is_state:
                origin.is_data, origin.sample = inputs.is_data(array, origin.site.name), None
                return origin
        return None


def _replayed_indexes(call: Call) -> list[int]:
    """Only of `jax.jit` is it known which Python numbers it traces."""
    return call.array_indexes(with_numbers=call.function.jit_options is not None)


def _replay(
    call: Call,
    sites: Sequence[Site],
    question: Question,
    suspects: Mapping[int, Site],
    is_whole_step: bool = True,
) -> Origin | None:
    # The job's Python code runs again only if its modules must be heard to be named.
    function, indexes = call.function, _replayed_indexes(call)
    run = function.uncompiled() if modules.may_have_unnamed_modules() else function.original
    with modules.hearing_calls(modules.in_scope), quietly():
        step, arrays = call.as_pure(run, indexes), [call.old[i] for i in indexes]
        return find_origin(step, arrays, sites, question, suspects, False, is_whole_step)


def find_origin(
    step: Callable[[list[Any]], list[Any]],
    arrays: Sequence[Any],
    sites: Sequence[Site | None],
    question: Question,
    suspects: Mapping[int, Site],
    own_scopes_only: bool = False,
    is_whole_step: bool = True,
) -> Origin | None:
    """`sites` names the arrays. `suspects` has the outputs that may be blamed, by their index."""
    if not all(getattr(x, "is_fully_addressable", True) for x in arrays):
        raise NotSeen("the step's arrays span several processes, so one cannot replay it alone")
    jaxpr = jax.make_jaxpr(step)(list(arrays))
    if internals.uses_refs(jaxpr):
        raise NotSeen("the step uses a jax.Ref, whose old value is gone")

    def search(jaxpr: Any, own_rules: rules.Rules) -> tuple[Origin | None, bool]:
        is_all_loss = is_whole_step and not internals.has_backward(jaxpr)
        replay = _Replay(is_all_loss, own_scopes_only, own_rules)
        return replay.search(jaxpr, arrays, sites, question, suspects)

    own_rules = rules.Rules()
    origin, may_be_in_rule = search(jaxpr, own_rules)
    if may_be_in_rule:
        jaxpr = own_rules.trace(step, list(arrays))
        if own_rules.calls:
            return search(jaxpr, own_rules)[0] or origin
    return origin


class _Replay:
    def __init__(self, is_all_loss: bool, own_scopes_only: bool, own_rules: rules.Rules) -> None:
        """`is_all_loss`: the step takes no gradient, so nothing tells its phases apart."""
        self.origins = ArrayOrigins()
        self._is_all_loss, self._own_scopes_only = is_all_loss, own_scopes_only
        self._rules, self._deadline = own_rules, Deadline()
        self._loops, self._equations = Loops(self.origins, self._deadline), equations.Equations()
        libraries = ("jax", "flax", "equinox", "optax", "keras")
        self._never_a_source = frames.folders_of(
            *(sys.modules[x] for x in libraries if x in sys.modules)
        )
        # By module and call: the op to blame for a bad derivative.
        self._forward: dict[tuple[Any, ...], ForwardOp] = {}
        self._births: dict[int, _Context] = {}  # Where each value was made, by `Origin.serial`.
        self._orphans: set[Origin] = set()  # Made by the derivative of no op that was seen.
        # The values of ops such as a schedule's, which are the update's if it reads them first.
        self._unplaced: set[Origin] = set()

    def search(
        self,
        jaxpr: Any,
        arrays: Sequence[Any],
        sites: Sequence[Site | None],
        question: Question,
        suspects: Mapping[int, Site],
    ) -> tuple[Origin | None, bool]:
        """Also returns whether the op may be inside a custom derivative."""
        given = [jnp.asarray(x) for x in arrays]
        for array, site in zip(given, sites, strict=True):
            if site is not None:
                self.origins.name(array, site)
        # An op with no line of the user's, as in a library's layer, gets that of the step's call.
        callers = tuple(internals.frames_from(sys._getframe()))
        outputs = self.run(jaxpr, given, _Context((), self._source_in(callers), callers))
        found = {i: self.origins.of(outputs[i], Place(None, Phase.LOSS)) for i in suspects}
        origin = question.first_origin(
            lambda group: (found[i] for i, site in suspects.items() if site.subject in group)
        )
        if origin is None or (birth := self._births.get(origin.serial)) is None:
            return origin, False
        origin.place = origin.place._replace(stack=_stack_at(birth))
        if origin.facts is not None:
            origin.facts.text += "".join(f", in {x.in_full()}" for x in reversed(birth.iterations))
        if not origin.place.op:
            return origin, False
        subjects = {site.subject for site in suspects.values()}
        is_only_damage = subjects.isdisjoint((Subject.LOSS, Subject.WEIGHT, Subject.GRADIENT))
        if origin.place.phase is Phase.UPDATE or is_only_damage:
            # The op goes by the name of the state that it wrote, not of one that went bad later.
            state = [i for i, x in suspects.items() if x.subject in STATE and found[i] is origin]
            state.sort(
                key=lambda i: (
                    not self._loops.was_hit_first(outputs[i], origin),
                    outputs[i].shape != origin.shape,
                    STATE.index(suspects[i].subject),
                )
            )
            origin.site = suspects[state[0]] if state else None
        return origin, origin in self._orphans or rules.may_be_in_rule(birth.frames)

    def _source_in(self, own: Sequence[Frame]) -> Frame | None:
        source = frames.source_in((x[:3] for x in own), self._never_a_source)
        return next((x for x in own if x[:2] == source), None)

    def run(self, closed: Any, args: Sequence[Any], context: _Context) -> list[Any]:
        jaxpr, constants = internals.opened(closed)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))
        is_slope = _slopes_in(jaxpr, context.for_backward or [False] * len(jaxpr.outvars))
        known_stages = dict(zip(jaxpr.invars, context.stages, strict=False))
        users = [*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars]
        last_use = {x: i for i, used in enumerate(users) for x in used if isinstance(x, core.Var)}

        def read(atom: Any) -> Any:
            if isinstance(atom, core.Var):
                return values[atom]
            literal = np.array(atom.val, atom.aval.dtype)
            self.origins.forget(literal)
            return literal

        for index, eqn in enumerate(jaxpr.eqns):
            self._deadline.check()
            own_frames = self._rules.frames_of(eqn)
            source = self._source_in(own_frames)
            if context.source and (source is None or frames.is_library(source.path)):
                source = context.source  # A library's own jit was traced for some other caller.
            is_derivative = _gives_slopes(eqn, is_slope)
            inner = _Context(
                context.stack + internals.stack_of(eqn),
                source,
                (*own_frames, *context.frames),
                context.iterations,
                [is_slope.get(x, is_derivative) for x in eqn.outvars],
                stages.of_atoms(eqn.invars, known_stages),
            )
            known_stages.update(zip(eqn.outvars, stages.of_results(eqn, inner.stages), strict=True))
            results = self._evaluate(jaxpr, eqn, list(map(read, eqn.invars)), inner)
            values.update(zip(eqn.outvars, results, strict=True))
            for atom in eqn.invars:
                if isinstance(atom, core.Var) and last_use[atom] == index:
                    values.pop(atom, None)
        return list(map(read, jaxpr.outvars))

    def _evaluate(self, jaxpr: Any, eqn: Any, args: list[Any], context: _Context) -> Sequence[Any]:
        name, params = eqn.primitive.name, eqn.params
        if name in internals.CALLS:
            if not (_is_differentiated(eqn, context) or eqn.effects):
                results = self._equations.run(jaxpr, eqn, args)
                if not any(map(self.origins.bad_stats, results)):
                    self.origins.pass_on(results, ())
                    return results
            return self.run(params[internals.CALLS[name]], args, context)
        if name == "cond":
            branch = params["branches"][min(max(int(args[0]), 0), len(params["branches"]) - 1)]
            return self.run(branch, args[1:], context._replace(stages=context.stages[1:]))
        if name in ("scan", "while"):
            return self._loop(eqn, args, context)
        if internals.without_output(eqn) is None:
            return []
        if name == "xla_pmap":
            raise NotSeen("this release of JAX has a pmap that cannot be taken apart")
        results = self._equations.run(jaxpr, eqn, args)
        if name == "shard_map":
            self._follow_shards(eqn, args, results, context)
        else:
            self._follow(eqn, args, results, context)
        return results

    def _follow_shards(
        self, eqn: Any, args: list[Any], results: list[Any], context: _Context
    ) -> None:
        body, parts = shards.unsharded(eqn, args)
        for part, whole in zip(parts, args, strict=True):
            self.origins.pass_on([part], [whole])
        for whole, part in zip(results, self.run(body, parts, context), strict=True):
            self.origins.pass_on([whole], [part])

    def _loop(self, eqn: Any, args: list[Any], context: _Context) -> Sequence[Any]:
        is_scan = eqn.primitive.name == "scan"
        inner = context._replace(
            stages=context.stages[0 if is_scan else internals.while_counts(eqn)[0] :]
        )

        def take_apart(body: Any, args: list[Any], index: int) -> list[Any]:
            iteration = Iteration(eqn.primitive.name, index, context.source)
            return self.run(body, args, inner._replace(iterations=(*inner.iterations, iteration)))

        # The derivative of a loop is another loop, which must find the ops of this one known.
        shows_first = internals.has_transform(context.stack, "jvp")
        if not is_scan:
            return self._loops.run_while(eqn, args, take_apart, shows_first)
        results = () if shows_first else stages.of_results(eqn, context.stages)
        updated = [i for i, stage in enumerate(results) if stage is Stage.UPDATED]
        return self._loops.run_scan(eqn, args, take_apart, shows_first, updated)

    def _place_of(self, eqn: Any, context: _Context) -> Place:
        """As if the op were no derivative."""
        module = internals.module_in(context.stack, self._own_scopes_only)
        stage = max(stages.of_results(eqn, context.stages), default=Stage.GIVEN)
        if internals.has_transform(context.stack, "jvp") or self._is_all_loss:
            phase = Phase.FORWARD if module else Phase.LOSS
        elif stage.is_of_update:
            module, phase = None, Phase.UPDATE  # A scope here is the optimizer's.
        elif Stage.LOSS in context.stages and not module:
            phase = Phase.LOSS
        else:  # Such as preprocessing, a rollout or an evaluation. It goes by its function's name.
            sources = (x for x in context.frames if not x.path.startswith(self._never_a_source))
            own = (x.function for x in sources if not frames.is_library(x.path))
            module = module or next((name for name in own if name.isidentifier()), "step")
            phase = Phase.FORWARD
        return Place(module, phase, eqn.primitive.name, context.source and context.source[:2])

    def _follow(self, eqn: Any, args: list[Any], results: list[Any], context: _Context) -> None:
        place = self._place_of(eqn, context)
        op, key = place.op, (place.module, context.source)
        forward = self._forward.get(key) or ForwardOp(place)
        is_backward = internals.has_transform(context.stack, "transpose")
        in_rule = rules.after_rule(context.stack)
        # If the loss is not returned, only the derivative of its last op reads that op's result.
        is_slope = bool(results) and all(context.for_backward)
        is_first_op = key not in self._forward and not rules.may_be_in_rule(context.frames)
        is_for_backward = is_backward or (is_slope and not (is_first_op and in_rule is None))
        # The op of a custom derivative is the job's own, unless the rule differentiates it in turn.
        is_written_out = in_rule is not None and not internals.has_transform(in_rule, "jvp")
        is_derivative = is_for_backward and not is_written_out
        if is_derivative:
            place = forward.place_of_derivative()
        elif is_for_backward:
            place = place._replace(phase=Phase.BACKWARD, is_explicit=True)
        operands, used = [x for x in args if sums.is_float(x)], []
        if op == "select_n" and self.origins.bad_stats(results[0]):
            chosen = np.asarray(args[0])
            used = [np.where(chosen == i, x, np.zeros((), x.dtype)) for i, x in enumerate(operands)]
        found = self.origins.follow(results, operands, op in internals.ELEMENTWISE, place, used)
        own = made_at(place, found, forward if is_derivative else None)
        if own and is_derivative and key not in self._forward:
            self._orphans.add(own)
        for origin in found:
            self._births.setdefault(origin.serial, context)
            if not origin.place.op and not origin.place.source:  # A loop only handed it on.
                origin.place = place._replace(op="")
        self._place_by_reader(found, place, context)
        is_likelier = forward.place.op not in internals.STEEP or (
            op in internals.STEEP and not forward.origin
        )
        if not is_for_backward and (own or is_likelier):
            self._forward[key] = ForwardOp(place, own)

    def _place_by_reader(self, found: list[Origin], reader: Place, context: _Context) -> None:
        if reader.phase is Phase.UPDATE:
            for origin in self._unplaced.intersection(found):
                origin.place = origin.place._replace(module=None, phase=Phase.UPDATE)
        if reader.phase is Phase.UPDATE or internals.has_transform(context.stack, "jvp"):
            self._unplaced.difference_update(found)
        else:
            self._unplaced.update(origin for origin in found if origin.place is reader)


def _is_differentiated(eqn: Any, context: _Context) -> bool:
    """Its ops must be seen even if they are finite, since a derivative is put down to one."""
    return internals.has_transform(context.stack, "jvp") or internals.holds_backward(eqn)


def _stack_at(context: _Context) -> tuple[frames.Frame, ...]:
    """The frame that runs a loop says which iteration it is."""
    stack = list(frames.short_stack(x[:3] for x in context.frames if internals.is_worth_showing(x)))
    for iteration in reversed(context.iterations):
        if iteration.source:
            path, line, function, _ = iteration.source
            if (path, line, function) not in stack:
                stack.insert(0, (path, line, function))
            stack[stack.index((path, line, function))] = path, line, f"{function}, {iteration}"
    return tuple(stack)


def _slopes_in(jaxpr: Any, for_backward: Sequence[bool]) -> dict[Any, bool]:
    """For each variable that is used, whether only the backward pass needs it.

    JAX computes a slope such as that of sqrt in the forward pass. `for_backward` is the answer for
    each output.
    """
    is_slope: dict[Any, bool] = {}

    def use(atom: Any, only_backward: bool) -> None:
        if not isinstance(atom, core.Literal):
            is_slope[atom] = is_slope.get(atom, True) and only_backward

    for atom, only_backward in zip(jaxpr.outvars, for_backward, strict=True):
        use(atom, only_backward)
    for eqn in reversed(jaxpr.eqns):
        only_backward = internals.is_backward(eqn) or _gives_slopes(eqn, is_slope)
        for atom in eqn.invars:
            use(atom, only_backward)
    return is_slope


def _gives_slopes(eqn: Any, is_slope: dict[Any, bool]) -> bool:
    used = [is_slope[x] for x in eqn.outvars if x in is_slope]
    if len(used) < len(eqn.outvars) and internals.jaxprs_in(eqn):
        return False  # Under `grad`, nothing uses the loss that a jitted function returns.
    return bool(used) and all(used)
