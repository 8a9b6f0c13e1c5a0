"""Follows the flow of data through a step's jaxpr."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

from jax.extend import core

from summaryd._backends.jax import internals


class Pass(enum.IntEnum):
    FORWARD = 0
    BACKWARD = 1
    LATER = 2  # It uses what the backward pass gave.


def passes_of(jaxpr: Any, given: Sequence[Pass] = ()) -> list[Pass]:
    """The pass that gives each output."""
    jaxpr = internals.opened(jaxpr)[0]
    known = dict(zip(jaxpr.invars, given, strict=False))

    def of(atoms: Sequence[Any]) -> list[Pass]:
        return [
            Pass.FORWARD if isinstance(x, core.Literal) else known.get(x, Pass.FORWARD)
            for x in atoms
        ]

    for eqn in jaxpr.eqns:
        if internals.is_backward(eqn):
            passes = [Pass.BACKWARD] * len(eqn.outvars)
        elif (body := internals.body_of(eqn)) is not None:
            passes = passes_of(body, of(eqn.invars))
        else:
            is_later = any(of(eqn.invars)) or internals.holds_backward(eqn)
            passes = [Pass.LATER if is_later else Pass.FORWARD] * len(eqn.outvars)
        known.update(zip(eqn.outvars, passes, strict=True))
    return of(jaxpr.outvars)
