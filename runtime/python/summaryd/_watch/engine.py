"""The life cycle of a watch: it opens, logs each step, has it judged, and closes."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from summaryd import _native
from summaryd._process.errors import NonFiniteError
from summaryd._watch import evidence
from summaryd._watch.checks import Check, Sites
from summaryd._watch.step_log import ORDERS_PER_STEP, StepLog
from summaryd._writer import port
from summaryd._writer.writer import SummaryWriter, writers

W = TypeVar("W", bound="Engine")

_MODES = ("alert", "skip", "raise")
opened = 0  # How many watches this process has opened.


class Options(NamedTuple):
    """The keyword arguments of `summaryd.watch`."""

    writer: SummaryWriter | None = None
    scaler: Any = None
    ops: bool = False
    on_nonfinite: str = "alert"
    log_every: int = 0
    evidence_mb: float = 64
    group: Any = None
    replay: bool = True
    layers_every: int | None = None
    skip_spikes: bool = False

    @property
    def evidence_bytes(self) -> int:
        return int(self.evidence_mb * 2**20)

    def check(self) -> None:
        if self.on_nonfinite not in _MODES:
            raise ValueError(f"on_nonfinite must be one of {_MODES}, not {self.on_nonfinite!r}")
        if not isinstance(self.log_every, int) or self.log_every < 0:
            raise ValueError(f"log_every must be a number of steps, or 0, not {self.log_every!r}")
        every = self.layers_every
        if every is not None and (not isinstance(every, int) or every < 1):
            raise ValueError(f"layers_every must be a positive number of steps, not {every!r}")
        port.check_type(self.writer)


def open_watches() -> list[Engine]:
    every = [watch for writer in list(writers.values()) for watch in port.Port(writer).watches]
    return [watch for watch in every if isinstance(watch, Engine)]


class Engine:
    """A backend subclasses this, hooks its framework, and adds checks to `log`.

    It registers in `undo` whatever removes its hooks, and then calls `open`.
    """

    evidence_format = evidence.NPZ
    models: Sequence[Any]

    def __init__(self, models: Sequence[Any], options: Options, log: StepLog) -> None:
        # A second watch on a model replaces the first, as when a notebook runs a cell again.
        for watch in open_watches():
            if any(a is b for a in watch.models for b in models):
                watch.close()
        self.models, self.options, self.log = models, options, log
        self.port = port.Port(port.given_or_newest(options.writer))
        self.watcher = _native.Watcher()
        self.sites = Sites(self.watcher)
        self.undo = contextlib.ExitStack()
        self.is_open = self.is_scaled = False
        self.steps = 0  # How many it has seen.
        self.skipped = 0  # How many updates it has dropped.
        self._pid = os.getpid()
        self._next_step, self._is_numbered = 0, False
        self._last_offset: tuple[int, int] | None = None

    @property
    def next_step(self) -> int:
        """The number of the step that is under way."""
        return self._next_step

    @next_step.setter
    def next_step(self, step: int) -> None:
        self._next_step, self._is_numbered = step, True

    def shift_step(self, by: int) -> None:
        """Unlike setting `next_step`, this leaves the watch free to follow the writer."""
        self._next_step += by

    def follow_writer(self, steps_back: int) -> None:
        """Takes the writer's step numbers, once they have advanced together with the watch's own.

        What the job has logged since the last call belongs to the step `steps_back` before this.
        """
        logged = None if self._is_numbered else self.port.take_logged_step()
        if logged is not None:
            offset, at = logged + steps_back - self._next_step, self.steps - steps_back
            if self._last_offset and self._last_offset[0] == offset and self._last_offset[1] != at:
                self._next_step, offset = self._next_step + offset, 0
            self._last_offset = offset, at

    def open(self) -> None:
        """The checks so far are of the model as it was before the first step."""
        self.log.first_order = _native.next_order(ORDERS_PER_STEP)
        global opened
        self.is_open, opened = True, opened + 1
        self.port.watches.append(self)
        _native.open_watch(self.port.writer)

    def use_scaler(self) -> None:
        """From now on, a loss scaler discards the updates whose gradients are not finite."""
        self.is_scaled = True
        _native.watch_scaler(self.port.writer, True)

    def preview(self) -> tuple[_native.Preview, Check | None]:
        """What the step has done so far, and its cause, by the results that have arrived."""
        checks = self.log.fill_trace(self.watcher)
        preview = self.watcher.preview(self.log.trace, scaled=self.is_scaled)
        return preview, None if preview.cause is None else checks[preview.cause]

    def count_skip(self, log: StepLog, for_spike: bool = False) -> None:
        self.skipped += 1
        log.dropped[for_spike] += 1

    def is_due_to_log(self) -> bool:
        return self.options.log_every > 0 and self.steps % self.options.log_every == 0

    def end_step(self, log: StepLog, wait: bool = True) -> str:
        """Has the step judged. With `wait`, returns the cause of its damage if it did any."""
        number, ended = self._next_step, time.time()
        log.last_order = log.last_order or _native.next_order()
        may_skip = self.options.on_nonfinite == "skip" or self.options.skip_spikes
        if any(log.dropped) or (may_skip and self.is_due_to_log()):
            self.port.add_scalars([("watch/skipped", self.skipped)], number)
        self._next_step, self.steps = number + 1, self.steps + 1
        if wait:
            return self._judge(log, number, ended)
        self.port.defer((), log, lambda _: self.after_judging(self._judge(log, number, ended)))
        return ""

    def after_judging(self, cause: str) -> None:
        """Takes the cause of any damage in a step that was not waited for. Any thread may call."""

    def _judge(self, log: StepLog, number: int, ended: float) -> str:
        checks = log.fill_trace(self.watcher)

        def save_evidence() -> bytes:
            index = self.watcher.preview(log.trace, scaled=log.scale is not None).cause
            order = 0 if index is None else log.order_of(checks[index])
            log.evidence.drop_clean_evaluations(log.verdicts())
            if index is not None and checks[index].op_inputs:
                inputs = {f"op_input_{i}": x for i, x in enumerate(checks[index].op_inputs)}
                log.evidence.batches.append(evidence.Batch(inputs, {}, order))
            cap = self.options.evidence_bytes
            return os.fsencode(
                log.evidence.save(self.port.folder, number, order, cap, self.evidence_format)
            )

        cause = self.watcher.judge(
            writer=self.port.writer,
            trace=log.trace,
            number=number,
            time=ended,
            order=log.last_order,
            scale=log.scale,
            updated=log.updated,
            replay=log.replay,
            note=log.note,
            save_evidence=save_evidence,
            sizes=log.sizes,
            dropped=(log.dropped[0], log.dropped[1]),
        )
        for kind, histograms in log.histograms.items():
            self._log_histograms(kind, histograms, number)
        return cause

    def _log_histograms(self, kind: str, histograms: dict[str, port.Counted], step: int) -> None:
        norms = {}
        for name, counted in histograms.items():
            self.port.add_histogram(f"watch.{kind}s/{name}", counted, step)
            stats = counted[0]
            norm = math.inf if stats.kinds else math.sqrt(stats.sum_squares)
            norms[f"watch.{kind}_norms/{name}"] = math.nan if stats.nan else norm
        if norms:
            total = (f"watch/{kind}_norm", math.hypot(*norms.values()))
            self.port.add_scalars([total, *norms.items()], step)

    def raise_error(self, cause: str) -> None:
        """Raises NonFiniteError, once its incident is recorded."""
        self.port.writer.flush(10)
        raise NonFiniteError(cause)

    def before_flush(self, seconds: float | None) -> None:
        """The writer calls this before it flushes, which may be in the middle of a step."""
        self.watcher.report_skips(self.port.writer)

    def unfinished_log(self) -> StepLog:
        """Returns what was seen of a step that is cut short. The hooks are still in place."""
        return self.log

    def close(self) -> None:
        """Reports what it has seen since the last step, and removes every hook."""
        if not self.is_open:
            return
        self.is_open = False
        self.port.watches.remove(self)
        with self.undo:
            if self._pid != os.getpid():  # In a forked child, the parent reports the step.
                return
            self.port.wait_for_devices()
            log = self.unfinished_log()
            log.updated, log.last_order = False, _native.next_order()
            log.scale = 1 if self.is_scaled else None
            self.port.defer((), log, self._finish)

    def _finish(self, log: StepLog) -> None:
        writer = self.port.writer
        try:
            if log.bad:
                self._judge(log, self._next_step, time.time())
            self.watcher.finish(writer, self._next_step - 1)
        finally:
            if self.is_scaled:
                _native.watch_scaler(writer, False)
            _native.close_watch(writer)

    def __enter__(self: W) -> W:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
