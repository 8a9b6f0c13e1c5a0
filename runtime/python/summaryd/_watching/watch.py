"""`summaryd.watch` for PyTorch."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from summaryd import _arrays, _device, _native
from summaryd._errors import NonFiniteError
from summaryd._places import Phase, Subject
from summaryd._watch import Options
from summaryd._watching import calls, evidence, ranks, tensors
from summaryd._watching.distributions import Distributions
from summaryd._watching.forward import Forward
from summaryd._watching.ops import OpTracer
from summaryd._watching.record import Record
from summaryd._watching.session import Session
from summaryd._watching.state import State

T = TypeVar("T")


def start(model: nn.Module, optimizers: list[Any], options: Options) -> Watch:
    optimizers = [_innermost(one) for one in optimizers]
    scaler = options.scaler
    if scaler is not None and not hasattr(scaler, "is_enabled"):
        raise TypeError(f"the scaler must be a GradScaler, not {type(scaler).__name__}")
    if scaler is not None and not scaler.is_enabled():
        options = options._replace(scaler=None)
    return Watch(model, optimizers, options)


def _innermost(optimizer: Any) -> Any:
    """Libraries wrap an optimizer in one of their own, which has no hooks."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"the optimizer must be one of torch.optim, not {type(optimizer).__name__}")
    return optimizer


class Watch:
    """What `watch` returns. Use it from the thread that trains.

    Attributes:
        next_step: The number of the step that is under way. Set it when you resume a run.
    """

    def __init__(self, model: nn.Module, optimizers: list[Any], options: Options) -> None:
        writer: Any = options.open_writer()
        scaler, ops, mode = options.scaler, options.ops, options.on_nonfinite
        ranks.warn_if_unranked(writer)
        agrees = mode != "alert" and ranks.is_distributed()
        self._agreement = ranks.Agreement(options.group) if agrees else None
        self._has_agreed = False  # In this step.
        self._unraised = ""  # A cause that came too late for its step's all-reduce.
        self.next_step = 0
        self._model, self._writer, self._scaler = model, writer, scaler
        self._mode, self._log_every = mode, options.log_every
        self._evidence_folder = writer._folder
        self._session = Session(options.evidence_bytes)
        self._state = State(self._session, model, optimizers)
        self._forward = Forward(self._session, model, trace_graph=not ops)
        self._has_optimizer = bool(optimizers)
        self._handles = [
            handle
            for optimizer in optimizers
            for handle in (
                optimizer.register_step_pre_hook(self._before_update),
                optimizer.register_step_post_hook(self._after_update),
            )
        ]
        self._steps = 0
        self._gradients: list[Distributions] = []
        self._updated_at: float | None = None
        if mode != "alert":
            self._state.save_buffers()
        if scaler is not None:
            writer._watch_scaler(True)
        writer._watches.append(self)
        writer._open_watch()
        self._pid = os.getpid()
        self._tracer = OpTracer(self._session, self._forward, self._state) if ops else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def inputs(self, batch: T) -> T:
        """Checks data that does not pass through the model, such as targets, and returns it."""
        if self._session.open:
            with self._session:
                self._forward.check_inputs(list(tensors.leaves(batch, "batch")))
        return batch

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def loss(self, loss: T) -> T:
        """Checks a loss before its backward pass, and returns it. For each micro-batch."""
        if self._session.open:
            with self._session:
                self._check_losses(loss)
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, loss: Any = None, step: Any = None) -> None:
        """Ends a training step: checks the loss and what the update left, and reports.

        Args:
            loss: A tensor or a number, or a list or dict of them.
            step: Default: one more than the last, from 0.
        """
        if not self._session.open:
            return
        if step is not None:
            self.next_step = _arrays.to_step("watch", step)
        with self._session:
            self._check_losses(loss)
            if self._updated_at is None:
                self._state.check_gradients()
            marks = self._session.record.marks
            before = len(marks)
            self._state.check()
            if any(mark.stats and mark.site.from_start is None for mark in marks[before:]):
                # A change through `.data` leaves no sign, so the gradients get another look.
                spoiled, marks[before:] = marks[before:], []
                self._state.check_gradients(again=True)
                marks += spoiled
            for mark in marks[before:]:
                mark.time = self._updated_at or mark.time
            if self._steps == 0:
                self._tell_of_blind_spots()
            must_ask = self._mode == "raise" and not self._has_agreed
            self._finish_step(self._damaged_rank() if must_ask else None)
        self._writer._queue.raise_stop()
        self._writer._check_stop()

    def close(self) -> None:
        """Reports what it has seen since the last step, and removes every hook."""
        session = self._session
        if not session.open:
            return
        session.open = False
        if self._tracer is not None:
            self._tracer.close()
        self._forward.close()
        self._state.close()
        for handle in self._handles:
            handle.remove()
        self._writer._watches.remove(self)
        if self._pid != os.getpid():  # What it has seen is for the parent to report.
            return
        try:
            self._writer._queue.catch_up(self._writer, wait=True)
            if any(mark.stats for mark in session.record.result().marks):
                self._judge(
                    session.record, self.next_step, time.time(), self._scale(session.record), []
                )
            session.sites.watcher.settle(self._writer, self.next_step - 1)
        finally:
            session.record = Record()
            if self._scaler is not None:
                self._writer._watch_scaler(False)
            self._writer._close_watch()

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, kind: object, *exc_info: object) -> None:
        self.close()
        if self._unraised and kind is None:  # There is no next step to raise it.
            self._writer.flush(10)
            raise NonFiniteError(self._unraised)

    def _before_flush(self) -> None:
        if self._scaler is not None and self._foresee()[1]:
            self._writer._excuse_held()

    def _foresee(self) -> tuple[bool, bool, int | None]:
        with self._session:
            return self._session.sites.watcher.foresee(
                self._session.record.result().trace, self._scaler is not None
            )

    def _damaged_rank(self) -> int | None:
        """One on which the step has done damage so far. With no other ranks to ask, this is 0."""
        damaged = self._foresee()[0] or bool(self._unraised)
        if self._agreement is None or not self._agreement.is_on():
            return 0 if damaged else None
        self._has_agreed = True
        marks = (mark for mark in self._session.record.marks if mark.stats)
        own = not next((mark.exchanged for mark in marks), False)
        device = next((t.device for _, t in self._state.trainable()), torch.device("cpu"))
        return self._agreement.damaged_rank(damaged, own, device)

    def _check_losses(self, losses: Any) -> None:
        """A loss is handed over late, and goes where it belongs: after its forward pass."""
        record = self._session.record
        named = [(name, leaf) for name, leaf in tensors.leaves(losses, "loss") if leaf is not None]
        ends = record.forward_ends[1:]
        if not isinstance(losses, (list, tuple)) or len(ends) != len(named):
            ends = record.forward_ends[-1:] * len(named)
        for (name, loss), (index, ended) in reversed(list(zip(named, ends, strict=True))):
            if not isinstance(loss, Tensor):
                loss = torch.tensor(_arrays.to_floats(name, loss), dtype=torch.float64)
            site = self._session.sites.get(
                name if isinstance(losses, dict) else "loss", Subject.LOSS
            )
            if (mark := record.look(loss, site, Phase.LOSS)) is None:
                continue
            marks = record.marks
            while index < len(marks) and (
                marks[index].phase is Phase.LOSS
                or (marks[index].op and marks[index].phase is Phase.FORWARD)
                or marks[index].site.name == "target"
            ):
                index += 1
            mark.time = max([ended, *(earlier.time for earlier in marks[index - 1 : index])])
            marks.insert(index, mark)

    def _before_update(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return None
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._guard(optimizer)
            return None

        # The gradients do not exist yet.
        def guarded() -> Any:
            loss = closure()
            self._guard(optimizer)
            return loss

        return (
            ((args[0], guarded, *args[2:]), kwargs)
            if len(args) > 1
            else (args, {**kwargs, "closure": guarded})
        )

    def _guard(self, optimizer: Any) -> None:
        session = self._session
        with session:
            self._state.check_gradients(again=self._mode != "alert")
            parameters = [tensor for group in optimizer.param_groups for tensor in group["params"]]
            if self._is_due():
                # A fused optimizer unscales for itself.
                scale, own = getattr(optimizer, "grad_scale", None), set(map(id, parameters))
                named = (
                    (name, t.grad)
                    for name, t in self._state.trainable()
                    if id(t) in own and t.grad is not None
                )
                self._gradients += [
                    Distributions(
                        "gradient",
                        ((n, g if scale is None else g / scale) for n, g in named),
                        session.record,
                    )
                ]
            if self._mode != "alert" and (rank := self._damaged_rank()) is not None:
                if self._mode == "raise":
                    self._finish_step(rank)
                for tensor in parameters:
                    tensor.grad = None  # An optimizer leaves such a parameter and its state alone.
        session.phase = Phase.UPDATE

    def _after_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            self._session.phase = Phase.INPUT
            self._updated_at = time.time()

    def _is_due(self) -> bool:
        return self._log_every > 0 and self._steps % self._log_every == 0

    def _scale(self, record: Record) -> Callable[[], float | None]:
        """Reads the scaler's scale, without the wait that its own get_scale() has."""
        scaler = self._scaler
        if scaler is None:
            return lambda: None
        if scaler._scale is None or scaler._scale.is_cpu:
            return functools.partial(float, scaler.get_scale())
        copy = _device.Copy(scaler._scale)
        record.copies.append(copy)
        return lambda: float(copy.result()[0])

    def _finish_step(self, damaged_rank: int | None) -> None:
        session, writer = self._session, self._writer
        record, step, ended = session.record, self.next_step, time.time()
        record.updated = self._updated_at is not None or not self._has_optimizer
        logs = self._distributions(record)
        scale = self._scale(record)
        record.send()
        session.record, session.phase = Record(), Phase.INPUT
        self.next_step, self._steps, self._updated_at = step + 1, self._steps + 1, None
        self._forward.start_step()
        if self._tracer is not None:
            self._tracer.start_step()

        if self._mode == "alert" and (writer._awaits_device or not record.ready()):
            writer._queue.put(
                writer, (), record, lambda done: self._judge(done, step, ended, scale, logs)
            )
            writer._queue.catch_up(writer)
            return
        damaged, cause = self._judge(record.result(), step, ended, scale, logs)
        if self._mode == "alert":
            return
        if damaged:
            self._state.restore_buffers()
        self._state.save_buffers()
        agreed, self._has_agreed = self._has_agreed, False
        if self._mode != "raise":
            return
        cause, self._unraised = self._unraised or (cause if damaged else ""), ""
        if agreed and damaged_rank is None:
            self._unraised = cause  # To raise alone would leave the others in a collective.
        elif agreed or cause:
            writer.flush(10)
            if agreed and damaged_rank != torch.distributed.get_rank():
                cause = f"a tensor on rank {damaged_rank} is not finite at step {step}"
            raise NonFiniteError(cause)

    def _distributions(self, record: Record) -> list[Distributions]:
        logs, self._gradients = self._gradients, []
        if self._is_due():
            trainable = list(self._state.trainable())
            logs.append(Distributions("weight", trainable, record))
            if len(logs) == 1 and self._scaler is None:
                logs.append(Distributions("gradient", ((n, t.grad) for n, t in trainable), record))
        return logs

    def _judge(
        self,
        record: Record,
        step: int,
        ended: float,
        scale: Callable[[], float | None],
        logs: list[Distributions],
    ) -> tuple[bool, str]:
        def save() -> bytes:
            return os.fsencode(
                evidence.save(record, self._evidence_folder, step, self._session.evidence_bytes)
            )

        verdict = self._session.sites.watcher.judge(
            self._writer, record.trace, step, ended, scale(), record.updated, save
        )
        for distributions in logs:
            distributions.log(self._writer, step)
        return verdict

    def _tell_of_blind_spots(self) -> None:
        model = calls.unwrapped(self._model)
        hidden = [
            name.replace("_orig_mod.", "")
            for name, module in model.named_modules()
            if name
            and (
                calls.unwrapped(module) is not module
                or module._compiled_call_impl is not None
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
