"""`summaryd.watch`, `tap` and `capture`, which choose a backend by what they are given."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, cast

from summaryd._backends.floors import importing_for
from summaryd._process.errors import Refused
from summaryd._process.import_lock import importing
from summaryd._watch import defaults
from summaryd._watch.tap import Call, Tap
from summaryd._writer import port
from summaryd._writer.writer import SummaryWriter

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from summaryd._watch.activations import Activations

T = TypeVar("T")


class Watch(Protocol):
    """What `watch` returns. Use it from the thread that trains.

    Attributes:
        next_step: The number of the step that is under way. Set it when you resume a run.
        skipped: How many updates it has dropped.
    """

    next_step: int

    @property
    def skipped(self) -> int: ...

    def inputs(self, batch: T) -> T:
        """Checks data that does not pass through the model, such as targets, and returns it."""

    def loss(self, loss: T) -> T:
        """Checks the loss of a micro-batch before its backward pass, and returns it."""

    def step(self, loss: Any = None, step: Any = None) -> None:
        """Ends a training step. `loss` is a tensor or a number, or a list or dict of them."""

    def close(self) -> None:
        """Reports what it has seen since the last step, and removes every hook."""

    def __enter__(self) -> Watch: ...
    def __exit__(self, *exc_info: object) -> None: ...


def watch(
    model: Any,
    optimizer: Any = None,
    *,
    writer: SummaryWriter | None = None,
    scaler: Any = None,
    replay: bool = defaults.REPLAY,
    layers_every: int | None = defaults.LAYERS_EVERY,
    ops: bool = defaults.OPS,
    on_nonfinite: Literal["alert", "skip", "raise"] = defaults.ON_NONFINITE,
    skip_spikes: bool = defaults.SKIP_SPIKES,
    log_every: int = defaults.LOG_EVERY,
    evidence_mb: float = defaults.EVIDENCE_MB,
    group: Any = None,
) -> Watch:
    """Checks every step of a model, and reports which tensor stopped being finite first.

    Call `step(loss)` on the result after each training step. For Keras's `fit`, use
    `summaryd.keras.Callback`.

    Args:
        model: A PyTorch module, or for several a `ModuleDict` of them, or a list or dict of the
            tensors that are trained. With TensorFlow, a Keras model, a `tf.Module`, or a list.
        optimizer: One, or a list. Any later optimizer of the same weights is found too.
        writer: Default: the newest open one, or else a new one.
        scaler: PyTorch's `GradScaler`. Default: the one that steps the optimizer.
        replay: Run a bad step again, on copies of the modules, to name the op and the line.
        layers_every: With PyTorch, check the layers' outputs once in this many steps. Default: 1,
            and on a GPU 20 after the first 100 steps.
        ops: Check every op as it runs, in place of a replay. That is slow.
        on_nonfinite: "alert" changes nothing. "skip" also drops an update that would do damage,
            and "raise" raises `NonFiniteError` in its place.
        skip_spikes: With PyTorch, drop an update whose loss or gradient norm is far above the
            recent ones.
        log_every: The steps between histograms and norms of the weights and gradients; 0 for none.
        evidence_mb: The cap on the batch and weights that are saved at the first trouble.
        group: The ranks that agree to skip or raise. Default: all of torch.distributed's.
    """
    models = list(model) if isinstance(model, (list, tuple)) and len(model) > 0 else [model]
    bare = list(model.values()) if isinstance(model, dict) and model else models
    is_torch = _is(model, "torch", "nn.Module") or all(_is(x, "torch", "Tensor") for x in bare)
    if not is_torch and not all(map(_is_tensorflows, models)):
        raise TypeError(
            "the model must be a torch.nn.Module, a ModuleDict of them, tensors, or a Keras model "
            f"on TensorFlow, not {type(model).__name__}. For JAX, wrap the training step: "
            "train_step = summaryd.jax.watch(train_step)"
        )
    optimizers = list(optimizer) if isinstance(optimizer, (list, tuple)) else [optimizer]
    optimizers = [one for one in optimizers if one is not None]
    with importing:
        from summaryd._watch.options import Options
    options = Options(
        writer=writer,
        scaler=scaler,
        replay=replay,
        layers_every=layers_every,
        ops=ops,
        on_nonfinite=on_nonfinite,
        skip_spikes=skip_spikes,
        log_every=log_every,
        evidence_mb=evidence_mb,
        group=group,
    )
    if on_nonfinite != "alert" and not optimizers:
        raise Refused(f"on_nonfinite={on_nonfinite!r} needs the optimizer, whose update it stops")
    if skip_spikes and not (optimizers and is_torch):
        raise Refused("skip_spikes=True needs a PyTorch optimizer, whose update it stops")
    if is_torch:
        with importing_for("torch"):
            from summaryd._trainers import plain_torch
        return plain_torch.watch(model, optimizers, options)
    with importing_for("tensorflow", "keras"):
        from summaryd._trainers.keras.on_tensorflow.loop import TapeLoop
    return TapeLoop(models, optimizers, options)


def capture(
    model: Any, names: str | Sequence[str] | None = None, types: Any = None
) -> AbstractContextManager[Activations]:
    """Collects a copy of every submodule's or layer's output while the `with` block runs.

    Compiled code runs eagerly meanwhile, so that its modules can be seen.

    Args:
        model: A PyTorch module, a Keras, Flax or Equinox model, or a TensorFlow 1 session.
        names: Only those whose name matches one of these globs, in which * and ? are special.
        types: Only instances of these classes; for a session, ops of these types, such as "Relu".
    """
    if _is(model, "keras", "Layer"):  # On PyTorch it is a module too.
        with importing_for("keras"):
            from summaryd._trainers.keras.capture import capture_layers
        return capture_layers(model, names, types)
    if _is(model, "torch", "nn.Module"):
        with importing_for("torch"):
            from summaryd._backends.torch.capture import capture_modules
        return capture_modules(model, names, types)
    if any(_is(model, package, "Module") for package in ("flax.linen", "flax.nnx", "equinox")):
        with importing_for("jax"):
            from summaryd._backends.jax import capture as of_jax
        return of_jax.capture_modules(model, names, types)
    if "tensorflow" in sys.modules and hasattr(model, "run") and hasattr(model, "graph"):
        with importing_for("tensorflow"):
            from summaryd._backends.tensorflow.capture import capture_ops
        return capture_ops(model, names, types)
    raise TypeError(
        "the model must be a torch.nn.Module, a Keras, Flax or Equinox model, or a session, "
        f"not {type(model).__name__}"
    )


def tap(
    x: T,
    name: str,
    *,
    step: Any = None,
    writer: SummaryWriter | None = None,
    stats: bool = False,
    histogram: bool = False,
    image: bool | str = False,
    print: bool = False,
    every: int = 1,
) -> T:
    """Returns `x`, and raises an alert if it is not finite. Its gradient is checked as `name`/grad.

    `x` is checked even if nothing uses it. If its only bad values are -Inf, it counts as a mask.

    Args:
        step: Default: that of the running watch, or else the writer's latest.
        writer: Default: the newest open one.
        stats: Also log the minimum, maximum, mean and deviation of its finite values.
        histogram: Also log their histogram.
        image: Also log it as an image: a format, or True for HW, CHW or NCHW by its rank. With
            TensorFlow and JAX the channels are last.
        print: Also print its values to stderr; after the first 10 times, once a second at most.
        every: Log and print at most once in this many steps. It is checked at every call.
    """
    torch = sys.modules.get("torch")
    options = (name, port.key_of(writer), stats, histogram, image, print, every)
    if torch is not None and isinstance(x, torch.Tensor) and torch.compiler.is_compiling():
        number = _prepare_for_compile(*options)
        from summaryd._backends.torch.tap import compiled  # The line above has imported it.

        return cast(T, compiled(cast(Any, x), number, step))
    asked = Tap(*options).checked()
    port.check_type(writer, name)
    return cast(T, _tap_uncompiled(x, asked, step))


tap.autograph_info__ = None  # type: ignore[attr-defined]  # TensorFlow then leaves its code alone.


def _tap_uncompiled(x: Any, asked: Tap, step: Any) -> Any:
    package = type(x).__module__.partition(".")[0]
    if package in ("tensorflow", "jax", "jaxlib"):
        asked = asked._replace(channels_last=True)
    if _is(x, "torch", "Tensor"):
        with importing_for("torch"):
            from summaryd._backends.torch.tap import eager
        eager(x, asked, step)
    elif package == "keras":
        if not hasattr(x, "value"):
            raise TypeError(
                f'tag "{asked.name}": a symbolic KerasTensor has no values. Tap it inside a '
                "layer's call, as with keras.layers.Lambda"
            )
        _tap_uncompiled(x.value, asked, step)
    elif package == "tensorflow":
        with importing_for("tensorflow"):
            from summaryd._backends.tensorflow import graphs, sessions
            from summaryd._backends.tensorflow.tap import tap_tensor
        return (sessions.tap_in_graph if graphs.is_v1() else tap_tensor)(x, asked, step)
    elif _is(x, "jax", "core.Tracer"):
        with importing_for("jax"):
            from summaryd._backends.jax.tap import tap_tracer
        return tap_tracer(x, asked, step)
    elif call := Call.start(asked, step):
        call.report(x)
    return x


def _prepare_for_compile(*options: Any) -> int:
    with importing_for("torch"):
        from summaryd._backends.torch.tap import number_of
    return number_of(Tap(*options).checked())


# As torch.compiler.assume_constant_result does: the compiler calls it, and does not trace it.
_prepare_for_compile._dynamo_marked_constant = True  # type: ignore[attr-defined]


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
