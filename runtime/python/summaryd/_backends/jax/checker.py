"""Turns the sums of a step's outputs into checks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from summaryd import _native
from summaryd._backends.jax import inputs, sums
from summaryd._backends.jax.calls import Call
from summaryd._backends.jax.plans import Planner
from summaryd._watch import backend
from summaryd._watch.checks import Check, Phase, Site, Subject
from summaryd._watch.evidence import Batch
from summaryd._watch.step import Step
from summaryd._watch.watch import Watch


class Checker(backend.Checker):
    def __init__(self, watch: Watch) -> None:
        self._sites, self._planner = watch.sites, Planner(watch)

    def check_state(self, call: Call) -> None:
        plan = call.plan = self._planner.plan_for(call)
        for index, (check, stats) in call.bad_at_start.items():
            if index in plan.state:
                check.site, check.at_start = plan.state[index], True
                call.add(check, stats)
        bad = plan.sums.add(call, call.sums, [call.new[i] for i in plan.floats])
        call.bad_outputs = [plan.floats[i] for i in bad]
        self._planner.note_outputs(call)
        call.sizes = [(math.nan if plan.loss is None else float(call.sums[plan.loss]), math.nan)]
        call.learning_rates = [float(call.sums[n]) for n in plan.rates]

        arrays = ((plan.input_names[i], call.old[i]) for i in plan.batch)
        batch = {name: x for name, x in arrays if not sums.is_deleted(x)}
        call.evidence.batches = [Batch(batch, {})] if batch else []
        if bad:
            entries = [
                (self._sites.get(name, Subject.INPUT), Phase.INPUT, x) for name, x in batch.items()
            ]
            for check in sums.add_bad(call, entries, call.first_order):
                check.is_data, check.sample = inputs.describe(call, check.site.name)
            weights = (i for i in plan.weights if i not in call.bad_at_start)
            entries = [(plan.weights[i], Phase.INPUT, call.old[i]) for i in weights]
            sums.add_bad(call, (x for x in entries if not sums.is_deleted(x[2])), call.first_order)

    def count_histograms(self, call: Call) -> None:
        for index, site in call.plan.sites.items():
            array = call.new[index]
            is_readable = array.size and array.dtype.kind != "c" and sums.is_local(array)
            if is_readable and site.subject in (Subject.WEIGHT, Subject.GRADIENT):
                counted = _native.count(site.name, np.asarray(array))
                call.histograms[site.subject.name.lower()][site.name] = counted


def bad_among(leaves: list[Any], order: int) -> dict[int, tuple[Check, _native.Stats]]:
    """By index. Their sites are filled in once the step has shown which of them are state."""
    found = Step()
    alive = ((i, x) for i, x in enumerate(leaves) if not sums.is_deleted(x))
    sums.add_bad(found, ((Site("", Subject.INPUT, i), Phase.UPDATE, x) for i, x in alive), order)
    return {check.site.number: (check, stats) for check, stats in found.bad.items()}
