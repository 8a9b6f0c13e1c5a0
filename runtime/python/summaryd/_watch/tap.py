"""What a tap does with a value, whichever framework made it."""

from __future__ import annotations

import functools
import math
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from summaryd import _native
from summaryd._writer import lazy, port

T = TypeVar("T")

# A tap warns after this many calls at step 0, which is more than the micro-batches of one step.
_UNNUMBERED_CALLS = 100
_FREE_PRINTS = 10  # After this many lines, a tap prints once a second at most.

_told_of_no_writer = False


_guard_of_taps = functools.lru_cache(maxsize=256)(port.guard_for)


class Tap(NamedTuple):
    """The arguments of `summaryd.tap`."""

    name: str
    writer_key: str = ""
    stats: bool = False
    histogram: bool = False
    image: bool | str = False
    print: bool = False
    every: int = 1
    channels_last: bool = False

    def checked(self) -> Tap:
        _native.check_call(self.name, None, None)
        if not isinstance(self.every, int) or self.every < 1:
            raise ValueError(
                f'tag "{self.name}": every must be a positive integer, not {self.every!r}'
            )
        return self

    @property
    def logs(self) -> bool:
        return bool(self.stats or self.histogram or self.image)

    @property
    def wants_values(self) -> bool:
        return bool(self.histogram or self.image or self.print)

    def guarded(self, function: Callable[..., T], *args: Any) -> T | None:
        """An error turns off this one tap. In traced code or a callback it would fail the step."""
        part = f'the tap "{self.name}" no longer checks its values'
        return _guard_of_taps(self.writer_key).run(part, function, *args)

    def of_gradient(self) -> Tap:
        return self._replace(name=f"{self.name}/grad", image=False)


class _History:
    """What a writer remembers of one tap."""

    step: int | None = None  # The last at which it logged or printed.
    unnumbered = 0  # Calls for which nothing gave a step.
    prints = 0
    printed_at = -math.inf


class Call:
    """One value at a tap."""

    def __init__(self, tap: Tap, to: port.Port, step: int, order: int) -> None:
        self._tap, self.port, self._step, self._order = tap, to, step, order
        self._logs = self._prints = False
        if tap.logs or tap.print:
            past = to.taps.setdefault(tap.name, _History())
            due = past.step is None or not 0 <= step - past.step < tap.every
            self._logs = due and tap.logs
            # With every=1 it prints within a step too, since the job may not count steps at all.
            if tap.print and (due or tap.every == 1):
                self._prints = past.prints < _FREE_PRINTS or time.time() - past.printed_at >= 1
            if self._prints:
                past.prints, past.printed_at = past.prints + 1, time.time()
            if due:
                past.step = step
        self.shows_values = self._logs or self._prints
        self.needs_values = self._prints or (self._logs and bool(tap.image))  # Not just a summary.

    @classmethod
    def start(cls, tap: Tap, step: Any, order: int = 0) -> Call | None:
        """Returns None if there is no writer. `order` is for a value that was computed earlier."""
        global _told_of_no_writer
        if _native.is_replaying():
            return None
        writer = port.find(tap.writer_key)
        if writer is None:
            if not _told_of_no_writer:
                _native.warn(f"the tap {tap.name!r} does nothing, since no SummaryWriter is open")
            _told_of_no_writer = True
            return None
        to = port.Port(writer)
        number = to.current_step() if step is None else _native.check_call(tap.name, step, None)[0]
        if tap.logs and step is None and not to.watches and not number:
            past = to.taps.setdefault(tap.name, _History())
            past.unnumbered += 1
            if past.unnumbered == _UNNUMBERED_CALLS:
                _native.warn(
                    f"nothing counts the steps, so the tap {tap.name!r} has logged only step 0. "
                    "Pass step=, or add summaryd.watch or summaryd.keras.Callback"
                )
        return cls(tap, to, number or 0, order or _native.next_order())

    def check(self, stats: _native.Stats, may_be_mask: bool = True) -> None:
        _native.tap(self.port.writer, self._tap.name, stats, self._step, self._order, may_be_mask)

    def report_counted(self, counted: port.Counted) -> None:
        self.report(None, counted[0], counted)

    def report(
        self, values: Any, stats: _native.Stats | None = None, counted: port.Counted | None = None
    ) -> None:
        """Takes values in main memory. Given the `stats` of all values, it needs only a sample."""
        tap, name, step = self._tap, self._tap.name, self._step
        self.check(stats or _native.check_array(name, values))
        if self._logs and tap.histogram:
            self.port.add_histogram(name, counted or _native.count(name, values), step)
        if self._logs and tap.stats:
            moments = _moments(stats or _native.stats(name, values))
            self.port.add_scalars([(f"{name}/{k}", v) for k, v in moments.items()], step)
        if self._logs and tap.image:
            rank = lazy.arrays.to_array(name, values)[0].ndim
            usual = (
                channels_last_layout(rank) if tap.channels_last else "NCHW"[-min(max(rank, 2), 4) :]
            )
            self.port.add_image(
                f"{name}/image", values, tap.image if isinstance(tap.image, str) else usual, step
            )
        if self._prints:
            sys.stderr.write(f"summaryd: {name!r} at step {step}: {values}\n")


def channels_last_layout(rank: int) -> str:
    return "NHWC"[rank < 4 : 3 + (rank > 2)]


def _moments(stats: _native.Stats) -> dict[str, float]:
    if stats.finite == 0:
        return dict.fromkeys(("min", "max", "mean", "std"), math.nan)
    mean = stats.sum / stats.finite
    deviation = math.sqrt(max(stats.sum_squares / stats.finite - mean * mean, 0))
    return {"min": stats.min, "max": stats.max, "mean": mean, "std": deviation}
