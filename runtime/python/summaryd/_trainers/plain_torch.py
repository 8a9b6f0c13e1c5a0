"""`summaryd.watch` for a PyTorch loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from summaryd._backends.torch import backend, internals, scalers
from summaryd._process.errors import warn_once
from summaryd._process.guard import EVERYTHING
from summaryd._trainers import deepspeed
from summaryd._trainers.plain import Loop
from summaryd._watch.options import Options


class TorchLoop(Loop):
    def __init__(self, model: nn.Module, optimizers: Sequence[Any], options: Options) -> None:
        layers = [scalers.layers_of(one) for one in optimizers]
        innermost = [each[-1] for each in layers]
        for one in innermost:
            if not isinstance(one, torch.optim.Optimizer):
                raise TypeError(
                    f"the optimizer must be one of torch.optim, not {type(one).__name__}"
                )
        scaler = options.scaler
        if scaler is not None and not hasattr(scaler, "is_enabled"):
            raise TypeError(f"the scaler must be a GradScaler, not {type(scaler).__name__}")
        self._built_in = deepspeed.scaler_in(wrapper for each in layers for wrapper in each)
        scaler = scaler if scaler is not None and scaler.is_enabled() else self._built_in
        options = dataclasses.replace(options, scaler=None)  # The watch holds it weakly.
        watch, self.updates = backend.open_watch(model, innermost, scaler, options)
        super().__init__(watch)

    inputs = internals.outside_compiler(Loop.inputs)
    loss = internals.outside_compiler(Loop.loss)

    @internals.outside_compiler
    def step(self, loss: Any = None, step: Any = None) -> None:
        if self.updates and self.watch.guard.run(EVERYTHING, self.updates.model.in_capture):
            warn_once("watch.step() does nothing in a CUDA graph. Call it after each replay")
        else:
            super().step(loss, step)


def watch(model: nn.Module, optimizers: Sequence[Any], options: Options) -> TorchLoop:
    loop = TorchLoop(model, optimizers, options)
    # The model may be a container that was made for this call, or may share modules with others.
    loop.watch.ends_with([internals.uncompiled(model), loop, *optimizers])
    return loop
