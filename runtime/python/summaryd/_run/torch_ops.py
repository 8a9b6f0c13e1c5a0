"""`summaryd run --ops` for PyTorch."""

from __future__ import annotations

import collections
import re
import sys
import threading
from typing import Any

from torch import Tensor
from torch.optim import optimizer as torch_optimizer

from summaryd import _native
from summaryd._backends.torch import internals, ops, tensors
from summaryd._process import patches
from summaryd._run import op_reports, settings
from summaryd._watch.checks import Phase
from summaryd._watch.origins import Origin, Place
from summaryd._writer import port

_OPS = "the ops of PyTorch are no longer checked"
_guard = port.guard_for()
_updates: collections.Counter[int] = collections.Counter()  # By the id of the optimizer.
# After its first result, such an op returns logarithms for its backward pass, which may be -Inf.
_HAS_WORKSPACE = re.compile("ctc_loss|scaled_dot_product")


class _Tracer(ops.GuardedTracer):
    def __init__(self) -> None:
        super().__init__(lambda tensor: None, _guard, _OPS)

    def is_paused(self) -> bool:
        return super().is_paused() or _native.is_replaying()

    def here(self, op: str) -> Place:
        source = ops.source_of(sys._getframe(1))
        return Place(None, Phase.FORWARD, op, source, None, _native.next_order())

    def after(self, results: list[Tensor], origins: list[Origin], place: Place) -> None:
        settings.note_found()
        if not origins or (
            _HAS_WORKSPACE.search(place.op or "") and not tensors.kinds_in(results[:1])
        ):
            return
        step = min(_updates.values(), default=None)
        node = internals.running_node()
        if node is None or place.phase is not Phase.BACKWARD or not node.next_functions:
            op_reports.report(origins, place, step)
            return

        # A derivative such as that of norm() divides by 0, and then overwrites those places.
        def report_if_it_lasts(gradients: Any) -> None:
            is_unreadable = any(map(internals.is_transformed, tensors.tensors_in(gradients)))
            if is_unreadable or tensors.kinds_in(gradients):
                op_reports.report(origins, place, step)

        node.register_hook(lambda made, _: _guard.run(_OPS, report_if_it_lasts, made))


def install() -> None:
    internals.import_compiler()
    internals.eagerly.__enter__()
    torch_optimizer.register_optimizer_step_post_hook(lambda one, *_: _guard.run(_OPS, _count, one))

    # Each thread has its own stack of modes.
    def start(original: Any, thread: Any) -> None:
        def run(original_run: Any) -> None:
            patch.undo()
            with _Tracer():
                original_run()

        patch = patches.wrap(thread, "run", run)
        original(thread)

    patches.wrap(threading.Thread, "start", start)
    _Tracer().__enter__()


def _count(optimizer: Any) -> None:
    _updates[id(optimizer)] += 1
