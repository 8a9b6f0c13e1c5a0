"""Checks the losses, gradients, weights, buffers and optimizer state of a PyTorch model."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from summaryd import _native
from summaryd._backends.torch import calls, compiled, internals, ranks, recount, tensors
from summaryd._backends.torch.flows import LayerFinder
from summaryd._backends.torch.layers import Layers
from summaryd._backends.torch.model import Model, Weights
from summaryd._backends.torch.snapshot import Snapshot
from summaryd._backends.torch.step import TorchStep, UpdateRun
from summaryd._backends.torch.stopping import Update, is_plain
from summaryd._watch import backend, nested
from summaryd._watch.checks import SMALL, Check, Phase, Site, Subject
from summaryd._watch.watch import Watch
from summaryd._writer import arrays

_LARGE = 1e15  # Its square is near the end of float32.
_FIND_DEVICES_EVERY = 20  # Steps. A job may move its model.


class Checker(backend.Checker):
    def __init__(
        self, watch: Watch, model: Model, layers: Layers, flows: LayerFinder, snapshot: Snapshot
    ) -> None:
        self._watch, self._model, self._layers = watch, model, layers
        self._flows, self._snapshot = flows, snapshot
        self._scaler: weakref.ref[Any] | None = None
        self.has_optimizer = False  # Stays true after the job has dropped its optimizers.
        self._has_seen_whole_step = False
        # By site: the id and the version of each frozen weight, when it was last found finite.
        self._settled: dict[int, tuple[int, int | None]] = {}
        self._bad_before: dict[Check, Any] = {}  # Of the last step, whose results may arrive late.

    @property
    def scaler(self) -> Any:
        return None if self._scaler is None else self._scaler()

    def use_scaler(self, scaler: Any) -> None:
        self._scaler = None if scaler is None else weakref.ref(scaler)
        self._watch.use_scaler(scaler is not None)

    def new_step(self) -> TorchStep:
        count = self._watch.numbers.count
        if count < 2 or count % _FIND_DEVICES_EVERY == 0:
            self._model.find_devices()
        return TorchStep(reads_at_once=self._watch.options.ops)

    def begin(self, step: TorchStep) -> None:
        watch, devices = self._watch, self._model.devices
        # On a device each check is costly, and a replay tells whose value it was.
        rare_from = _native.FIRST_STEPS if devices and step.can_replay else None
        every = watch.options.layers_every
        step.checks_layers = watch.watcher.checks_layers(watch.numbers.count, every, rare_from)
        self._flows.hook_weights(not step.can_replay or (ranks.is_distributed() and not devices))
        self._snapshot.begin(step)

    def is_training(self, step: TorchStep) -> bool:
        return self.has_optimizer or step.has_backward

    def check_at_start(self, step: TorchStep) -> None:
        for check in self._check_what_is_stored(step, with_state=True):
            check.at_start = True

    def check_inputs(self, step: TorchStep, batch: Any) -> None:
        self._layers.check_batch(step, batch)

    def check_losses(self, step: TorchStep, losses: Any) -> None:
        """A loss is handed over late, so it takes the order at which its forward pass ended."""
        named = [(name, x) for name, x in nested.leaves(losses, "loss", object) if x is not None]
        ends = step.forward_ends
        if not isinstance(losses, (list, tuple)) or len(ends) != len(named):
            ends = (ends[-1:] or [0]) * len(named)
        for (name, loss), ended in zip(named, tuple(ends), strict=True):
            if not isinstance(loss, Tensor):
                loss = torch.tensor(arrays.to_floats(name, loss), dtype=torch.float64, device="cpu")
            step.measures.add_loss(loss, was_handed=True)
            site = self._watch.sites.get(name if isinstance(losses, dict) else "loss", Subject.LOSS)
            if check := step.check(loss, site, Phase.LOSS):
                self._place_loss(step, check, ended, is_last=ended == ends[-1])
                if step.tape is not None:
                    step.tape.add_suspect(loss)

    def _place_loss(self, step: TorchStep, check: Check, ended: int, is_last: bool = True) -> None:
        bad = step.bad_checks() if is_last else ()
        inputs = [other.order for other in bad if other.phase is Phase.INPUT]
        check.order, check.is_late = max([ended or check.order, *inputs]), not ended

    def cannot_explain(self, step: TorchStep, logged_loss: float | None) -> bool:
        if step.tape is None and not self._watch.options.ops:  # Only a layer could be named.
            step.send()
            is_clean = bool(step.forward_ends) and step.receive() and not step.bad
            return logged_loss is not None and is_clean
        return step.can_replay and not (
            step.count or step.bad or step.forward_ends or step.updated_at
        )

    def _bad_loss(
        self, step: TorchStep, logged: float | None
    ) -> contextlib.AbstractContextManager[Tensor | None] | None:
        """Only a tape knows the loss's tensor. Its value will do where no op is sought."""
        if step.tape is not None:
            return step.tape.with_bad_loss() if step.tape.is_in_own_code() else None
        if logged is None or self._watch.options.ops:
            return None
        return contextlib.nullcontext(torch.tensor(logged, device="cpu"))

    @contextlib.contextmanager
    def as_it_stands(self, step: TorchStep, logged_loss: float | None) -> Iterator[bool]:
        is_inside_a_call = calls.thread.call is not None or internals.in_backward()
        if is_inside_a_call or (bad_loss := self._bad_loss(step, logged_loss)) is None:
            yield False
            return
        with bad_loss as loss:
            site, count = self._watch.sites.get("loss", Subject.LOSS), step.count
            check = None if loss is None else step.check(loss.detach().cpu(), site, Phase.LOSS)
            step.count = count  # Another rank may log no loss, and ranks are compared by this.
            if check is not None:
                self._place_loss(step, check, step.forward_ends[-1] if step.forward_ends else 0)
            try:
                yield True
            finally:
                if check is not None:
                    step.bad.pop(check, None)

    def after_backward(self, loss: Any) -> bool:
        """Checks each micro-batch's gradients, before clipping can spread one NaN to all.

        Returns False for a frozen model, through which something else is being trained.
        """
        step, model = self._watch.step, self._model
        weights = model.all_weights()
        if not self.has_optimizer and model.is_bare and not _all_have_gradients(weights):
            model.take_bare([(None, x) for x in internals.leaves_of(tensors.tensors_in(loss))])
            weights = model.all_weights()
        if not any(x.requires_grad for _, x in weights):
            return False
        if self._model.devices:
            step.loss_probes.append(step.probe(loss))
        step.measures.add_loss(loss, was_handed=False)
        self._check_gradients(step, weights, again=True, measures=True)
        return True

    def check_returned_gradients(self, given: Any, gradients: Any, loss: Any) -> bool:
        """For a job with no optimizer that asks for gradients. Returns whether they are its own."""
        step, model = self._watch.step, self._model
        if self.has_optimizer:  # They count once they are in the weights' `grad`.
            return False
        named = [x for x in nested.leaves(given, "params", Tensor) if isinstance(x[1], Tensor)]
        if model.is_bare and not all(model.weight_of(x) for _, x in named):
            model.take_bare(list(named))
        found = zip(named, nested.find(gradients, (Tensor, type(None))), strict=False)
        pairs = [
            (weight.gradient if (weight := model.weight_of(x)) else self._gradient_site(name), g)
            for (name, x), g in found
            if g is not None
        ]
        self.check_losses(step, loss)
        sites, values = [site for site, _ in pairs], [g for _, g in pairs]
        if step.check_many(values, sites, Phase.BACKWARD, measures=True):
            for gradient in values:
                step.tape.add_suspect(gradient)
        return True

    def _gradient_site(self, name: str) -> Site:
        return self._watch.sites.get(name, Subject.GRADIENT)

    def check_gradients(self, step: TorchStep, update: Update) -> None:
        watch, model = self._watch, self._model
        if watch.is_scaled and self.scaler is None:  # The job trains on without it.
            self.use_scaler(None)
        weights = update.weights
        # A write through `.data` does not change a version. After the update, bad weights would
        # lead to a second look, but that is too late to stop it, and a device gets none.
        missed_backward = step.can_replay and not step.has_backward
        again = watch.options.stops_damage or missed_backward or bool(model.devices)
        self._check_gradients(step, weights, again)
        if watch.is_due_to_log():
            # A fused optimizer unscales the gradients itself.
            scale = getattr(update.optimizer, "grad_scale", None)
            named = (
                (weight.name, x.grad) for weight, x in weights if x.requires_grad and x.is_leaf
            )
            watch.guard.run(backend.HISTOGRAMS, step.add_histograms, "gradient", named, scale)
        if watch.waits and step.inner_calls == 0 and not step.updated_at:  # No hook checked them.
            self._check_buffers(step, SMALL)
        sites = [weight.gradient.number for weight, _ in weights]
        step.measures.end_update(update.slot, sites, self._scale())

    def note_risk(self, step: TorchStep, update: Update) -> None:
        """Runs just before the update, when the results of the gradients' checks have arrived."""
        weights = update.weights
        is_risky = self._is_risky(step, weights, [update.optimizer])
        step.is_risky |= is_risky
        rate = update.optimizer.param_groups[0].get("lr")
        if isinstance(rate, (int, float)) or (isinstance(rate, Tensor) and rate.is_cpu):
            step.learning_rates += [math.nan] * (update.slot + 1 - len(step.learning_rates))
            step.learning_rates[update.slot] = float(rate)
        if step.tape is not None:
            # The job may clear its gradients before the step ends. Only a risky update keeps them.
            keeps = is_risky or not is_plain(update.optimizer)
            gradients = {id(x): x.grad for _, x in weights if x.is_leaf} if keeps else {}
            optimizer = weakref.ref(update.optimizer)
            run = UpdateRun(optimizer, update.frames, update.has_closure, gradients)
            step.updates_run[update.slot] = run

    def check_state(self, step: TorchStep) -> None:
        watch, model = self._watch, self._model
        if step.tape is not None:
            step.tape.take_new_weights()
            step.tape.writes.judge(sees_weights=True)
            recorded = step.tape.recorder
            step.data_seconds, recorded.data_seconds = recorded.data_seconds, None
        step.updates = bool(step.updated_at) or not self.has_optimizer
        if not step.updated_at:
            weights = model.all_weights()
            self._check_gradients(step, weights, again=model.has_graphs)
            if not self.has_optimizer:
                sites = [weight.gradient.number for weight, _ in weights]
                step.measures.end_update(0, sites, self._scale())
            step.is_risky |= self._is_risky(step, weights, model.optimizers())
        step.measures.end_step()
        step.is_risky |= _has_bad_gradient_or_loss(step) or bool(
            model.devices and not step.is_vetted
        )
        state_was_bad = any(check.site.subject is Subject.STATE for check in list(self._bad_before))
        # Any optimizer but PyTorch's own may spoil its state, and leave the weights finite.
        is_due = watch.numbers.count % _native.STATE_EVERY == 0
        is_due = is_due or not all(map(is_plain, model.optimizers()))
        checks = self._check_what_is_stored(step, step.is_risky or state_was_bad or is_due)
        self._bad_before = step.bad
        if any(check in step.bad for check in checks if check.site.subject is not Subject.BUFFER):
            # Check the gradients again: a write through `.data` does not change the version.
            self._check_gradients(step, model.all_weights(), again=True)
            step.updated_at = step.updated_at and _native.next_order()
        for check in checks:
            check.order = step.updated_at or _native.next_order()
        if not (self._has_seen_whole_step or step.is_partial):
            self._has_seen_whole_step = True
            compiled.tell_of_blind_spots(model, step)

    def check_unfinished(self, step: TorchStep, crashed: bool) -> None:
        if step.tape is not None:
            step.tape.take_new_weights()
            step.tape.writes.judge()
        if step.tape is not None and (loss := step.tape.take_unused_loss()) is not None:
            self.check_losses(step, loss)
        try:
            for one in self._model.devices * crashed:  # A replay needs a device that answers.
                step.probe(torch.zeros((), device=one))
        except RuntimeError as failure:
            step.lost = str(failure)

    def count_histograms(self, step: TorchStep) -> None:
        trainable = list(self._model.trainable())
        step.add_histograms("weight", trainable)
        if "gradient" not in step.histograms and self.scaler is None:
            step.add_histograms("gradient", ((name, x.grad) for name, x in trainable if x.is_leaf))

    def count_exactly(self, step: TorchStep) -> None:
        if step.tape is not None or self._watch.options.stops_damage:  # The device is waited for.
            recount.count_survivors(step)

    def read_scale(self, step: TorchStep) -> None:
        scale = self._scale()
        if isinstance(scale, Tensor):  # The scaler changes it in place.
            step.read(scale, functools.partial(setattr, step, "scale"))
        else:
            step.scale = scale

    def _scale(self) -> Tensor | float | None:
        """The scaler's scale, without the wait for a device that get_scale() has."""
        if self.scaler is None:
            return None
        scale = internals.scale_of(self.scaler)
        return float(self.scaler.get_scale()) if scale is None else scale

    def _check_gradients(
        self, step: TorchStep, weights: Weights, again: bool, measures: bool = False
    ) -> None:
        """Checks the gradients that have changed since their last check, or with `again` all."""
        gradients, sites = step.gradients.take(weights, again)
        for _, check in step.check_many(gradients, sites, Phase.BACKWARD, measures):
            check.exchanged = ranks.is_distributed()

    def _check_buffers(self, step: TorchStep, limit: float) -> list[Check]:
        named = [(name, x) for name, x in self._model.buffers() if x.numel() <= limit]
        sites = [self._watch.sites.get(name, Subject.BUFFER) for name, _ in named]
        return [check for _, check in step.check_many([x for _, x in named], sites, Phase.FORWARD)]

    def _is_risky(self, step: TorchStep, weights: Weights, optimizers: Iterable[Any]) -> bool:
        """Whether an update may go bad although its gradients are finite, by what has arrived.

        Otherwise an optimizer of torch.optim cannot make a value that is not finite.
        """
        if step.trace.largest([weight.gradient.number for weight, _ in weights]) > _LARGE:
            return True
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            settings = [x for x in group.values() if isinstance(x, float)]
            if group.get("eps") == 0 or not all(abs(x) < _LARGE for x in settings):
                return True
        return any(x.dtype is torch.float16 and x.requires_grad for _, x in weights)

    def _check_what_is_stored(self, step: TorchStep, with_state: bool) -> list[Check]:
        """Returns the checks that may be bad."""
        checks, weights = self._check_buffers(step, math.inf), self._model.all_weights()
        # A large frozen base model is read only if its version changes. Other frozen weights are
        # read each time, since a write through `.data`, as to a codebook, changes no version.
        due = [
            (weight, x)
            for weight, x in weights
            if x.requires_grad or self._settled.get(weight.site.number) != _identity(x)
        ]
        flagged = step.check_many([x for _, x in due], [w.site for w, _ in due], Phase.UPDATE)
        bad = {index for index, check in flagged if check in step.bad}
        may_settle = not all(x.requires_grad for _, x in due) and _is_mostly_frozen(weights)
        for index, (weight, x) in enumerate(due):
            if may_settle and not x.requires_grad and index not in bad and tensors.has_memory(x):
                self._settled[weight.site.number] = _identity(x)
            elif self._settled:
                self._settled.pop(weight.site.number, None)
        bad_weights = [check for _, check in flagged]
        if with_state or bad:
            # An optimizer writes its state before the weight, so these go first.
            checks += self._check_optimizer_state(step)
            for check in bad_weights:
                check.order = _native.next_order()
        return checks + bad_weights

    def _check_optimizer_state(self, step: TorchStep) -> list[Check]:
        named = [
            (f"{weight.name}.{key}", value)
            for optimizer in self._model.optimizers()
            for weight, tensor in self._model.weights_of(optimizer)
            if isinstance(state := optimizer.state.get(tensor), dict)
            for key, value in state.items()
            # bitsandbytes' paged state poses as main memory. A read would evict it from the GPU.
            if isinstance(value, Tensor) and key != "step" and not getattr(value, "is_paged", False)
        ]
        sites = [self._watch.sites.get(name, Subject.STATE) for name, _ in named]
        return [check for _, check in step.check_many([x for _, x in named], sites, Phase.UPDATE)]


def _has_bad_gradient_or_loss(step: TorchStep) -> bool:
    subjects = (check.site.subject for check in step.bad_checks())
    return any(probe.stats.kinds for probe in step.loss_probes) or any(
        subject in (Subject.GRADIENT, Subject.LOSS) for subject in subjects
    )


def _all_have_gradients(weights: Weights) -> bool:
    return bool(weights) and all(x.is_leaf and x.grad is not None for _, x in weights)


def _is_mostly_frozen(weights: Weights) -> bool:
    sizes = [(x.requires_grad, x.numel()) for _, x in weights if tensors.has_memory(x)]
    frozen = sum(size for is_trained, size in sizes if not is_trained)
    return frozen > max(SMALL, sum(size for is_trained, size in sizes if is_trained))


def _identity(tensor: Tensor) -> tuple[int, int | None]:
    """This changes when a tensor is replaced, or changed in place."""
    return id(tensor), internals.version_of(tensor)
