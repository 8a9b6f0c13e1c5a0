"""What the benchmarks share."""

import re
import statistics
import time
from pathlib import Path

# For the chart: by case, how many times faster in the caller and in total CPU.
FIGURES = {}


def verdict(met):
    return "met" if met else "MISSED"


def goal(ratio, wanted):
    return "" if wanted is None else f" (goal {wanted}x: {verdict(ratio >= wanted)})"


def memory_mib(pid, field="VmRSS"):
    return (
        int(re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
    )


def cpu_of(pid):
    """Of all its threads, to the nanosecond: the id is that of clock_getcpuclockid()."""
    return time.clock_gettime((~pid << 3) | 2)


def cpu_seconds(pids):
    """Of this process and of those."""
    return time.process_time() + sum(map(cpu_of, pids))


def compare_in_turns(box, title, job, env, peers, wanted, rounds=25):
    """Runs `job` for each TOOL. It answers each line of stdin with the time of a step."""

    def turn(child):
        print(file=child.process.stdin, flush=True)
        return float(child.read_line())

    tools = ["none", "control", "summaryd", *peers]
    children = {tool: box.start(job, env | {"TOOL": tool}) for tool in tools}
    turns = [{tool: turn(children[tool]) for tool in tools} for _ in range(rounds + 1)][1:]
    print(f"{title}: a plain step takes {statistics.median(x['none'] for x in turns) * 1e3:.1f} ms")
    for tool in tools[1:]:
        added = statistics.median(x[tool] / x["none"] for x in turns) - 1
        met = f" (goal {wanted:.0%}: {verdict(added <= wanted)})" if tool == "summaryd" else ""
        print(f"  {tool:24} {added:+7.1%}{met}", flush=True)
    for child in children.values():
        child.finish()
