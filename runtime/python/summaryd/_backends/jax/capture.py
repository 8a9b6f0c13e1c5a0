"""`summaryd.capture` for Flax and Equinox."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from summaryd._backends.jax import modules, sums
from summaryd._watch.activations import Activations, Filter


@contextlib.contextmanager
def capture_modules(
    model: Any, names: str | Sequence[str] | None, types: Any
) -> Iterator[Activations]:
    activations, wanted = Activations(), Filter(names, types)
    seen: list[str] = []
    roots: list[Any] = []

    def keep(name: str, module: Any, output: Any) -> None:
        seen.append(name)
        if wanted.wants(name, module):
            leaves, structure = jax.tree.flatten(output)
            arrays = {i: x for i, x in enumerate(leaves) if sums.is_array(x)}

            def add(values: dict[int, Any]) -> None:
                copies = [np.array(values[i]) if i in values else x for i, x in enumerate(leaves)]
                activations._add(name, structure.unflatten(copies))

            jax.debug.callback(add, arrays)  # A callback gets the values under grad and vmap too.

    def around(name: str, module: Any, run: Callable[[], Any]) -> Any:
        roots.append(module)
        try:
            output = run()
        finally:
            roots.pop()
        if roots and type(roots[0]) is type(model):
            keep(name, module, output)
        return output

    def intercept(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if module.scope is None or (module.path and context.method_name != "__call__"):
            return call(*args, **kwargs)
        if roots and not module.path:  # One method of the model calls another.
            return call(*args, **kwargs)
        return around("/".join(module.path), module, lambda: call(*args, **kwargs))

    linen = sys.modules.get("flax.linen")
    is_linen = linen is not None and isinstance(model, linen.Module)
    hearing = (
        linen.intercept_methods(intercept) if linen and is_linen else modules.hearing_calls(around)
    )
    with jax.disable_jit(), hearing:
        yield activations
        jax.effects_barrier()
    if seen and not activations:
        wanted.refuse(seen)
