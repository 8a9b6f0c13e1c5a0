"""A callback for the Trainer of Transformers."""

from __future__ import annotations

import functools
import numbers
import os
from typing import Any

import transformers as _transformers

from summaryd import _native
from summaryd._backends.floors import require as _require
from summaryd._dispatch import watch as _watch
from summaryd._process import patches as _patches
from summaryd._process.guard import EVERYTHING as _EVERYTHING
from summaryd._process.guard import guarded as _guarded
from summaryd._trainers.libraries import Watching as _Watching
from summaryd._trainers.transformers import Transformers as _Transformers
from summaryd._writer.writer import SummaryWriter

__all__ = ["Callback"]

_ENDING = "an interrupted train() no longer ends its watch"
_LOGS = "what the trainer logs is no longer written"


class Callback(_Watching, _transformers.TrainerCallback):
    """Watches the model, and logs what the trainer logs.

    It sees each micro-batch's own loss, whereas the trainer's log replaces a NaN with an average.
    Without `writer` it makes one in `<output_dir>/runs`. Its step is the trainer's `global_step`
    before the update. The other keyword arguments are those of `summaryd.watch`.
    """

    def __init__(self, writer: SummaryWriter | None = None, **options: Any) -> None:
        _require("transformers")
        super().__init__(writer, options)
        self.guard.attempt(_ENDING, _close_on_errors)

    def _open(self, args: Any) -> SummaryWriter:
        if self._writer is None:
            rank = args.process_index if args.world_size > 1 else None
            folder = os.path.join(args.output_dir, "runs")
            self._writer = self._own_writer = SummaryWriter(folder, rank=rank)
        return self._writer

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._watch is not None:
            self._close()
        self._start(args, state, kwargs)

    @_guarded(_EVERYTHING)
    def _start(self, args: Any, state: Any, kwargs: dict[str, Any]) -> None:
        trainer = _Transformers.calling_trainer()
        adapter = None if trainer is None else _Transformers(trainer)
        self._watch = _watch(
            kwargs["model"],
            kwargs["optimizer"],
            writer=self._open(args),
            scaler=adapter and adapter.scaler,
            **self._options,
        )
        self._watch.next_step = _Transformers.step_in(state)
        if adapter is None:
            _native.warn("the callback found no Trainer, so it cannot see the loss")
        else:
            self._watch.watch.undo.enter_context(
                adapter.hear_losses(self._watch.watch.check_losses)
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._watch is not None:
            self._number_step(state)
            self._watch.step()

    @_guarded(_EVERYTHING)
    def _number_step(self, state: Any) -> None:
        self._watch.next_step = _Transformers.step_in(state) - 1  # The trainer has counted it.

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.guard.attempt(_LOGS, self._log, args, state, kwargs.get("logs") or {})

    def _log(self, args: Any, state: Any, logs: dict[str, Any]) -> None:
        if not state.is_world_process_zero:
            return
        scalars = {}
        for key, value in logs.items():
            group, _, rest = key.partition("_")
            if isinstance(value, numbers.Real):
                scalars[
                    f"{group}/{rest}" if group in ("eval", "test") and rest else f"train/{key}"
                ] = value
        self._open(args).add_scalar_dict(scalars, _Transformers.step_in(state))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close()


@functools.cache
def _close_on_errors() -> None:
    """The trainer tells no callback that it has raised. The patch lasts for the process."""

    def loop(original: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(trainer, *args, **kwargs)
        except BaseException:
            for callback in trainer.callback_handler.callbacks:
                if isinstance(callback, Callback):
                    callback._close()
            raise

    # In `train`, this method calls `on_train_begin` and `on_train_end`.
    _patches.wrap(_transformers.Trainer, "_inner_training_loop", loop)
