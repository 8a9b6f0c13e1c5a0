"""Under `summaryd run --watch` or `--ops`: hooks each framework as it is imported."""

from __future__ import annotations

import functools
from typing import Any

from summaryd._backends.floors import importing_for
from summaryd._process.errors import warn_once
from summaryd._run import settings


def torch(module: Any) -> None:
    if not settings.WATCHES:
        with importing_for("torch"):
            from summaryd._run import torch_ops
        torch_ops.install()
        return

    def telling(method: Any) -> Any:
        @functools.wraps(method)
        def tell(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            method(optimizer, *args, **kwargs)
            try:
                with importing_for("torch"):
                    from summaryd._run import torch_watch
            except RuntimeError as error:
                warn_once(f"--watch cannot watch this script: {error}")
            else:
                torch_watch.add(optimizer)

        return tell

    for name in ("__init__", "__setstate__"):  # The second is for a copy, or one from a pickle.
        setattr(module.optim.Optimizer, name, telling(getattr(module.optim.Optimizer, name)))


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
