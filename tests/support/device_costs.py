"""Counts what a watch adds to each step of GPT-2's structure, on the simulated GPU."""

from typing import NamedTuple

import summaryd
from support.gpt2 import Job


class Cost(NamedTuple):
    ops: float
    waits: float
    bytes_copied: float
    bytes_to_host: float


def added_by_step(gpu, steps, **options):
    job = Job(gpu.device)

    def totals():
        return gpu.launches.total(), gpu.waits, gpu.bytes_copied, gpu.bytes_to_host

    def cost_of(step):
        before = totals()
        step()
        return [now - then for now, then in zip(totals(), before, strict=True)]

    job.step()
    plain = cost_of(job.step)
    with summaryd.watch(job.model, job.optimizer, **options) as watch:
        costs = [cost_of(lambda: watch.step(job.step())) for _ in range(steps)]
    return [Cost(*(a - b for a, b in zip(cost, plain, strict=True))) for cost in costs]
