"""What every replay shares, and how one of a whole step is put into the step's log."""

from __future__ import annotations

import linecache
import time
from collections.abc import Callable

from summaryd._watch import tap
from summaryd._watch.backend import NotSeen
from summaryd._watch.checks import OUTSIDE_NAMES, Check, Phase, Replay, Site, Subject
from summaryd._watch.engine import Engine
from summaryd._watch.origins import Origin

REPLAY_IS_OFF = "without replay=False, the watch names the op and your line of code."
_STAYED_FINITE = (
    "the step stayed finite when it ran again. So compiled and eager code differ, or a kernel is "
    "not deterministic, or the hardware is at fault."
)
_LONGEST_SECONDS = 60
STATE = (Subject.BUFFER, Subject.STATE, Subject.WEIGHT)
# Takes what the checks blame, and whether the step did damage.
Find = Callable[[Check, bool], Origin | None]


Unavailable = NotSeen


class Deadline:
    def __init__(self) -> None:
        self._end = time.monotonic() + _LONGEST_SECONDS

    def check(self) -> None:
        if time.monotonic() > self._end:
            raise Unavailable(f"the replay took more than {_LONGEST_SECONDS} s")


def reason_of(error: BaseException) -> str:
    is_own = isinstance(error, Unavailable)
    reason = str(error) if is_own else f"the replay raised {type(error).__name__}: {error}"
    return reason[:400].rstrip(".")


def examine(watch: Engine, find: Find, is_live: bool = False) -> bool:
    """Blames the origin of a new cause in `watch.log`. Returns whether the step did damage.

    With `is_live`, the ops were followed as they ran, so `find` is cheap and may take any cause.
    """
    log = watch.log
    if not log.bad:
        return False
    preview, cause = watch.preview()
    is_contained = not (preview.damaged or preview.skipped)
    if cause is None or not (preview.has_new_cause or (is_live and is_contained)):
        return preview.damaged
    if not (watch.options.replay or is_live):
        log.note = REPLAY_IS_OFF
        return preview.damaged
    try:
        with tap.muted():
            origin = find(cause, preview.damaged)
    except (Exception, Unavailable) as error:  # It must never reach the job.
        log.replay, log.note = Replay.UNAVAILABLE, f"{reason_of(error)}."
        return preview.damaged
    if not is_live:
        log.replay = Replay.REPRODUCED if origin else Replay.NOT_REPRODUCED
        log.note = "" if origin else _STAYED_FINITE
    # Of given data that has no name, the checks know more.
    if origin and (origin.place.op or origin.site):
        subjects = {check.site.subject for check in log.bad}
        is_own = cause.site.subject in STATE and (
            origin.place.phase is Phase.UPDATE
            or subjects.isdisjoint({Subject.LOSS, Subject.WEIGHT})
        )
        check = blame(watch, origin, cause, cause.site if is_own and origin.place.op else None)
        check.order = log.first_order  # It comes before any tap that saw the value.
    return preview.damaged


def blame(session: Engine, origin: Origin, cause: Check | None, site: Site | None = None) -> Check:
    """Adds a check that names the origin as the step's cause.

    `cause` is what the other checks blamed. `site` is the state that the origin's op wrote, if any.
    """
    place = origin.place
    subject = Subject.FLOW if place.phase is Phase.BACKWARD else Subject.INNER
    site, phase = site or origin.site, place.phase
    if not place.op and site is not None:
        phases = {Subject.INPUT: Phase.INPUT, Subject.BUFFER: Phase.FORWARD}
        phase = phases.get(site.subject, Phase.UPDATE)
    elif not place.op and place.module is None:
        site, phase = session.sites.get("target", Subject.INPUT), Phase.INPUT
    elif phase is Phase.INPUT:
        subject = Subject.INPUT
    name = place.module or OUTSIDE_NAMES[Phase.LOSS if phase is Phase.BACKWARD else phase]
    check = Check(
        site or session.sites.get(name, subject),
        phase,
        origin.dtype,
        origin.shape,
        cause.position if cause else 0,
        blamed=True,
    )
    check.order = min(place.order, cause.order) if cause else place.order
    check.op, check.facts, check.batch = place.op, origin.facts, place.batch
    check.op_inputs = origin.inputs
    if place.source is not None:
        check.source = f"{place.source[0][-500:]}:{place.source[1]}"
        check.code = linecache.getline(*place.source).strip()
    session.log.add(check, origin.stats)
    return check
