"""Checks parameters, their gradients, buffers and optimizer state."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from summaryd._places import NEG_INF, Phase, Subject
from summaryd._watching import calls, ranks, tensors
from summaryd._watching.record import Site
from summaryd._watching.session import Session


class _Parameter:
    """It is looked up anew each time, since training may replace it or unfreeze it."""

    def __init__(self, session: Session, name: str, holder: Any, key: Any) -> None:
        self.name, self._holder, self._key = name, holder, key
        self.weight = session.sites.get(name, Subject.WEIGHT)
        self.gradient = session.sites.get(name, Subject.GRADIENT)
        self.hooked: Tensor | None = None
        self.handle: Any = None
        # The id and version of what was last checked.
        self.gradient_seen: tuple[int, int | None] = (0, 0)
        self.weight_seen: tuple[int, int | None] = (0, 0)

    def get(self) -> Tensor | None:
        holder, key = self._holder, self._key  # A script module's is no dict, and has no get().
        tensor: Tensor | None = holder[key] if key in holder else None  # noqa: SIM401
        return tensor if tensor is not None and tensors.has_memory(tensor) else None


class State:
    def __init__(self, session: Session, model: nn.Module, optimizers: Sequence[Any]) -> None:
        self._session, self._optimizers = session, optimizers
        self._modules = [
            (f"{name}." if name else "", module) for name, module in calls.named_modules(model)
        ]
        self._parameters: dict[int, _Parameter] = {}
        for prefix, module in self._modules:
            for key, tensor in module._parameters.items():
                if tensor is not None and id(tensor) not in self._parameters:
                    self._parameters[id(tensor)] = _Parameter(
                        session, prefix + key, module._parameters, key
                    )
        self._adopt_strays()
        self._hook()
        self._saved: list[tuple[Tensor, Tensor]] = []
        # What is not finite from the start is a mask or a sentinel, and no damage.
        self.check()
        for mark in session.record.marks:
            mark.site.from_start = mark

    def close(self) -> None:
        for parameter in self._parameters.values():
            self._unhook(parameter)
        self._saved = []

    def trainable(self) -> Iterator[tuple[str, Tensor]]:
        for parameter in self._parameters.values():
            tensor = parameter.get()
            if tensor is not None and tensor.requires_grad:
                yield parameter.name, tensor

    def buffers(self) -> Iterator[tuple[str, Tensor]]:
        for prefix, module in self._modules:
            for key, buffer in module._buffers.items():
                if buffer is not None and tensors.has_memory(buffer):
                    yield prefix + key, buffer

    def buffer_site(self, tensor: Tensor) -> Site | None:
        names = (name for name, buffer in self.buffers() if buffer is tensor)
        return next((self._session.sites.get(name, Subject.BUFFER) for name in names), None)

    def check_gradients(self, again: bool = False) -> None:
        """Those that have changed since their hook saw them, as by clipping; with `again`, all."""
        for parameter in self._parameters.values():
            tensor = parameter.get()
            if tensor is None or not tensor.is_leaf or (gradient := tensor.grad) is None:
                continue
            changed = parameter.gradient_seen != (id(gradient), tensors.version_of(gradient))
            if (again or changed) and tensors.has_memory(gradient):
                self._check_gradient(parameter, gradient, exchanged=True)

    def check(self) -> None:
        """What a step leaves behind. The optimizer's state is written before its weight."""
        sites, record = self._session.sites, self._session.record
        self._adopt_strays()
        for name, buffer in self.buffers():
            record.add(buffer, sites.get(name, Subject.BUFFER), Phase.FORWARD)
        for parameter in self._parameters.values():
            tensor = parameter.get()
            if tensor is None:
                continue
            for optimizer in self._optimizers:
                for key, value in optimizer.state.get(tensor, {}).items():
                    if isinstance(value, Tensor) and key != "step":
                        record.add(
                            value, sites.get(f"{parameter.name}.{key}", Subject.STATE), Phase.UPDATE
                        )
            # A frozen base model is most of the memory, and is read only if it changes.
            seen = (id(tensor), tensors.version_of(tensor))
            if tensor.requires_grad or seen != parameter.weight_seen:
                mark = record.add(tensor, parameter.weight, Phase.UPDATE)
                parameter.weight_seen = seen if mark is None or mark.pending else (0, 0)
        self._hook()

    def save_buffers(self) -> None:
        small = (buffer for _, buffer in self.buffers() if buffer.numel() <= self._session.SMALL)
        self._saved = [
            (buffer, buffer.detach().clone()) for buffer in small if buffer.is_floating_point()
        ]

    def restore_buffers(self) -> None:
        """A batch that is dropped must not stay in the running statistics."""
        for buffer, saved in self._saved:
            if tensors.kinds_in([buffer]) & ~tensors.kinds_in([saved]) & ~NEG_INF:
                buffer.data.copy_(saved)

    def _adopt_strays(self) -> None:
        """Parameters that an optimizer has and the model has not, such as a learned temperature."""
        groups = [
            group["params"] for optimizer in self._optimizers for group in optimizer.param_groups
        ]
        for number, group in enumerate(groups):
            for index, tensor in enumerate(group):
                if id(tensor) not in self._parameters:
                    name = f"param_groups[{number}][{index}]"
                    self._parameters[id(tensor)] = _Parameter(self._session, name, {0: tensor}, 0)

    def _hook(self) -> None:
        """A hook sees each micro-batch, and sees it before clipping spreads one NaN to all."""
        for parameter in self._parameters.values():
            tensor = parameter.get()
            if (
                tensor is not parameter.hooked
                and tensor is not None
                and tensor.requires_grad
                and tensor.is_leaf
            ):
                self._unhook(parameter)
                parameter.hooked = tensor
                parameter.handle = tensor.register_post_accumulate_grad_hook(  # type: ignore[no-untyped-call]
                    functools.partial(self._accumulated, parameter)
                )

    @staticmethod
    def _unhook(parameter: _Parameter) -> None:
        if parameter.handle is not None:
            parameter.handle.remove()
        parameter.hooked = parameter.handle = None

    def _accumulated(self, parameter: _Parameter, tensor: Tensor) -> None:
        if not torch.compiler.is_compiling() and tensor.grad is not None:
            if self._session.phase is Phase.LOSS:
                self._session.phase = Phase.BACKWARD
            with self._session:
                # FSDP calls the hook with a shard, after it has reduced the gradient.
                is_shard = hasattr(tensor.grad, "_local_tensor")
                self._check_gradient(parameter, tensor.grad, exchanged=is_shard)

    def _check_gradient(self, parameter: _Parameter, gradient: Tensor, exchanged: bool) -> None:
        parameter.gradient_seen = (id(gradient), tensors.version_of(gradient))
        mark = self._session.record.add(gradient, parameter.gradient, Phase.BACKWARD)
        if mark is not None:
            mark.exchanged = exchanged and ranks.is_distributed()
