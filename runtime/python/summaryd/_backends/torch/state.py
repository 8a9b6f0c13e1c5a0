"""Checks parameters, their gradients, buffers and optimizer state."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from summaryd import _native
from summaryd._backends.torch import calls, evidence, internals, ranks, tensors
from summaryd._backends.torch.device_checks import Probe
from summaryd._backends.torch.session import Session
from summaryd._watch.checks import NEG_INF, SMALL, Check, Phase, Site, Subject
from summaryd._watch.step_log import StepLog

# Optimizer state is half of the data. So it is checked every 50 steps, and whenever the update was
# risky or is not known to have been safe.
_STATE_EVERY = 50
_LARGE = 1e15  # Its square is near the end of float32.


class _Parameter:
    """It is looked up anew each time, since training may replace it or unfreeze it."""

    def __init__(self, session: Session, name: str, holder: Any, key: Any) -> None:
        self.name, self._holder, self._key = name, holder, key
        self.weight = session.sites.get(name, Subject.WEIGHT)
        self.gradient = session.sites.get(name, Subject.GRADIENT)
        self.hooked: Tensor | None = None
        self.handle: Any = None
        # The gradient and the weight that were last checked, each with its version then.
        self.gradient_seen: tuple[weakref.ref[Tensor], int | None] | None = None
        self.weight_seen: tuple[int, int | None] | None = None

    def look_up(self) -> Tensor | None:
        """The tensor may be lazy, or have no memory. A check allows for both."""
        try:
            return self._holder[self._key]  # type: ignore[no-any-return]
        except (KeyError, RuntimeError):
            return None

    def get(self) -> Tensor | None:
        tensor = self.look_up()
        return tensor if tensor is not None and tensors.has_memory(tensor) else None


class State:
    def __init__(self, session: Session, model: nn.Module, optimizers: Sequence[Any]) -> None:
        self._session, self._optimizers = session, optimizers
        named = calls.named_modules(model)
        self._modules = [(f"{name}." if name else "", module) for name, module in named]
        self._parameters: dict[int, _Parameter] = {}
        for prefix, module in self._modules:
            holder = internals.parameters_of(module)
            for key, tensor in holder.items():
                if tensor is not None and id(tensor) not in self._parameters:
                    self._parameters[id(tensor)] = _Parameter(session, prefix + key, holder, key)
        self._buffer_holders = self._find_buffer_holders()
        self._is_hooked = self._state_was_bad = False
        self._losses: list[Probe] = []  # On a device: those of this step's backward passes.
        # The small buffers, each with a copy from the start of the step.
        self.saved_buffers: dict[str, tuple[Tensor, Tensor]] = {}
        self.find_devices()
        for check in self.check(is_risky=True):
            check.at_start = True

    def find_devices(self) -> None:
        weights = (parameter.look_up() for parameter in self._parameters.values())
        found = {x.device for x in weights if x is not None and not (x.is_cpu or x.is_meta)}
        self._session.devices = list(found)

    def trainable(self) -> Iterator[tuple[str, Tensor]]:
        for parameter in self._parameters.values():
            tensor = parameter.get()
            if tensor is not None and tensor.requires_grad:
                yield parameter.name, tensor

    def _find_buffer_holders(self) -> list[tuple[str, Any]]:
        return [(prefix, internals.buffers_of(module)) for prefix, module in self._modules]

    def buffers(self) -> list[tuple[str, Tensor]]:
        # A replay gives the modules other dicts.
        holders = self._find_buffer_holders() if calls.replaying else self._buffer_holders
        return [
            (prefix + key, buffer)
            for prefix, holder in holders
            if holder
            for key, buffer in holder.items()
            if buffer is not None and tensors.has_memory(buffer)
        ]

    def site_of(self, tensor: Tensor) -> Site | None:
        """The site of the input, weight or buffer whose memory the tensor views."""
        storage, sites = tensors.storage_of(tensor), self._session.sites
        for parameter in self._parameters.values():
            if (weight := parameter.get()) is not None and tensors.storage_of(weight) == storage:
                return parameter.weight
        names = (name for name, buffer in self.buffers() if tensors.storage_of(buffer) == storage)
        name = next(names, None)
        return (
            sites.get(name, Subject.BUFFER) if name else self._session.log.input_sites.get(storage)
        )

    def check_gradients(self, again: bool = False, measures: bool = False) -> None:
        """Checks the gradients that have changed since their last check, or with `again` all."""
        gradients, sites = [], []
        for parameter in reversed(self._parameters.values()):
            tensor = parameter.look_up()
            if tensor is None or not tensor.is_leaf or (gradient := tensor.grad) is None:
                continue
            seen, version = parameter.gradient_seen, internals.version_of(gradient)
            if again or seen is None or seen[0]() is not gradient or seen[1] != version:
                parameter.gradient_seen = (weakref.ref(gradient), version)
                gradients.append(gradient)
                sites.append(parameter.gradient)
        for _, check in self._session.check_many(gradients, sites, Phase.BACKWARD, measures):
            check.exchanged = ranks.is_distributed()

    def after_backward(self, loss: Any) -> None:
        """Checks each micro-batch's gradients, before clipping can spread one NaN to all."""
        if self._session.devices:
            self._losses.append(self._session.log.probe(loss))
        self._session.sizes.add_loss(loss, was_handed=False)
        self.check_gradients(again=True, measures=True)

    def gradient_sites(self, weights: Iterable[Tensor] | None = None) -> list[int]:
        known = self._parameters
        chosen = known if weights is None else (key for key in map(id, weights) if key in known)
        return [known[key].gradient.number for key in chosen]

    def check_buffers(self, limit: float) -> list[Check]:
        session = self._session
        named = [(name, x) for name, x in self.buffers() if x.numel() <= limit]
        sites = [session.sites.get(name, Subject.BUFFER) for name, _ in named]
        return [
            check for _, check in session.check_many([x for _, x in named], sites, Phase.FORWARD)
        ]

    def is_update_risky(self) -> bool:
        """Whether a step may go bad after its gradients were checked, by what has arrived.

        Otherwise an optimizer of torch.optim cannot make a value that is not finite.
        """
        log = self._session.log
        losses, self._losses = self._losses, []
        if any(probe.stats.kinds for probe in losses) or any(
            check.site.subject in (Subject.GRADIENT, Subject.LOSS) for check in log.bad
        ):
            return True
        if log.trace.largest(self.gradient_sites()) > _LARGE:
            return True
        for group in (group for optimizer in self._optimizers for group in optimizer.param_groups):
            settings = [x for x in group.values() if isinstance(x, float)]
            if group.get("eps") == 0 or not all(abs(x) < _LARGE for x in settings):
                return True
            if any(x.dtype is torch.float16 and x.requires_grad for x in group["params"]):
                return True
        return False

    def check(self, is_risky: bool) -> list[Check]:
        """Checks what a step leaves behind. Returns the checks that may be bad."""
        session, log = self._session, self._session.log
        self._adopt_strays()
        checks = self.check_buffers(float("inf"))
        weights = [
            (p, weight) for p in self._parameters.values() if (weight := p.look_up()) is not None
        ]
        # A frozen base model is most of the memory, so it is read only if it changes.
        due = [(p, x) for p, x in weights if x.requires_grad or p.weight_seen != _identity(x)]
        flagged = session.check_many([x for _, x in due], [p.weight for p, _ in due], Phase.UPDATE)
        bad = {index for index, check in flagged if check in log.bad}
        for index, (parameter, weight) in enumerate(due):
            is_settled = (
                not weight.requires_grad and index not in bad and tensors.has_memory(weight)
            )
            parameter.weight_seen = _identity(weight) if is_settled else None
        bad_weights = [check for _, check in flagged]
        if is_risky or bad or self._state_was_bad or session.steps % _STATE_EVERY == 0:
            # An optimizer writes its state before the weight, so these go first.
            checks += self._check_optimizer_state(weights)
            for check in bad_weights:
                check.order = _native.next_order()
        return checks + bad_weights

    def note_results(self, log: StepLog) -> None:
        self._state_was_bad = any(check.site.subject is Subject.STATE for check in log.bad)

    def _check_optimizer_state(self, weights: list[tuple[_Parameter, Tensor]]) -> list[Check]:
        session = self._session
        named = [
            (f"{parameter.name}.{key}", value)
            for parameter, weight in weights
            for optimizer in self._optimizers
            for key, value in optimizer.state.get(weight, {}).items()
            # bitsandbytes' paged state poses as main memory. A read would evict it from the GPU.
            if isinstance(value, Tensor) and key != "step" and not getattr(value, "is_paged", False)
        ]
        sites = [session.sites.get(name, Subject.STATE) for name, _ in named]
        return [
            check for _, check in session.check_many([x for _, x in named], sites, Phase.UPDATE)
        ]

    def save_buffers(self) -> None:
        groups: dict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = {}
        for name, x in self.buffers():
            if x.numel() <= SMALL and x.is_floating_point() and tensors.float_parts(x):
                groups.setdefault((x.device, x.dtype), {})[name] = x
        self.saved_buffers = {}
        for group in groups.values():
            buffers = [x.detach() for x in group.values()]
            in_one_op = all(evidence.is_plain_on_device(x) and x.itemsize > 1 for x in buffers)
            copies = internals.copies_of(buffers) if in_one_op else [x.clone() for x in buffers]
            self.saved_buffers.update(
                zip(group, zip(group.values(), copies, strict=True), strict=True)
            )

    def restore_buffers(self) -> None:
        """Takes a dropped batch out of the running statistics that it spoiled."""
        for buffer, saved in self.saved_buffers.values():
            if tensors.kinds_in(buffer) & ~tensors.kinds_in(saved) & ~NEG_INF:
                buffer.data.copy_(saved)

    def _adopt_strays(self) -> None:
        """Adds the parameters that only an optimizer has, such as a learned temperature."""
        groups = [
            group["params"] for optimizer in self._optimizers for group in optimizer.param_groups
        ]
        for number, group in enumerate(groups):
            for index, tensor in enumerate(group):
                if id(tensor) not in self._parameters:
                    name = f"param_groups[{number}][{index}]"
                    self._parameters[id(tensor)] = _Parameter(self._session, name, {0: tensor}, 0)

    @property
    def sees_own_gradients(self) -> bool:
        return self._is_hooked

    def set_hooks(self, on: bool) -> None:
        """A hook on each parameter sees its gradient before the ranks exchange it.

        It also sees a backward pass that the watch does not record. A sharded parameter gets none:
        FSDP calls it after the exchange, and with offload it would have to wait for each copy.
        """
        if not on and not self._is_hooked:
            return
        self._is_hooked = on
        for parameter in self._parameters.values():
            tensor = parameter.get() if on else None
            if tensor is not None and internals.local_part(tensor) is not tensor:
                continue
            if on and (
                tensor is None
                or tensor is parameter.hooked
                or not (tensor.requires_grad and tensor.is_leaf)
            ):
                continue
            if parameter.handle is not None:
                parameter.handle.remove()
            parameter.hooked, parameter.handle = tensor, None
            if tensor is not None:
                hook = functools.partial(self._accumulated, parameter)
                parameter.handle = tensor.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]

    def _accumulated(self, parameter: _Parameter, tensor: Tensor) -> None:
        if not torch.compiler.is_compiling() and tensor.grad is not None and not calls.replaying:
            if self._session.phase is Phase.LOSS:
                self._session.phase = Phase.BACKWARD
            with self._session.own_work:
                gradient = tensor.grad
                parameter.gradient_seen = (weakref.ref(gradient), internals.version_of(gradient))
                session, site = self._session, parameter.gradient
                if session.options.replay and not session.options.ops:
                    session.check(gradient, site, Phase.BACKWARD)
                else:  # Nothing else sees it before it is clipped.
                    session.check_many([gradient], [site], Phase.BACKWARD, measures=True)


def _identity(tensor: Tensor) -> tuple[int, int | None]:
    """This changes when a tensor is replaced, or changed in place."""
    return id(tensor), internals.version_of(tensor)
