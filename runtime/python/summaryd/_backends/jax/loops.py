"""Replays a `scan` or a `while_loop`.

A loop may be long, so its body runs compiled. Only an iteration whose bad values differ from the
previous one's is taken apart.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from summaryd._backends.jax import equations, internals, sums
from summaryd._watch.array_origins import ArrayOrigins
from summaryd._watch.backend import NotSeen
from summaryd._watch.checks import NAN
from summaryd._watch.examine import Deadline
from summaryd._watch.origins import Origin

# Runs a body op by op, given its arguments and the iteration's index.
TakeApart = Callable[[Any, list[Any], int], list[Any]]


class Iteration(NamedTuple):
    kind: str
    number: int  # From 0. In a scan, the index in what it runs over.
    source: internals.Frame | None  # Of the loop.

    def __str__(self) -> str:
        return f"iteration {self.number} of its {self._loop}"

    def in_full(self) -> str:
        """For a text that does not show the loop's frame."""
        if self.source is None:
            return f"iteration {self.number} of a {self._loop}"
        where = f"{os.path.basename(self.source.path)}:{self.source.line}"
        return f"iteration {self.number} of the {self._loop} at {where}"

    @property
    def _loop(self) -> str:
        return "scan" if self.kind == "scan" else "while_loop"


class Loops:
    def __init__(self, origins: ArrayOrigins, deadline: Deadline) -> None:
        self._origins, self._deadline = origins, deadline
        self._compiled: dict[Any, Any] = {}
        # For a value that was born in a loop, the results that it reached in that same iteration.
        self._hit_first: dict[Origin, list[Any]] = {}

    def was_hit_first(self, array: Any, origin: Origin) -> bool:
        return any(array is x for x in self._hit_first.get(origin, ()))

    def run_scan(
        self,
        eqn: Any,
        args: list[Any],
        take_apart: TakeApart,
        shows_first: bool,
        updated: Sequence[int],
    ) -> list[Any]:
        """`updated` has the indexes of the results that are weights or the optimizer's state.

        With `shows_first`, the first iteration is taken apart even if it is finite.
        """
        params, (fixed, carried) = eqn.params, internals.scan_counts(eqn)
        run = _Run(self, params["jaxpr"], take_apart, shows_first, carried)
        carry, stacked = args[fixed : fixed + carried], args[fixed + carried :]
        are_bad = [self._origins.bad_stats(x) is not None for x in stacked]
        weights = [i for i in updated if i < carried]
        rows: dict[int, Sequence[Any]] = {}
        for index in sorted(range(params["length"]), reverse=params["reverse"]):
            # With every weight NaN, the rest of a long run has nothing more to show.
            if not (weights and run.is_stuck_with_nan_in(weights)):
                slices = _slices_of(stacked, index) if stacked else []
                for part, whole, is_bad in zip(slices, stacked, are_bad, strict=True):
                    self._origins.pass_on([part], [whole] * is_bad)
                results = run.iterate([*args[:fixed], *carry, *slices], index)
            carry, rows[index] = list(results[:carried]), results[carried:]
        run.end(carry)
        for column, variable in enumerate(eqn.outvars[carried:]):
            parts = [rows[index][column] for index in sorted(rows)]
            carry.append(_stack(parts, variable.aval))
            self._origins.pass_on(carry[-1:], list({id(x): x for x in parts}.values()))
        return carry

    def run_while(
        self, eqn: Any, args: list[Any], take_apart: TakeApart, shows_first: bool
    ) -> Sequence[Any]:
        params, (tested, fixed) = eqn.params, internals.while_counts(eqn)
        carry, test = args[fixed:], params["cond_jaxpr"]
        if test.out_avals[0].shape:
            raise NotSeen("the step has a while_loop under vmap")
        run = _Run(self, params["body_jaxpr"], take_apart, shows_first, len(carry))
        for index in itertools.count():
            if not self._run_compiled(test, [*args[:tested], *carry])[0]:
                break
            carry = run.iterate([*args[tested:fixed], *carry], index)
        run.end(carry)
        return carry

    def _run_compiled(self, body: Any, args: list[Any]) -> list[Any]:
        self._deadline.check()
        if body not in self._compiled:
            self._compiled[body] = equations.compile_body(body)
        return list(self._compiled[body](*args))


class _Run:
    """One run of a loop."""

    def __init__(
        self, loops: Loops, body: Any, take_apart: TakeApart, shows_first: bool, carried: int
    ) -> None:
        self._loops, self._origins = loops, loops._origins
        self._body, self._take_apart, self._carried = body, take_apart, carried
        self._results: list[Any] = []  # Of the previous iteration.
        self._kinds: list[int] = []  # Of the bad values in each of them.
        self._is_steady, self._must_show = False, shows_first and body not in loops._compiled
        self._hit_first: dict[Origin, list[int]] = {}

    def is_stuck_with_nan_in(self, indexes: Sequence[int]) -> bool:
        floats = [i for i in indexes if self._is_steady and sums.is_float(self._results[i])]
        return bool(floats) and all(self._kinds[i] & NAN for i in floats)

    def _kinds_in(self, arrays: list[Any]) -> list[int]:
        return [stats.kinds if stats else 0 for stats in map(self._origins.bad_stats, arrays)]

    def iterate(self, args: list[Any], index: int) -> list[Any]:
        results = self._loops._run_compiled(self._body, args)
        kinds = self._kinds_in(results)
        self._is_steady = kinds == self._kinds
        if self._must_show or (any(kinds) and not self._is_steady):
            self._must_show = False
            known = {origin for x in args for origin in self._origins.made_by_an_op(x)}
            results = self._take_apart(self._body, args, index)
            self._note_hits(results[: self._carried], known)
        else:
            for result, earlier in zip(results, self._results or results, strict=True):
                if self._is_steady:
                    self._origins.repeat(result, earlier)
                else:
                    self._origins.forget(result)
        self._results, self._kinds = results, kinds
        return results

    def _note_hits(self, carry: list[Any], known: set[Origin]) -> None:
        hits: dict[Origin, list[int]] = {}
        for index, array in enumerate(carry):
            for origin in set(self._origins.made_by_an_op(array)) - known:
                hits.setdefault(origin, []).append(index)
        for origin, indexes in hits.items():
            of_inner_loop = [i for i in indexes if self._loops.was_hit_first(carry[i], origin)]
            self._hit_first[origin] = of_inner_loop or indexes

    def end(self, carry: Sequence[Any]) -> None:
        for origin, indexes in self._hit_first.items():
            self._loops._hit_first[origin] = [carry[i] for i in indexes]


def _slices_at(arrays: list[Any], index: Any) -> list[Any]:
    return [jax.lax.dynamic_index_in_dim(x, index, keepdims=False) for x in arrays]


_slices_of = jax.jit(_slices_at)


def _stack(parts: list[Any], like: Any) -> Any:
    """jnp.stack would compile a program with one operand for each part."""
    if jnp.issubdtype(like.dtype, jax.dtypes.extended):
        return jnp.stack(parts)
    return jnp.asarray(np.array(parts, like.dtype).reshape(like.shape))
