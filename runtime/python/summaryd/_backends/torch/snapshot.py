"""Keeps a bad step from changing a PyTorch model: it drops the update, and restores buffers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from summaryd._backends.torch import evidence, internals, ranks, tensors
from summaryd._backends.torch.model import Model, parameters_in
from summaryd._backends.torch.step import TorchStep
from summaryd._backends.torch.stopping import Update
from summaryd._watch import backend
from summaryd._watch.checks import NEG_INF, SMALL
from summaryd._watch.options import Options


class Snapshot(backend.Snapshot):
    def __init__(self, model: Model, options: Options) -> None:
        self._model, self._options = model, options
        self._is_needed = options.stops_damage or (options.replay and not options.ops)
        # Compiled code changes buffers with no call that the watch sees, or before the first one.
        self._sees_first_change = False

    def begin(self, step: TorchStep) -> None:
        """The model's first call is the better time to copy, since the job may yet load others."""
        if self._is_needed and not step.can_replay:
            if not self._sees_first_change:
                self._take(step)
            step.buffer_versions, self._sees_first_change = self._versions(), False

    def before_call(self, step: TorchStep) -> None:
        if step.buffer_versions is not None:
            self._sees_first_change = step.buffer_versions == self._versions()
            step.buffer_versions = None
        if self._is_needed and step.old_buffers is None:
            self._take(step)

    def _versions(self) -> list[int | None]:
        return [internals.version_of(x) for _, x in self._model.buffers()]

    def _take(self, step: TorchStep) -> None:
        """Copies the small buffers."""
        groups: dict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = {}
        for name, x in self._model.buffers():
            if x.numel() <= SMALL and x.is_floating_point() and tensors.float_parts(x):
                groups.setdefault((x.device, x.dtype), {})[name] = x.detach()
        old: dict[str, Tensor] = {}
        for group in groups.values():
            buffers = list(group.values())
            in_one_op = all(evidence.is_plain_on_device(x) and x.itemsize > 1 for x in buffers)
            copies = internals.copies_of(buffers) if in_one_op else [x.clone() for x in buffers]
            old.update(zip(group, copies, strict=True))
        step.old_buffers = old

    def drop(self, step: TorchStep, update: Update) -> None:
        update.is_dropped = True
        self.put_back(step)  # The job may evaluate or save before the step ends.
        for weight in parameters_in(update.optimizer):
            if weight.grad is not None:
                step.taken_gradients.append((weight, weight.grad))
                weight.grad = None

    def put_back(self, step: TorchStep) -> bool:
        """Takes a dropped batch out of the running statistics that it spoiled."""
        for buffer, old in step.buffers_with_old_values(self._model):
            if tensors.kinds_in(buffer) & ~tensors.kinds_in(old) & ~NEG_INF:
                buffer.data.copy_(old)
        return False

    def old_weights(self, step: TorchStep) -> dict[str, Any]:
        model = self._model
        if step.updated_at or (ranks.is_distributed() and model.has_collectives()):
            return {}
        weights = {
            layer.prefix + key: tensor
            for layer, module in model.modules()
            for key, tensor in internals.parameters_of(module).items()
            if tensor is not None
        }
        if (root := model.root.module()) is not None:  # It knows each name of a shared module.
            named = root.named_parameters(remove_duplicate=False)
            weights |= {internals.without_wrappers(name): x for name, x in named}
        weights |= dict(model.buffers()) | (step.old_buffers or {})
        weights = {name: x for name, x in weights.items() if tensors.has_memory(x)}
        if sum(map(evidence.size_of, weights.values())) > self._options.evidence_bytes:
            return {}
        copies = {name: evidence.FORMAT.copy_of(x) for name, x in weights.items()}
        return {name: copy for name, copy in copies.items() if copy is not None}
