"""What the benchmarks share."""

import re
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
