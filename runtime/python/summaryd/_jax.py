"""Taps on JAX's tracers, by way of callbacks."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from summaryd import _later, _tap
from summaryd._errors import warn_once

_orders = itertools.count()
_started: dict[Any, tuple[float, int]] = {}  # For the latest step, its first time and order.
_later.collectors.append((os.getpid(), jax.effects_barrier))


def stats_of(x: Any) -> tuple[Any, Any]:
    """The counts, and the rest of the stats."""
    x = jax.lax.stop_gradient(jnp.asarray(x))
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag])
    x = x if x.dtype == jnp.float64 else x.astype(jnp.float32)
    finite = jnp.isfinite(x)
    counts = jnp.stack([jnp.isnan(x).sum(), jnp.isposinf(x).sum(), jnp.isneginf(x).sum()])
    zeroed = jnp.where(finite, x, 0)
    ends = x.min(where=finite, initial=jnp.inf), x.max(where=finite, initial=-jnp.inf)
    return counts, jnp.stack([*ends, zeroed.sum(), jnp.square(zeroed).sum()])


def to_stats(counts: Any, rest: Any, size: int) -> list[float]:
    return [*map(float, counts.tolist()), size, *rest.tolist()]


def send(receive: Callable[..., None], step: Any, *values: Any) -> None:
    """Has `receive` called with the step, a time and the values, in the order of the program."""
    ordered, order = jax.device_count() == 1, next(_orders)

    def callback(step: Any, *values: Any) -> None:
        try:
            receive(step, time.time() if ordered else _made_up_time(step, order), *values)
        except Exception as error:  # It would fail the training step.
            warn_once(f"a tap failed: {error}")

    jax.debug.callback(callback, step, *values, ordered=ordered)


def _made_up_time(step: Any, order: int) -> float:
    """On several devices callbacks come in any order, so that of tracing stands in for time."""
    key, now = None if step is None else int(step), time.time()
    if key not in _started or now > _started[key][0] + 1:
        _started.clear()
        _started[key] = now, order
    began, first = _started[key]
    return began + (order - first) * 1e-6


def _report(x: Any, asked: _tap.Tap, step: Any) -> None:
    size = x.size * (2 if jnp.iscomplexobj(x) else 1)

    def receive(step: Any, when: float, stats: Any, values: Any) -> None:
        if call := _tap.Call.start(asked, step, when):
            call.report(values, to_stats(stats[0], stats[1], size))

    send(receive, step, stats_of(x), jax.lax.stop_gradient(x) if asked.wants_values else None)


# The identity. It is linear, so only its transpose has work to do, and unlike a custom_vjp it
# leaves forward-mode derivatives alone.
_on_gradient = Primitive("summaryd_tap")
_on_gradient.def_impl(lambda x, *step, asked: x)
_on_gradient.def_abstract_eval(lambda x, *step, asked: x)
mlir.register_lowering(_on_gradient, lambda context, x, *step, asked: [x])


def _forward(primals: Any, tangents: Any, *, asked: _tap.Tap) -> Any:
    tangent = tangents[0]
    if not isinstance(tangent, ad.Zero):
        tangent = _on_gradient.bind(tangent, *primals[1:], asked=asked)
    return primals[0], tangent


def _transpose(gradient: Any, x: Any, *step: Any, asked: _tap.Tap) -> list[Any]:
    if not isinstance(gradient, ad.Zero):
        _report(gradient, asked, step[0] if step else None)
    return [gradient, *(None for _ in step)]


def _batch(values: Any, axes: Any, *, asked: _tap.Tap) -> Any:
    step = (jnp.ravel(one)[0] for one in values[1:])
    return _on_gradient.bind(values[0], *step, asked=asked), axes[0]


ad.primitive_jvps[_on_gradient] = _forward
ad.primitive_transposes[_on_gradient] = _transpose
batching.primitive_batchers[_on_gradient] = _batch


def tap(x: Any, asked: _tap.Tap, step: Any) -> Any:
    if not jnp.issubdtype(x.dtype, jnp.number) and x.dtype != bool:
        raise TypeError(f'tag "{asked.name}": cannot read {x.dtype} as real numbers')
    _report(x, asked, step)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    steps = () if step is None else (jnp.asarray(step).astype(int),)
    return _on_gradient.bind(x, *steps, asked=asked.of_gradient())
