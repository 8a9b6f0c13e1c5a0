"""Taps on JAX's tracers, by way of callbacks."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from summaryd import _native
from summaryd._backends.jax.trees import name_of
from summaryd._watch.step import traced_order
from summaryd._watch.tap import Call, Tap
from summaryd._writer import deferred

_positions = itertools.count()
# For the latest step: when its first callback came, and the order of position 0.
_started: dict[int | None, tuple[float, int]] = {}

deferred.collectors.append((os.getpid(), jax.effects_barrier))


def stats_of(x: Any) -> tuple[Any, Any]:
    """Computes the non-finite counts, and the min, max, sum and sum of squares of the rest."""
    x = jax.lax.stop_gradient(jnp.asarray(x))
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag])
    x = x if x.dtype == jnp.float64 else x.astype(jnp.float32)
    finite = jnp.isfinite(x)
    counts = jnp.stack([jnp.isnan(x).sum(), jnp.isposinf(x).sum(), jnp.isneginf(x).sum()])
    zeroed = jnp.where(finite, x, 0)
    ends = x.min(where=finite, initial=jnp.inf), x.max(where=finite, initial=-jnp.inf)
    return counts, jnp.stack([*ends, zeroed.sum(), jnp.square(zeroed).sum()])


def to_stats(counts: Any, rest: Any, size: int) -> _native.Stats:
    nan, pos_inf, neg_inf = counts.tolist()
    return _native.Stats(nan, pos_inf, neg_inf, size, *rest.tolist())


def _send(asked: Tap, receive: Callable[..., None], step: Any, *values: Any) -> None:
    """Has `receive` called with the step, an order and the values."""
    ordered, position = jax.device_count() == 1, next(_positions)

    def callback(step: Any, *values: Any) -> None:
        asked.guarded(lambda: receive(step, 0 if ordered else _order_of(step, position), *values))

    jax.debug.callback(callback, step, *values, ordered=ordered)


def _order_of(step: Any, position: int) -> int:
    """On several devices callbacks come in any order, so they are ordered as they were traced."""
    key, now = None if step is None else int(step), time.time()
    if key not in _started or now > _started[key][0] + 1:
        _started.clear()
        _started[key] = now, _native.next_order(_native.ORDERS_PER_STEP)
    return traced_order(_started[key][1], position)


def _report(x: Any, asked: Tap, step: Any) -> None:
    size = x.size * (2 if jnp.iscomplexobj(x) else 1)

    def receive(step: Any, order: int, stats: Any, values: Any) -> None:
        if call := Call.start(asked, step, order):
            call.report(values, to_stats(stats[0], stats[1], size))

    _send(
        asked, receive, step, stats_of(x), jax.lax.stop_gradient(x) if asked.wants_values else None
    )


# The identity. It is linear, so only its transpose has work to do, and unlike a custom_vjp it
# leaves forward-mode derivatives alone.
_on_gradient = Primitive("summaryd_tap")
_on_gradient.def_impl(lambda x, *step, asked: x)
_on_gradient.def_abstract_eval(lambda x, *step, asked: x)
mlir.register_lowering(_on_gradient, lambda context, x, *step, asked: [x])


def _forward(primals: Any, tangents: Any, *, asked: Tap) -> Any:
    tangent = tangents[0]
    if not isinstance(tangent, ad.Zero):
        tangent = _on_gradient.bind(tangent, *primals[1:], asked=asked)
    return primals[0], tangent


def _transpose(gradient: Any, x: Any, *step: Any, asked: Tap) -> list[Any]:
    if not isinstance(gradient, ad.Zero):
        asked.guarded(_report, gradient, asked, step[0] if step else None)
    return [gradient, *(None for _ in step)]


def _batch(values: Any, axes: Any, *, asked: Tap) -> Any:
    step = (jnp.ravel(one)[0] for one in values[1:])
    return _on_gradient.bind(values[0], *step, asked=asked), axes[0]


ad.primitive_jvps[_on_gradient] = _forward
ad.primitive_transposes[_on_gradient] = _transpose
batching.primitive_batchers[_on_gradient] = _batch


def _refuse_wrong_step(asked: Tap, step: Any) -> None:
    if step is not None and not isinstance(step, jax.Array):
        _native.check_call(asked.name, step, None)


def tap_tracer(x: Any, asked: Tap, step: Any) -> Any:
    if not jnp.issubdtype(x.dtype, jnp.number) and x.dtype != bool:
        raise TypeError(f'tag "{asked.name}": cannot read {x.dtype} as real numbers')
    _refuse_wrong_step(asked, step)
    tapped = asked.guarded(_tap, x, asked, step)
    return x if tapped is None else tapped


def _tap(x: Any, asked: Tap, step: Any) -> Any:
    _report(x, asked, step)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    steps = () if step is None else (jnp.asarray(step).astype(int),)
    return _on_gradient.bind(x, *steps, asked=asked.of_gradient())


def check_tree(tree: Any, asked: Tap, step: Any) -> None:
    _refuse_wrong_step(asked, step)
    asked.guarded(_check_tree, tree, asked, step)


def _check_tree(tree: Any, asked: Tap, step: Any) -> None:
    leaves = {
        f"{asked.name}/{name_of(path)}" if path else asked.name: jnp.asarray(leaf)
        for path, leaf in jax.tree_util.tree_leaves_with_path(tree)
        if isinstance(leaf, float) or jnp.issubdtype(getattr(leaf, "dtype", bool), jnp.inexact)
    }
    sizes = {tag: leaf.size * (1 + jnp.iscomplexobj(leaf)) for tag, leaf in leaves.items()}

    def receive(step: Any, order: int, counts: Any, rest: Any) -> None:
        order = order or _native.next_order()  # All leaves get the same order.
        for (tag, size), *stats in zip(
            sizes.items(), np.asarray(counts), np.asarray(rest), strict=True
        ):
            if call := Call.start(asked._replace(name=tag), step, order):
                call.check(to_stats(stats[0], stats[1], size), may_be_mask=False)

    if leaves:
        _send(asked, receive, step, *_reduce(list(leaves.values())))


@jax.jit  # type: ignore[untyped-decorator]
def _reduce(leaves: list[Any]) -> list[Any]:
    return [jnp.stack(column) for column in zip(*map(stats_of, leaves), strict=True)]
