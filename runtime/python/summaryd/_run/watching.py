"""Under `summaryd run --watch` or `--ops`: hooks each framework as it is imported."""

from __future__ import annotations

import functools
from typing import Any

from summaryd._backends.floors import importing_for
from summaryd._run import settings


def torch(module: Any) -> None:
    with importing_for("torch"):
        if settings.WATCHES:
            from summaryd._run.torch_watch import install
        else:
            from summaryd._run.torch_ops import install
    install()


def tensorflow(module: Any) -> None:
    if not settings.WATCHES:
        with importing_for("tensorflow"):
            from summaryd._run import tf_ops
        tf_ops.install()


def keras(module: Any) -> None:
    if not settings.WATCHES:
        return
    trainer = next(kind for kind in module.Model.__mro__ if "fit" in vars(kind))
    fit = trainer.fit

    @functools.wraps(fit)
    def watched_fit(model: Any, *args: Any, **kwargs: Any) -> Any:
        from summaryd._run import keras_fit

        return keras_fit.with_callback(fit, model, args, kwargs)

    trainer.fit = watched_fit
