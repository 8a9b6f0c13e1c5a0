"""Finds the module whose backward pass makes a bad gradient, for a step that cannot be replayed.

Each node of the autograd graph belongs to the module that was running when it was made, and a
gradient is checked where it passes from one owner to another. Hooks on tensors or on modules could
not tell two users of one tensor apart, and an in-place op would defeat them.
"""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from summaryd import _native
from summaryd._backends.torch import internals, tensors
from summaryd._backends.torch.model import Model
from summaryd._backends.torch.step import TorchStep
from summaryd._process.guard import guarded
from summaryd._watch.backend import FLOWS, Finder
from summaryd._watch.checks import NAN, Check, Phase, Site, Subject
from summaryd._watch.watch import Watch

# These only rearrange, mask or hand on a gradient, so they need no check of their own.
_IDLE = frozenset(
    f"{name}Backward{overload}"
    for name in (
        *("Add", "Alias", "Clone", "Permute", "Relu", "ReshapeAlias", "Select", "Squeeze"),
        *("T", "Transpose", "UnsafeView", "Unsqueeze", "View"),
    )
    for overload in "01"
)
# What these give a parameter is a plain sum of products, which the parameter's own check covers.
_LINEAR = frozenset(["AddmmBackward0", "MmBackward0", "ConvolutionBackward0"])
# Ops with a limited domain. If where() hid their NaN, it can be computed from their saved tensor.
_PARTIAL: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    **{
        f"{name}Backward0": ("result", torch.Tensor.detach)
        for name in ("Sqrt", "Rsqrt", "Exp", "Reciprocal")
    },
    **{
        f"{name}Backward0": ("self", getattr(torch, name.lower()))
        for name in ("Log", "Log2", "Log10", "Log1P", "Acos", "Asin", "Atanh", "Acosh")
    },
}
_Gradients = Sequence[Tensor | None]


class LayerFinder(Finder):
    """It names no op of its own: the hooks that it turns on leave the cause in the checks."""

    def __init__(self, watch: Watch, model: Model) -> None:
        self._watch, self.guard, self._model = watch, watch.guard, model
        self._handles: dict[int, Any] = {}  # By the site of the gradient.
        watch.undo.callback(self._unhook_weights)

    def begin(self, step: TorchStep) -> bool:
        step.checks_flows = True
        return True

    @guarded(FLOWS)
    def hook_weights(self, on: bool) -> None:
        """A hook on each parameter sees its gradient before the ranks exchange it.

        It also sees a backward pass that the watch does not record. A sharded parameter gets none:
        FSDP calls it after the exchange, and with offload it would have to wait for each copy.
        """
        self._watch.step.sees_own_gradients = on
        if not on:
            self._unhook_weights()
            return
        for weight in self._model.weights:
            tensor, handle = weight.get(), self._handles.get(weight.gradient.number)
            if tensor is None or not (tensor.requires_grad and tensor.is_leaf):
                continue
            if internals.local_part(tensor) is tensor and not internals.has_hook(tensor, handle):
                if handle is not None:
                    handle.remove()
                hook = _guarded_hook(self._watch, _accumulated, weight.gradient)
                handle = tensor.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
                self._handles[weight.gradient.number] = handle

    def _unhook_weights(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()


def _accumulated(watch: Watch, site: Site, weight: Tensor) -> None:
    step: TorchStep = watch.step
    if (gradient := weight.grad) is not None:
        if step.phase is Phase.LOSS:
            step.phase = Phase.BACKWARD
        step.gradients.note(site.number, gradient)
        # With no tape, nothing else measures the gradient before it is clipped.
        step.check_many([gradient], [site], Phase.BACKWARD, measures=step.tape is None)


class Graph:
    """The nodes that one outermost call makes."""

    def __init__(self) -> None:
        # The nodes numbered from starts[i] up to starts[i + 1] belong to owners[i].
        self.starts: list[int] = []
        self.owners: list[Site] = []
        self.results: list[Any] = []

    def turn_to(self, owner: Site) -> None:
        self.starts.append(internals.next_node_number())
        self.owners.append(owner)

    def add_results(self, outputs: list[Tensor]) -> None:
        self.results += [output.grad_fn for output in outputs if output.requires_grad]


def hook(watch: Watch, graph: Graph, outputs: list[Tensor]) -> None:
    """Hooks the nodes of a call that has returned. `outputs` are those that the loss uses."""
    end = internals.next_node_number()
    owners: dict[Any, Site | None] = {None: None}
    unvisited = []

    def owner_of(node: Any) -> Site | None:
        if node not in owners:
            number = internals.number_of(node)
            inside = graph.starts[0] <= number < end
            owners[node] = (
                graph.owners[bisect.bisect_right(graph.starts, number) - 1] if inside else None
            )
            if inside:
                unvisited.append(node)
        return owners[node]

    def leaves(owner: Site | None, node: Any) -> bool:
        """Whether a gradient for `node` may get to another owner with no check on the way."""
        while owner_of(node) is owner and node.name() in _IDLE:
            if len(node.next_functions) > 1:
                return True
            node = node.next_functions[0][0]
        return owner_of(node) is not owner

    for node in graph.results:
        owner_of(node)
    while unvisited:
        node = unvisited.pop()
        name, owner = node.name(), owners[node]
        targets = [target for target, _ in node.next_functions]
        for target in targets:
            owner_of(target)
        if name in _IDLE or owner is None:
            continue
        edges = [
            i
            for i, to in enumerate(targets)
            if to is not None
            and not (name in _LINEAR and _ends_in_parameter(to))
            and (name in _PARTIAL or leaves(owner, to))
        ]
        if edges:
            node.register_hook(_guarded_hook(watch, _after_node, owner, name, edges))
    loss = watch.sites.get("loss", Subject.FLOW)
    for output in outputs:
        if (last := output.grad_fn) is not None and owners.get(last) is not None:
            last.register_prehook(_guarded_hook(watch, _from_loss, loss, output.output_nr))


def _ends_in_parameter(node: Any) -> bool:
    if node.name() == "TBackward0":
        node = node.next_functions[0][0]
    return isinstance(getattr(node, "variable", None), torch.nn.Parameter)


def _guarded_hook(watch: Watch, function: Callable[..., None], *first: Any) -> Callable[..., None]:
    def run(*rest: Any) -> None:
        if not torch.compiler.is_compiling() and watch.is_open and not _native.is_replaying():
            watch.guard.run(FLOWS, function, watch, *first, *rest)

    return run


def _from_loss(watch: Watch, site: Site, index: int, gradients: _Gradients) -> None:
    if (gradient := gradients[index]) is not None:
        watch.step.check(gradient, site, Phase.BACKWARD)


def _after_node(
    watch: Watch, site: Site, name: str, edges: list[int], made: _Gradients, given: _Gradients
) -> None:
    step = watch.step
    for edge in edges:
        previous = next(reversed(step.bad_checks()), None)
        gradient = made[edge]
        check = None if gradient is None else step.check(gradient, site, Phase.BACKWARD)
        if check is None:
            continue
        if check not in step.bad:
            _name_op_later(watch, check, name, given)
        elif not (previous and previous.phase is Phase.BACKWARD) and not tensors.kinds_in(given):
            check.op = _op_of(name)
            saved = internals.saved_by(internals.running_node())
            check.given_kinds = NAN if saved is None else tensors.kinds_in(saved)
            result = _forward_result(name, saved)
            if (
                result is not None
                and not _has_nan_beside(step, check)
                and (stats := tensors.bad_stats(result))
            ):
                step.add(_forward_check(watch, check, result), stats)


def _name_op_later(watch: Watch, check: Check, name: str, given: _Gradients) -> None:
    """The same for a device, where it is not known yet whether the gradient is bad."""
    step, result = watch.step, None
    if name in _PARTIAL:
        result = _forward_result(name, internals.saved_by(internals.running_node()))
    taken, remade = step.probe(given), step.probe(result)
    forward = None if result is None else _forward_check(watch, check, result)

    def name_op() -> None:
        backward = (other for other in step.bad_checks() if other.phase is Phase.BACKWARD)
        if (
            check in step.bad
            and not taken.stats.kinds
            and min(backward, key=step.order_of) is check
        ):
            check.op = _op_of(name)
            # What the node saved is gone. If it was bad, an earlier check has most likely seen so.
            has_nan = _has_nan_beside(step, check)
            check.given_kinds = NAN if has_nan else remade.stats.kinds
            if forward is not None and remade.stats.kinds and not has_nan:
                forward.op, forward.uncounted = check.op, remade.stats.size != 1
                step.add(forward, remade.stats)

    step.when_arrived.append(name_op)


def _op_of(node_name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", re.sub(r"Backward\d*$", "", node_name)).lower()


def _has_nan_beside(step: TorchStep, check: Check) -> bool:
    return any(stats.nan and other.order < check.order for other, stats in step.bad.copy().items())


def _forward_result(name: str, saved: dict[str, Any] | None) -> Tensor | None:
    if saved is None or name not in _PARTIAL:
        return None
    key, compute = _PARTIAL[name]
    return compute(saved[key].detach())


def _forward_check(watch: Watch, gradient: Check, result: Tensor) -> Check:
    """If the op's result was not finite already, the forward pass is to blame."""
    return Check(
        watch.sites.get(gradient.site.name, Subject.INNER),
        Phase.FORWARD,
        tensors.dtype_of(result),
        tensors.shape_of(result),
        gradient.position,
        (watch.step.forward_ends or [gradient.order])[-1],
        op=gradient.op,
    )
