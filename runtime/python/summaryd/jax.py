"""For JAX. `summaryd.tap` needs nothing from here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from summaryd._backends.floors import require as _require
from summaryd._backends.jax import tap as _jax
from summaryd._backends.jax.backend import WatchedStep as _WatchedStep
from summaryd._watch import tap as _tap
from summaryd._watch.options import Mode as _Mode
from summaryd._watch.options import Options as _Options
from summaryd._writer import port as _port
from summaryd._writer.writer import SummaryWriter

__all__ = ["check", "watch"]

T = TypeVar("T")


def watch(
    train_step: Callable[..., Any],
    *,
    writer: SummaryWriter | None = None,
    replay: bool = _Options.replay,
    on_nonfinite: _Mode = _Options.on_nonfinite,
    log_every: int = _Options.log_every,
    evidence_mb: float = _Options.evidence_mb,
) -> _WatchedStep:
    """Returns a function with the same results, which reports the op that made a bad value.

    Args:
        train_step: A jitted function. Each call is one step.
        on_nonfinite: With "skip", a step that would do damage returns the state that it was given.
            The first call raises ValueError if it is unclear which argument an output replaces.
        evidence_mb: It also caps the donated arguments that are kept for a replay.
        The rest: As for `summaryd.watch`.
    """
    _require("jax")
    if not callable(train_step) or (
        any(kind.__name__ == "Module" for kind in type(train_step).__mro__)
        and not hasattr(train_step, "lower")
    ):
        raise TypeError(
            f"watch takes the training step's function, not a {type(train_step).__name__}"
        )
    options = _Options(
        writer=writer,
        on_nonfinite=on_nonfinite,
        log_every=log_every,
        evidence_mb=evidence_mb,
        replay=replay,
    )
    return _WatchedStep(train_step, options)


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
    _jax.check_tree(tree, asked, step)
    return tree
