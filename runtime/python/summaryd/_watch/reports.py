"""Has C++ judge a finished step, and hands the writer what comes of that."""

from __future__ import annotations

import dataclasses
import functools
import math
import os

from summaryd import _native
from summaryd._process import device_memory
from summaryd._process.guard import Guard, guarded
from summaryd._process.weak import WeakMap
from summaryd._watch import evidence
from summaryd._watch.backend import EVIDENCE, HISTOGRAMS, Backend
from summaryd._watch.options import Options
from summaryd._watch.step import Step
from summaryd._writer.port import Port

_DEVICE_MEMORY = "the device's peak memory is no longer logged"
_SECONDS_BETWEEN_MEMORY_READS = 1


@dataclasses.dataclass
class _Lane:
    """The tags of one model in a run. TensorBoard drops points if a tag's steps start again."""

    suffix: str
    last_step: float = math.inf  # That is for as long as its watch is open.


_lanes: WeakMap[list[_Lane]] = WeakMap()  # By writer.


class Reporter:
    def __init__(
        self, port: Port, watcher: _native.Watcher, guard: Guard, backend: Backend, options: Options
    ) -> None:
        self._port, self._watcher, self.guard = port, watcher, guard
        self._form, self._cap = backend.evidence_format, options.evidence_bytes
        watcher.set_up(backend.framework, options.by_flags, min(options.log_every, 2**63))
        self._memory_due = 0.0 if options.log_every else math.inf
        self._lane: _Lane | None = None
        if options.log_every:
            _native.record_run_info(port.writer)

    def _suffix_at(self, number: int) -> str:
        """A watch takes over the tags of one that has ended at an earlier step, as in a resume."""
        if self._lane is None:
            lanes = _lanes.setdefault(self._port.writer, [])
            self._lane = next((lane for lane in lanes if lane.last_step < number), None)
            if self._lane is None:
                lanes.append(_Lane(f"#{len(lanes) + 1}" if lanes else ""))
            self._lane = self._lane or lanes[-1]
            self._lane.last_step = math.inf
            self._watcher.set_suffix(self._lane.suffix)
        return self._lane.suffix

    def log_skips(self, count: int, number: int) -> None:
        self._port.add_scalars([(f"watch/skipped{self._suffix_at(number)}", count)], number)

    def finish(self, last_step: int) -> None:
        if self._lane is not None:
            self._lane.last_step = last_step
        self._watcher.finish(self._port.writer, last_step)

    def judge(self, step: Step, number: int, ended: float) -> str:
        """Returns the cause of the step's damage in words, if it did any."""
        if ended >= self._memory_due:
            self._suffix_at(number)
            self._memory_due = ended + _SECONDS_BETWEEN_MEMORY_READS
            self._note_device_peak()
        self._watcher.arrange(step, step.trace)
        save_evidence = functools.partial(self._save_evidence, step, number, step.scale is not None)
        cause = self._watcher.judge(
            writer=self._port.writer,
            trace=step.trace,
            number=number,
            time=ended,
            order=step.last_order,
            scale=step.scale,
            updated=step.updates,
            replay=step.replay,
            note=step.note,
            save_evidence=lambda: os.fsencode(save_evidence() or ""),
            sizes=step.sizes,
            dropped=(step.dropped[0], step.dropped[1]),
            learning_rates=step.learning_rates,
            data_seconds=step.data_seconds,
        )
        if step.histograms:
            self._log_histograms(step, number)
        step.let_go()
        return cause

    def judge_apart(self, step: Step, number: int) -> str:
        """Reports one evaluation call, or a copy of the weights. Neither is a training step.

        Returns the cause in words if there is harm, unless an earlier replay has explained it. A
        call with no bad check lets what went bad in an earlier evaluation recover.
        """
        save_evidence = functools.partial(self._save_evidence, step, number, False)
        cause = self._watcher.judge_apart(
            self._port.writer, step, number, lambda: os.fsencode(save_evidence() or "")
        )
        step.let_go()
        return cause

    def judge_early(self, step: Step, number: int, is_scaled: bool) -> bool:
        """Reports the damage that the step has done so far. Returns whether its cause is new."""
        save_evidence = functools.partial(self._save_evidence, step, number, is_scaled)
        return self._watcher.judge_early(
            self._port.writer, step, number, is_scaled, lambda: os.fsencode(save_evidence() or "")
        )

    @guarded(_DEVICE_MEMORY)
    def _note_device_peak(self) -> None:
        self._watcher.note_device_peak(device_memory.peak_bytes())

    @guarded(EVIDENCE)
    def _save_evidence(self, step: Step, number: int, is_scaled: bool) -> str:
        cause = self._watcher.verdict_on(step, scaled=is_scaled).cause
        order = 0 if cause is None else step.order_of(cause)
        if cause is not None and cause.op_inputs:
            inputs = {f"op_input_{i}": x for i, x in enumerate(cause.op_inputs)}
            step.evidence.batches.append(evidence.Batch(inputs, {}, order))
        return step.evidence.save(self._port.folder, number, order, self._cap, self._form)

    @guarded(HISTOGRAMS)
    def _log_histograms(self, step: Step, number: int) -> None:
        suffix = self._suffix_at(number)
        for kind, histograms in step.histograms.items():
            norms = {}
            for name, counted in histograms.items():
                self._port.add_histogram(f"watch.{kind}s/{name}{suffix}", counted, number)
                stats = counted[0]
                norm = math.inf if stats.kinds else math.sqrt(stats.sum_squares)
                norms[f"watch.{kind}_norms/{name}{suffix}"] = math.nan if stats.nan else norm
            if norms:
                total = (f"watch/{kind}_norm{suffix}", math.hypot(*norms.values()))
                self._port.add_scalars([total, *norms.items()], number)
