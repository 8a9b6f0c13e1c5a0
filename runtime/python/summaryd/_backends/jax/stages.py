"""Tells the ops of an update from the others that are not differentiated, such as a rollout's.

Their order does not tell: a step may update, and then act or evaluate with the new weights. The
body of a loop is judged by itself, as one iteration.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from summaryd._backends.jax import internals

_APPLY_WEIGHTS = ("conv_general_dilated", "dot_general", "gather")


class Stage(enum.IntEnum):
    """How far the step had come with what a value is made from."""

    GIVEN = 0
    LOSS = 1  # A differentiated function computed it, or all that it is made from.
    GRADIENT = 2
    UPDATED = 3  # A gradient has been added to it.
    USED = 4  # Updated weights have been applied to other data.

    @property
    def is_of_update(self) -> bool:
        return self in (Stage.GRADIENT, Stage.UPDATED)


def of_outputs(closed: Any, given: Sequence[Stage] = ()) -> list[Stage]:
    jaxpr = internals.opened(closed)[0]
    known = dict(zip(jaxpr.invars, given, strict=False))
    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, of_results(eqn, of_atoms(eqn.invars, known)), strict=True))
    return of_atoms(jaxpr.outvars, known)


def of_atoms(atoms: Sequence[Any], known: dict[Any, Stage]) -> list[Stage]:
    return [known.get(x, Stage.GIVEN) if isinstance(x, core.Var) else Stage.GIVEN for x in atoms]


def of_results(eqn: Any, operands: Sequence[Stage]) -> list[Stage]:
    name, params = eqn.primitive.name, eqn.params
    if internals.is_backward(eqn):
        stage = Stage.GRADIENT
    elif internals.is_differentiated(eqn):
        stage = Stage.LOSS
    elif (body := params["jaxpr"] if name == "scan" else internals.body_of(eqn)) is not None:
        return of_outputs(body, operands)
    elif name == "while":
        return of_outputs(params["body_jaxpr"], operands[internals.while_counts(eqn)[0] :])
    elif name == "cond":
        branches = [of_outputs(branch, operands[1:]) for branch in params["branches"]]
        return [max(stages) for stages in zip(*branches, strict=True)]
    else:
        stage = _of_primitive(eqn, operands)
    return [stage] * len(eqn.outvars)


def _of_primitive(eqn: Any, stages: Sequence[Stage]) -> Stage:
    operands = list(zip(eqn.invars, stages, strict=True))
    trained = [(x, stage) for x, stage in operands if stage.is_of_update]
    if not trained or not eqn.outvars:
        held = {stage for x, stage in operands if isinstance(x, core.Var)}
        return Stage.GIVEN if held == {Stage.GIVEN, Stage.LOSS} else max(held, default=Stage.GIVEN)
    name, stage = eqn.primitive.name, max(stage for _, stage in trained)
    others = [(x, own) for x, own in operands if isinstance(x, core.Var) and not own.is_of_update]
    if stage is Stage.GRADIENT:
        return Stage.UPDATED if others and name in ("add", "scatter-add", "sub") else stage
    # A scalar or a condition may steer an update, as in a line search.
    if any(own is Stage.USED and _size(x) > 1 and _is_float(x) for x, own in others):
        return Stage.USED
    is_broadcast = max(_size(x) for x, _ in trained) < _size(eqn.outvars[0])
    applies = name in _APPLY_WEIGHTS or (name in internals.ELEMENTWISE and is_broadcast)
    if applies and any(_size(x) > 1 for x, _ in others) and not _is_of_optax(eqn):
        return Stage.USED
    return stage


def _size(atom: Any) -> int:
    return math.prod(getattr(atom.aval, "shape", ()))


def _is_float(atom: Any) -> bool:
    return bool(jnp.issubdtype(atom.aval.dtype, jnp.inexact))


def _is_of_optax(eqn: Any) -> bool:
    return any("/optax/" in frame.path for frame in internals.frames_of(eqn))
