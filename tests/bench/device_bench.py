"""What a watch adds to a step of GPT-2's structure, counted on the simulated GPU."""

import os
import statistics

from verdicts import verdict

import summaryd
from support.device import SimulatedGpu
from support.device_costs import added_by_step

STEPS = 1000


def device(box):
    os.environ["SUMMARYD_SPOOL"] = str(box.spool)
    for replay, steps in ((True, STEPS), (False, 110)):
        with SimulatedGpu().installed() as gpu, summaryd.SummaryWriter(box.path / "run"):
            costs = added_by_step(gpu, steps, replay=replay)
        usual, mean = costs[-1], statistics.mean(cost.ops for cost in costs)
        print(f"With replay={replay}:")
        if replay:
            print(f"  a usual step adds {usual.ops} ops (goal 30: {verdict(usual.ops <= 30)})")
            print(f"  the first {steps} add {mean:.0f} each (goal 100: {verdict(mean <= 100)})")
            print(
                f"  the last 100 add {statistics.mean(cost.ops for cost in costs[-100:]):.0f} each"
            )
        waits = max(cost.waits for cost in costs[1:])
        print(f"  waits in a step: {waits} (goal {replay:d}: {verdict(waits <= replay)})")
        print(f"  bytes copied there: {usual.bytes_copied}; to the host: {usual.bytes_to_host}")
    assert box.alerts(".", "--severity", "warning") == []
