"""Under `summaryd run --watch` or `--ops`: hooks each framework as it is imported."""

from __future__ import annotations

import contextlib
from typing import Any

from summaryd._backends.floors import importing_for
from summaryd._process import patches
from summaryd._run import settings


def torch(module: Any) -> None:
    with importing_for("torch"):
        if settings.OPTIONS.get("ops"):
            from summaryd._run import torch_ops

            torch_ops.install()
        if settings.WATCHES:
            from summaryd._run import torch_watch

            torch_watch.install()


def tensorflow(module: Any) -> None:
    if settings.OPTIONS.get("ops"):
        with importing_for("tensorflow"):
            from summaryd._run import tf_ops
        tf_ops.install()


def jax(module: Any) -> None:
    if settings.WATCHES:
        with importing_for("jax"):
            from summaryd._run import jax_watch
        jax_watch.install()


def flax_nnx(module: Any) -> None:
    if settings.WATCHES:
        from summaryd._run import jax_watch

        kinds = vars(module.transforms.compilation)
        jax_watch.install_for(*(kinds[x] for x in ("JitWrapped", "SimpleJitWrapped") if x in kinds))


def equinox(module: Any) -> None:
    if settings.WATCHES:
        from summaryd._run import jax_watch

        jax_watch.install_for(module._jit._JitWrapper)


def keras(module: Any) -> None:
    if not settings.WATCHES:
        return
    trainer = next(kind for kind in module.Model.__mro__ if "fit" in vars(kind))

    def watched_fit(fit: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as undo:
            from summaryd._run import keras_fit

            args, kwargs = keras_fit.with_callback(fit, model, args, kwargs, undo)
            return fit(model, *args, **kwargs)

    patches.wrap(trainer, "fit", watched_fit)
