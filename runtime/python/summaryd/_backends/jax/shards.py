"""Turns the body of a `shard_map` or a `pmap` into a plain jaxpr that runs every shard at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from summaryd._backends.jax import equations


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
    body, constants = equations.opened(_without_variance(eqn.params["jaxpr"]))

    def function(*parts: Any) -> Any:
        return jax.core.eval_jaxpr(body, constants, *parts)

    for name in reversed(mesh.axis_names):
        in_axes = [0 if name in axes else None for axes in used]
        function = jax.vmap(function, tuple(in_axes), axis_name=name, axis_size=mesh.shape[name])
    given = jax.device_put(stacked, jax.local_devices()[0])
    return jax.make_jaxpr(function)(*given), given


def _without_variance(value: Any) -> Any:
    """Replaces the primitives that track which values vary over the mesh, as `vmap` does not."""
    if not isinstance(value, (core.Jaxpr, core.ClosedJaxpr)):
        return value

    def plain(eqn: Any) -> Any:
        if eqn.primitive.name == "psum_invariant":
            params = {"axes": eqn.params["axes"], "axis_index_groups": None}
            return eqn.replace(primitive=jax.lax.psum_p, params=params)
        if eqn.primitive.name == "pvary":
            return eqn.replace(primitive=jax.lax.copy_p, params={})
        inner = {k: v for k, v in eqn.params.items() if k.endswith("jaxpr") or k == "branches"}
        return eqn.replace(params=eqn.params | jax.tree.map(_without_variance, inner))

    jaxpr = equations.opened(value)[0]
    changed = jaxpr.replace(eqns=list(map(plain, jaxpr.eqns)))
    return changed if jaxpr is value else core.ClosedJaxpr(changed, value.consts)
