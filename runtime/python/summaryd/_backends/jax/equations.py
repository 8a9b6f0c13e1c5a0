"""Runs one equation of a jaxpr.

Most of a replay's time goes into compiling them. So NumPy runs those that only move values, and
the rest are compiled in a hurry.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from summaryd._backends.jax import internals

_MAX_SIZE = 1 << 20
_QUICK = {"xla_cpu_use_fusion_emitters": False}
_QUICKEST = _QUICK | {"xla_backend_optimization_level": 0}


def _broadcast(params: Any, x: Any) -> Any:
    sizes = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
    shape = params["shape"]
    return np.broadcast_to(x.reshape([sizes.get(i, 1) for i in range(len(shape))]), shape)


def _slice(params: Any, x: Any) -> Any:
    strides = params["strides"] or [1] * x.ndim
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda params, *parts: np.concatenate(parts, params["dimension"]),
    "reshape": lambda params, x: x.transpose(params["dimensions"] or range(x.ndim)).reshape(
        params["new_sizes"]
    ),
    "select_n": lambda _, which, *cases: np.select([which == i for i in range(len(cases))], cases),
    "slice": _slice,
    "squeeze": lambda params, x: x.squeeze(tuple(params["dimensions"])),
    "transpose": lambda params, x: x.transpose(params["permutation"]),
}


@functools.cache
def _can_hurry() -> bool:
    """Not every release of XLA has the options."""
    if jax.default_backend() != "cpu" or jax.device_count() > 1:
        return False
    try:
        jax.jit(lambda: 0, compiler_options=_QUICKEST)()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def compile_body(body: Any) -> Any:
    """For a loop's body, which may run many times."""
    silent = internals.rewritten(body, internals.without_output) if body.effects else body
    return jax.jit(core.jaxpr_as_fun(silent), compiler_options=_QUICK if _can_hurry() else None)


class Equations:
    def __init__(self) -> None:
        self._compiled: dict[Any, Any] = {}

    def run(self, jaxpr: Any, eqn: Any, args: Sequence[Any]) -> list[Any]:
        if (result := _on_host(eqn, args)) is not None:
            return [result]
        given = {x: arg for x, arg in zip(eqn.invars, args, strict=True) if isinstance(x, core.Var)}
        alone = jaxpr.replace(constvars=list(given), invars=[], eqns=[eqn], outvars=eqn.outvars)
        if eqn.effects:
            alone = internals.rewritten(alone, internals.without_output)
        run = functools.partial(jax.core.eval_jaxpr, alone)
        is_small = all(getattr(x.aval, "size", 0) <= _MAX_SIZE for x in (*given, *eqn.outvars))
        if is_small and not eqn.effects and _can_hurry():
            places = {x: i for i, x in enumerate(given)}
            operands = [
                places[x] if isinstance(x, core.Var) else np.asarray(x.val).tobytes()
                for x in eqn.invars
            ]
            key = (eqn.primitive, *eqn.params.items(), *operands, *(x.aval for x in eqn.invars))
            with contextlib.suppress(TypeError):  # A parameter cannot be hashed.
                run = self._compiled.setdefault(key, jax.jit(run, compiler_options=_QUICKEST))
        return list(run(list(given.values())))


def _on_host(eqn: Any, args: Sequence[Any]) -> Any:
    """None if JAX must run the equation."""
    move = _MOVES.get(eqn.primitive.name)
    if move is None or jax.device_count() > 1:  # NumPy would lose an array's sharding.
        return None
    types = [x.aval for x in (*eqn.invars, *eqn.outvars)]
    if any(getattr(x.dtype, "isbuiltin", 0) != 1 or x.size > _MAX_SIZE for x in types):
        return None
    return np.array(move(eqn.params, *map(np.asarray, args)), types[-1].dtype)
