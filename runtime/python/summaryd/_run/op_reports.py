"""`summaryd run --ops`: reports the ops that make non-finite values, with no model or step."""

from __future__ import annotations

import os

from summaryd._run import settings
from summaryd._watch import origins, replays
from summaryd._watch.engine import Engine, Options
from summaryd._watch.step_log import StepLog
from summaryd._writer import port

_MAX_REPORTS = 20
_reported: set[tuple[str, tuple[str, int] | None]] = set()


def report(found: list[origins.Origin], place: origins.Place, step: int | None = None) -> None:
    """Takes the origins of the bad values that the op at `place` gave. Each line is told once."""
    origin = origins.likeliest(x for x in found if x.place is place and x.facts and not x.intended)
    key = place.op, place.source
    if origin is None or key in _reported or len(_reported) >= _MAX_REPORTS:
        return
    _reported.add(key)
    if place.source is not None:
        origin.place = place._replace(
            module=f"{os.path.basename(place.source[0])}:{place.source[1]}"
        )
    writer = settings.writer()
    with Engine([], Options(writer), StepLog()) as watch:
        watch.next_step = port.Port(writer).current_step() if step is None else step
        watch.open()
        replays.blame(watch, origin, None).fatal = True
