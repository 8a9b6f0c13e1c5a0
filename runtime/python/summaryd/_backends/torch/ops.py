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

from summaryd import _native
from summaryd._backends.torch import internals, tensors
from summaryd._backends.torch.origins import TorchOrigins
from summaryd._backends.torch.session import Session
from summaryd._process import frames
from summaryd._watch.checks import Check, Phase, Site, Subject
from summaryd._watch.origins import Origin, Place, likeliest
from summaryd._watch.replays import blame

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
        "resize",
        "resize_as",
        "set",
    ]
)
# These act on each element alone, although PyTorch does not tag them so.
_ELEMENTWISE = frozenset(["_to_copy", "copy", "fill", "masked_fill", "addcdiv", "addcmul"])
# The arguments that are operands if they are numbers. Other numbers are settings, such as eps.
_NUMBERS = frozenset(["self", "other", "exponent", "scalar", "s", "fill_value"])
_MAX_NODES = 1_000_000


def source_of(frame: FrameType | None, stop: Any = None) -> tuple[str, int] | None:
    return frames.source_in(frames.lines_of(frame, stop), _NEVER_A_SOURCE)


class _Op(NamedTuple):
    name: str
    arguments: list[str]
    written: list[str]
    unread: set[str]
    is_elementwise: bool
    is_multi_tensor: bool


@functools.cache
def _describe(func: Any) -> _Op:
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
    is_multi_tensor = "_foreach_" in full_name or "_fused_" in full_name
    return _Op(
        name, [a.name for a in schema.arguments], written, unread, is_elementwise, is_multi_tensor
    )


class OpTracer(internals.DispatchMode):  # type: ignore[misc]
    """A subclass says where each op runs, and may step in before it does."""

    def __init__(self, site_of: Callable[[Tensor], Site | None]) -> None:
        super().__init__()
        internals.let_higher_order_ops_pass(type(self))
        self.origins = TorchOrigins(site_of)
        # For each autograd node: its number, and the place and any origin of its forward op.
        self._numbers: list[int] = []
        self._forward: list[tuple[Place, Origin | None]] = []

    def reset(self) -> None:
        self.origins.forget()
        self._numbers, self._forward = [], []

    def is_paused(self) -> bool:
        return False

    def here(self, op: str) -> Place:
        raise NotImplementedError

    def before(self, func: Any, written: list[Tensor], arguments: dict[str, Any]) -> None:
        pass

    def after(self, results: list[Tensor], origins: list[Origin], place: Place) -> None:
        """`results` are the op's new tensors, and `origins` those of its bad values."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_paused() or internals.schema_of(func) is None:
            return func(*args, **kwargs)
        op = _describe(func)
        place, forward_origin = self._locate(op.name)
        if func.is_view or op.name.startswith(_UNDECLARED_VIEWS):
            self._note_node(place, None)
            return func(*args, **kwargs)
        bound = {**dict(zip(op.arguments, args, strict=False)), **kwargs}
        written = tensors.tensors_in([bound.get(name) for name in op.written])
        self.before(func, written, bound)
        read = {name: value for name, value in bound.items() if name not in op.unread}
        before = {
            name: internals.map_tensors(torch.clone, value) if name in op.written else value
            for name, value in read.items()
        }
        result = func(*args, **kwargs)
        new = [x for x in tensors.tensors_in(result) if not any(x is old for old in written)]
        for tensor in new:
            self.origins.forget(tensor)
            if op.name.startswith(_UNINITIALIZED) and tensor.is_floating_point():
                tensor.zero_()  # Otherwise its bytes would be blamed at random.
        found: list[Origin] = []
        outputs = (
            []
            if op.name in ("resize", "resize_as", "set")
            else [result, *(bound.get(name) for name in op.written)]
        )
        for output in outputs[bool(written) and not new :]:
            for index, tensor in enumerate(tensors.tensors_in(output)):
                if (stats := tensors.bad_stats(tensor)) is not None:
                    at = index if op.is_multi_tensor else None
                    operands, originals = _operands(before, at), _operands(read, at)
                    found += self.origins.note(
                        tensor, stats, operands, originals, op.is_elementwise, place
                    )
        own = likeliest(origin for origin in found if origin.place is place)
        if own is not None and forward_origin is not None and not forward_origin.intended:
            # The gradient is bad because the forward value was, although that value was erased.
            vars(own).update(vars(forward_origin))
        self._note_node(place, own)
        self.after(new, found, place)
        return result

    def _locate(self, op: str) -> tuple[Place, Origin | None]:
        """An op of the backward pass is put down to the forward op that it differentiates."""
        place, node = self.here(op), internals.running_node()
        # A checkpoint runs forward code within the backward pass, with gradients on.
        if node is None or (torch.is_grad_enabled() and place.module is not None):
            return place, None
        index = bisect.bisect_right(self._numbers, internals.number_of(node)) - 1
        if index < 0 or "AccumulateGrad" in node.name():
            return place._replace(module=None, phase=Phase.BACKWARD), None
        forward, origin = self._forward[index]
        if (function := internals.custom_function_of(node)) is not None:
            forward = forward._replace(op=function.__name__)
        return forward._replace(phase=Phase.BACKWARD, order=place.order), origin

    def _note_node(self, place: Place, origin: Origin | None) -> None:
        """Autograd has made the op's node just before this mode is called, if it made one."""
        number = internals.next_node_number() - 1
        is_new = not self._numbers or number > self._numbers[-1]
        if is_new and place.phase is not Phase.BACKWARD and len(self._numbers) < _MAX_NODES:
            self._numbers.append(number)
            self._forward.append((place, origin))


def _operands(arguments: dict[str, Any], index: int | None) -> list[Any]:
    """An op's tensors and numbers. With `index`, only that item of each list."""
    operands = []
    for name, value in arguments.items():
        if isinstance(value, (list, tuple)):
            items = value if index is None else value[index : index + 1]
            operands += [x for x in items if isinstance(x, (Tensor, float))]
        elif isinstance(value, Tensor) or (isinstance(value, (int, float)) and name in _NUMBERS):
            operands.append(value)
        elif name == "value" and isinstance(value, float) and not math.isfinite(value):
            operands.append(value)  # A fill value. A finite one only scales a term.
    return operands


class LiveTracer(OpTracer):
    """For `ops=True`: checks the job's own ops as they run."""

    def __init__(
        self,
        session: Session,
        running: Callable[[], str | None],
        site_of: Callable[[Tensor], Site | None],
    ) -> None:
        super().__init__(site_of)
        self._session, self._running = session, running
        # For each check that may be bad: its tensor's origin, and its storage.
        self._found: dict[Check, tuple[Origin | None, int]] = {}
        session.on_flagged = self._note_check
        internals.import_compiler()  # The job may compile later.
        # Left to skip a frame by itself, the compiler would raise under fullgraph=True.
        session.undo.enter_context(internals.eagerly())
        self.__enter__()
        session.undo.callback(internals.remove_dispatch_mode, self)

    def reset(self) -> None:
        super().reset()
        self._found = {}

    def is_paused(self) -> bool:
        return self._session.own_work.depth > 0 or not self._session.is_open

    def here(self, op: str) -> Place:
        module, session = self._running(), self._session
        phase = Phase.FORWARD if module else session.phase
        batch = max(len(session.log.forward_ends) - (module is None), 0)
        return Place(module, phase, op, source_of(sys._getframe(1)), batch, _native.next_order())

    def _note_check(self, check: Check, tensor: Tensor) -> None:
        if check.site.subject is not Subject.INPUT and len(self._found) < _MAX_NODES:
            place = Place(None, check.phase, order=check.order)
            self._found[check] = self.origins.of(tensor, place), tensors.storage_of(tensor)

    def blame_cause(self, cause: Check, damaged: bool) -> None:
        """Blames the origin of the step's first damage, or else that of the NaN in `cause`."""
        log = self._session.log
        kinds = {Subject.LOSS, Subject.BUFFER, Subject.STATE, Subject.WEIGHT}
        kinds |= set() if self._session.is_scaled and damaged else {Subject.GRADIENT}
        damage = (
            c
            for c in self._found
            if c in log.bad
            and c.site.subject in kinds
            and (c is cause or c.site.subject is not Subject.BUFFER)
        )
        for check in [*sorted(damage, key=log.order_of), cause] if damaged else [cause]:
            origin, storage = self._found.get(check, (None, 0))
            if (
                origin is not None
                and not origin.intended
                and (origin.place.op or origin.storage != storage)
            ):
                is_state = check.site.subject in (Subject.BUFFER, Subject.STATE, Subject.WEIGHT)
                is_own = is_state and (
                    origin.storage == storage or origin.place.phase is Phase.UPDATE
                )
                blame(self._session, origin, cause, check.site if is_own else None)
                return
