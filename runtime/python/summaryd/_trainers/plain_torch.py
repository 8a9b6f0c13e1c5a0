"""`summaryd.watch` for a PyTorch loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from summaryd._backends.torch import backend, internals, recorder, scalers
from summaryd._process.errors import Refused, warn_once
from summaryd._process.guard import EVERYTHING
from summaryd._trainers import deepspeed
from summaryd._trainers.plain import Loop
from summaryd._watch import nested
from summaryd._watch.options import Options


class TorchLoop(Loop):
    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Any],
        options: Options,
        bare: Sequence[tuple[str | None, Tensor]] = (),
    ) -> None:
        layers = [scalers.layers_of(one) for one in optimizers]
        # Any other optimizer is code that updates by hand.
        innermost = [each[-1] for each in layers if isinstance(each[-1], torch.optim.Optimizer)]
        for one in (each[-1] for each in layers):
            if not callable(getattr(one, "step", None)):
                raise TypeError(
                    "the optimizer must be one of torch.optim or have a step(), not "
                    + type(one).__name__
                )
        if options.stops_updates and len(innermost) < len(layers):
            raise Refused("only the update of a torch.optim.Optimizer can be stopped")
        scaler = options.scaler
        if scaler is not None and not hasattr(scaler, "is_enabled"):
            raise TypeError(f"the scaler must be a GradScaler, not {type(scaler).__name__}")
        self._built_in = deepspeed.scaler_in(wrapper for each in layers for wrapper in each)
        scaler = scaler if scaler is not None and scaler.is_enabled() else self._built_in
        options = dataclasses.replace(options, scaler=None)  # The watch holds it weakly.
        watch, self.updates = backend.open_watch(model, bare, innermost, scaler, options)
        super().__init__(watch)

    inputs = internals.outside_compiler(Loop.inputs)
    loss = internals.outside_compiler(Loop.loss)

    @internals.outside_compiler
    def step(self, loss: Any = None, step: Any = None) -> None:
        if self.updates and self.watch.guard.run(EVERYTHING, self.updates.model.in_capture):
            warn_once("watch.step() does nothing in a CUDA graph. Call it after each replay")
            return
        was_listening = (own := recorder.thread.recorder).pause()
        try:
            super().step(loss, step)
        finally:
            own.resume(was_listening)


def watch(model: Any, optimizers: Sequence[Any], options: Options) -> TorchLoop:
    """`model` is a module, or else a tensor or a container of tensors."""
    if isinstance(model, nn.Module):
        loop = TorchLoop(model, optimizers, options)
        # The model may be a container that was made for this call, or share modules with others.
        loop.watch.ends_with([internals.uncompiled(model), loop, *optimizers])
        return loop
    named = [x for x in nested.leaves(model, "", Tensor) if isinstance(x[1], Tensor)]
    bare = [(name if name[:1].isalpha() else None, x) for name, x in named]
    loop = TorchLoop(nn.ModuleDict(), optimizers, options, bare)
    loop.watch.ends_with([loop, *optimizers])
    return loop
