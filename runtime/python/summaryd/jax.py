"""For JAX. `summaryd.tap` needs nothing from here."""

from __future__ import annotations

from typing import Any, TypeVar

import jax as _framework
import numpy as np

from summaryd._backends.floors import require as _require
from summaryd._backends.jax import tap as _jax
from summaryd._watch import tap as _tap
from summaryd._writer import port as _port
from summaryd._writer.writer import SummaryWriter

__all__ = ["check"]

T = TypeVar("T")


def check(tree: T, name: str, *, step: Any = None, writer: SummaryWriter | None = None) -> T:
    """Returns `tree`, and raises an alert for each leaf that is not finite, as `name`/its/path.

    It is for parameters, gradients and optimizer state, so unlike a tap it takes no -Inf for a
    mask. It works under `jit` and the other transforms, with one callback for the whole tree.

    Args:
        step: It may be traced. Default: the writer's latest.
        writer: Default: the newest open one.
    """
    _port.check_type(writer, name)
    asked = _tap.Tap(name, _port.key_of(writer)).checked()
    _require("jax")
    jnp = _framework.numpy
    leaves = {
        "/".join([name, *map(_word_of, path)]): jnp.asarray(leaf)
        for path, leaf in _framework.tree_util.tree_leaves_with_path(tree)
        if isinstance(leaf, float) or jnp.issubdtype(getattr(leaf, "dtype", bool), jnp.inexact)
    }
    sizes = {tag: leaf.size * (1 + jnp.iscomplexobj(leaf)) for tag, leaf in leaves.items()}

    def receive(step: Any, order: int, counts: Any, rest: Any) -> None:
        for (tag, size), *stats in zip(
            sizes.items(), np.asarray(counts), np.asarray(rest), strict=True
        ):
            if call := _tap.Call.start(asked._replace(name=tag), step, order):
                call.check(_jax.to_stats(stats[0], stats[1], size), may_be_mask=False)

    if leaves:
        _jax.send(receive, step, *_reduce(list(leaves.values())))
    return tree


@_framework.jit  # type: ignore[untyped-decorator]
def _reduce(leaves: list[Any]) -> list[Any]:
    columns = zip(*map(_jax.stats_of, leaves), strict=True)
    return [_framework.numpy.stack(column) for column in columns]


def _word_of(key: Any) -> str:
    return next(
        (str(getattr(key, part)) for part in ("key", "name", "idx") if hasattr(key, part)), str(key)
    )
