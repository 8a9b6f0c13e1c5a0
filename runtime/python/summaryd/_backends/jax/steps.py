"""Calls a user's step function, so that its outputs are summed and its arguments survive."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from summaryd._backends.jax import internals, modules, sums

_copies_of = jax.jit(lambda arrays: [jnp.copy(x) for x in arrays])


def size_of(tree: Any) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))


def with_sums(result: Any) -> tuple[Any, Any]:
    """The barrier keeps XLA from fusing the step's own ops in another way."""
    leaves, structure = jax.tree.flatten(result)
    leaves = jax.lax.optimization_barrier(leaves)
    return structure.unflatten(leaves), sums.sums_of([x for x in leaves if sums.is_float(x)])


class Call:
    """One call. Its `inputs` and `outputs` are pytrees, with an NNX object as its variables."""

    def __init__(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._step, self._count = step, len(args)
        self.arguments = dict(zip(step.names_for(len(args)), args, strict=True)) | kwargs
        self.variables = step.variables_in(self.arguments)
        self.inputs = self.arguments | self.variables
        self.old, self.structure = jax.tree.flatten(self.inputs)

    def apply(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        values = [arguments[name] for name in self.arguments]
        keywords = list(zip(self.arguments, values, strict=True))[self._count :]
        return function(*values[: self._count], **dict(keywords))

    def as_pure(self, function: Callable[..., Any]) -> Callable[[list[Any]], list[Any]]:
        """From the arrays among the inputs' leaves to the outputs' leaves, with 0 for no array."""

        def pure(arrays: list[Any]) -> list[Any]:
            given = iter(arrays)
            leaves = [next(given) if sums.is_array(x) else x for x in self.old]
            arguments, variables = self.structure.unflatten(leaves), {}
            if self.variables:
                nodes = sys.modules["flax.nnx"].clone(
                    {x: self.arguments[x] for x in self.variables}
                )
                for name, node in nodes.items():
                    variables[name] = modules.variables_of(node)
                    modules.assign(variables[name], arguments[name])
                arguments |= nodes
            outputs = jax.tree.leaves((self.apply(function, arguments), variables))
            return [x if sums.is_array(x) else 0 for x in outputs]

        return pure

    def put_back(self, variables: dict[str, Any]) -> None:
        for name, own in self.variables.items():
            modules.assign(own, variables[name])


class Step:
    def __init__(self, function: Callable[..., Any], cap: float) -> None:
        """It keeps what the function donates, if that is no more than `cap` bytes."""
        self.function, self._cap = function, cap
        self._jit = internals.jit_options(function)
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        self._names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
        self._nodes: dict[str, tuple[Any, dict[str, Any]]] = {}
        self._donated: dict[Any, Sequence[int]] = {}  # By the inputs' structure.
        self._compiled = functools.cache(self._compile)

    def names_for(self, count: int) -> list[str]:
        return [*self._names[:count], *(f"arg{i}" for i in range(len(self._names), count))]

    def variables_in(self, arguments: dict[str, Any]) -> dict[str, dict[str, Any]]:
        found = {}
        for name, node in arguments.items():
            if modules.is_nnx(node) and self._jit is None:
                if self._nodes.get(name, (None,))[0] is not node:
                    self._nodes[name] = node, modules.variables_of(node)
                found[name] = self._nodes[name][1]
        return found

    def uncompiled(self) -> Callable[..., Any]:
        """Unlike the jitted function, this runs its Python code at each trace."""
        package = type(self.function).__module__.partition(".")[0]
        is_jitted = self._jit is not None or package in ("flax", "equinox")
        return getattr(self.function, "__wrapped__", self.function) if is_jitted else self.function

    def _compile(self, donates: bool) -> Any:
        options = {k: v for k, v in (self._jit or {}).items() if donates or "donate" not in k}
        return jax.jit(lambda *args, **kwargs: with_sums(self.function(*args, **kwargs)), **options)

    def run(self, call: Call) -> tuple[Any, Any]:
        """Returns the outputs, and the sums of their float leaves. Puts copies in `call.old`."""
        if self._jit is not None:
            donated = [
                value
                for index, (name, value) in enumerate(call.arguments.items())
                if index in self._jit["donate_argnums"] or name in self._jit["donate_argnames"]
            ]
            result, summed = call.apply(
                self._compiled(size_of(donated) > self._cap), call.arguments
            )
            return (result, {}), summed
        # Another library's jit shows what it donates only by deleting it.
        kept = self._donated.get(call.structure)
        if kept is None:
            kept = [i for i, x in enumerate(call.old) if isinstance(x, jax.Array)]
        arrays = [call.old[i] for i in kept]
        copies = _copies_of(arrays) if arrays and size_of(arrays) <= self._cap else []
        outputs = call.apply(self.function, call.arguments), call.variables
        self._donated[call.structure] = [i for i in kept if sums.is_deleted(call.old[i])]
        for index, copy in zip(kept, copies, strict=False):
            call.old[index] = copy if sums.is_deleted(call.old[index]) else call.old[index]
        floats = [x for x in jax.tree.leaves(outputs) if sums.is_float(x)]
        return outputs, sums.compiled_sums_of(floats)
