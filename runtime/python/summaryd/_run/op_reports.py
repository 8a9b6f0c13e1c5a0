"""`summaryd run --ops`: reports the ops that make non-finite values, with no model or step."""

from __future__ import annotations

import contextlib
import os

from summaryd._run import settings
from summaryd._watch import examine, origins
from summaryd._watch.backend import Backend
from summaryd._watch.options import Options
from summaryd._watch.watch import Watch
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
    step = port.Port(writer).current_step() if step is None else step
    with contextlib.closing(Watch([], Options(writer=writer), lambda _: Backend())) as watch:
        watch.numbers.next, watch.step.is_examined = step, True
        examine.blame(watch.step, watch.sites, origin, None)
