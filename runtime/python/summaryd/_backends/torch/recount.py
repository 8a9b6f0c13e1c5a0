"""Counts the bad values of a step on a device, of which a check there tells only the kinds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from summaryd import _native
from summaryd._backends.torch import internals, tensors
from summaryd._backends.torch.layers import Call, Layers, Pass, check_again
from summaryd._backends.torch.model import Layer
from summaryd._backends.torch.step import TorchStep
from summaryd._watch.checks import Site, Subject

_OF_LAYERS = (Subject.OUTPUT, Subject.INNER)


def count_survivors(step: TorchStep) -> None:
    """Counts the tensors that are still there. A gradient is counted as it is now."""
    uncounted = step.devices.uncounted
    for check, (reference, version) in list(uncounted.items()):
        if (tensor := reference()) is None or check not in step.bad:
            continue
        is_same = check.site.subject is Subject.GRADIENT or internals.version_of(tensor) == version
        if is_same and (stats := tensors.bad_stats(tensor)):
            step.bad[check], check.uncounted = stats, False
            del uncounted[check]


class LayerRecount:
    """Checks the layers during a replay, since their first outputs are gone or were not checked."""

    def __init__(self, layers: Layers, step: TorchStep) -> None:
        self._layers, self._step = layers, step
        self._again = TorchStep(reads_at_once=True)
        self._call: Call | None = None
        self._entry_order = self._started = self._placed = 0

    def enter(
        self,
        layer: Layer,
        module: nn.Module,
        inputs: Any,
        entry_order: int,
        site_of: Callable[[Tensor], Site | None],
    ) -> None:
        if entry_order != self._entry_order:
            self._entry_order, self._started = entry_order, _native.next_order()
        for tensor in tensors.tensors_in(inputs) if self._call is None else ():
            site = site_of(tensor)
            check_again(
                self._again, tensor, site if site and site.subject is Subject.INPUT else None
            )
        self._call = Call(
            self._layers, layer, module, self._call, Pass(self._again, evaluating=False)
        )

    def leave(self, args: Any, kwargs: Any, output: Any) -> None:
        if (call := self._call) is None:
            return
        self._call = call.parent
        self._layers.check_output(self._again, call, args, kwargs, output)
        checks = self._again.bad_checks()
        for check in checks[self._placed :]:
            check.order = self._as_first_run(check.order)
            check.call_order = check.call_order and self._as_first_run(check.call_order)
        self._placed = len(checks)

    def _as_first_run(self, order: int) -> int:
        return self._entry_order + min(order - self._started, _native.ORDERS_PER_ENTRY - 1)

    def replace_layer_checks(self) -> None:
        """For a replay that met the value again."""
        step, found = self._step, self._again.bad
        step.bad = {
            check: stats
            for check, stats in step.bad.copy().items()
            if check.evaluating
            or check.site.subject not in (*_OF_LAYERS, Subject.FLOW)
            or (check.site.subject is Subject.FLOW and not check.uncounted)
        }
        for check, stats in found.items():
            if check.site.subject in _OF_LAYERS:
                for given in check.given:
                    check.given_kinds |= found[given].kinds if given in found else 0
                step.add(check, stats)
