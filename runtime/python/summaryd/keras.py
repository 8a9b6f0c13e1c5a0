"""A callback for Keras 3."""

from __future__ import annotations

import dataclasses
import os
from typing import Any, Literal

from summaryd._trainers.keras import callback as _callback
from summaryd._trainers.keras import logs as _logs
from summaryd._watch.options import Options as _Options
from summaryd._writer import port as _port
from summaryd._writer.writer import SummaryWriter

__all__ = ["Callback"]


class Callback(_callback.WatchCallback):
    """Logs what Keras's TensorBoard callback does, and reports which tensor went bad first.

    An incident's step is the optimizer's `iterations` before the update, so the first batch is 0.

    Args:
        writer: A `SummaryWriter`, or a folder for one. Default: the newest open one, or a new one.
        replay, ops, on_nonfinite, evidence_mb: As for `summaryd.watch`.
        The rest: As for `keras.callbacks.TensorBoard`.
    """

    def __init__(
        self,
        writer: SummaryWriter | str | os.PathLike[str] | None = None,
        *,
        replay: bool = _Options.replay,
        ops: bool = _Options.ops,
        on_nonfinite: Literal["alert", "skip", "raise"] = _Options.on_nonfinite,
        evidence_mb: float = _Options.evidence_mb,
        histogram_freq: int = 0,
        write_graph: bool = True,
        write_images: bool = False,
        write_steps_per_second: bool = False,
        update_freq: int | Literal["epoch", "batch"] = "epoch",
        embeddings_freq: int = 0,
    ) -> None:
        _callback.require_floors()
        every = {"epoch": 0, "batch": 1}.get(update_freq, update_freq)  # type: ignore[arg-type]
        if not isinstance(every, int) or every < 0:
            raise ValueError(
                f"update_freq must be 'epoch', 'batch' or a number, not {update_freq!r}"
            )
        if isinstance(writer, (str, os.PathLike)):
            writer = SummaryWriter(writer)
        options = _Options(
            writer=writer,
            replay=replay,
            ops=ops,
            on_nonfinite=on_nonfinite,
            evidence_mb=evidence_mb,
        )
        self._writer = _port.given_or_newest(writer)
        super().__init__(dataclasses.replace(options, writer=self._writer))
        choices = (histogram_freq, write_graph, write_images, write_steps_per_second)
        self._logs = _logs.Logs(self._writer, _logs.Choices(*choices, every, embeddings_freq))

    def on_train_begin(self, logs: Any = None) -> None:
        self._logs.graph(self.model)
        super().on_train_begin(logs)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._logs.start_epoch(self.model)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._logs.end_epoch(self.model, epoch, logs or {})

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_begin(batch, logs)
        self._logs.start_batch()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_end(batch, logs)
        self._logs.end_batch(logs or {})

    def on_test_end(self, logs: Any = None) -> None:
        self._logs.end_evaluation(self.model, logs or {})
        super().on_test_end(logs)

    def _finish(self) -> None:
        super()._finish()
        self._logs.close()
        self._writer.flush()
