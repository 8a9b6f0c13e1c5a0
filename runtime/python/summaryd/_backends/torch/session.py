"""What the parts of one PyTorch watch share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from summaryd._backends.torch import tensors
from summaryd._backends.torch.step_log import TorchLog
from summaryd._watch.checks import Check, Phase, Site
from summaryd._watch.engine import Engine, Options


class Session(Engine):
    log: TorchLog

    def __init__(self, models: Sequence[Any], options: Options) -> None:
        super().__init__(models, options, TorchLog())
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

    def check_many(self, many: list[Tensor], sites: list[Site], phase: Phase) -> dict[int, Check]:
        """Like `check` for each, but faster. Returns the checks that may be bad, by index."""
        log, first, checks = self.log, self.log.count, {}
        for index in tensors.READER.check_many(many, log.trace, [site.number for site in sites]):
            log.count = first + index
            if check := self.check(many[index], sites[index], phase):
                checks[index] = check
        log.count = first + len(many)
        return checks


class OwnWork:
    """A context for the watch's own work on tensors, which is neither traced nor recorded."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *exc_info: object) -> None:
        self.depth -= 1
