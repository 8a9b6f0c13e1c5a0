"""`summaryd.tap`, and what it does with the values of any framework."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from summaryd import _later, _lazy, _native, _writer

T = TypeVar("T")
# After this many lines, a tap prints once a second at most.
_UNNUMBERED_CALLS = 100  # More than the micro-batches of a first step.
_FREE_PRINTS = 10
_told_of_no_writer = False


def tap(
    x: T,
    name: str,
    *,
    step: Any = None,
    writer: _writer.SummaryWriter | None = None,
    stats: bool = False,
    histogram: bool = False,
    image: bool | str = False,
    print: bool = False,
    every: int = 1,
) -> T:
    """Returns `x`, and raises an alert if it is not finite. Its gradient is checked as `name`/grad.

    `x` is checked even if nothing uses it. One whose only bad values are -Inf is taken for a mask.

    Args:
        step: Default: that of the running watch, or else the writer's latest.
        writer: Default: the newest open one.
        stats: Also log the minimum, maximum, mean and deviation of its finite values.
        histogram: Also log their histogram.
        image: Also log it as an image: a format, or True for HW, CHW or NCHW by its rank. With
            TensorFlow and JAX the channels are last.
        print: Also print its values to stderr; after the first 10 times, once a second at most.
        every: Log and print at most once in this many steps. It is checked at every call.
    """
    torch = sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(x, torch.Tensor)
    options = (name, 0 if writer is None else id(writer), stats, histogram, image, print, every)
    if is_tensor and torch is not None and torch.compiler.is_compiling():
        number = _prepare_for_compile(*options)
        from summaryd._watching.tap import compiled  # Loaded by now. The compiler follows this.

        return cast(T, compiled(cast(Any, x), number, step))
    asked = Tap.checked(*options)
    _writer.check_type(writer, name)
    if is_tensor:
        _lazy.load("watching.tap").eager(x, asked, step)
        return x
    package = type(x).__module__.partition(".")[0]
    if package in ("tensorflow", "jax", "jaxlib"):
        asked = asked._replace(channels_last=True)
    if package == "keras":
        if not hasattr(x, "value"):
            raise TypeError(
                f'tag "{name}": a symbolic KerasTensor has no values. Tap it inside a '
                "layer's call, as with keras.layers.Lambda"
            )
        tap(
            cast(Any, x).value,
            name,
            step=step,
            writer=writer,
            stats=stats,
            histogram=histogram,
            image=image,
            print=print,
            every=every,
        )
    elif package == "tensorflow":
        return cast(T, _lazy.load("tensorflow.tap").tap(x, asked, step))
    elif "jax" in sys.modules and isinstance(x, sys.modules["jax"].core.Tracer):
        return cast(T, _lazy.load("jax").tap(x, asked, step))
    elif call := Call.start(asked, step):
        call.report(x)
    return x


tap.autograph_info__ = None  # type: ignore[attr-defined]  # TensorFlow then leaves its code alone.


def _prepare_for_compile(*options: Any) -> int:
    return _lazy.load("watching.tap").number_of(Tap.checked(*options))  # type: ignore[no-any-return]


# As torch.compiler.assume_constant_result does: it runs while tracing, and is not traced.
_prepare_for_compile._dynamo_marked_constant = True  # type: ignore[attr-defined]


class Tap(NamedTuple):
    name: str
    writer_id: int
    stats: bool
    histogram: bool
    image: bool | str
    print: bool
    every: int
    channels_last: bool = False

    @classmethod
    def checked(cls, *options: Any) -> Tap:
        asked = cls(*options)
        _native.check_call(asked.name, None, None)
        if not isinstance(asked.every, int) or asked.every < 1:
            raise ValueError(
                f'tag "{asked.name}": every must be a positive integer, not {asked.every!r}'
            )
        return asked

    @property
    def wants_values(self) -> bool:
        return bool(self.histogram or self.image or self.print)

    def of_gradient(self) -> Tap:
        return self._replace(name=f"{self.name}/grad", image=False)


class History:
    """Of one tap's name in one writer."""

    step: int | None = None
    unnumbered = 0  # Calls for which nothing gave a step.
    prints = 0
    printed_at = -math.inf


class Call:
    """One value at a tap."""

    def __init__(self, asked: Tap, writer: _writer.SummaryWriter, step: int, when: float) -> None:
        self._asked, self._writer, self._step, self._time = asked, writer, step, when
        self._logs = self._prints = False
        if asked.stats or asked.histogram or asked.image or asked.print:
            past = writer._taps.setdefault(asked.name, History())
            due = past.step is None or not 0 <= step - past.step < asked.every
            self._logs = due and bool(asked.stats or asked.histogram or asked.image)
            # Where nothing counts the steps, a print must still come.
            if asked.print and (due or asked.every == 1):
                self._prints = past.prints < _FREE_PRINTS or self._time - past.printed_at >= 1
            if self._prints:
                past.prints, past.printed_at = past.prints + 1, self._time
            if due:
                past.step = step
        self.shows_values = self._logs or self._prints

    @classmethod
    def start(cls, asked: Tap, step: Any, when: float | None = None) -> Call | None:
        global _told_of_no_writer
        writer = _writer.with_id(asked.writer_id) if asked.writer_id else _writer.newest_open()
        if writer is None:
            if not _told_of_no_writer:
                _native.warn(f"the tap {asked.name!r} does nothing, since no SummaryWriter is open")
            _told_of_no_writer = True
            return None
        number = (
            writer._current_step()
            if step is None
            else _native.check_call(asked.name, step, None)[0]
        )
        logs = asked.stats or asked.histogram or asked.image
        if logs and step is None and not writer._watches and not number:
            past = writer._taps.setdefault(asked.name, History())
            past.unnumbered += 1
            if past.unnumbered == _UNNUMBERED_CALLS:
                _native.warn(
                    f"nothing counts the steps, so the tap {asked.name!r} has logged only step 0. "
                    "Pass step=, or add summaryd.watch or summaryd.keras.Callback"
                )
        return cls(asked, writer, number or 0, when or time.time())

    def later(self, copy: _later.Copy, log: Callable[[Any], None]) -> None:
        self._writer._queue.put(self._writer, (self._asked.name,), copy, log)
        self._writer._queue.catch_up(self._writer)

    def check(self, stats: list[float], may_be_mask: bool = True) -> None:
        self._writer._tap(self._asked.name, stats, self._step, self._time, may_be_mask)

    def report(self, values: Any, stats: list[float] | None = None) -> None:
        """For values in main memory. With the `stats` of all, they may be some, or None."""
        asked, writer, name, step = self._asked, self._writer, self._asked.name, self._step
        self.check(stats or _native.check_array(name, values))
        if self._logs and asked.histogram:
            writer._add_counted_histogram(name, *_native.count(name, values), 0, step, None, False)
        if self._logs and asked.stats:
            moments = _moments(stats or _native.stats(name, values))
            writer._add_unchecked_scalars([(f"{name}/{k}", v) for k, v in moments.items()], step)
        if self._logs and asked.image:
            rank = _lazy.load("arrays").to_array(name, values)[0].ndim
            usual = (
                channels_last_layout(rank)
                if asked.channels_last
                else "NCHW"[-min(max(rank, 2), 4) :]
            )
            layout = asked.image if isinstance(asked.image, str) else usual
            writer._add_unchecked_image(f"{name}/image", values, layout, step)
        if self._prints:
            sys.stderr.write(f"summaryd: {name!r} at step {step}: {values}\n")


def channels_last_layout(rank: int) -> str:
    return "NHWC"[rank < 4 : 3 + (rank > 2)]


def _moments(totals: list[float]) -> dict[str, float]:
    *bad, size, low, high, total, squares = totals
    count = size - sum(bad)
    if count == 0:
        return dict.fromkeys(("min", "max", "mean", "std"), math.nan)
    mean = total / count
    return {
        "min": low,
        "max": high,
        "mean": mean,
        "std": math.sqrt(max(squares / count - mean * mean, 0)),
    }
