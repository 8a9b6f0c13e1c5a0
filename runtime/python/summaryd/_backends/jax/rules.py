"""Traces a step so that the ops inside custom derivatives have their own lines.

JAX gives such an op the line that called the function, and does not mark it as a rule's.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax

from summaryd._backends.jax import internals
from summaryd._backends.jax.internals import RULE, Frame
from summaryd._process import patches

_OF_JAX = os.path.dirname(jax.__file__) + os.sep
_RULES_FILE = os.sep + "custom_derivatives.py"


def may_be_in_rule(frames: Sequence[Frame]) -> bool:
    return any(frame.path.endswith(_RULES_FILE) for frame in frames)


def after_rule(stack: Sequence[Any]) -> Sequence[Any] | None:
    """The scopes and transforms that were entered inside a rule. None for an op outside all."""
    starts = [i for i, x in enumerate(stack) if x.name.startswith(RULE)]
    return stack[starts[-1] + 1 :] if starts else None


class Rules:
    def __init__(self) -> None:
        # For each call of a function with a rule of the job's or a library's, where it was called.
        self.calls: list[list[Frame]] = []
        self._thread = threading.get_ident()

    def trace(self, step: Callable[[list[Any]], list[Any]], arrays: list[Any]) -> Any:
        """It runs the job's Python code again."""
        with (
            patches.wrap(jax.custom_jvp, "__call__", self._call),
            patches.wrap(jax.custom_vjp, "__call__", self._call),
            internals.tracing_anew(),
        ):
            return jax.make_jaxpr(lambda arrays: step(arrays))(arrays)

    def frames_of(self, eqn: Any) -> list[Frame]:
        """A rule may run long after the call, so the call's frames replace the outer ones."""
        frames = internals.frames_of(eqn)
        names = [x.name for x in internals.stack_of(eqn) if x.name.startswith(RULE)]
        if not names:
            return frames
        inner = itertools.takewhile(lambda frame: frame.path != __file__, frames)
        return [*inner, *self.calls[int(names[-1].removeprefix(RULE))]]

    def _call(self, call: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread or _is_of_jax(function):
            return call(function, *args, **kwargs)
        twin, scope = object.__new__(type(function)), f"{RULE}{len(self.calls)}"
        vars(twin).update(vars(function))
        self.calls.append(internals.frames_from(sys._getframe()))
        for name in ("jvp", "fwd", "bwd"):
            if rule := vars(function).get(name):
                setattr(twin, name, _in_scope(rule, scope))
        return call(twin, *args, **kwargs)


def _is_of_jax(function: Any) -> bool:
    """Such as `relu`. JAX also builds the function of `custom_gradient`, which is the job's."""
    code = getattr(inspect.unwrap(function.fun), "__code__", None)
    path = code.co_filename if code else ""
    return path.startswith(_OF_JAX) and not path.endswith(_RULES_FILE)


def _in_scope(rule: Callable[..., Any], scope: str) -> Callable[..., Any]:
    @functools.wraps(rule)
    def in_scope(*args: Any, **kwargs: Any) -> Any:
        with internals.with_own_lines(), jax.named_scope(scope):
            return rule(*args, **kwargs)

    return in_scope
