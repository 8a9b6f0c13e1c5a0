"""What the parts of one watch share."""

from __future__ import annotations

from summaryd._places import Phase
from summaryd._watching.record import Record, Sites


class Session:
    """`with session:` is for our own work on tensors, which is none of the user's ops."""

    # A buffer with more elements is a table that is checked once a step, not at each call.
    SMALL = 1 << 16

    def __init__(self, evidence_bytes: int) -> None:
        self.sites = Sites()
        self.record = Record()
        self.evidence_bytes = evidence_bytes
        self.phase = Phase.INPUT  # Of whatever runs outside the model's modules.
        self.open = True
        self.busy = 0

    def __enter__(self) -> None:
        self.busy += 1

    def __exit__(self, *exc_info: object) -> None:
        self.busy -= 1
