"""Has C++ judge a finished step, and hands the writer what comes of that."""

from __future__ import annotations

import functools
import math
import os

from summaryd import _native
from summaryd._process.guard import Guard, guarded
from summaryd._watch import evidence
from summaryd._watch.backend import EVIDENCE, HISTOGRAMS
from summaryd._watch.step import Step
from summaryd._writer.port import Port


class Reporter:
    def __init__(
        self, port: Port, watcher: _native.Watcher, guard: Guard, form: evidence.Format, cap: int
    ) -> None:
        """`form` and `cap` are those of the evidence."""
        self._port, self._watcher, self.guard = port, watcher, guard
        self._form, self._cap = form, cap

    def judge(self, step: Step, number: int, ended: float) -> str:
        """Returns the cause of the step's damage in words, if it did any."""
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
        )
        if step.histograms:
            self._log_histograms(step, number)
        step.let_go()
        return cause

    def judge_early(self, step: Step, number: int, is_scaled: bool) -> bool:
        """Reports the damage that the step has done so far. Returns whether its cause is new."""
        save_evidence = functools.partial(self._save_evidence, step, number, is_scaled)
        return self._watcher.judge_early(
            self._port.writer, step, number, is_scaled, lambda: os.fsencode(save_evidence() or "")
        )

    @guarded(EVIDENCE)
    def _save_evidence(self, step: Step, number: int, is_scaled: bool) -> str:
        cause = self._watcher.verdict_on(step, scaled=is_scaled).cause
        order = 0 if cause is None else step.order_of(cause)
        step.evidence.drop_clean_evaluations(step.cleanness())
        if cause is not None and cause.op_inputs:
            inputs = {f"op_input_{i}": x for i, x in enumerate(cause.op_inputs)}
            step.evidence.batches.append(evidence.Batch(inputs, {}, order))
        return step.evidence.save(self._port.folder, number, order, self._cap, self._form)

    @guarded(HISTOGRAMS)
    def _log_histograms(self, step: Step, number: int) -> None:
        for kind, histograms in step.histograms.items():
            norms = {}
            for name, counted in histograms.items():
                self._port.add_histogram(f"watch.{kind}s/{name}", counted, number)
                stats = counted[0]
                norm = math.inf if stats.kinds else math.sqrt(stats.sum_squares)
                norms[f"watch.{kind}_norms/{name}"] = math.nan if stats.nan else norm
            if norms:
                total = (f"watch/{kind}_norm", math.hypot(*norms.values()))
                self._port.add_scalars([total, *norms.items()], number)
