"""`summaryd.watch` and `summaryd.capture`, which pick the framework by what they are given."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar

from summaryd import _lazy, _writer

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from summaryd._activations import Activations

T = TypeVar("T")
_MODES = ("alert", "skip", "raise")


class Watch(Protocol):
    next_step: int

    def inputs(self, batch: T) -> T: ...
    def loss(self, loss: T) -> T: ...
    def step(self, loss: Any = None, step: Any = None) -> None: ...
    def close(self) -> None: ...
    def __enter__(self) -> Watch: ...
    def __exit__(self, *exc_info: object) -> None: ...


class Options(NamedTuple):
    writer: _writer.SummaryWriter | None
    scaler: Any
    ops: bool
    on_nonfinite: str
    log_every: int
    evidence_mb: float
    group: Any

    @property
    def evidence_bytes(self) -> int:
        return int(self.evidence_mb * 2**20)

    def check(self) -> None:
        if self.on_nonfinite not in _MODES:
            raise ValueError(f"on_nonfinite must be one of {_MODES}, not {self.on_nonfinite!r}")
        if not isinstance(self.log_every, int) or self.log_every < 0:
            raise ValueError(f"log_every must be a number of steps, or 0, not {self.log_every!r}")
        _writer.check_type(self.writer)

    def open_writer(self) -> _writer.SummaryWriter:
        return _writer.given_or_newest(self.writer)


def watch(
    model: Any,
    optimizer: Any = None,
    *,
    writer: _writer.SummaryWriter | None = None,
    scaler: Any = None,
    ops: bool = False,
    on_nonfinite: Literal["alert", "skip", "raise"] = "alert",
    log_every: int = 100,
    evidence_mb: float = 64,
    group: Any = None,
) -> Watch:
    """Checks every step of a model, and reports which tensor stopped being finite first.

    Call `step(loss)` on the result after each training step. For Keras's `fit`, use
    `summaryd.keras.Callback`.

    Args:
        model: A PyTorch module, or for several a `ModuleDict` of them. With TensorFlow, a Keras
            model, a `tf.Module`, or a list of them.
        optimizer: One, or a list.
        writer: Default: the newest open one, or else a new one.
        scaler: PyTorch's `GradScaler`, whose skipped steps are then no cause for an alert.
        ops: Also name the op and the source line. That is slow.
        on_nonfinite: "alert" changes nothing. "skip" also drops an update that would do damage,
            and "raise" raises `NonFiniteError` in its place. Those two wait for the device.
        log_every: The steps between histograms and norms of the weights and gradients; 0 for none.
        evidence_mb: The cap on the batch that is saved at the first trouble; 0 to save none.
        group: The ranks that agree to skip or raise. Default: all of torch.distributed's.
    """
    several = isinstance(model, (list, tuple)) and len(model) > 0
    if _is(model, "torch", "nn.Module"):
        framework = "watching.watch"
    elif all(_is_tensorflows(one) for one in (model if several else [model])):
        framework = "tensorflow.watch"
    else:
        raise TypeError(
            "the model must be a torch.nn.Module, or a ModuleDict of them, or a Keras model on "
            f"TensorFlow, not {type(model).__name__}. For JAX there is summaryd.jax.check"
        )
    optimizers = list(optimizer) if isinstance(optimizer, (list, tuple)) else [optimizer]
    optimizers = [one for one in optimizers if one is not None]
    options = Options(writer, scaler, ops, on_nonfinite, log_every, evidence_mb, group)
    options.check()
    if on_nonfinite != "alert" and not optimizers:
        raise ValueError(
            f"on_nonfinite={on_nonfinite!r} needs the optimizer, whose update it stops"
        )
    return _lazy.load(framework).start(model, optimizers, options)  # type: ignore[no-any-return]


def capture(
    model: Any, names: str | Sequence[str] | None = None, types: Any = None
) -> AbstractContextManager[Activations]:
    """Collects a copy of every submodule's or layer's output while the `with` block runs.

    Compiled code runs eagerly meanwhile, so that its modules can be seen.

    Args:
        model: A PyTorch module, a Keras model, or a TensorFlow 1 session.
        names: Only those whose name matches one of these globs, in which * and ? are special.
        types: Only instances of these classes; for a session, ops of these types, such as "Relu".
    """
    if _is(model, "torch", "nn.Module"):
        framework = "watching.capture"
    elif _is(model, "keras", "Layer"):
        framework = "keras.capture"
    elif "tensorflow" in sys.modules and hasattr(model, "run") and hasattr(model, "graph"):
        framework = "tensorflow.capture"
    else:
        kind = type(model).__name__
        raise TypeError(
            f"the model must be a torch.nn.Module, a Keras model or a session, not {kind}"
        )
    return _lazy.load(framework).capture(model, names, types)  # type: ignore[no-any-return]


def _is(value: object, package: str, path: str) -> bool:
    """A framework that the user has not imported cannot have made the value."""
    kind: Any = sys.modules.get(package)
    for name in path.split("."):
        kind = getattr(kind, name, None)
    return kind is not None and isinstance(value, kind)


def _is_tensorflows(model: object) -> bool:
    if _is(model, "keras", "Layer"):
        return bool(sys.modules["keras"].backend.backend() == "tensorflow")
    return _is(model, "tensorflow", "Module")
