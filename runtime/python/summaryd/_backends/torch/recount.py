"""Counts the bad values of a step on a device, of which a check there tells only the kinds."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import nn

from summaryd import _native
from summaryd._backends.torch import internals, tensors
from summaryd._backends.torch.forward import Forward
from summaryd._backends.torch.session import Session
from summaryd._backends.torch.step_log import TorchLog
from summaryd._backends.torch.tape import ORDERS_PER_ENTRY
from summaryd._watch.checks import Subject

_OF_LAYERS = (Subject.OUTPUT, Subject.INNER)


def count_survivors(log: TorchLog) -> None:
    """Counts the tensors that are still there. A gradient is counted as it is now."""
    uncounted = log.devices.uncounted
    for check, (reference, version) in list(uncounted.items()):
        if (tensor := reference()) is None or check not in log.bad:
            continue
        is_same = check.site.subject is Subject.GRADIENT or internals.version_of(tensor) == version
        if is_same and (stats := tensors.bad_stats(tensor)):
            log.bad[check], check.uncounted = stats, False
            del uncounted[check]


class LayerRecount:
    """Checks the layers during a replay, since their first outputs are gone or were not checked."""

    def __init__(self, session: Session, forward: Forward) -> None:
        self._session, self._forward = session, forward
        self._log = TorchLog(waits=True)
        self._log.input_sites = session.log.input_sites
        self._entry_order = self._started = 0

    def enter(self, module: nn.Module, args: Any, frame: FrameType, entry_order: int) -> None:
        if entry_order != self._entry_order:
            self._entry_order, self._started = entry_order, _native.next_order()
        with self._in_place_of_the_steps_log():
            self._forward.recheck_enter(module, args, frame)

    def leave(self, module: nn.Module, args: Any, frame: FrameType, output: Any) -> None:
        with self._in_place_of_the_steps_log():
            self._forward.recheck_leave(module, args, frame, output)

    @contextlib.contextmanager
    def _in_place_of_the_steps_log(self) -> Iterator[None]:
        own, self._session.log, known = self._session.log, self._log, len(self._log.bad)
        try:
            yield
        finally:
            self._session.log = own
        for check in list(self._log.bad)[known:]:
            check.order = self._as_first_run(check.order)
            check.call_order = check.call_order and self._as_first_run(check.call_order)

    def _as_first_run(self, order: int) -> int:
        return self._entry_order + min(order - self._started, ORDERS_PER_ENTRY - 1)

    def replace_layer_checks(self) -> None:
        """For a replay that met the value again."""
        log, found = self._session.log, self._log.bad
        log.bad = {
            check: stats
            for check, stats in log.bad.items()
            if check.evaluating
            or check.site.subject not in (*_OF_LAYERS, Subject.FLOW)
            or (check.site.subject is Subject.FLOW and not check.uncounted)
        }
        for check, stats in found.items():
            if check.site.subject in _OF_LAYERS:
                for given in check.given:
                    check.given_kinds |= found[given].kinds if given in found else 0
                log.add(check, stats)
