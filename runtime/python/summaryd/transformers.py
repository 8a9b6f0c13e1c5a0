"""A callback for the Trainer of Transformers."""

from __future__ import annotations

import numbers
import os
from typing import Any

import transformers as _transformers

from summaryd import _native
from summaryd._backends.floors import require as _require
from summaryd._dispatch import watch as _watch
from summaryd._trainers.transformers import Transformers as _Transformers
from summaryd._writer.writer import SummaryWriter

__all__ = ["Callback"]


class Callback(_transformers.TrainerCallback):
    """Watches the model, and logs what the trainer logs.

    It sees each micro-batch's own loss, whereas the trainer's log replaces a NaN with an average.
    Without `writer` it makes one in `<output_dir>/runs`. Its step is the trainer's `global_step`
    before the update. The other keyword arguments are those of `summaryd.watch`.
    """

    def __init__(self, writer: SummaryWriter | None = None, **options: Any) -> None:
        _require("transformers")
        self._writer, self._options = writer, options
        self._owns_writer = writer is None
        self._watch: Any = None

    def _open(self, args: Any) -> SummaryWriter:
        if self._writer is None:
            rank = args.process_index if args.world_size > 1 else None
            self._writer = SummaryWriter(os.path.join(args.output_dir, "runs"), rank=rank)
        return self._writer

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close()
        trainer = _Transformers.calling_trainer()
        adapter = None if trainer is None else _Transformers(trainer)
        self._watch = _watch(
            kwargs["model"],
            kwargs["optimizer"],
            writer=self._open(args),
            scaler=adapter and adapter.scaler,
            **self._options,
        )
        self._watch.next_step = state.global_step
        if adapter is None:
            _native.warn("the callback found no Trainer, so it cannot see the loss")
        else:
            self._watch.watch.undo.enter_context(
                adapter.hear_losses(self._watch.watch.check_losses)
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._watch.step(step=state.global_step - 1)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not state.is_world_process_zero:
            return
        scalars = {}
        for key, value in (kwargs.get("logs") or {}).items():
            group, _, rest = key.partition("_")
            if isinstance(value, numbers.Real):
                scalars[
                    f"{group}/{rest}" if group in ("eval", "test") and rest else f"train/{key}"
                ] = value
        self._open(args).add_scalar_dict(scalars, state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close()
        if self._owns_writer and self._writer is not None:
            self._writer.close()

    def _close(self) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.close()
