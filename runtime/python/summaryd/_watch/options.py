"""The options of a watch, and their checks."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any, Literal, get_args

from summaryd._watch import defaults
from summaryd._writer import port
from summaryd._writer.writer import SummaryWriter

Mode = Literal["alert", "skip", "raise"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """`summaryd.watch` describes them."""

    writer: SummaryWriter | None = None
    scaler: Any = None
    replay: bool = defaults.REPLAY
    layers_every: int | None = defaults.LAYERS_EVERY
    ops: bool = defaults.OPS
    on_nonfinite: Mode = defaults.ON_NONFINITE
    skip_spikes: bool = defaults.SKIP_SPIKES
    log_every: int = defaults.LOG_EVERY
    evidence_mb: float = defaults.EVIDENCE_MB
    group: Any = None
    by_flags: bool = False  # `summaryd run` has placed the watch, so advice names its flags.

    def __post_init__(self) -> None:
        if self.on_nonfinite not in (modes := get_args(Mode)):
            raise ValueError(f"on_nonfinite must be one of {modes}, not {self.on_nonfinite!r}")
        if not isinstance(self.log_every, int) or self.log_every < 0:
            raise ValueError(f"log_every must be a number of steps, or 0, not {self.log_every!r}")
        every = self.layers_every
        if every is not None and (not isinstance(every, int) or not 0 < every < 2**63):
            raise ValueError(f"layers_every must be a positive number of steps, not {every!r}")
        if not isinstance(self.evidence_mb, numbers.Real) or not float(self.evidence_mb) >= 0:
            raise ValueError(f"evidence_mb must be a size, or 0, not {self.evidence_mb!r}")
        port.check_type(self.writer)

    @property
    def evidence_bytes(self) -> int:
        return int(min(self.evidence_mb * 2**20, 2**62))

    @property
    def stops_damage(self) -> bool:
        return self.on_nonfinite != "alert"

    @property
    def stops_updates(self) -> bool:
        return self.stops_damage or self.skip_spikes
