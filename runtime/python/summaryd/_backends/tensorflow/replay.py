"""Runs a step again as Python, and follows its ops."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import tensorflow as tf

from summaryd._backends.tensorflow import internals
from summaryd._backends.tensorflow.checker import TensorChecker
from summaryd._backends.tensorflow.recorder import Names, Recorder
from summaryd._watch import keeping, nested
from summaryd._watch.backend import NotSeen, Question
from summaryd._watch.examine import Deadline
from summaryd._watch.origins import Origin
from summaryd._watch.step import Step

_MAX_CALLS = 256


def run_again(
    run: Callable[[], object], checker: TensorChecker, names: Names, step: Step, question: Question
) -> Origin | None:
    """`run` makes the step again. The caller sees to the variables that it changes."""
    with checker.apart() as again, tf.summary.record_if(False), internals.other_op_seeds():
        recorder = again.recorder = Recorder(checker.guard, names, True, Deadline())
        try:
            run()
        finally:
            again.let_go()
    return recorder.find(step, question)


class _Weak(weakref.ref[Any]):
    """Stands for a model or an optimizer among the arguments of a call."""


class _Call(NamedTuple):
    function: weakref.ref[Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    results: list[Any]


class FunctionCalls:
    """The calls of the tf.functions that trained in one step of a loop. It keeps no model alive."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._room = keeping.FOR_TRAINING.limit
        self.count = 0

    def add(self, function: Any, args: Any, kwargs: Any, result: Any, weak: Any) -> None:
        """`weak` has the classes of the arguments that must not be kept alive."""
        self.count += 1
        results = nested.find(result, tf.Tensor)
        arguments = nested.replace(_Weak, (args, kwargs), weak)
        given = nested.find(arguments, object)
        self._room -= sum(map(internals.bytes_of, given + results))
        self._calls.append(_Call(weakref.ref(function), arguments, results))
        if self._room < 0 or self.count > _MAX_CALLS:
            self._calls = []

    def last_arguments(self) -> list[Any]:
        args, kwargs = self._calls[-1].arguments if self._calls else ((), {})
        return [*args, kwargs]

    def variables(self) -> list[Any]:
        """Those that a second run may change. Raises `NotSeen` if there can be none."""
        if len(self._calls) < self.count:
            raise NotSeen("the step's batches are too many or too large to keep. Use ops=True")
        found = []
        for call in self._calls:
            args, kwargs = nested.replace(_alive, call.arguments, _Weak)
            traced = _alive(call.function).get_concrete_function(*args, **kwargs)
            graph = traced.graph.as_graph_def()
            nodes = [*graph.node, *(x for inner in graph.library.function for x in inner.node_def)]
            if any("IteratorGetNext" in node.op for node in nodes):
                raise NotSeen(
                    "the tf.function takes its batch from an iterator, so the batch is gone. Pass "
                    "the batch as an argument, or use ops=True"
                )
            found += [*traced.variables, *nested.find((args, kwargs), tf.Variable)]
        return found

    def run_again(self, wanted: Iterable[Any]) -> list[Any]:
        """Returns what the calls now give in place of those of their results that are `wanted`."""
        fresh: dict[int, Any] = {}  # One function may take what another gave.
        for call in self._calls:
            arguments = nested.replace(lambda x: fresh.get(id(x), x), call.arguments, tf.Tensor)
            args, kwargs = nested.replace(_alive, arguments, _Weak)
            # As Python, a function may return a number where its graph returns a tensor.
            result = _alive(call.function)(*args, **kwargs)
            results = nested.find(result, (tf.Tensor, tf.Variable, float, int))
            fresh.update(zip(map(id, call.results), results, strict=False))
        return [fresh[id(x)] for x in wanted if id(x) in fresh]


def _alive(reference: weakref.ref[Any]) -> Any:
    if (value := reference()) is None:
        raise NotSeen("the job has dropped the step's tf.function, or one of its arguments")
    return value
