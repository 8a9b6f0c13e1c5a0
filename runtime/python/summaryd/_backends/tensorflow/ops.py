"""Follows each non-finite value through eager ops."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from summaryd._backends.tensorflow import graphs, internals
from summaryd._process import frames
from summaryd._watch.array_origins import ArrayOrigins
from summaryd._watch.checks import Phase, Site
from summaryd._watch.origins import Origin, Place, likeliest

# These make no value: they fetch one, or hand out memory that is yet to be filled.
_IDLE = ("Iterator", "Optional", "Empty", "TensorList", "_EagerConst")
_READS = ("ReadVariableOp", "ResourceGather")
_WRITES = ("Assign", "ResourceScatter", "ResourceApply")
_ELEMENTWISE = frozenset(
    """
    Abs Acos Add AddN AddV2 Asin Atanh Cast Div DivNoNan Exp Expm1 Identity Log Log1p Maximum
    Minimum Mul Neg Pow RealDiv Reciprocal Relu Rsqrt RsqrtGrad SelectV2 Sqrt SqrtGrad Square
    SquaredDifference Sub
    """.split()  # noqa: SIM905
)
_MAX_KNOWN = 200_000


class Op(NamedTuple):
    """One that has run."""

    place: Place
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    # In the backward pass, the type of the op that it differentiates, and that op's tensors.
    of: tuple[str, Sequence[Any]] | None


@contextlib.contextmanager
def recording(receive: Callable[[Op], object]) -> Iterator[None]:
    """An op's place has no module, and the phase of code outside the model."""
    add, remove = internals.op_callbacks("add"), internals.op_callbacks("remove")
    never = frames.folders_of(
        *(sys.modules[x] for x in ("tensorflow", "keras") if x in sys.modules)
    )

    def after_op(
        op: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        op = op.decode() if isinstance(op, bytes) else op
        if graph is not None or op.startswith(_IDLE):
            return
        frame: Any = sys._getframe(1)
        differentiated = None
        while frame.f_back is not None and frame.f_code.co_filename.startswith(never):
            if frame.f_code.co_name == "_gradient_function":
                known = frame.f_locals
                kept = [*(known.get("inputs") or ()), *(known.get("outputs") or ())]
                differentiated = known.get("op_name", ""), kept
            frame = frame.f_back
        place = Place(None, Phase.LOSS, op, frames.source_in(frames.lines_of(frame), never))
        receive(Op(place, inputs, outputs, differentiated))

    if add and remove:
        add(after_op)
    try:
        yield
    finally:
        if add and remove:
            remove(after_op)


class _Origins(ArrayOrigins):
    def storage_of(self, array: Any) -> int:
        return internals.tensor_id(array)


def _is_float(x: Any) -> bool:
    return isinstance(x, tf.Tensor) and (x.dtype.is_floating or x.dtype.is_complex)


def _as_tensors(op: Op) -> list[Any]:
    """A callback gets an op's inputs as they were given, which may be as numbers or variables."""
    operands = []
    for x in tf.nest.flatten(op.inputs) if len(op.inputs) < 100 else op.inputs:
        if isinstance(x, (float, np.ndarray, np.floating)):
            operands += [np.asarray(x)] * (np.asarray(x).dtype.kind == "f")
        elif graphs.is_float(x) or _is_float(x):
            operands.append(graphs.dense(x))
    return operands


class OpFollower:
    def __init__(self) -> None:
        self.origins = _Origins()
        # The place and origin of each forward op, by its type and a tensor that it took or gave.
        self._forward: dict[tuple[str, int], tuple[Place, Origin | None]] = {}
        # By the id of a variable's handle: the origin of what was written to it, and its site.
        self.written: dict[int, Origin] = {}
        self.sites: dict[int, Site] = {}

    def follow(self, op: Op) -> tuple[Place, list[Origin]]:
        """Returns where the op counts as having run, and the origins of its bad values."""
        place, origins, name = op.place, self.origins, op.place.op
        results, forward_origin = list(filter(_is_float, op.outputs)), None
        if name.startswith((*_READS, *_WRITES)):
            self._follow_variable(op, results)
            return place, []
        if op.of is not None:
            known = (self._forward.get((op.of[0], internals.tensor_id(x))) for x in op.of[1])
            forward, forward_origin = next(filter(None, known), (place._replace(module=None), None))
            place = forward._replace(phase=Phase.BACKWARD, op=op.of[0])
        found, used = [], []
        if any(map(origins.bad_stats, results)):
            operands = _as_tensors(op)
            if name == "SelectV2" and len(operands) == 2:
                chosen = np.asarray(op.inputs[0])
                used = [np.where(chosen, operands[0], 0.0), np.where(chosen, 0.0, operands[1])]
            found = origins.follow(results, operands, name in _ELEMENTWISE, place, used)
        own = likeliest(origin for origin in found if origin.place is place)
        if own is not None and forward_origin is not None and not forward_origin.intended:
            vars(own).update(vars(forward_origin))  # The forward value was bad, and was discarded.
        if op.of is None and results:
            if len(self._forward) > _MAX_KNOWN:
                self._forward.clear()
            for x in (*filter(_is_float, op.inputs), *results):
                self._forward[name, internals.tensor_id(x)] = place, own
        return place, found

    def _follow_variable(self, op: Op, results: list[Any]) -> None:
        handle = internals.tensor_id(op.inputs[0])
        for value in results:
            if handle in self.written:
                self.origins.inherit(value, self.written[handle])
            elif handle in self.sites:
                self.origins.name(value, self.sites[handle])
        if not results:
            origin = likeliest(self.origins.of(x, op.place) for x in _as_tensors(op))
            if origin is not None:
                self.written[handle] = origin
            elif op.place.op == "AssignVariableOp":
                self.written.pop(handle, None)
