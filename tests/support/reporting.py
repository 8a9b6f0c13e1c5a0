"""A watch's reporter, fed with checks that no framework made."""

import numpy as np

from summaryd import _native
from summaryd._process.guard import Guard
from summaryd._watch.backend import Backend
from summaryd._watch.checks import Phase, Sites, Subject
from summaryd._watch.options import Options
from summaryd._watch.reports import Reporter
from summaryd._watch.step import Step
from summaryd._writer.port import Port

PHASES = {Subject.INPUT: Phase.INPUT, Subject.LOSS: Phase.LOSS, Subject.WEIGHT: Phase.UPDATE}


def facts(op, operand, made):
    stats = [_native.check_array(op, np.float32([value] * 4)) for value in (made, operand)]
    return _native.Facts(op, False, "float32", stats[0], stats[1:], False, False)


class Watched:
    def __init__(self, writer, **options):
        self.writer, self.watcher = writer, _native.Watcher()
        self.sites, self.number, self.seconds = Sites(self.watcher), 0, 1e9
        guard = Guard(lambda part, why: None)
        backend = Backend(framework=options.pop("framework", ""))
        options = Options(**{"log_every": 0, "evidence_mb": 0, **options})
        self.reporter = Reporter(Port(writer), self.watcher, guard, backend, options)
        self.step = Step()
        _native.open_watch(writer)

    def check(self, name, subject, value, phase=None, **fields):
        phase = phase or PHASES.get(subject, Phase.FORWARD)
        array = np.float32([1e-3, value])
        return self.step.check_array(self.sites.get(name, subject), phase, array, **fields)

    def end_step(self, seconds=0.01, **fields):
        step, self.step = self.step, Step()
        vars(step).update(fields, last_order=_native.next_order())
        self.seconds += seconds
        self.reporter.judge(step, self.number, self.seconds)
        self.number += 1

    def end_call(self):
        """For an evaluation after the last step."""
        step, self.step = self.step, Step()
        return self.reporter.judge_apart(step, max(self.number - 1, 0))

    def close(self):
        self.watcher.finish(self.writer, self.number - 1)
        _native.close_watch(self.writer)
        self.writer.close()
