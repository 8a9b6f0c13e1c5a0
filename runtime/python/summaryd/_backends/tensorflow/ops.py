"""Follows each non-finite value through eager ops."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from summaryd._backends.tensorflow import graphs, internals
from summaryd._process import frames
from summaryd._process.guard import Guard
from summaryd._watch import nested
from summaryd._watch.array_origins import ArrayOrigins
from summaryd._watch.checks import Phase, Site
from summaryd._watch.origins import ForwardOp, Origin, Place, likeliest, made_at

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
# Every op pays for its stack, so only this many frames are read.
_INNER_FRAMES, _OUTER_FRAMES = 4, 8


class Op(NamedTuple):
    """An op that has run."""

    place: Place
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    # In the backward pass, the type of the op that it differentiates, and that op's tensors.
    of: tuple[str, Sequence[Any]] | None


class Recording:
    """Passes on each eager op of the thread that enters it. Any thread may end it.

    An op's place has no module, and the phase of code outside the model.
    """

    def __init__(self, receive: Callable[[Op], object], guard: Guard, part: str) -> None:
        """If `receive` fails, the guard turns off `part`."""
        self._receive: Callable[[Op], object] | None = receive
        self._guard, self._part, self._is_receiving = guard, part, False
        self._never = frames.folders_of(
            *(sys.modules[x] for x in ("tensorflow", "keras") if x in sys.modules)
        )
        self._never_in_stack = frames.folders_of(tf)
        self._thread: int | None = None

    def __enter__(self) -> None:
        if (add := internals.op_callbacks("add")) and internals.op_callbacks("remove"):
            add(self._after_op)
            self._thread = threading.get_ident()

    def __exit__(self, *exc_info: object) -> None:
        self._receive = None
        if self._thread == threading.get_ident():  # If not, that thread's next op does this.
            self._thread = None
            internals.op_callbacks("remove")(self._after_op)

    def _after_op(
        self, op: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if (receive := self._receive) is None:
            self.__exit__()
        elif graph is None and not self._is_receiving:  # The receiver may run ops of its own.
            try:
                self._is_receiving = True
                self._guard.run(self._part, self._pass_on, receive, op, inputs, outputs)
            finally:
                self._is_receiving = False

    def _pass_on(self, receive: Callable[[Op], object], op: Any, inputs: Any, outputs: Any) -> None:
        op = op.decode() if isinstance(op, bytes) else op
        if op.startswith(_IDLE):
            return
        frame: Any = sys._getframe(3)
        differentiated, never, gradient_code = None, self._never, internals.gradient_code()
        inner: list[frames.Frame] = []  # Those of Keras that are nearest to the op.
        while frame.f_back is not None and (path := frame.f_code.co_filename).startswith(never):
            if frame.f_code is gradient_code:
                differentiated = internals.differentiated_in(frame)
            elif len(inner) < _INNER_FRAMES and not path.startswith(self._never_in_stack):
                inner.append((path, frame.f_lineno, frame.f_code.co_name))
            frame = frame.f_back
        source = frames.source_in(frames.frames_of(frame), never)
        outer = itertools.islice(frames.frames_of(frame), _OUTER_FRAMES)
        stack = frames.short_stack([*inner, *outer], self._never_in_stack)
        place = Place(None, Phase.LOSS, op, source, stack=stack)
        receive(Op(place, inputs, outputs, differentiated))


class _Origins(ArrayOrigins):
    def storage_of(self, array: Any) -> int:
        return internals.tensor_id(array)


def _is_float(x: Any) -> bool:
    return isinstance(x, tf.Tensor) and (x.dtype.is_floating or x.dtype.is_complex)


def _as_tensors(op: Op) -> list[Any]:
    """A callback gets an op's inputs as they were given, which may be as numbers or variables."""
    operands = []
    for x in nested.find(op.inputs, object) if len(op.inputs) < 100 else op.inputs:
        if isinstance(x, (float, np.ndarray, np.floating)):
            operands += [np.asarray(x)] * (np.asarray(x).dtype.kind == "f")
        elif graphs.is_float(x) or _is_float(x):
            operands.append(graphs.dense(x))
    return operands


class OpFollower:
    def __init__(self) -> None:
        self.origins = _Origins()
        # Each forward op, by its type and a tensor that it took or gave.
        self._forward: dict[tuple[str, int], ForwardOp] = {}
        # By the id of a variable's handle: the origin of what was written to it, and its site.
        self.written: dict[int, Origin] = {}
        self.sites: dict[int, Site] = {}

    def follow(self, op: Op) -> tuple[Place, list[Origin]]:
        """Returns where the op counts as having run, and the origins of its bad values."""
        place, origins, name = op.place, self.origins, op.place.op
        results, forward = list(filter(_is_float, op.outputs)), None
        if name.startswith((*_READS, *_WRITES)):
            self._follow_variable(op, results)
            return place, []
        if op.of is not None:
            known = (self._forward.get((op.of[0], internals.tensor_id(x))) for x in op.of[1])
            forward = next(filter(None, known), ForwardOp(place._replace(module=None)))
            place = forward.place_of_derivative(op=op.of[0])
        found, used = [], []
        if any(map(origins.bad_stats, results)):
            operands = _as_tensors(op)
            if name == "SelectV2" and len(operands) == 2:
                chosen = np.asarray(op.inputs[0])
                used = [np.where(chosen, operands[0], 0.0), np.where(chosen, 0.0, operands[1])]
            found = origins.follow(results, operands, name in _ELEMENTWISE, place, used)
        own = made_at(place, found, forward)
        if op.of is None and results:
            if len(self._forward) > _MAX_KNOWN:
                self._forward.clear()
            for x in (*filter(_is_float, op.inputs), *results):
                self._forward[name, internals.tensor_id(x)] = ForwardOp(place, own)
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
