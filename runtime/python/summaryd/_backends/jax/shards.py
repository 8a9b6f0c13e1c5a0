"""Turns the body of a `shard_map` or a `pmap` into a plain jaxpr that runs every shard at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from summaryd._backends.jax import internals


def unsharded(eqn: Any, args: Sequence[Any]) -> tuple[Any, list[Any]]:
    """Returns the jaxpr and its arguments, which have a leading axis for each that splits them."""
    mesh, specs = eqn.params["mesh"], eqn.params["in_specs"]
    used = [[x for x in mesh.axis_names if x in jax.tree.leaves(tuple(spec))] for spec in specs]
    stacked = jax.shard_map(
        lambda *parts: [x[(None,) * len(axes)] for x, axes in zip(parts, used, strict=True)],
        mesh=mesh,
        in_specs=tuple(specs),
        out_specs=[jax.sharding.PartitionSpec(*axes) for axes in used],
        check_vma=False,
    )(*args)
    body, constants = internals.opened(
        internals.rewritten(eqn.params["jaxpr"], internals.without_variance)
    )

    def function(*parts: Any) -> Any:
        return jax.core.eval_jaxpr(body, constants, *parts)

    for name in reversed(mesh.axis_names):
        in_axes = [0 if name in axes else None for axes in used]
        function = jax.vmap(function, tuple(in_axes), axis_name=name, axis_size=mesh.shape[name])
    given = jax.device_put(stacked, jax.local_devices()[0])
    return jax.make_jaxpr(function)(*given), given
