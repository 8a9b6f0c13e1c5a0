"""Checks the result of every op, for a replay and for `ops=True`."""

from __future__ import annotations

import bisect
import functools
import math
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from summaryd._backends.torch import internals, modes, tensors
from summaryd._backends.torch.origins import TorchOrigins
from summaryd._process import frames, guard
from summaryd._watch import nested
from summaryd._watch.checks import Phase, Site
from summaryd._watch.origins import ForwardOp, Origin, Place, made_at

_NEVER_A_SOURCE = frames.folders_of(torch)
# These return memory that may hold any bytes.
_UNINITIALIZED = ("empty", "new_empty")
# These return views, although their schemas do not say so.
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_chunk")
# These read nothing of the tensor that they write.
_OVERWRITING = frozenset(
    [
        "copy",
        "fill",
        "zero",
        "normal",
        "uniform",
        "bernoulli",
        "random",
        "exponential",
    ]
)
# These act on each element alone, although PyTorch does not tag them so.
_ELEMENTWISE = frozenset(["_to_copy", "copy", "fill", "masked_fill", "addcdiv", "addcmul"])
# The arguments that are operands if they are numbers. Other numbers are settings, such as eps.
_NUMBERS = frozenset(["self", "other", "exponent", "scalar", "s", "fill_value"])
# The nodes of a write through a view.
_MADE_AFTER_THEIR_OP = ("copyslices", "asstrided")
_MAX_NODES = 400_000
_MAX_OPS_OF_NODE = 8


def source_of(frame: FrameType | None, stop: Any = None) -> tuple[str, int] | None:
    return frames.source_in(frames.frames_of(frame, stop), _NEVER_A_SOURCE)


def locate(
    frame: FrameType | None, stop: Any = None, outer: Sequence[frames.Frame] = ()
) -> tuple[tuple[str, int] | None, tuple[frames.Frame, ...]]:
    """An op's source and short stack. In a replay, `outer` stands for the frames past `stop`."""
    inner = list(frames.frames_of(frame, stop))
    source = frames.source_in(inner, _NEVER_A_SOURCE) or frames.source_in(outer, _NEVER_A_SOURCE)
    return source, frames.short_stack((*inner, *outer), _NEVER_A_SOURCE)


def _is_called_by_the_engine() -> bool:
    """In a backward pass: whether no Python code lies between the engine and the running op."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not internals.ENGINE:
        code = frame.f_code
        is_ours = code.co_filename.startswith(frames.OURS) and code.co_name != "wrapper"
        if not (is_ours or code.co_name == "__torch_dispatch__" or code is internals.OP_CALL):
            return False
        frame = frame.f_back
    return True


def _source_in_backward() -> tuple[str, int] | None:
    return source_of(sys._getframe(1), internals.ENGINE)


class Op(NamedTuple):
    name: str
    arguments: list[str]
    written: list[str]
    unread: set[str]
    is_elementwise: bool
    is_multi_tensor: bool
    is_view: bool
    changes_shape: bool  # In place, as `squeeze_` does. It writes no value.
    tensor_places: list[int]

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self.arguments, args, strict=False)), **kwargs}

    def written_in(self, bound: dict[str, Any]) -> list[Tensor]:
        return tensors.tensors_in([bound.get(name) for name in self.written])


@functools.cache
def describe(func: Any) -> Op:
    schema, full_name = internals.schema_of(func), func.overloadpacket.__name__.removesuffix("_")
    name = full_name.removeprefix("_foreach_")
    writes = [a for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    written = [a.name for a in writes]
    unread = {a.name for a in writes if a.is_out or name in _OVERWRITING}
    if name.endswith("_like") or name.startswith("new_"):
        unread.add("self")
    if "batch_norm" in name and "backward" not in name:  # It does not declare these writes.
        written = list({*written, "running_mean", "running_var"})
    is_elementwise = (
        torch.Tag.pointwise in func.tags
        or name in _ELEMENTWISE
        or (name != full_name and name not in ("norm", "max"))
    )
    return Op(
        name,
        [a.name for a in schema.arguments],
        written,
        unread,
        is_elementwise,
        is_multi_tensor="_foreach_" in full_name or "_fused_" in full_name,
        is_view=func.is_view or name.startswith(_UNDECLARED_VIEWS),
        changes_shape=torch.Tag.inplace_view in func.tags,
        tensor_places=internals.tensor_places(func),
    )


class OpTracer(modes.DispatchMode):
    """A subclass says where each op runs."""

    origins_class: type[TorchOrigins] = TorchOrigins

    def __init__(self, site_of: Callable[[Tensor], Site | None]) -> None:
        super().__init__()
        self.origins = self.origins_class(site_of)
        # For each autograd node: its number, and the ops that may be its forward op.
        self._nodes: list[tuple[int, list[ForwardOp]]] = []
        self._first_node = internals.next_node_number()  # The ops of earlier ones are not known.
        self._outer_node = internals.running_node()  # A hook may update during the backward pass.

    def running_node(self) -> Any:
        """That of a backward pass which began under this mode."""
        node = internals.running_node()
        return None if node is self._outer_node else node

    def reset(self) -> None:
        self.origins.forget()
        self._nodes, self._first_node = [], internals.next_node_number()

    def is_paused(self) -> bool:
        return False

    def here(self, op: str) -> Place:
        raise NotImplementedError

    def after(self, results: list[Tensor], origins: list[Origin], place: Place) -> None:
        """`results` are the op's new tensors, and `origins` those of its bad values."""

    def before(self, func: Any, args: Any, kwargs: Any) -> modes.Plan:
        if self.is_paused():
            return internals.kernel_of(func), args, kwargs, None
        return self.plan(func, args, kwargs)

    def plan(self, func: Any, args: Any, kwargs: Any) -> modes.Plan:
        kernel = internals.kernel_of(func)
        if internals.schema_of(func) is None:
            return kernel, args, kwargs, None
        op = describe(func)
        for at in op.tensor_places:  # A mode is given a traced graph's constants as numbers.
            if at < len(args) and isinstance(args[at], (int, float)):
                args = (*args[:at], torch.tensor(args[at]), *args[at + 1 :])
        place, forward = self._locate(op.name)
        if op.is_view or op.changes_shape:
            self._note_node(place, None)
            return kernel, args, kwargs, None
        bound = op.bind(args, kwargs)
        self.origins.before_op(bound)
        read = {name: value for name, value in bound.items() if name not in op.unread}
        old = {
            name: nested.replace(_clone, value, Tensor) if name in op.written else value
            for name, value in read.items()
        }
        check = functools.partial(self._check, op, place, forward, bound, read, old)
        return kernel, args, kwargs, check

    def _check(
        self,
        op: Op,
        place: Place,
        forward: ForwardOp | None,
        bound: dict[str, Any],
        read: dict[str, Any],
        old: dict[str, Any],
        result: Any,
        error: BaseException | None,
    ) -> Any:
        """`read` has the arguments that the op reads, and `old` their values from before it ran."""
        if error is not None:
            return None
        written = op.written_in(bound)
        for tensor in written:
            self.origins.note_write(tensor)
        new = [x for x in tensors.tensors_in(result) if not any(x is one for one in written)]
        for tensor in new:
            self.origins.forget(tensor)
            if op.name.startswith(_UNINITIALIZED) and tensor.is_floating_point():
                tensor.zero_()  # Otherwise its bytes would be blamed at random.
        found: list[Origin] = []
        outputs = [result, *(bound.get(name) for name in op.written)]
        for output in outputs[bool(written) and not new :]:
            for index, tensor in enumerate(tensors.tensors_in(output)):
                if (stats := tensors.bad_stats(tensor)) is not None:
                    at = index if op.is_multi_tensor else None
                    operands, originals = _operands(old, at), _operands(read, at)
                    found += self.origins.note(
                        tensor, stats, operands, originals, op.is_elementwise, place
                    )
        self._note_node(place, made_at(place, found, forward))
        self.after(new, found, place)
        return result

    def _locate(self, op: str) -> tuple[Place, ForwardOp | None]:
        """An op of the backward pass is put down to the forward op that it differentiates."""
        place, node = self.here(op), self.running_node()
        if node is None:
            return place, None
        function, is_derivative = internals.custom_function_of(node), _is_called_by_the_engine()
        # A checkpoint runs forward code within the backward pass, with gradients on.
        is_checkpoint = function is None or "Checkpoint" in function.__name__
        if not is_derivative and is_checkpoint and torch.is_grad_enabled():
            return place, None
        forward = None if "AccumulateGrad" in node.name() else self._forward_op_of(node)
        module = forward and forward.place.module
        if not is_derivative and _source_in_backward():  # A custom Function's code, or a hook's.
            return place._replace(module=module, phase=Phase.BACKWARD, is_explicit=True), None
        if forward is None:
            return place._replace(module=None, phase=Phase.BACKWARD), None
        name = forward.place.op if function is None else function.__name__
        name = op if "DifferentiableGraph" in node.name() else name  # TorchScript has fused ops.
        return forward.place_of_derivative(op=name, order=place.order), forward

    def _forward_op_of(self, node: Any) -> ForwardOp | None:
        """It is the first op after the node was made. Under `vmap`, a few others come first.

        Each level of `torch.func` makes a node for the op, and only the last one's number is noted.
        """
        number, name = internals.number_of(node), node.name().partition("Backward")[0].lower()
        index = bisect.bisect_left(self._nodes, number, key=lambda x: x[0])
        later = self._nodes[index : index + _MAX_OPS_OF_NODE]
        if later and later[0][0] == number:
            ops = later[0][1]
        elif not later or name.endswith(_MADE_AFTER_THEIR_OP):
            ops = self._nodes[index - 1][1] if index else []
        elif number >= self._first_node:
            stack = later[0][1][0].place.stack
            ops = [one for _, own in later for one in own if one.place.stack == stack]
        else:
            return None
        named = (one for one in ops if one.place.op.replace("_", "") == name)
        return next(named, None) or next(iter(ops), None)

    def _note_node(self, place: Place, origin: Origin | None) -> None:
        """Autograd has made the op's node just before this mode is called, if it made one.

        A derivative that is to be differentiated again has the place of its forward op.
        """
        number = internals.next_node_number() - 1
        if not self._nodes or number > self._nodes[-1][0]:
            if len(self._nodes) == _MAX_NODES:  # No step has ended for long, if there are steps.
                del self._nodes[: _MAX_NODES // 2]
                self._first_node = self._nodes[0][0]
            self._nodes.append((number, []))
        ops = self._nodes[-1][1]
        if len(ops) < _MAX_OPS_OF_NODE and (not ops or ops[0].place.stack == place.stack):
            ops.append(ForwardOp(place, origin))


def _clone(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensors.has_memory(tensor) else tensor


def _operands(arguments: dict[str, Any], index: int | None) -> list[Any]:
    """An op's tensors and numbers. With `index`, only that item of each list."""
    operands = []
    for name, value in arguments.items():
        if isinstance(value, (list, tuple)):
            items = value if index is None else value[index : index + 1]
            operands += [x for x in items if isinstance(x, (Tensor, float))]
        elif isinstance(value, Tensor) or (isinstance(value, (int, float)) and name in _NUMBERS):
            operands.append(value)
        elif name in ("value", "alpha") and isinstance(value, float) and not math.isfinite(value):
            operands.append(value)  # A finite one only fills, or scales a term.
    return operands


class GuardedTracer(OpTracer):
    """For the job's own ops. If a check fails, the op runs all the same."""

    def __init__(
        self, site_of: Callable[[Tensor], Site | None], own_guard: guard.Guard, part: str
    ) -> None:
        super().__init__(site_of)
        self.guard, self._part = own_guard, part

    def is_paused(self) -> bool:
        return guard.thread.depth > 0

    def before(self, func: Any, args: Any, kwargs: Any) -> modes.Plan:
        plan = None
        if not self.is_paused():
            plan = self.guard.run(self._part, self.plan, func, args, kwargs)
        if plan is None or (finish := plan[3]) is None:
            return plan or (internals.kernel_of(func), args, kwargs, None)

        def after(result: Any, error: BaseException | None) -> Any:
            self.guard.run(self._part, finish, result, error)
            return result

        return *plan[:3], after
