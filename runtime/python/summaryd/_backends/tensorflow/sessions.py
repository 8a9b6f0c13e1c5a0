"""TensorFlow 1's graphs: which tensors a run can give without taking a batch of their own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from summaryd import _native
from summaryd._backends.tensorflow import graphs, internals
from summaryd._backends.tensorflow import tap as tapping
from summaryd._process import patches
from summaryd._process.errors import warn_once
from summaryd._watch.tap import Call, Tap, channels_last_layout
from summaryd._writer import port
from summaryd._writer.writer import SummaryWriter

v1 = tf.compat.v1
_SOURCES = (
    "Placeholder",
    "PlaceholderV2",
    "IteratorGetNext",
    "QueueDequeue",
    "ReaderRead",
    "PyFunc",
    "EagerPyFunc",
)
_UPDATES = (
    "Apply",
    "ResourceApply",
    "SparseApply",
    "ResourceSparseApply",
    "AssignAdd",
    "AssignSub",
)
Names = Sequence[Any] | Mapping[str, Any]


class Wanted(NamedTuple):
    """Tensors to fetch, and what to do with the step and their values."""

    tensors: list[Any]
    log: Callable[..., object]
    is_tap: bool = False


class Taps:
    """The taps of one graph."""

    def __init__(self) -> None:
        self.wanted: list[Wanted] = []
        self.names: list[str] = []
        self.read = 0  # How many of them a hook or a wrapper has taken on.


def taps_of(graph: Any) -> Taps:
    return graphs.kept(graph, "_summaryd_taps", Taps)  # type: ignore[no-any-return]


def tap_in_graph(x: Any, asked: Tap, step: Any) -> Any:
    values = tapping.values_of(x, asked)
    tapping.refuse_wrong_step(asked, step)
    tapped = asked.guarded(_add_tap, x, tapping.real(values), asked, step)
    return x if tapped is None else tapped


def _add_tap(x: Any, values: Any, asked: Tap, step: Any) -> Any:
    graph = graphs.current()
    if graph.building_function or not can_fetch(values.op):
        warn_once(
            f"the tap {asked.name!r} is inside a loop, a condition or a function of a TensorFlow 1 "
            "graph, and so is read only if its result is used"
        )
        with tf.control_dependencies([tapping.call_back(values, asked, step)]):
            return tf.identity(x)

    def log(number: int, stats: Any, *rest: Any) -> None:
        if call := Call.start(asked, number if step is None else rest[0]):
            call.report(rest[-1] if asked.wants_values else None, _native.Stats(*stats.tolist()))

    tensors = [tapping.stats_of(values), *([] if step is None else [tf.identity(step)])]
    taps, guarded = taps_of(graph), functools.partial(asked.guarded, log)
    taps.wanted.append(Wanted(tensors + [values] * asked.wants_values, guarded, is_tap=True))
    taps.names.append(asked.name)
    _listen_for_runs()
    return x


def can_fetch(op: Any) -> bool:
    is_in_loop = internals.is_in_v1_control_flow(op)
    has_values = op.outputs and all(x.dtype not in (tf.resource, tf.variant) for x in op.outputs)
    return bool(has_values and not is_in_loop and op.graph.is_fetchable(op))


@functools.cache
def _listen_for_runs() -> None:
    """Warns at Session.run of taps that nothing reads. Until then, a hook may still be added."""
    for kind in (v1.Session, v1.InteractiveSession):
        patches.wrap(kind, "run", _warn_and_run)


def _warn_and_run(run: Callable[..., Any], session: Any, /, *args: Any, **kwargs: Any) -> Any:
    taps = taps_of(session.graph)
    if taps.read < len(taps.names):
        warn_once(
            f"nothing reads the tap {taps.names[taps.read]!r} of this TensorFlow 1 graph. Add "
            "summaryd.tensorflow.Hook, or use summaryd.tensorflow.wrap_train_op"
        )
    return run(session, *args, **kwargs)


def ancestors(fetches: Any, fed: Iterable[Any] = ()) -> set[Any]:
    """The ops that a run executes, and those whose results it is fed."""
    graph = v1.get_default_graph()
    stops = {_op_of(graph, key) for key in tf.nest.flatten(list(fed), expand_composites=True)}
    unvisited = [
        _op_of(graph, one)
        for one in tf.nest.flatten(fetches, expand_composites=True)
        if one is not None
    ]
    found = set()
    while unvisited:
        if (op := unvisited.pop()) not in found:
            found.add(op)
            if op not in stops:
                unvisited += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return found | stops


def _op_of(graph: Any, element: Any) -> Any:
    element = graph.as_graph_element(element) if isinstance(element, (str, bytes)) else element
    return getattr(element, "op", element)


def sources(ops: set[Any]) -> set[Any]:
    """The ops that take a batch, or have to be fed."""
    return {
        op for op in ops if op.type.startswith(_SOURCES) and op.type != "PlaceholderWithDefault"
    }


def trains(ops: set[Any]) -> bool:
    return any(op.type.startswith(_UPDATES) for op in ops)


def find(name: Any) -> Any:
    """A tensor or a variable, by its name or as itself."""
    if not isinstance(name, str):
        return name
    full = name if ":" in name else f"{name}:0"
    # A resource variable's own name gives a handle, and no values.
    variable = next(
        (v for v in (*v1.global_variables(), *v1.local_variables()) if v.name == full), None
    )
    try:
        return v1.get_default_graph().get_tensor_by_name(full) if variable is None else variable
    except (KeyError, ValueError):
        some = ", ".join(v.op.name for v in v1.global_variables()[:5])
        raise ValueError(
            f"the graph has no tensor or variable {name!r}; its variables begin with {some}"
        ) from None


def gather(writer: SummaryWriter, images: Names, tensors: Names, summaries: bool) -> list[Wanted]:
    def tagged(names: Names) -> list[tuple[str, Any]]:
        if isinstance(names, Mapping):
            return [(tag, find(name)) for tag, name in names.items()]
        found = [
            find(name)
            for name in ([names] if isinstance(names, str) or tf.is_tensor(names) else names)
        ]
        return [(tensor.name.removesuffix(":0"), tensor) for tensor in found]

    def image(tag: str, step: int, pixels: Any) -> None:
        writer.add_image(tag, pixels, step, dataformats=channels_last_layout(pixels.ndim))

    def value(tag: Any, step: int, values: Any) -> None:
        (writer.add_histogram if values.ndim else writer.add_scalar)(tag, values, step)

    def histogram(step: int, tag: Any, values: Any) -> None:
        writer.add_histogram(_text_of(tag), values, step)

    def summary(step: int, message: Any) -> None:
        writer.file_writer.add_summary(v1.Summary.FromString(_bytes_of(message)), step)

    wanted = [Wanted([tensor], functools.partial(image, tag)) for tag, tensor in tagged(images)]
    wanted += [Wanted([tensor], functools.partial(value, tag)) for tag, tensor in tagged(tensors)]
    for one in v1.get_collection(v1.GraphKeys.SUMMARIES) if summaries else ():
        # TensorFlow's histogram op fails on NaN, which is just when it is needed.
        wanted.append(
            Wanted(list(one.op.inputs), histogram)
            if one.op.type == "HistogramSummary"
            else Wanted([one], summary)
        )
    guard = port.guard_for(port.key_of(writer))
    for index, one in enumerate(wanted):
        part = f"{one.tensors[-1].name} is no longer logged"
        wanted[index] = one._replace(log=functools.partial(guard.run, part, one.log))
    taps = taps_of(v1.get_default_graph())
    taps.read = len(taps.wanted)
    return taps.wanted + wanted


def _bytes_of(value: Any) -> bytes:
    return value if isinstance(value, bytes) else value.item()


def _text_of(value: Any) -> str:
    return _bytes_of(value).decode(errors="replace")
