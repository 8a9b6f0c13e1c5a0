"""`summaryd.watch` for PyTorch."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from summaryd import _native
from summaryd._backends.torch import (
    calls,
    compiled,
    evidence,
    internals,
    ops,
    ranks,
    scalers,
    tensors,
)
from summaryd._backends.torch.causes import CauseFinder, Update
from summaryd._backends.torch.forward import Forward
from summaryd._backends.torch.session import Session
from summaryd._backends.torch.sizes import Sizes
from summaryd._backends.torch.state import State
from summaryd._backends.torch.step_log import TorchLog
from summaryd._backends.torch.tape import Tape
from summaryd._process import endings
from summaryd._process.errors import NonFiniteError, Stopped, warn_once
from summaryd._watch.checks import SMALL, Phase, Replay, Subject
from summaryd._watch.engine import Options
from summaryd._watch.step_log import StepLog
from summaryd._writer import arrays, deferred

T = TypeVar("T")

# The errors with which a job may crash on a NaN, as BCELoss and torch.distributions do.
_CRASHES = (RuntimeError, ValueError, AssertionError, FloatingPointError)
# Under "alert", the longest wait for a device before an update. After it there is no replay.
_REPLAY_WAIT_SECONDS = 60
_FIND_DEVICES_EVERY = 20  # Steps. A job may move its model.
_TOO_LATE = "the device showed the value only after its step had ended."


class TorchWatch(Session):
    """Its public methods are those of `dispatch.Watch`."""

    evidence_format = evidence.FORMAT

    def __init__(self, model: nn.Module, optimizers: list[Any], options: Options) -> None:
        self._optimizers = [scalers.layers_of(one)[-1] for one in optimizers]
        for one in self._optimizers:
            if not isinstance(one, torch.optim.Optimizer):
                raise TypeError(
                    f"the optimizer must be one of torch.optim, not {type(one).__name__}"
                )
        scaler = options.scaler
        if scaler is not None and not hasattr(scaler, "is_enabled"):
            raise TypeError(f"the scaler must be a GradScaler, not {type(scaler).__name__}")
        super().__init__([internals.uncompiled(model)], options)
        ranks.warn_if_unranked(self.port)
        self._model, self._mode = model, options.on_nonfinite
        self._stops_updates = self._mode != "alert" or options.skip_spikes
        agrees = self._stops_updates and ranks.is_distributed()
        self._agreement = ranks.Agreement(options.group) if agrees else None
        self._has_agreed = self._has_waited = self._had_all = False  # In this step.
        self._unraised = ""  # A cause that came too late to be raised in its own step.
        self._updated_at = 0  # The order at which this step's last update ended.
        self._scaler: Any = None
        if scaler is not None and scaler.is_enabled():
            self._use(scaler)
        elif built_in := scalers.built_into(optimizers):
            self._use(built_in)

        self._state = State(self, model, self._optimizers)
        self._tape = (
            Tape(self, self._state.after_backward) if options.replay and not options.ops else None
        )
        self._forward = Forward(self, model, self._tape)
        self._causes = CauseFinder(self, model, self._state, self._forward, self._tape)
        calls.listen(self._forward)
        self.undo.callback(calls.forget, self._forward)
        self.undo.callback(self._state.set_hooks, False)
        self.undo.enter_context(scalers.listening(self._on_scaler))
        before, after = map(compiled.optimizer_hook, (self._before_update, self._after_update))
        for optimizer in self._optimizers:
            self.undo.enter_context(optimizer.register_step_pre_hook(before))
            self.undo.enter_context(optimizer.register_step_post_hook(after))
        if self._tape is not None:
            self.undo.callback(self._tape.clear)
            self.undo.callback(self._tape.pause)
        self._compiled_calls = compiled.CompiledCalls(self, model, self._forward)
        with self.own_work:
            self._prepare_step()
        self.open()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def inputs(self, batch: T) -> T:
        if self.is_open:
            with self.own_work:
                self._forward.check_inputs(list(tensors.leaves(batch, "batch")))
        return batch

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def loss(self, loss: T) -> T:
        if self.is_open:
            with self.own_work:
                self._check_losses(loss)
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, loss: Any = None, step: Any = None) -> None:
        if not self.is_open:
            return
        if self.in_capture():
            warn_once("watch.step() does nothing in a CUDA graph. Call it after each replay")
            return
        if step is not None:
            self.next_step = arrays.to_step("watch", step)
        self.follow_writer(steps_back=0)
        self._pause_tape()
        with self.own_work:
            self._check_losses(loss)
            if not self._updated_at:
                self._state.check_gradients(again=self.has_graphs)
            if not self._optimizers:
                self.sizes.end_update(0, self._state.gradient_sites(), self._scale())
            self.sizes.end_step()
            is_risky = self._state.is_update_risky() or (bool(self.devices) and not self._had_all)
            checks = self._state.check(is_risky)
            if any(
                check in self.log.bad
                for check in checks
                if check.site.subject is not Subject.BUFFER
            ):
                # A change through `.data` leaves no sign, so check the gradients again.
                self._state.check_gradients(again=True)
                self._updated_at = self._updated_at and _native.next_order()
            for check in checks:
                check.order = self._updated_at or _native.next_order()
            # A replay sees inside compiled code.
            if self.steps == 0 and (not self._has_backward() or self._causes.has_collectives):
                compiled.tell_of_blind_spots(self._model, self._forward.inner_calls > 0)
            self.log.devices.send()
            if self._waits() and (is_risky or not self._has_waited or self._causes.is_troubled):
                self._wait_and_examine(is_updated=bool(self._updated_at))
            elif self.log.receive():
                self._causes.examine(is_updated=bool(self._updated_at))
            elif self._tape is not None:
                self.log.replay, self.log.note = Replay.UNAVAILABLE, _TOO_LATE
            must_ask = self._mode == "raise" and not self._has_agreed
            self._finish_step(self._ask().damaged_rank if must_ask else None)
        self.port.raise_stop()

    @property
    def is_troubled(self) -> bool:
        """Whether the step has done damage, by the results that have arrived."""
        return bool(self.log.bad) and self.preview()[0].damaged

    def __exit__(self, *exc_info: object) -> None:
        self.close()
        if self._unraised and exc_info[0] is None:  # There is no next step to raise it.
            self.raise_error(self._unraised)

    def unfinished_log(self) -> StepLog:
        self._pause_tape()
        error = sys.exc_info()[1] or endings.failure
        crashed = isinstance(error, _CRASHES) and not isinstance(
            error, (NonFiniteError, Stopped, torch.OutOfMemoryError)
        )
        log = self.log
        with self.own_work:
            try:
                for one in self.devices * crashed:  # A replay needs a device that answers.
                    log.probe(torch.zeros((), device=one))
            except RuntimeError as failure:
                log.lost = str(failure)
            log.devices.send()
            if not isinstance(error, KeyboardInterrupt):
                deferred.wait_for(log)
                if log.receive() and not log.lost:
                    self._causes.examine(is_updated=bool(self._updated_at), crashed=crashed)
                else:
                    self._causes.give_up(crashed)
        return log

    def before_flush(self, seconds: float | None) -> None:
        """If the scaler is about to skip this step, the values that wait for it are harmless."""
        super().before_flush(seconds)
        if self.is_scaled:
            with self.own_work:
                self.log.devices.send()
                self.log.wait(deferred.PATIENCE_SECONDS if seconds is None else seconds)
                if self.preview()[0].skipped:
                    _native.excuse_held(self.port.writer)

    def after_judging(self, cause: str) -> None:
        if self._mode == "raise":
            self._unraised = self._unraised or cause

    def _waits(self) -> bool:
        """Whether the watch needs a step's results before its update."""
        return self._tape is not None or self.options.ops or self._stops_updates

    def _wait(self) -> bool:
        """Returns whether all results have arrived. An update must not be let through unchecked."""
        log, self._has_waited = self.log, True
        log.devices.send()
        if not log.receive():
            deferred.wait_for(log, math.inf if self._stops_updates else _REPLAY_WAIT_SECONDS)
        self.port.catch_up()
        self._had_all = log.receive() and not log.lost
        return self._had_all

    def _wait_and_examine(self, is_updated: bool, is_last: bool = True) -> None:
        if self._wait():
            self._causes.examine(is_updated, is_last=is_last)
        else:
            self._causes.give_up()

    def _pause_tape(self) -> None:
        if self._tape is not None:
            self._tape.pause()

    def _use(self, scaler: Any) -> None:
        self._scaler = scaler
        self.use_scaler()

    def _on_scaler(self, scaler: Any, optimizer: Any) -> None:
        if scalers.layers_of(optimizer)[-1] in self._optimizers:
            self._pause_tape()
            if self._scaler is None:
                self._use(scaler)

    def _ask(self, spikes: bool = False) -> ranks.Trouble:
        """What the step has done so far on any rank. With no other ranks to ask, this is rank 0."""
        preview, cause = self.preview()
        damaged = self._mode != "alert" and (preview.damaged or bool(self._unraised))
        if self._agreement is None or not self._agreement.is_on():
            return ranks.Trouble(0 if damaged else None, spikes)
        self._has_agreed = True
        where = next((x.device for _, x in self._state.trainable()), torch.device("cpu"))
        return self._agreement.ask(damaged, not (cause and cause.exchanged), spikes, where)

    def _scale(self) -> Tensor | float | None:
        """The scaler's scale, without the wait for a device that get_scale() has."""
        if self._scaler is None:
            return None
        scale = internals.scale_of(self._scaler)
        return float(self._scaler.get_scale()) if scale is None else scale

    def _check_losses(self, losses: Any) -> None:
        """A loss is handed over late, so it takes the order at which its forward pass ended."""
        named = [(name, leaf) for name, leaf in tensors.leaves(losses, "loss") if leaf is not None]
        ends = self.log.forward_ends
        if not isinstance(losses, (list, tuple)) or len(ends) != len(named):
            ends = (ends[-1:] or [0]) * len(named)
        for (name, loss), ended in zip(named, ends, strict=True):
            if not isinstance(loss, Tensor):
                loss = torch.tensor(arrays.to_floats(name, loss), dtype=torch.float64)
            self.sizes.add_loss(loss, was_handed=True)
            site = self.sites.get(name if isinstance(losses, dict) else "loss", Subject.LOSS)
            if check := self.check(loss, site, Phase.LOSS):
                inputs = [
                    c.order for c in self.log.bad if c.phase is Phase.INPUT and ended == ends[-1]
                ]
                check.order, check.is_late = max([ended or check.order, *inputs]), not ended
                if self._tape is not None:
                    self._tape.add_loss(loss)

    def _before_update(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._pause_tape()
        if self.in_capture():
            if self._stops_updates:
                warn_once("a watch cannot stop an update in a CUDA graph")
            return None
        source = ops.source_of(sys._getframe(1)) if self._tape is not None else None
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._guard(optimizer, source)
            return None
        has_run = False

        # The gradients do not exist until the closure has run.
        def guarded() -> Any:
            nonlocal has_run
            if has_run and self._tape is not None:  # L-BFGS has moved the weights since.
                self._tape.clear()
            has_run, self.phase = True, Phase.INPUT
            loss = closure()
            self._pause_tape()
            if isinstance(loss, Tensor):  # L-BFGS returns only the first of its losses.
                self.loss(loss)
            self._guard(optimizer, source)
            return loss

        if len(args) > 1:
            return (args[0], guarded, *args[2:]), kwargs
        return args, {**kwargs, "closure": guarded}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _guard(self, optimizer: Any, source: tuple[str, int] | None) -> None:
        """Runs between the backward pass and the update, while the weights are the old ones."""
        with self.own_work:
            # A version does not show every change, and on a device there is no second look.
            is_unseen = self.can_replay and not self._has_backward()
            self._state.check_gradients(self._mode != "alert" or is_unseen or bool(self.devices))
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            if self.is_due_to_log():
                # A fused optimizer unscales the gradients itself.
                scale, own = getattr(optimizer, "grad_scale", None), set(map(id, weights))
                named = (
                    (n, x.grad)
                    for n, x in self._state.trainable()
                    if id(x) in own and x.grad is not None
                )
                self.log.add_histograms("gradient", named, scale)
            if self._tape is not None:
                gradients = {
                    id(weight): weight.grad for weight in weights if weight.grad is not None
                }
                self._causes.updates.append(Update(optimizer, source, gradients))
            if self._waits() and self._forward.inner_calls == 0:  # No hook has checked them.
                self._state.check_buffers(SMALL)
            index = self._optimizers.index(optimizer)
            self.sizes.end_update(index, self._state.gradient_sites(weights), self._scale())
            if self._waits():
                self._wait_and_examine(is_updated=False, is_last=self._mode != "alert")
            sizes = self.log.sizes
            spikes = index < len(sizes) and self.watcher.is_spike(index, *sizes[index])
            self._causes.is_troubled |= spikes  # Its batch must be saved before the next one comes.
            if self._stops_updates:
                self._stop_update(weights, self._ask(spikes and self.options.skip_spikes))
        self.phase = Phase.UPDATE

    def _stop_update(self, weights: list[Tensor], trouble: ranks.Trouble) -> None:
        is_damaged = trouble.damaged_rank is not None
        if is_damaged and self._mode == "raise":
            self._finish_step(trouble.damaged_rank)
        if is_damaged or trouble.spikes:
            self.count_skip(self.log, for_spike=not is_damaged)
            for weight in weights:
                weight.grad = None  # An optimizer leaves such a weight and its state alone.

    def _has_backward(self) -> bool:
        return self._tape is not None and self._tape.has_backward

    def _after_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self.in_capture():
            self.phase, self._updated_at = Phase.INPUT, _native.next_order()
            if self._tape is not None and self._tape.has_backward:
                self._tape.note_update()

    def _read_scale(self, log: TorchLog) -> None:
        scale = self._scale()
        if isinstance(scale, Tensor):  # The scaler changes it in place.
            log.read(scale, functools.partial(setattr, log, "scale"))
        else:
            log.scale = scale

    def _finish_step(self, damaged_rank: int | None) -> None:
        log, step = self.log, self.next_step
        log.updated = bool(self._updated_at) or not self._optimizers
        if self.is_due_to_log():
            trainable = list(self._state.trainable())
            log.add_histograms("weight", trainable)
            if "gradient" not in log.histograms and self._scaler is None:
                log.add_histograms("gradient", ((name, x.grad) for name, x in trainable))
        self._read_scale(log)
        log.devices.send()
        # The evidence is saved when the step is judged, so that must precede the next batch.
        if self._causes.is_troubled and self._waits() and self._wait():
            self._causes.count_the_rest()
        has_arrived = log.receive()
        self._state.note_results(log)
        self.log = TorchLog(self.options.ops)
        self.sizes = Sizes(self.log)
        try:
            cause = self.end_step(log, wait=has_arrived and self._mode != "alert")
            if cause:
                self._state.restore_buffers()
        finally:
            self._prepare_step()
        agreed, self._has_agreed = self._has_agreed, False
        if self._mode != "raise":
            return
        if unraised := self._unraised:  # Another thread may set it.
            cause, self._unraised = unraised, ""
        if agreed and damaged_rank is None:
            self._unraised = cause  # To raise alone would leave the other ranks in a collective.
        elif agreed and damaged_rank != torch.distributed.get_rank():
            self.raise_error(f"a tensor on rank {damaged_rank} is not finite at step {step}")
        elif agreed or cause:
            self.raise_error(cause)

    def _prepare_step(self) -> None:
        tape = self._tape
        self.can_replay = (
            tape is not None
            and tape.has_backward
            and not tape.gap
            and not self._causes.has_collectives
        )
        self.phase, self._updated_at = Phase.INPUT, 0
        self._has_waited = self._had_all = False
        if self.steps < 2 or self.steps % _FIND_DEVICES_EVERY == 0:
            self._state.find_devices()
        self._forward.start_step()
        self._causes.start_step()
        # On a device the hooks are dear, and a replay tells whose gradient it was.
        self._state.set_hooks(not self.can_replay or (ranks.is_distributed() and not self.devices))
        if tape is not None:
            tape.clear()
            self._compiled_calls.wrap()
        if tape is not None or self._mode != "alert":
            self._state.save_buffers()
