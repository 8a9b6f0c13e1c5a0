"""The daemon's memory and pace, and the time that it takes to restart."""

import shutil
import statistics
import time

from verdicts import cpu_of, memory_mib, verdict

from support import events
from support.waiting import wait_for

JOBS = 10
STREAMS = 1000
SCALARS = 20_000_000


def streams(box):
    """Each stream has a run of its own, and meets the daemon with a backlog: the worst case."""
    box.use_daemon()
    each, backlog = STREAMS // JOBS, 10_000
    jobs = [box.trainer(f"'job{job}/0'") for job in range(JOBS)]
    for number, job in enumerate(jobs):
        job.do(f"""
            writers = [w] + [summaryd.SummaryWriter(f"job{number}/{{i}}") for i in range(1, {each})]
            for writer in writers:
                for step in range({backlog}):
                    writer.add_scalar("loss", 1.0, step)
        """)
    daemon = box.serve()
    started = time.perf_counter()
    for job in jobs:
        wait_for(lambda job=job: job.do("all([writer.flush(60) for writer in writers])"), 300)
    seconds = time.perf_counter() - started
    runs = box.status()["daemon"]["runs"]
    assert sum(run["open_streams"] for run in runs) == STREAMS
    assert sum(run["written"] for run in runs) == STREAMS * backlog
    peak = memory_mib(daemon.process.pid, "VmHWM")
    print(f"{STREAMS} open streams delivered {STREAMS * backlog:,} scalars in {seconds:.1f} s")
    print(f"daemon's peak memory: {peak:.0f} MiB; goal 512 MiB: {verdict(peak <= 512)}")


def scalars(box):
    daemon = box.serve()
    trainer = box.trainer()
    trainer.do("tags = [f'layer{i}/loss' for i in range(200)]")
    steps = SCALARS // 200 // 20
    memory = []
    started = time.perf_counter()
    for part in range(20):
        trainer.do(f"""
            for step in range({part * steps}, {(part + 1) * steps}):
                for tag in tags:
                    w.add_scalar(tag, 1.5, step)
        """)
        assert trainer.do("w.flush(120)")
        memory.append(memory_mib(daemon.process.pid))
    seconds = time.perf_counter() - started
    assert box.status()["daemon"]["runs"][0]["written"] == SCALARS
    size = sum(path.stat().st_size for path in events.event_files(box.logdir / "run"))
    print(f"{SCALARS:,} scalars in {seconds:.1f} s, {size / SCALARS:.0f} bytes each on disk")
    rate = SCALARS / cpu_of(daemon.process.pid)
    print(f"{rate / 1e6:.1f} million a second of the daemon's CPU; goal 2: {verdict(rate >= 2e6)}")
    flat = memory[-1] <= 1.1 * memory[4]
    print("daemon's memory after 1, 5, 10, 15 and 20 million:", end=" ")
    print(
        ", ".join(f"{memory[i]:.0f}" for i in (0, 4, 9, 14, 19)), f"MiB; goal flat: {verdict(flat)}"
    )

    daemon.kill()
    started = time.perf_counter()
    box.serve()
    listening = time.perf_counter() - started
    trainer.do(f"w.add_scalar('loss', 1.5, {20 * steps})")
    wait_for(lambda: trainer.do("w.flush(60)"))
    resumed = time.perf_counter() - started
    print(
        f"restart after SIGKILL on {size / 2**30:.1f} GiB: listening in {listening:.2f} s, "
        f"the job's next scalar stored in {resumed:.2f} s; goal 1 s: {verdict(resumed < 1)}"
    )


RATE = """
import random, time
w, tags = summaryd.SummaryWriter("run"), [f"layer{i}/loss" for i in range(200)]
w.flush()
started = time.perf_counter()
for step in range(50_000):
    value = 1 + random.random()
    for tag in tags:
        w.add_scalar(tag, value, step)
assert w.flush(120)
print(50_000 * 200 / (time.perf_counter() - started))
"""
RULES = {
    "no rule": [],
    "a bound rule": [{"on": "bound", "max": 9}],
    "a spike rule": [{"on": "spike"}],
}


def rate(box):
    """From the call to the file, with every tag under the rule."""
    rates = {name: [] for name in RULES}
    for _ in range(3):
        for name, rules in RULES.items():
            box.configure(rules=rules)
            rates[name].append(float(box.run(RATE).stdout))
            assert box.alerts() == []
            shutil.rmtree(box.path / "run")
    plain = statistics.median(rates["no rule"])
    for name, values in rates.items():
        median, wanted = statistics.median(values), 4e6 if name == "no rule" else 0.75 * plain
        print(
            f"{name}: {median / 1e6:.1f} million a second; "
            f"goal {wanted / 1e6:.1f}: {verdict(median >= wanted)}"
        )
