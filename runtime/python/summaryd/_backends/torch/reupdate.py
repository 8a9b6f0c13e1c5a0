"""Runs an optimizer's update of one weight again, to find the op that spoiled that weight."""

from __future__ import annotations

import collections
import sys
from typing import Any

import torch
from torch import Tensor

from summaryd import _native
from summaryd._backends.torch import internals, ops, stopping, tensors
from summaryd._backends.torch.isolation import Copier, Isolated, cleaned
from summaryd._backends.torch.model import Model
from summaryd._backends.torch.step import UpdateRun
from summaryd._process import frames
from summaryd._watch import nested
from summaryd._watch.checks import Phase, Sites, Subject
from summaryd._watch.origins import Origin, Place, likeliest


class _Tracer(Isolated):
    def __init__(self, model: Model, outer: tuple[frames.Frame, ...]) -> None:
        super().__init__(model.site_of, Copier())
        self._outer, self.is_tracing = outer, False
        self.place = Place(None, Phase.UPDATE, order=_native.next_order())

    def is_paused(self) -> bool:
        return not self.is_tracing

    def here(self, op: str) -> Place:
        source, stack = ops.locate(sys._getframe(1), _Tracer.run.__code__, self._outer)
        return self.place._replace(op=op, source=source, stack=stack)

    def run(self, step: Any, optimizer: Any) -> None:
        try:
            self.is_tracing = True
            step(optimizer)
        finally:
            self.is_tracing = False


def origin_in_update(
    sites: Sites, model: Model, update: UpdateRun, weight: Tensor
) -> Origin | None:
    """The old values are gone, so the update runs on copies in which each bad value is replaced.

    An op that divides by 0 or overflows does so with these too. It is blamed only if it spoils the
    weight in the very places in which the real update did.
    """
    optimizer, gradient = update.optimizer(), update.gradients.get(id(weight), weight.grad)
    if optimizer is None or gradient is None or update.has_closure:
        return None
    groups = [g for g in optimizer.param_groups if any(x is weight for x in g["params"])]
    if not groups:
        return None
    tracer = _Tracer(model, update.frames)
    rate = groups[0].get("lr")
    if isinstance(rate, (float, Tensor)) and (stats := _native.stats("lr", float(rate))).kinds:
        source, stack = ops.locate(None, None, update.frames)
        place = tracer.place._replace(source=source, stack=stack)
        return Origin(place, stats, "float64", (), 0, site=sites.get("lr", Subject.INPUT))
    copy = internals.unhooked_copy(optimizer)
    stand_in = internals.like(weight, cleaned(weight), weight.requires_grad)
    stand_in.grad = cleaned(gradient, 0) if not gradient.is_sparse else gradient.clone()
    state = nested.replace(lambda x: cleaned(x, 0), dict(optimizer.state.get(weight, {})), Tensor)
    copy.param_groups, copy.state = [], collections.defaultdict(dict)
    group = groups[0] | {"params": []}
    if not stopping.is_plain(optimizer):  # It may keep anything, anywhere.
        copy, group, state = tracer.copier.copy((copy, group, state))
    group["params"] = [stand_in]
    copy.param_groups, copy.state[stand_in] = [group], state
    with tracer.running(model.devices), torch.no_grad():
        tracer.run(internals.cell_of_step(optimizer).cell_contents, copy)
        left = list(map(tracer.current, tensors.tensors_in([copy.state[stand_in], stand_in])))
        origin = likeliest(tracer.origins.of(x, tracer.place) for x in left)
        is_alike = torch.equal(left[-1].isfinite(), weight.isfinite())
    return origin if origin is not None and origin.place.op and is_alike else None
