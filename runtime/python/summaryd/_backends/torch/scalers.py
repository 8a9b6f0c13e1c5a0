"""The one patch of `GradScaler`. With it the user need not name the scaler."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.amp.grad_scaler import GradScaler

from summaryd._backends.torch import internals
from summaryd._process import patches


def layers_of(optimizer: Any) -> list[Any]:
    """Libraries wrap an optimizer in ones of their own, which have no hooks. Outermost first."""
    layers = [optimizer]
    while (inner := getattr(layers[-1], "optimizer", None)) is not None and len(layers) < 10:
        layers.append(inner)
    return layers


def hearing(
    name: str, before: Callable[..., object] | None, after: Callable[..., object] | None = None
) -> patches.Patch:
    """Tells of each call of a method of an enabled scaler. The listeners must be guarded.

    Each takes the scaler. `before` also takes the method's first argument, and `after` its result.
    """
    before, after = (x and internals.outside_compiler(x) for x in (before, after))

    def around(method: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if before is not None and scaler.is_enabled() and (args or kwargs):
            before(scaler, args[0] if args else next(iter(kwargs.values())))
        result = method(scaler, *args, **kwargs)
        if after is not None and scaler.is_enabled():
            after(scaler, result)
        return result

    return internals.wrap(GradScaler, name, around)


@contextlib.contextmanager
def hearing_steps(listener: Callable[..., object]) -> Iterator[None]:
    """The listener takes a scaler, its optimizer, and whether it is to step or only to unscale."""
    with (
        hearing("unscale_", functools.partial(listener, steps=False)),
        hearing("step", functools.partial(listener, steps=True)),
    ):
        yield
