"""Runs a step's jaxpr one primitive at a time, and follows each non-finite value."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from summaryd._backends.jax import internals, modules, shards, sums
from summaryd._backends.jax.calls import Call
from summaryd._process import frames
from summaryd._watch.array_origins import ArrayOrigins
from summaryd._watch.backend import Finder, NotSeen, Question
from summaryd._watch.checks import Phase, Site, Sites, Subject
from summaryd._watch.examine import Deadline
from summaryd._watch.origins import ForwardOp, Origin, Place, likeliest, made_at
from summaryd._watch.quiet import quietly


class _Context(NamedTuple):
    """What the equations of a jaxpr inherit from the equation that holds it."""

    stack: tuple[Any, ...] = ()
    source: tuple[str, int] | None = None
    for_backward: Sequence[bool] = ()  # For each output: only the backward pass needs it.


class Replayer(Finder):
    def __init__(self, sites: Sites) -> None:
        self._sites = sites

    def find(self, call: Any, question: Question) -> Origin | None:
        if not isinstance(call, Call) or call.plan is None:
            raise NotSeen("the step did not return")
        if any(map(sums.is_deleted, call.old)):
            raise NotSeen(
                "the step donates its arguments, and to keep them would double their memory. With "
                'on_nonfinite="skip" or "raise", or an evidence_mb above their size, they are kept'
            )
        plan, indexes = call.plan, call.array_indexes()
        sites = [
            plan.state.get(i) or self._sites.get(plan.input_names[i], Subject.INPUT)
            for i in indexes
        ]
        suspects = {i: plan.sites[i].subject for i in call.bad_outputs}
        # The job's Python code runs again only if its modules must be heard to be named.
        function = (
            call.function.uncompiled()
            if modules.may_have_unnamed_modules()
            else call.function.original
        )
        with modules.hearing_calls(modules.in_scope), quietly():
            arrays = [call.old[i] for i in indexes]
            return find_origin(call.as_pure(function, indexes), arrays, sites, question, suspects)


def find_origin(
    step: Callable[[list[Any]], list[Any]],
    arrays: Sequence[Any],
    sites: Sequence[Site | None],
    question: Question,
    suspects: Mapping[int, Subject],
    own_scopes_only: bool = False,
) -> Origin | None:
    """`sites` names the arrays. `suspects` has the outputs that may be blamed, by their index."""
    if not all(getattr(x, "is_fully_addressable", True) for x in arrays):
        raise NotSeen("the step's arrays span several processes, so one cannot replay it alone")
    jaxpr = jax.make_jaxpr(step)(list(arrays))
    if internals.uses_refs(jaxpr):
        raise NotSeen("the step uses a jax.Ref, whose old value is gone")
    replay = _Replay(internals.has_backward(jaxpr), own_scopes_only)
    given = [jnp.asarray(x) for x in arrays]
    for array, site in zip(given, sites, strict=True):
        if site is not None:
            replay.origins.name(array, site)
    # An op with no line of the user's, as in a library's layer, gets the line that called the step.
    caller = frames.source_in(frames.lines_of(sys._getframe()), replay.never_a_source)
    outputs = replay.run(jaxpr, given, _Context(source=caller))
    place = Place(None, Phase.LOSS)
    return question.first_origin(
        lambda group: (
            replay.origins.of(outputs[i], place)
            for i, subject in suspects.items()
            if subject in group
        )
    )


class _Replay:
    def __init__(self, has_backward: bool, own_scopes_only: bool) -> None:
        self.origins = ArrayOrigins()
        self._own_scopes_only, self._deadline = own_scopes_only, Deadline()
        # The phase of what is not differentiated.
        self._outside = Phase.INPUT if has_backward else Phase.LOSS
        libraries = ("jax", "flax", "equinox", "optax", "keras")
        self.never_a_source = frames.folders_of(
            *(sys.modules[x] for x in libraries if x in sys.modules)
        )
        # By module and line: the op to blame for a bad derivative.
        self._forward: dict[tuple[Any, ...], ForwardOp] = {}
        self._compiled: dict[Any, Any] = {}

    def run(self, closed: Any, args: Sequence[Any], context: _Context) -> list[Any]:
        jaxpr, constants = internals.opened(closed)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))
        is_slope = _slopes_in(jaxpr, context.for_backward or [False] * len(jaxpr.outvars))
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
            source = frames.source_in(internals.lines_of(eqn), self.never_a_source)
            if context.source and (source is None or frames.is_library(source[0])):
                source = context.source  # A library's own jit was traced for some other caller.
            is_derivative = _gives_slopes(eqn, is_slope)
            inner = _Context(
                context.stack + internals.stack_of(eqn),
                source,
                [is_slope.get(x, is_derivative) for x in eqn.outvars],
            )
            results = self._evaluate(jaxpr, eqn, list(map(read, eqn.invars)), inner)
            values.update(zip(eqn.outvars, results, strict=True))
            for atom in eqn.invars:
                if isinstance(atom, core.Var) and last_use[atom] == index:
                    values.pop(atom, None)
        return list(map(read, jaxpr.outvars))

    def _evaluate(self, jaxpr: Any, eqn: Any, args: list[Any], context: _Context) -> Sequence[Any]:
        name, params = eqn.primitive.name, eqn.params
        if name in internals.CALLS:
            return self.run(params[internals.CALLS[name]], args, context)
        if name == "cond":
            branches = params["branches"]
            return self.run(
                branches[min(max(int(args[0]), 0), len(branches) - 1)], args[1:], context
            )
        if name == "scan":
            return self._scan(eqn, args, context)
        if name == "while":
            return self._while(eqn, args, context)
        if _without_output(eqn) is None:
            return []
        if name == "xla_pmap":
            raise NotSeen("this release of JAX has a pmap that cannot be taken apart")
        variables = {
            x: arg for x, arg in zip(eqn.invars, args, strict=True) if isinstance(x, core.Var)
        }
        alone = jaxpr.replace(constvars=list(variables), invars=[], eqns=[eqn], outvars=eqn.outvars)
        if eqn.effects:
            alone = internals.rewritten(alone, _without_output)
        results: list[Any] = jax.core.eval_jaxpr(alone, list(variables.values()))
        if name == "shard_map":
            self._follow_shards(eqn, args, results, context)
        else:
            self._follow(name, args, results, context)
        return results

    def _follow_shards(
        self, eqn: Any, args: list[Any], results: list[Any], context: _Context
    ) -> None:
        body, parts = shards.unsharded(eqn, args)
        for part, whole in zip(parts, args, strict=True):
            self._copy_origins([part], [whole])
        for whole, part in zip(results, self.run(body, parts, context), strict=True):
            self._copy_origins([whole], [part])

    def _follow(self, op: str, args: list[Any], results: list[Any], context: _Context) -> None:
        module = internals.module_in(context.stack, self._own_scopes_only)
        is_backward = internals.has_transform(context.stack, "transpose")
        if is_backward:
            self._outside = Phase.UPDATE
        differentiated = internals.has_transform(context.stack, "jvp")
        if self._outside is Phase.UPDATE and not differentiated:
            module = None  # A scope here is the optimizer's.
        phase = Phase.FORWARD if module else Phase.LOSS if differentiated else self._outside
        place, key = Place(module, phase, op, context.source), (module, context.source)
        forward = self._forward.get(key) or ForwardOp(place)
        is_derivative = is_backward or (bool(results) and all(context.for_backward))
        if is_derivative:
            place = forward.place_of_derivative()
        operands, used = [x for x in args if sums.is_float(x)], []
        if op == "select_n" and self.origins.bad_stats(results[0]):
            chosen = np.asarray(args[0])
            used = [np.where(chosen == i, x, np.zeros((), x.dtype)) for i, x in enumerate(operands)]
        found = self.origins.follow(results, operands, op in internals.ELEMENTWISE, place, used)
        own = made_at(place, found, forward if is_derivative else None)
        is_likelier = forward.place.op not in internals.STEEP or (
            op in internals.STEEP and not forward.origin
        )
        if not is_derivative and (own or is_likelier):
            self._forward[key] = ForwardOp(place, own)

    def _iterate(self, body: Any, args: list[Any], context: _Context) -> Sequence[Any]:
        """A loop may be long, so only an iteration in which a value is born is taken apart."""
        if not body.effects:
            if body not in self._compiled:  # Take the first apart, to learn the ops of each line.
                self._compiled[body] = jax.jit(core.jaxpr_as_fun(body))
                return self.run(body, args, context)
            self._deadline.check()
            results: list[Any] = self._compiled[body](*args)
            parent = likeliest(x for arg in args for x in self.origins.made_by_an_op(arg))
            bad = [x for x in results if self.origins.bad_stats(x)]
            if not bad or (parent and parent.place.op and parent.stats.nan):
                self._copy_origins(results, args)
                return results
        return self.run(body, args, context)

    def _copy_origins(self, results: Sequence[Any], sources: Sequence[Any]) -> None:
        floats = [x for x in sources if sums.is_float(x)]
        self.origins.follow(results, floats, False, Place(None, Phase.LOSS, "scan"))

    def _scan(self, eqn: Any, args: list[Any], context: _Context) -> list[Any]:
        params = eqn.params
        fixed, carried = internals.scan_counts(eqn)
        carry, stacked = args[fixed : fixed + carried], args[fixed + carried :]
        rows: dict[int, Sequence[Any]] = {}
        for index in sorted(range(params["length"]), reverse=params["reverse"]):
            slices = [jax.lax.dynamic_index_in_dim(x, index, keepdims=False) for x in stacked]
            for part, whole in zip(slices, stacked, strict=True):
                self._copy_origins([part], [whole])
            results = self._iterate(params["jaxpr"], [*args[:fixed], *carry, *slices], context)
            carry, rows[index] = list(results[:carried]), results[carried:]
        for column, variable in enumerate(eqn.outvars[carried:]):
            parts = [rows[index][column] for index in sorted(rows)]
            carry.append(_stack(parts, variable.aval))
            self._copy_origins(carry[-1:], parts)
        return carry

    def _while(self, eqn: Any, args: list[Any], context: _Context) -> Sequence[Any]:
        params, (tested, fixed) = eqn.params, internals.while_counts(eqn)
        carry: Sequence[Any] = args[fixed:]
        test = params["cond_jaxpr"]
        if test.out_avals[0].shape:
            raise NotSeen("the step has a while_loop under vmap")
        while self._iterate(test, [*args[:tested], *carry], context._replace(for_backward=()))[0]:
            carry = self._iterate(params["body_jaxpr"], [*args[tested:fixed], *carry], context)
        return carry


def _stack(parts: list[Any], like: Any) -> Any:
    """jnp.stack would compile a program with one operand for each part."""
    if jnp.issubdtype(like.dtype, jax.dtypes.extended):
        return jnp.stack(parts)
    return jnp.asarray(np.array(parts, like.dtype).reshape(like.shape))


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
    return bool(used) and all(used)


def _without_output(eqn: Any) -> Any:
    """Returns None for a print or a tap, which must not show their values a second time."""
    if eqn.primitive.name == "io_callback":
        raise NotSeen("the step has an io_callback, which must not run twice")
    return None if eqn.effects and not eqn.outvars else eqn
