"""What the trainers of Lightning and Transformers have in common, and how to find a calling one."""

from __future__ import annotations

import weakref
from types import FrameType
from typing import Any

from summaryd._process.guard import EVERYTHING, Guard
from summaryd._watch.options import Options
from summaryd._watch.variables import callers, variables_of
from summaryd._writer import port
from summaryd._writer.writer import SummaryWriter


class Adapter:
    """Knows where a library's trainer keeps its step and its scaler. Holds the trainer weakly."""

    packages: tuple[str, ...] = ()

    def __init__(self, trainer: Any) -> None:
        self._trainer = weakref.ref(trainer)

    @property
    def step(self) -> int | None:
        """The number of the step under way, or None if the trainer is gone."""
        trainer = self._trainer()
        return None if trainer is None else int(self._step_of(trainer))

    @property
    def scaler(self) -> Any:
        return getattr(self._holder_of_scaler(self._trainer()), "scaler", None)

    def _step_of(self, trainer: Any) -> Any:
        raise NotImplementedError

    def _holder_of_scaler(self, trainer: Any) -> Any:
        raise NotImplementedError

    @classmethod
    def calling_trainer(cls) -> Any:
        """The library's trainer among the callers, or None."""
        for frame in callers():
            if frame.f_globals.get("__name__", "").partition(".")[0] in cls.packages:
                owner = own_self(frame)
                if any(_is_trainer(kind, cls.packages) for kind in type(owner).__mro__):
                    return owner
        return None


class Watching:
    """What the two callbacks share. Each has a watch from the start of training to its end."""

    def __init__(self, writer: SummaryWriter | None, options: dict[str, Any]) -> None:
        Options(writer=writer, scaler=None, **options)  # Refuses wrong ones, before any guard.
        self._writer, self._options = writer, options
        self._own_writer: SummaryWriter | None = None
        self._watch: Any = None

    @property
    def guard(self) -> Guard:
        """The watch's own, so that it stops no update once the callback has failed."""
        if self._watch is None:
            return port.guard_for(port.key_of(self._writer or self._own_writer))
        guard: Guard = self._watch.watch.guard
        return guard

    def _close(self) -> None:
        guard, watch, self._watch = self.guard, self._watch, None
        for one in (watch, self._own_writer):
            if one is not None:
                guard.attempt(EVERYTHING, one.close)


def _is_trainer(kind: type, packages: tuple[str, ...]) -> bool:
    return kind.__name__ == "Trainer" and kind.__module__.partition(".")[0] in packages


def own_self(frame: FrameType) -> Any:
    return variables_of(frame).get("self") if "self" in frame.f_code.co_varnames[:1] else None
