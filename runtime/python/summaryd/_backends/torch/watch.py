"""`summaryd.watch` for PyTorch."""

from __future__ import annotations

import functools
import sys
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from summaryd import _native
from summaryd._backends.torch import calls, evidence, internals, ops, ranks, scalers, tensors
from summaryd._backends.torch.causes import CauseFinder, Update
from summaryd._backends.torch.forward import Forward
from summaryd._backends.torch.session import Session
from summaryd._backends.torch.state import State
from summaryd._backends.torch.step_log import TorchLog
from summaryd._backends.torch.tape import Tape
from summaryd._watch.checks import SMALL, Phase, Subject
from summaryd._watch.engine import Options
from summaryd._watch.step_log import StepLog
from summaryd._writer import arrays, device, endings
from summaryd._writer.errors import NonFiniteError, Stopped

T = TypeVar("T")

# The errors with which a job may crash on a NaN, as BCELoss and torch.distributions do.
_CRASHES = (RuntimeError, ValueError, AssertionError, FloatingPointError)


def _innermost(optimizer: Any) -> Any:
    """Libraries wrap an optimizer in one of their own, which has no hooks."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


class TorchWatch(Session):
    """Its public methods are those of `dispatch.Watch`."""

    evidence_format = evidence.FORMAT

    def __init__(self, model: nn.Module, optimizers: list[Any], options: Options) -> None:
        self._optimizers = [_innermost(one) for one in optimizers]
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
        agrees = self._mode != "alert" and ranks.is_distributed()
        self._agreement = ranks.Agreement(options.group) if agrees else None
        self._has_agreed = self._has_waited = False  # In this step.
        self._unraised = ""  # A cause that came too late for its step's all-reduce.
        self._updated_at = 0  # The order at which this step's last update ended.
        self._scaler: Any = None
        if scaler is not None and scaler.is_enabled():
            self._use(scaler)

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
        for optimizer in self._optimizers:
            self.undo.enter_context(optimizer.register_step_pre_hook(self._before_update))
            self.undo.enter_context(optimizer.register_step_post_hook(self._after_update))
        if self._tape is not None:
            self.undo.callback(self._tape.clear)
            self.undo.callback(self._tape.pause)
        self._compiled_call: Any = None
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
        if step is not None:
            self.next_step = arrays.to_step("watch", step)
        self.follow_writer(steps_back=0)
        self._pause_tape()
        with self.own_work:
            self._check_losses(loss)
            if not self._updated_at:
                self._state.check_gradients()
            checks = self._state.check()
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
            if self.steps == 0:
                self._tell_of_blind_spots()
            # A step waits for a device once at most.
            if (
                self._mode != "alert"
                or (self._examines() and not self._has_waited)
                or self.log.ready()
            ):
                self._causes.examine(is_updated=bool(self._updated_at))
            must_ask = self._mode == "raise" and not self._has_agreed
            self._finish_step(self._damaged_rank() if must_ask else None)
        self.port.raise_stop()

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
        if not isinstance(error, KeyboardInterrupt):
            with self.own_work:
                self._causes.examine(is_updated=bool(self._updated_at), crashed=crashed)
        return self.log

    def before_flush(self) -> None:
        """If the scaler is about to skip this step, the values that wait for it are harmless."""
        if self.is_scaled:
            with self.own_work:
                if self.preview()[0].skipped:
                    _native.excuse_held(self.port.writer)

    def _examines(self) -> bool:
        return self._tape is not None or self.options.ops

    def _pause_tape(self) -> None:
        if self._tape is not None:
            self._tape.pause()

    def _use(self, scaler: Any) -> None:
        self._scaler = scaler
        self.use_scaler()

    def _on_scaler(self, scaler: Any, optimizer: Any) -> None:
        if _innermost(optimizer) in self._optimizers:
            self._pause_tape()
            if self._scaler is None:
                self._use(scaler)

    def _damaged_rank(self) -> int | None:
        """A rank on which the step has done damage so far. With no other ranks to ask, it is 0."""
        preview, cause = self.preview()
        damaged = preview.damaged or bool(self._unraised)
        if self._agreement is None or not self._agreement.is_on():
            return 0 if damaged else None
        self._has_agreed = True
        where = next((x.device for _, x in self._state.trainable()), torch.device("cpu"))
        return self._agreement.damaged_rank(damaged, not (cause and cause.exchanged), where)

    def _check_losses(self, losses: Any) -> None:
        """A loss is handed over late, so it takes the order at which its forward pass ended."""
        named = [(name, leaf) for name, leaf in tensors.leaves(losses, "loss") if leaf is not None]
        ends = self.log.forward_ends
        if not isinstance(losses, (list, tuple)) or len(ends) != len(named):
            ends = (ends[-1:] or [0]) * len(named)
        for (name, loss), ended in zip(named, ends, strict=True):
            if not isinstance(loss, Tensor):
                loss = torch.tensor(arrays.to_floats(name, loss), dtype=torch.float64)
            site = self.sites.get(name if isinstance(losses, dict) else "loss", Subject.LOSS)
            if check := self.check(loss, site, Phase.LOSS):
                inputs = [
                    c.order for c in self.log.bad if c.phase is Phase.INPUT and ended == ends[-1]
                ]
                check.order, check.is_late = max([ended or check.order, *inputs]), not ended
                if self._tape is not None:
                    self._tape.add_loss(loss)

    def _before_update(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return None
        self._pause_tape()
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

    def _guard(self, optimizer: Any, source: tuple[str, int] | None) -> None:
        """Runs between the backward pass and the update, while the weights are the old ones."""
        with self.own_work:
            self._state.check_gradients(
                again=self._mode != "alert" or (self.can_replay and not self._has_backward())
            )
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            if self.is_due_to_log():
                # A fused optimizer unscales the gradients itself.
                scale, own = getattr(optimizer, "grad_scale", None), set(map(id, weights))
                named = (
                    (n, x.grad)
                    for n, x in self._state.trainable()
                    if id(x) in own and x.grad is not None
                )
                self.log.add_histograms(
                    "gradient", ((n, g if scale is None else g / scale) for n, g in named)
                )
            if self._tape is not None:
                gradients = {
                    id(weight): weight.grad for weight in weights if weight.grad is not None
                }
                self._causes.updates.append(Update(optimizer, source, gradients))
                if self._forward.inner_calls == 0:  # No hook has checked them.
                    self._state.check_buffers(SMALL)
            if self._examines() or self._mode != "alert":
                self._has_waited = True
                self._causes.examine(is_updated=False, is_last=self._mode != "alert")
            if self._mode != "alert" and (rank := self._damaged_rank()) is not None:
                if self._mode == "raise":
                    self._finish_step(rank)
                for weight in weights:
                    weight.grad = None  # An optimizer leaves such a weight and its state alone.
        self.phase = Phase.UPDATE

    def _has_backward(self) -> bool:
        return self._tape is not None and self._tape.has_backward

    def _after_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            self.phase, self._updated_at = Phase.INPUT, _native.next_order()
            if self._tape is not None and self._tape.has_backward:
                self._tape.note_update()

    def _read_scale(self, log: TorchLog) -> None:
        """Reads the scaler's scale, without the wait for a device that get_scale() has."""
        scale = None if self._scaler is None else internals.scale_of(self._scaler)
        if scale is not None and not scale.is_cpu:
            log.expect(device.Copy(scale), lambda host: setattr(log, "scale", float(host[0])))
        elif self._scaler is not None:
            log.scale = float(self._scaler.get_scale())

    def _finish_step(self, damaged_rank: int | None) -> None:
        log, step = self.log, self.next_step
        log.updated = bool(self._updated_at) or not self._optimizers
        if self.is_due_to_log():
            trainable = list(self._state.trainable())
            log.add_histograms("weight", trainable)
            if "gradient" not in log.histograms and self._scaler is None:
                log.add_histograms("gradient", ((name, x.grad) for name, x in trainable))
        self._read_scale(log)
        self.log = TorchLog()
        try:
            cause = self.end_step(log, wait=self._mode != "alert")
            if cause:
                self._state.restore_buffers()
        finally:
            self._prepare_step()
        agreed, self._has_agreed = self._has_agreed, False
        if self._mode != "raise":
            return
        cause, self._unraised = self._unraised or cause, ""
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
        self.phase, self._updated_at, self._has_waited = Phase.INPUT, 0, False
        self._forward.start_step()
        self._causes.start_step()
        self._state.set_hooks(not self.can_replay or ranks.is_distributed())
        if tape is not None:
            tape.clear()
            self._see_compiled_calls()
        if tape is not None or self._mode != "alert":
            self._state.save_buffers()

    def _see_compiled_calls(self) -> None:
        """`model.compile()` compiles the global hooks too, so its calls need a wrapper of ours."""
        model = self._model
        compiled = internals.compiled_call_of(model)
        if compiled is None or compiled is self._compiled_call:
            return

        @functools.wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or calls.replaying or not self.is_open:
                return compiled(*args, **kwargs)
            self._forward.begin(model, args, kwargs, sys._getframe())
            output = None
            try:
                return (output := compiled(*args, **kwargs))
            finally:
                self._forward.leave(model, args, sys._getframe(), output)

        self._compiled_call = call
        internals.set_compiled_call(model, call)
        self.undo.callback(internals.set_compiled_call, model, compiled)

    def _tell_of_blind_spots(self) -> None:
        if self._has_backward() and not self._causes.has_collectives:
            return  # A replay sees inside compiled code.
        model = internals.uncompiled(self._model)
        hidden = [
            internals.without_wrappers(name)
            for name, module in model.named_modules()
            if name
            and (
                internals.uncompiled(module) is not module
                or internals.compiled_call_of(module) is not None
                or isinstance(module, torch.jit.ScriptModule)
            )
        ]
        if self._forward.inner_calls == 0 and any(model.children()):
            where = "the model's modules, as under torch.compile"
        elif hidden:
            where = f"the compiled modules {', '.join(hidden[:3])}{', ...' * (len(hidden) > 3)}"
        else:
            return
        _native.warn(
            f"the watch cannot see inside {where}. It still checks the loss, gradients, weights, "
            "buffers and optimizer state; summaryd.tap() checks any other tensor"
        )
