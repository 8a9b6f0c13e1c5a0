"""What the parts of one PyTorch watch share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from summaryd._backends.torch import device
from summaryd._backends.torch.sizes import Sizes
from summaryd._backends.torch.step_log import TorchLog
from summaryd._watch.checks import Check, Phase, Site
from summaryd._watch.engine import Engine, Options


class Session(Engine):
    log: TorchLog

    def __init__(self, models: Sequence[Any], options: Options) -> None:
        super().__init__(models, options, TorchLog(options.ops))
        self.sizes = Sizes(self.log)
        self.devices: list[torch.device] = []  # Those that hold weights, apart from the CPU.
        self.has_graphs = False  # A graph's replay changes tensors, and not their versions.
        self.phase = Phase.INPUT  # Of the code that runs outside the model's modules.
        # Whether the last step could have been replayed. If not, more is checked as it runs.
        self.can_replay = False
        self.own_work = OwnWork()
        # With ops=True, it is told of each tensor that may be bad.
        self.on_flagged: Callable[[Check, Tensor], None] | None = None

    def check(
        self, tensor: Tensor, site: Site, phase: Phase, evaluating: bool = False
    ) -> Check | None:
        check = self.log.check(tensor, site, phase, evaluating)
        if check is not None and self.on_flagged is not None:
            self.on_flagged(check, tensor)
        return check

    def check_many(
        self, many: list[Tensor], sites: list[Site], phase: Phase, measures: bool = False
    ) -> list[tuple[int, Check]]:
        checks = self.log.check_many(many, sites, phase, measures)
        if self.on_flagged is not None:
            for index, check in checks:
                self.on_flagged(check, many[index])
        return checks

    def in_capture(self) -> bool:
        """Whether the job is recording a CUDA graph, so that nothing runs."""
        is_capturing = bool(self.devices) and device.in_capture(self.devices[0])
        self.has_graphs |= is_capturing
        return is_capturing


class OwnWork:
    """A context for the watch's own work on tensors, which is neither traced nor recorded."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *exc_info: object) -> None:
        self.depth -= 1
