"""Copies the job's Python objects, for a step whose Python code must run again to be traced."""

from __future__ import annotations

import types
from typing import Any

from summaryd._process import frames
from summaryd._watch import copies


class Copier(copies.Copier):
    def copy_special(self, value: Any) -> Any:
        """Arrays never change, and JAX and Flax know their transforms by identity."""
        kind = type(value)
        if kind is types.FunctionType:
            return value if frames.is_library(value.__code__.co_filename) else None
        is_transform = hasattr(kind, "lower") and callable(value)
        return value if is_transform or str(kind.__module__).startswith("jax") else None

    def copy_step(self, function: Any) -> Any:
        """The globals that the function itself names are copied too, such as a list of losses."""
        copy = self.copy(function)
        if type(copy) is not types.FunctionType:
            return copy
        code, scope = copy.__code__, copy.__globals__
        scope = scope | self.copy({name: scope[name] for name in code.co_names if name in scope})
        made = types.FunctionType(code, scope, None, copy.__defaults__, copy.__closure__)
        made.__kwdefaults__ = copy.__kwdefaults__
        return made
