"""What summaryd costs a job that logs nothing, and how close the kernels come to memory."""

import statistics
import subprocess
import sys
import time

from verdicts import cpu_of, memory_mib, verdict

from support.sandbox import BUILD, Child

START = """
import time
started = time.perf_counter()
import summaryd
imported = time.perf_counter()
writer = summaryd.SummaryWriter("run")
print(imported - started, time.perf_counter() - imported)
"""
IDLE_SECONDS = 20


def footprint(box):
    runs = [Child(box, [sys.executable, "-c", START]).finish().stdout.split() for _ in range(15)]
    for name, column in zip(
        ("import summaryd", "opening a writer"), zip(*runs, strict=True), strict=True
    ):
        seconds = statistics.median(map(float, column))
        print(f"{name}: {seconds * 1e3:.1f} ms; goal 50 ms: {verdict(seconds <= 0.05)}")

    box.kill_helpers()
    trainer = box.trainer()
    assert trainer.do("w.add_scalar('loss', 1.0, 0) or w.flush(30)")
    (helper,) = box.helpers()
    before = cpu_of(helper)
    time.sleep(IDLE_SECONDS)
    share, memory = (cpu_of(helper) - before) / IDLE_SECONDS, memory_mib(helper)
    print(
        f"idle helper with its daemon: {share:.2%} of a core; goal 0.5%: {verdict(share < 0.005)}"
    )
    print(f"and {memory:.0f} MiB resident; goal 40 MiB: {verdict(memory < 40)}")


def codecs(box):
    sys.stdout.flush()
    subprocess.run([BUILD / "bin/codecs_bench"], check=True, cwd=box.path)


def kernels(box):
    sys.stdout.flush()
    subprocess.run([BUILD / "bin/kernels_bench"], check=True, cwd=box.path)
