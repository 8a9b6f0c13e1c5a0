"""Tells the value that a step differentiates from the metrics that it computes beside it.

No equation joins that value to the backward pass. But a derivative has the stack of its op, so the
stacks show which ops the gradient went through.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend import core

from summaryd._backends.jax import flow, internals

# A loss is still one after these, as when it is averaged over replicas or iterations.
_GATHERS = flow.COPIES | flow.ACROSS_DEVICES | {"concatenate", "reduce_sum", "slice", "stack"}


class Rank(NamedTuple):
    """The lower, the likelier: the first loss of the step, and a total before its terms."""

    is_repeated: bool  # The loss's own code computed it again, as beside `jax.grad`.
    after_backward: int
    before_end: int


def among_outputs(closed: Any) -> list[int] | None:
    """The outputs that are a loss or a term of one, the likeliest first.

    None if no scalar is seen to be differentiated, whether the step returns it or not.
    """
    search = _Search()
    search.note_derivatives(closed, (), is_backward=False)
    ranks = search.run(closed, [], (), ())
    found = sorted((rank, i) for i, rank in enumerate(ranks) if rank)
    best = [i for rank, i in found if rank.is_repeated == found[0][0].is_repeated]
    return best if search.has_found else None


class _Search:
    def __init__(self) -> None:
        self._derived: set[tuple[Any, ...]] = set()
        self._derived_ops: set[tuple[Any, ...]] = set()  # Only the innermost call of each.
        self.has_found = False
        self._forward = self._backward = 0  # How many equations of each pass have gone by.

    def note_derivatives(self, closed: Any, calls: tuple[Any, ...], is_backward: bool) -> None:
        for eqn in internals.opened(closed)[0].eqns:
            # JAX 0.6 also recomputes parts of a metric, which no gradient goes through.
            if (is_backward and not internals.is_recomputed(eqn)) or internals.holds_backward(eqn):
                own = internals.calls_of(eqn) + calls
                if is_derivative := is_backward or internals.is_backward(eqn):
                    self._derived.add(own)
                    self._derived_ops.add(own[:1])
                for body in internals.jaxprs_in(eqn):
                    self.note_derivatives(body, own, is_derivative)
                    if eqn.primitive.name in ("checkpoint", "remat2"):  # JAX inlines its forward.
                        self.note_derivatives(body, calls, is_derivative)

    def run(
        self, closed: Any, given: Sequence[Rank | None], calls: tuple[Any, ...], stack: Any
    ) -> list[Rank | None]:
        jaxpr = internals.opened(closed)[0]
        known = dict(zip(jaxpr.invars, given or itertools.repeat(None), strict=False))
        arguments = set(jaxpr.invars)

        def read(atoms: Sequence[Any]) -> list[Rank | None]:
            return [known.get(x) if isinstance(x, core.Var) else None for x in atoms]

        for eqn in jaxpr.eqns:
            if internals.is_backward(eqn):
                self._backward += 1
                continue
            results = self._follow(eqn, read(eqn.invars), arguments, calls, stack)
            known.update(zip(eqn.outvars, results, strict=False))
        return read(jaxpr.outvars)

    def _follow(
        self, eqn: Any, ranks: list[Rank | None], arguments: set[Any], calls: Any, stack: Any
    ) -> list[Rank | None]:
        name, stack = eqn.primitive.name, stack + internals.stack_of(eqn)
        if name == "cond":
            bodies, ranks = eqn.params["branches"], ranks[1:]
        elif name == "while":
            bodies, ranks = [eqn.params["body_jaxpr"]], ranks[internals.while_counts(eqn)[0] :]
        else:
            body = eqn.params["jaxpr"] if name == "scan" else internals.body_of(eqn)
            bodies = [] if body is None else [body]
        if bodies:
            results = [self.run(x, ranks, internals.calls_of(eqn) + calls, stack) for x in bodies]
            return [min(filter(None, x), default=None) for x in zip(*results, strict=True)]

        rank = min(filter(None, ranks), default=None)
        if _gives_scalars(eqn, stack):
            self._forward += 1
            own = internals.calls_of(eqn) + calls
            is_sum = rank and name in ("add", "sub")  # Its derivative has no equation.
            if internals.has_transform(stack, "jvp"):
                if is_sum or own in self._derived:
                    self.has_found = True
                    return [Rank(False, self._backward, -self._forward)] * len(eqn.outvars)
            elif own and own[:1] in self._derived_ops and (not rank or rank.is_repeated):
                return [Rank(True, self._backward, -self._forward)] * len(eqn.outvars)
        others = (x for x, known in zip(eqn.invars, ranks, strict=True) if not known)
        is_plain = all(isinstance(x, core.Literal) or x in arguments for x in others)
        is_kept = name in _GATHERS or (name in ("add", "div", "mul", "neg", "sub") and is_plain)
        return [rank if is_kept else None] * len(eqn.outvars)


def _gives_scalars(eqn: Any, stack: Sequence[Any]) -> bool:
    """Each `vmap` around the gradient adds an axis."""
    outside = itertools.takewhile(lambda x: not internals.has_transform([x], "jvp"), stack)
    axes = sum(internals.has_transform([x], "vmap") for x in outside)
    return all(len(getattr(x.aval, "shape", ())) <= axes for x in eqn.outvars)
