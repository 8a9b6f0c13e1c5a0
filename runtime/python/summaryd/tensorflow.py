"""For TensorFlow 1's training loops, where a library owns the session."""

from __future__ import annotations

import itertools
from typing import Any

import tensorflow as _framework

from summaryd import _native
from summaryd._backends.floors import require as _require
from summaryd._backends.tensorflow import sessions as _sessions
from summaryd._writer import port as _port
from summaryd._writer.writer import SummaryWriter

__all__ = ["Hook", "wrap_train_op"]

_v1 = _framework.compat.v1


class Hook(_v1.train.SessionRunHook):  # type: ignore[misc, name-defined]
    """Logs from the batch that is being trained, and reads the graph's taps. It takes no batch.

    The step is the global step before the update, and variables are logged as they were then.

    Args:
        writer: Default: the newest open one, or else a new one.
        images: Tensors or their names, as a list or by tag. Each is HW, HWC or NHWC.
        tensors: The same for tensors and variables, which are logged as scalars or histograms.
        summaries: Also log the graph's `tf.compat.v1.summary` ops.
        every: Log once in this many steps. Taps are read at every step.
    """

    def __init__(
        self,
        writer: SummaryWriter | None = None,
        *,
        images: _sessions.Names = (),
        tensors: _sessions.Names = (),
        summaries: bool = True,
        every: int = 1,
    ) -> None:
        self._writer, self._every = _checked(writer, every), every
        self._guard = _port.guard_for(_port.key_of(self._writer))
        self._asked = images, tensors, summaries
        self._steps, self._step = itertools.count(), 0

    def begin(self) -> None:
        self._global_step = _v1.train.get_global_step()
        self._wanted = [
            (one, _sessions.sources(_sessions.ancestors(one.tensors)))
            for one in _sessions.gather(self._writer, *self._asked)
        ]
        self._runs: dict[Any, tuple[set[Any], bool]] = {}

    def before_run(self, run_context: Any) -> Any:
        lost = "the hook no longer logs anything, nor reads the taps"
        if not self._guard.is_on(lost):
            return None
        try:
            return self._choose_fetches(run_context)
        except _framework.errors.OpError:  # A monitored session recovers from some of these.
            raise
        except Exception as error:
            if not self._guard.contains(lost, error):
                raise
            return None

    def _choose_fetches(self, run_context: Any) -> Any:
        session, given = run_context.session, run_context.original_args
        fetched = _framework.nest.flatten(given.fetches)
        key = tuple(
            tuple(str(getattr(x, "name", x)) for x in part)
            for part in (fetched, given.feed_dict or ())
        )
        if key not in self._runs:
            with session.graph.as_default():
                ops = _sessions.ancestors(given.fetches, given.feed_dict or ())
            self._runs[key] = _sessions.sources(ops), _sessions.trains(ops)
        sources, trains = self._runs[key]
        if self._global_step is not None:
            self._step = int(session.run(self._global_step))
        elif trains:
            self._step = next(self._steps)
        is_due = trains and self._step % self._every == 0
        chosen = [
            (one, bool(needs))
            for one, needs in self._wanted
            if needs <= sources and (is_due or (one.is_tap and (trains or needs)))
        ]
        # Tensors that need no batch are read now, or the read would race with the update.
        still = [one for one, from_batch in chosen if not from_batch]
        self._log(still, session.run([one.tensors for one in still]))
        self._fetched = [one for one, from_batch in chosen if from_batch]
        return _v1.train.SessionRunArgs([one.tensors for one in self._fetched])

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if run_values.results:
            self._log(self._fetched, run_values.results)

    def end(self, session: Any) -> None:
        self._writer.flush()

    def _log(self, wanted: list[_sessions.Wanted], results: list[Any]) -> None:
        for one, values in zip(wanted, results, strict=True):
            one.log(self._step, *values)


def wrap_train_op(
    train_op: Any,
    writer: SummaryWriter | None = None,
    *,
    images: _sessions.Names = (),
    tensors: _sessions.Names = (),
    summaries: bool = True,
    every: int = 1,
) -> Any:
    """A train op that also does what `Hook` does, for a loop that takes none, such as TF-Slim's.

    Variables are logged as the update leaves them. The summaries that it logs leave the graph's
    collection, so that no summary thread takes batches for them.
    """
    writer = _checked(writer, every)
    with train_op.graph.as_default():
        sources = _sessions.sources(_sessions.ancestors(train_op))
        wanted = []
        for one in _sessions.gather(writer, images, tensors, summaries):
            if _sessions.sources(_sessions.ancestors(one.tensors)) <= sources:
                wanted.append(one)
            else:
                _native.warn(
                    f"{one.tensors[-1].name} is left out: it needs other data than the train op"
                )
        if summaries:
            collected = _v1.get_collection_ref(_v1.GraphKeys.SUMMARIES)
            collected[:] = [
                one
                for one in collected
                if not _sessions.sources(_sessions.ancestors(one)) <= sources
            ]
        global_step, steps = _v1.train.get_global_step(), itertools.count()

        def log(after: Any, *values: Any) -> None:
            step, rest = (
                next(steps) if global_step is None else max(int(after) - 1, 0),
                iter(values),
            )
            for one in wanted:
                own = list(itertools.islice(rest, len(one.tensors)))
                if one.is_tap or step % every == 0:
                    one.log(step, *own)

        with _framework.control_dependencies([train_op]):
            read = (
                _now(x)
                for x in [
                    0 if global_step is None else global_step,
                    *(x for one in wanted for x in one.tensors),
                ]
            )
            logged = _v1.py_func(log, list(read), [])
        with _framework.control_dependencies([logged]):
            return (
                _framework.identity(train_op)
                if _framework.is_tensor(train_op)
                else _framework.no_op()
            )


def _now(x: Any) -> Any:
    return x.read_value() if isinstance(x, _framework.Variable) else x


def _checked(writer: SummaryWriter | None, every: int) -> SummaryWriter:
    _require("tensorflow")
    if not isinstance(every, int) or every < 1:
        raise ValueError(f"every must be a positive integer, not {every!r}")
    _port.check_type(writer)
    return _port.given_or_newest(writer)
