"""Finds the module whose backward pass makes a bad gradient.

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

from summaryd._places import NAN, Phase, Subject
from summaryd._watching import tensors
from summaryd._watching.record import Mark, Site
from summaryd._watching.session import Session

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
# Ops with a limited domain. If where() hid their NaN, their saved tensor still tells of it.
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
        # Sequence numbers, from each of which the nodes have one owner.
        self.starts: list[int] = []
        self.owners: list[Site] = []
        self.results: list[Any] = []

    def turn_to(self, owner: Site) -> None:
        self.starts.append(torch._C._autograd._get_sequence_nr())
        self.owners.append(owner)

    def add_results(self, outputs: list[Tensor]) -> None:
        self.results += [output.grad_fn for output in outputs if output.requires_grad]


def hook(session: Session, graph: Graph, outputs: list[Tensor]) -> None:
    """Hooks the nodes of a call that has returned. `outputs` are those that the loss uses."""
    end = torch._C._autograd._get_sequence_nr()
    owners: dict[Any, Site | None] = {None: None}
    unvisited = []

    def owner_of(node: Any) -> Site | None:
        if node not in owners:
            number = node._sequence_nr()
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
    if session.open and gradient is not None and not torch.compiler.is_compiling():
        session.record.add(gradient, site, Phase.BACKWARD)


def _after_node(
    session: Session, site: Site, name: str, edges: list[int], made: _Gradients, given: _Gradients
) -> None:
    if torch.compiler.is_compiling() or not session.open:
        return
    record = session.record
    for edge in edges:
        gradient = made[edge]
        mark = None if gradient is None else record.add(gradient, site, Phase.BACKWARD)
        is_first = (
            mark is not None
            and not mark.pending
            and not any(m.phase is Phase.BACKWARD for m in record.marks[-2:-1])
        )
        if mark is not None and is_first and not tensors.kinds_in(given):
            mark.op = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", re.sub(r"Backward\d*$", "", name)).lower()
            mark.given_kinds = tensors.kinds_saved_by(torch._C._current_autograd_node())
            if name in _PARTIAL:
                _look_back(session, site, name, mark.op)


def _look_back(session: Session, flow: Site, name: str, op: str) -> None:
    """Blames the forward pass if this node's result was not finite already."""
    record, node = session.record, torch._C._current_autograd_node()
    saved, redo = _PARTIAL[name]
    # A checkpoint hands out each saved tensor once.
    if (
        any(mark.kinds & NAN for mark in record.marks[:-1])
        or getattr(node, f"_raw_saved_{saved}").unpack_hook
    ):
        return
    result = redo(getattr(node, f"_saved_{saved}").detach())
    if stats := tensors.stats_now(result):
        mark = Mark(session.sites.get(flow.name, Subject.INNER), Phase.FORWARD, result, stats)
        index, mark.time = record.forward_ends[-1]
        mark.op = op
        record.marks.insert(index, mark)
