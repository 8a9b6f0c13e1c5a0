"""Follows the flow of data through a step's jaxpr, from its arguments to each of its outputs."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from summaryd._backends.jax import internals


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each result has the values of the operand at its index, perhaps in another type or place.
COPIES = _words(
    """
    broadcast_in_dim convert_element_type copy device_put expand_dims name optimization_barrier
    pbroadcast pvary reduce_precision reshape reshard sharding_constraint squeeze stop_gradient
    summaryd_tap
    """
)
# Each element of a result is an element of some operand.
_CHOICES = _words(
    """
    clamp concatenate dynamic_slice dynamic_update_slice max min pad pmax pmin rem scatter select_n
    slice split stack transpose unstack
    """
)
_SUMS = _words("add add_any scatter-add sub")
ACROSS_DEVICES = _words("all_gather all_gather_invariant psum psum_invariant reduce_scatter")
_ARITHMETIC: dict[str, Any] = {x: getattr(operator, x) for x in ("add", "mul", "neg", "sub")}
_RANDOM = ("random_", "threefry")


class Pass(enum.IntEnum):
    FORWARD = 0
    BACKWARD = 1
    LATER = 2  # It uses what the backward pass gave.


class Share(NamedTuple):
    """How a value holds an argument, element by element. `0.9 * old + new` holds 0.9 of `old`."""

    factor: float = 1  # The part of the factor that is known when the step is traced.
    is_vague: bool = False  # The factor has another part, such as a scheduled learning rate.
    is_linear: bool = True
    is_mixed: bool = False  # Other data has been added to the argument, or chosen in its place.


@dataclasses.dataclass(frozen=True, eq=False)
class Flow:
    """Where a value comes from. A copy or a cast of the value has the very same `Flow`.

    Arguments go by their index among the jaxpr's, and a set of them is a mask of bits.
    """

    made_in: Pass = Pass.FORWARD
    # A gradient holds no argument, and neither does the result of a matmul or a reduction.
    shares: dict[int, Share] = dataclasses.field(default_factory=dict)
    reads: int = 0  # Every argument on which it depends.
    reads_directly: int = 0  # The same, apart from those that only seed its random numbers.
    # The size of the largest float array that it is an elementwise function of, or else infinity.
    # It tells a hyperparameter from data.
    width: float = 0
    known: float = 0  # Its constant term, such as the 1 of `1 - rate * decay`.
    is_constant: bool = False


_UNKNOWN = Flow()


class Flows:
    def __init__(self, closed: Any, indexes: Sequence[int]) -> None:
        """`indexes` has the number by which to know each of the jaxpr's arguments."""
        self.seeds = 0  # The arguments from which random numbers are drawn.
        self.read_by_backward = 0
        self.read_by_loss = 0  # The arguments that a differentiated function reads.
        self.has_backward = internals.has_backward(closed)
        self.given = {
            i: Flow(Pass.FORWARD, {i: Share()}, 1 << i, 1 << i, _width_of(aval))
            for i, aval in zip(indexes, closed.in_avals, strict=True)
        }
        self.outputs = self._run(closed, list(self.given.values()), is_backward=False)

    def _run(self, closed: Any, given: Sequence[Flow], is_backward: bool) -> list[Flow]:
        jaxpr = internals.opened(closed)[0]
        known = dict(zip(jaxpr.invars, given, strict=True))

        def read(atom: Any) -> Flow:
            if not isinstance(atom, core.Literal):
                return known.get(atom, _UNKNOWN)
            reals = (np.bool_, np.integer, np.floating)
            is_real = not atom.aval.shape and any(jnp.issubdtype(atom.aval.dtype, x) for x in reals)
            return (
                Flow(known=float(np.asarray(atom.val)), is_constant=True) if is_real else _UNKNOWN
            )

        for eqn in jaxpr.eqns:
            operands = list(map(read, eqn.invars))
            if internals.is_differentiated(eqn):
                self.read_by_loss |= _union(x.reads for x in operands)
            results = self._follow(eqn, operands, is_backward or internals.is_backward(eqn))
            known.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _follow(self, eqn: Any, operands: list[Flow], is_backward: bool) -> list[Flow]:
        name = eqn.primitive.name
        if (body := internals.body_of(eqn)) is not None:
            return self._run(body, operands, is_backward)
        if name == "cond":
            branches = [self._run(x, operands[1:], is_backward) for x in eqn.params["branches"]]
            return [_either(results, operands[0]) for results in zip(*branches, strict=True)]
        if name == "scan":
            fixed, carried = internals.scan_counts(eqn)
            return self._loop(eqn.params["jaxpr"], operands, fixed, carried, is_backward)
        if name == "while":
            tested, fixed = internals.while_counts(eqn)
            body, carry = eqn.params["body_jaxpr"], operands[fixed:]
            return self._loop(body, operands[tested:], fixed - tested, len(carry), is_backward)

        result = _opaque(operands)
        if name.startswith(_RANDOM):
            self.seeds |= _union(1 << i for operand in operands for i in operand.shares)
            result = dataclasses.replace(result, reads_directly=0)
        if is_backward:
            self.read_by_backward |= result.reads
            result = dataclasses.replace(result, made_in=Pass.BACKWARD)
        elif name in COPIES:
            return [
                dataclasses.replace(x, shares={}) if _size(new) > _size(old) and x.shares else x
                for new, old, x in zip(eqn.outvars, eqn.invars, operands, strict=False)
            ]
        elif internals.holds_backward(eqn):
            result = dataclasses.replace(result, made_in=Pass.LATER)
        elif (shares := _shares_after(eqn, operands)) is not None:
            width = max(x.width for x in operands)
            known, is_constant = _known_part(name, operands)
            result = dataclasses.replace(
                result, shares=shares, width=width, known=known, is_constant=is_constant
            )
        return [dataclasses.replace(result) if i else result for i in range(len(eqn.outvars))]

    def _loop(
        self, body: Any, operands: list[Flow], fixed: int, carried: int, is_backward: bool
    ) -> list[Flow]:
        """The factors are those of one iteration. Later ones only add what they newly bring in."""

        def iterate(carry: Sequence[Flow]) -> list[Flow]:
            carry = [_UNKNOWN if x.is_constant else x for x in carry]
            return self._run(
                body, [*operands[:fixed], *carry, *operands[fixed + carried :]], is_backward
            )

        results = iterate(operands[fixed : fixed + carried])
        while True:
            widened = list(map(_widened, results, iterate(results[:carried])))
            if all(map(operator.is_, results, widened)):
                return results
            results = widened


def _size(atom: Any) -> int:
    return math.prod(getattr(atom.aval, "shape", ()))


def _width_of(aval: Any) -> int:
    is_float = hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)
    return math.prod(aval.shape) if is_float and aval.shape else 0


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def _opaque(operands: Sequence[Flow]) -> Flow:
    """The result of an op that holds none of its operands element by element."""
    return Flow(
        Pass.LATER if any(x.made_in for x in operands) else Pass.FORWARD,
        reads=_union(x.reads for x in operands),
        reads_directly=_union(x.reads_directly for x in operands),
        width=math.inf if any(x.width for x in operands) else 0,
    )


def _either(results: Sequence[Flow], test: Flow) -> Flow:
    if all(result is results[0] for result in results):
        return results[0]
    shares = _chosen([result.shares for result in results], is_mixed=True)
    return dataclasses.replace(_opaque([*results, test]), shares=shares)


def _widened(first: Flow, later: Flow) -> Flow:
    """Returns `first` itself if a later iteration adds nothing to it."""
    new = {
        i: x._replace(factor=0, is_vague=True)
        for i, x in later.shares.items()
        if i not in first.shares
    }
    reads_more = later.reads & ~first.reads or later.reads_directly & ~first.reads_directly
    if not (new or reads_more or later.made_in > first.made_in):
        return first
    return dataclasses.replace(
        _opaque([first, later]),
        made_in=max(first.made_in, later.made_in),
        shares=first.shares | new,
    )


def _known_part(name: str, operands: Sequence[Flow]) -> tuple[float, bool]:
    """Returns `Flow.known` and `Flow.is_constant` for an op's result."""
    if name not in _ARITHMETIC:
        return 0, False
    return _ARITHMETIC[name](*(x.known for x in operands)), all(x.is_constant for x in operands)


def _shares_after(eqn: Any, operands: list[Flow]) -> dict[int, Share] | None:
    """None if the op does not work element by element."""
    name = eqn.primitive.name
    is_elementwise = name in internals.ELEMENTWISE
    if not (is_elementwise or name in _CHOICES or name in _SUMS or name in ACROSS_DEVICES):
        return None
    size = _size(eqn.outvars[0])
    # An operand that is broadcast is not held element by element.
    parts = [
        {} if is_elementwise and _size(atom) < size else x.shares
        for atom, x in zip(eqn.invars, operands, strict=True)
    ]
    if name in ("select_n", "dynamic_slice"):  # The other operands only say what to take.
        parts, operands = (
            (parts[1:], operands[1:]) if name == "select_n" else (parts[:1], operands[:1])
        )
    is_mixed = sum(not x.is_constant for x in operands) > 1
    if name in ("neg", "sub"):
        parts[-1] = _scaled(parts[-1], -1)
    if name in _SUMS or name == "neg":
        return _merged(parts, operator.add, is_mixed)
    if name in _CHOICES:
        return _chosen(parts, is_mixed)
    if name in ACROSS_DEVICES:
        parts = [{i: x._replace(is_vague=True) for i, x in part.items()} for part in parts]
    elif name == "mul":
        parts = [_times(parts[0], operands[1], size), _times(parts[1], operands[0], size)]
    elif name == "div":
        by = operands[1]
        is_number = by.is_constant and by.known != 0
        inverse = Flow(
            width=by.width, known=1 / by.known if is_number else 0, is_constant=is_number
        )
        parts = [_times(parts[0], inverse, size), _bent(parts[1])]
    else:
        parts = list(map(_bent, parts))
    return _merged(parts, max, is_mixed=False)


def _times(shares: dict[int, Share], other: Flow, size: int) -> dict[int, Share]:
    if other.is_constant:
        return _scaled(shares, other.known)
    is_hyperparameter = other.width < size
    if not is_hyperparameter:
        return _bent(shares)
    known = max(other.known, 0)  # The -1 of `scale - 1` says nothing about its sign.
    return {i: x._replace(factor=x.factor * known, is_vague=True) for i, x in shares.items()}


def _scaled(shares: dict[int, Share], by: float) -> dict[int, Share]:
    return {i: x._replace(factor=x.factor * by) for i, x in shares.items()}


def _bent(shares: dict[int, Share]) -> dict[int, Share]:
    return {i: x._replace(is_linear=False) for i, x in shares.items()}


def _chosen(parts: Sequence[dict[int, Share]], is_mixed: bool) -> dict[int, Share]:
    """Each argument has its highest factor, which is 0 in a part that does not hold it."""
    return {
        i: x._replace(factor=0) if x.factor < 0 and not all(i in part for part in parts) else x
        for i, x in _merged(parts, max, is_mixed).items()
    }


def _merged(parts: Sequence[dict[int, Share]], combine: Any, is_mixed: bool) -> dict[int, Share]:
    """`combine` takes two factors of one argument. A linear share wins over one that is not."""
    merged: dict[int, Share] = {}
    for part in parts:
        for index, share in part.items():
            old = merged.get(index)
            if old is None or share.is_linear > old.is_linear:
                merged[index] = share
            elif share.is_linear == old.is_linear:
                factor, is_vague = combine(old.factor, share.factor), old.is_vague or share.is_vague
                merged[index] = Share(
                    factor, is_vague, old.is_linear, old.is_mixed or share.is_mixed
                )
    if is_mixed:
        return {i: x if x.is_mixed else x._replace(is_mixed=True) for i, x in merged.items()}
    return merged
