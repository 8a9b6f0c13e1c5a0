"""Finds the module whose backward pass makes a bad gradient, for a step that cannot be replayed.

Each node of the autograd graph belongs to the module that was running when it was made, and a
gradient is checked where it passes from one owner to another. Hooks on tensors or on modules could
not tell two users of one tensor apart, and an in-place op would defeat them.
"""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from summaryd._backends.torch import internals, tensors
from summaryd._backends.torch.session import Session
from summaryd._watch.checks import NAN, Check, Phase, Site, Subject
from summaryd._watch.step_log import StepLog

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


def hook(session: Session, graph: Graph, outputs: list[Tensor]) -> None:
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
            node.register_hook(functools.partial(_after_node, session, owner, name, edges))
    loss = session.sites.get("loss", Subject.FLOW)
    for output in outputs:
        if (last := output.grad_fn) is not None and owners.get(last) is not None:
            last.register_prehook(functools.partial(_from_loss, session, loss, output.output_nr))


def _ends_in_parameter(node: Any) -> bool:
    if node.name() == "TBackward0":
        node = node.next_functions[0][0]
    return isinstance(getattr(node, "variable", None), torch.nn.Parameter)


def _from_loss(session: Session, site: Site, index: int, gradients: _Gradients) -> None:
    gradient = gradients[index]
    if session.is_open and gradient is not None and not torch.compiler.is_compiling():
        session.check(gradient, site, Phase.BACKWARD)


def _after_node(
    session: Session, site: Site, name: str, edges: list[int], made: _Gradients, given: _Gradients
) -> None:
    if torch.compiler.is_compiling() or not session.is_open:
        return
    log = session.log
    for edge in edges:
        previous = next(reversed(log.bad), None)
        gradient = made[edge]
        check = None if gradient is None else session.check(gradient, site, Phase.BACKWARD)
        if check is None:
            continue
        if check not in log.bad:
            _name_op_later(session, check, name, given)
        elif not (previous and previous.phase is Phase.BACKWARD) and not tensors.kinds_in(given):
            check.op = _op_of(name)
            saved = internals.saved_by(internals.running_node())
            check.given_kinds = NAN if saved is None else tensors.kinds_in(saved)
            result = _forward_result(name, saved)
            if (
                result is not None
                and not _has_nan_beside(log, check)
                and (stats := tensors.bad_stats(result))
            ):
                log.add(_forward_check(session, check, result), stats)


def _name_op_later(session: Session, check: Check, name: str, given: _Gradients) -> None:
    """The same for a device, where it is not known yet whether the gradient is bad."""
    log, result = session.log, None
    if name in _PARTIAL:
        result = _forward_result(name, internals.saved_by(internals.running_node()))
    taken, remade = log.probe(given), log.probe(result)
    forward = None if result is None else _forward_check(session, check, result)

    def name_op() -> None:
        backward = (other for other in log.bad if other.phase is Phase.BACKWARD)
        if check in log.bad and not taken.stats.kinds and min(backward, key=log.order_of) is check:
            check.op = _op_of(name)
            # What the node saved is gone. If it was bad, an earlier check has most likely seen so.
            has_nan = _has_nan_beside(log, check)
            check.given_kinds = NAN if has_nan else remade.stats.kinds
            if forward is not None and remade.stats.kinds and not has_nan:
                forward.op, forward.uncounted = check.op, remade.stats.size != 1
                log.add(forward, remade.stats)

    log.when_arrived.append(name_op)


def _op_of(node_name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", re.sub(r"Backward\d*$", "", node_name)).lower()


def _has_nan_beside(log: StepLog, check: Check) -> bool:
    return any(stats.nan and other.order < check.order for other, stats in log.bad.items())


def _forward_result(name: str, saved: dict[str, Any] | None) -> Tensor | None:
    if saved is None or name not in _PARTIAL:
        return None
    key, compute = _PARTIAL[name]
    return compute(saved[key].detach())


def _forward_check(session: Session, gradient: Check, result: Tensor) -> Check:
    """If the op's result was not finite already, the forward pass is to blame."""
    return Check(
        session.sites.get(gradient.site.name, Subject.INNER),
        Phase.FORWARD,
        tensors.dtype_of(result),
        tensors.shape_of(result),
        gradient.position,
        (session.log.forward_ends or [gradient.order])[-1],
        op=gradient.op,
    )
