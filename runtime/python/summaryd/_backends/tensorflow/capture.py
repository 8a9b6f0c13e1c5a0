"""`summaryd.capture` for a TensorFlow 1 session."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from summaryd._backends.tensorflow import sessions
from summaryd._process import patches
from summaryd._watch import activations as _activations

_ACTIVATIONS = (
    "Relu",
    "Relu6",
    "LeakyRelu",
    "Elu",
    "Selu",
    "Sigmoid",
    "Tanh",
    "Softmax",
    "Softplus",
)


@contextlib.contextmanager
def capture_ops(
    session: Any, names: str | Sequence[str] | None, types: Any
) -> Iterator[_activations.Activations]:
    graph, matches = session.graph, _activations.matcher(names)
    kinds = (
        [types]
        if isinstance(types, str)
        else _ACTIVATIONS
        if types is None and names is None
        else types
    )
    chosen = [
        op
        for op in graph.get_operations()
        if matches(op.name) and (kinds is None or op.type in kinds) and sessions.can_fetch(op)
    ]
    if not chosen:
        known = ", ".join(sorted({op.type for op in graph.get_operations()})[:30])
        raise ValueError(f"no op matches those names and types; the graph's types include {known}")
    activations = _activations.Activations()

    def run_and_keep(
        run: Any, /, fetches: Any, feed_dict: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        # Fetch only ops that this run executes, since others may need inputs that it is not fed.
        with graph.as_default():
            executed = sessions.ancestors(fetches, feed_dict or ())
        ops = [op for op in chosen if op in executed]
        result, outputs = run(
            (fetches, [list(op.outputs) for op in ops]), feed_dict, *args, **kwargs
        )
        for op, values in zip(ops, outputs, strict=True):
            activations._add(op.name, values[0] if len(values) == 1 else tuple(values))
        return result

    with patches.wrap(session, "run", run_and_keep):
        yield activations
