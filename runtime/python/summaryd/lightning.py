"""A logger and a callback for Lightning."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from summaryd._backends.floors import require as _require
from summaryd._dispatch import watch as _watch
from summaryd._process.guard import EVERYTHING as _EVERYTHING
from summaryd._process.guard import guarded as _guarded
from summaryd._trainers.libraries import Watching as _Watching
from summaryd._trainers.lightning import Lightning as _Lightning
from summaryd._writer.writer import SummaryWriter

# The two packages have classes of their own, and a Trainer takes only those of its own package.
if (
    not TYPE_CHECKING
    and "pytorch_lightning" in sys.modules
    and "lightning.pytorch" not in sys.modules
):
    import pytorch_lightning as _pl
else:
    import lightning.pytorch as _pl

__all__ = ["Callback", "Logger"]


class Logger(_pl.loggers.TensorBoardLogger):
    """Lightning's TensorBoardLogger, with its arguments and folders, on summaryd's writer.

    Further keyword arguments, such as `address`, go to `SummaryWriter`.
    """

    _writer: SummaryWriter | None = None

    @property
    def experiment(self) -> Any:
        """The writer. Unlike Lightning's, each rank has one, so that each can raise an alert."""
        if self._writer is None:
            rank = getattr(_pl.utilities.rank_zero_only, "rank", 0)
            options = {"rank": rank, **self._kwargs} if rank else self._kwargs
            if not rank:
                os.makedirs(self.log_dir, exist_ok=True)  # Lightning saves its own files there.
            self._writer = SummaryWriter(self.log_dir, **options)
        return self._writer

    def finalize(self, status: str) -> None:
        if self._writer is not None:
            self._writer.close()
        if status == "success":
            self.save()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_writer": None}


class Callback(_Watching, _pl.Callback):
    """Watches the module that is being fitted: its batches, modules, loss, gradients and weights.

    It reports to `writer`, else to the trainer's summaryd `Logger`, else to a writer of its own in
    the trainer's folder. Its step is the trainer's `global_step` before the update. The other
    keyword arguments are those of `summaryd.watch`.
    """

    def __init__(self, writer: SummaryWriter | None = None, **options: Any) -> None:
        _require(_pl.__name__.partition(".")[0])
        super().__init__(writer, options)
        self._trainer: Any = None

    @_guarded(_EVERYTHING)
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        folder = trainer.log_dir  # It is a collective, so each rank must ask.
        loggers = [logger for logger in trainer.loggers if isinstance(logger, Logger)]
        writer = self._writer
        if writer is None and loggers:
            if trainer.world_size > 1:  # Each rank would otherwise pick the next free version.
                loggers[0]._version = trainer.strategy.broadcast(loggers[0].version)
            writer = loggers[0].experiment
        elif writer is None:
            rank = trainer.global_rank if trainer.world_size > 1 else None
            # Apart from Lightning's own event file: TensorBoard follows one file a folder.
            writer = self._own_writer = SummaryWriter(os.path.join(folder, "watch"), rank=rank)
        self._trainer = _Lightning(trainer)
        self._watch = _watch(
            pl_module,
            trainer.optimizers,
            writer=writer,
            scaler=self._trainer.scaler,
            **self._options,
        )
        self._watch.next_step = self._trainer.step

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._watch is not None:
            self.guard.attempt(_EVERYTHING, self._begin_batch, batch)

    def _begin_batch(self, batch: Any) -> None:
        self._watch.next_step = self._trainer.step
        self._watch.inputs(batch)

    @_guarded(_EVERYTHING)
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if self._watch is not None:
            self._watch.loss(loss)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # A watch that has failed still ends its steps, since other ranks may wait for its answer.
        if self._watch is not None and self.guard.attempt(_EVERYTHING, self._has_updated):
            self._watch.step()

    def _has_updated(self) -> bool:
        """False while gradients accumulate."""
        return bool(self._trainer.step != self._watch.next_step)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close()

    def __getstate__(self) -> Mapping[str, Any]:
        return {**vars(self), "_watch": None, "_trainer": None, "_own_writer": None}
