"""The cost of a call, against PyTorch's writer and tensorboardX."""

import contextlib
import os
import signal
import statistics
import time

import numpy as np
import tensorboardX
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from torch.utils.tensorboard import SummaryWriter as TorchWriter
from verdicts import FIGURES, cpu_seconds, goal, memory_mib, verdict

import summaryd
from support import events
from support.waiting import wait_for

ROUNDS = 9


def tags_of(count):
    return [f"layer{i}/loss" for i in range(count)]


def log_scalars(value, tags=200, steps=50):
    names = tags_of(tags)

    def log(writer):
        for step in range(steps):
            for tag in names:
                writer.add_scalar(tag, value, step)
        return steps * tags

    return log


def log_dicts(writer):
    values = dict.fromkeys(tags_of(200), 1.5)
    for step in range(50):
        writer.add_scalar_dict(values, step)
    return 50 * 200


def log_arrays(method, array, count=5, **options):
    def log(writer):
        for step in range(count):
            getattr(writer, method)(method, array, step, **options)
        return count

    return log


def photo():
    picture = Image.fromarray(load_sample_image("china.jpg")).resize((768, 512), Image.LANCZOS)
    return np.ascontiguousarray(np.asarray(picture)[:, :512])


class Contest:
    """Writers that take turns. A peer is tried with its default queue, and an endless one."""

    def __init__(self, box):
        os.environ["SUMMARYD_SPOOL"] = str(box.spool)
        os.environ.pop("SUMMARYD_ADDRESS", None)
        torch.set_num_threads(1)
        self.box = box
        self.writers = {
            name + suffix: make(box.path / (name + suffix), **options)
            for name, make in (
                ("PyTorch", TorchWriter),
                ("tensorboardX", tensorboardX.SummaryWriter),
            )
            for suffix, options in (("", {}), (", long queue", {"max_queue": 1_000_000}))
        }
        self.writers["summaryd"] = summaryd.SummaryWriter(box.path / "summaryd")
        assert self.writers["summaryd"].flush(30)
        (self.helper,) = box.helpers()
        self.logged = dict.fromkeys(self.writers, 0)

    def size(self, name):
        return sum(path.stat().st_size for path in events.event_files(self.box.path / name))

    def settle(self, name):
        writer = self.writers[name]
        if name.startswith("tensorboardX"):  # Its flush() does not wait for its queue.
            while not writer.file_writer.event_writer._event_queue.empty():
                time.sleep(0.001)
        writer.flush()

    def measure(self, log, names=None, rounds=ROUNDS):
        """For each writer, the median of a value's seconds in the caller, CPU in all, and bytes."""
        samples = {name: [] for name in names or self.writers}
        for _ in range(rounds):
            for name, rows in samples.items():
                helpers = [self.helper] if name == "summaryd" else []
                size, cpu, started = self.size(name), cpu_seconds(helpers), time.perf_counter()
                count = log(self.writers[name])
                caller = time.perf_counter() - started
                self.settle(name)
                total = cpu_seconds(helpers) - cpu
                rows.append((caller / count, total / count, (self.size(name) - size) / count))
                self.logged[name] += count
        return {
            name: [statistics.median(c) for c in zip(*rows, strict=True)]
            for name, rows in samples.items()
        }

    def close(self):
        for name, writer in self.writers.items():
            writer.close()
            stored = sum(len(event.summary.value) for event in events.events(self.box.path / name))
            assert stored == self.logged[name], f"{name} stored {stored} of {self.logged[name]}"


def compare(contest, name, log, caller_goal=None, total_goal=None, either=False, **options):
    results = contest.measure(log, **options)
    ours = results["summaryd"]
    peers = [
        row for n, row in results.items() if n.startswith(("PyTorch", "tensorboardX")[: 1 + either])
    ]
    best = [min(column) for column in zip(*peers, strict=True)]
    print(f"\n{name}")
    for writer, (caller, total, size) in results.items():
        print(
            f"  {writer:25}{caller * 1e6:12.3f} us in the caller"
            f"{total * 1e6:12.3f} us CPU in all{size:11.0f} bytes"
        )
    ratios = [best[i] / ours[i] for i in (0, 1)]
    FIGURES[name] = ratios
    print(f"  faster by {ratios[0]:.0f}x in the caller{goal(ratios[0], caller_goal)};", end=" ")
    print(f"{ratios[1]:.1f}x in all{goal(ratios[1], total_goal)}")
    # The PNGs of both peers are the same, and tensorboardX writes its last one late.
    return results["PyTorch"][2], ours[2]


def writer(box):
    torch.manual_seed(0)
    weights, large, picture = torch.randn(1 << 20), torch.randn(1 << 24), photo()
    planes = torch.from_numpy(picture).permute(2, 0, 1).contiguous()
    with contextlib.closing(Contest(box)) as contest:
        theirs, ours = compare(contest, "Scalar, a float", log_scalars(1.5), 200, 60)
        print(f"  {ours - theirs:.0f} bytes more; goal 12: {verdict(ours - theirs <= 12)}")
        caller = contest.measure(log_dicts, ["summaryd"])["summaryd"][0]
        print(f"  in dicts of 200: {caller * 1e6:.3f} us in the caller")
        compare(contest, "Scalar, a 0-d tensor", log_scalars(torch.tensor(1.5)), 20)
        compare(contest, "Histogram, 1M float32", log_arrays("add_histogram", weights), 30)
        with open("/proc/self/clear_refs", "w") as peak:
            peak.write("5")
        before = memory_mib("self", "VmHWM")
        contest.measure(log_arrays("add_histogram", large, 1), ["summaryd"], 3)
        grown = memory_mib("self", "VmHWM") - before
        compare(
            contest, "Histogram, 16M float32", log_arrays("add_histogram", large, 1), 30, rounds=5
        )
        print(
            f"  peak memory grew {grown:.1f} MiB over a 64 MiB tensor; "
            f"goal no copy: {verdict(grown < 8)}"
        )
        for name, wanted, log in [
            ("Photo, uint8 HWC", 150, log_arrays("add_image", picture, dataformats="HWC")),
            ("Photo, uint8 CHW", 100, log_arrays("add_image", planes)),
            ("Photo, float32 CHW", 60, log_arrays("add_image", planes / 255)),
        ]:
            theirs, ours = compare(contest, name, log, wanted, 8, either=True)
            print(f"  {ours / theirs:.2f}x the bytes; goal 1x: {verdict(ours <= theirs)}")


def scaling(box):
    """Ten times the work should cost no more for each value."""
    torch.manual_seed(0)
    with contextlib.closing(Contest(box)) as contest:
        for name, per, logs in [
            ("200 and 2,000 tags", 1, (log_scalars(1.5, steps=500), log_scalars(1.5, tags=2000))),
            ("50 and 500 steps", 1, (log_scalars(1.5), log_scalars(1.5, steps=500))),
            (
                "histograms of 1M and 10M",
                10,
                [log_arrays("add_histogram", torch.randn(n << 20)) for n in (1, 10)],
            ),
            (
                "images of 0.1M and 1M pixels",
                10,
                [log_arrays("add_image", torch.rand(3, n, 1000)) for n in (100, 1000)],
            ),
        ]:
            small, large = (contest.measure(log, ["summaryd"])["summaryd"] for log in logs)
            caller, total = (large[i] / per / small[i] for i in (0, 1))
            print(f"{name:30} cost a value: {caller:.2f}x in the caller, {total:.2f}x in all")


def outages(box):
    box.use_daemon()
    trainer = box.trainer()
    trainer.do(f"""
        import statistics, time
        def one_round():
            started = time.perf_counter()
            for step in range(50):
                for tag in {tuple(tags_of(200))}:
                    w.add_scalar(tag, 1.5, step)
            return (time.perf_counter() - started) / {50 * 200}
    """)
    rounds = "statistics.median(one_round() for _ in range(100))"
    costs = {"absent": trainer.do(rounds)}
    daemon = box.serve()
    wait_for(lambda: trainer.do("w.flush(60)"))
    costs["running"] = trainer.do(rounds)
    assert trainer.do("w.flush(60)")
    daemon.signal(signal.SIGSTOP)
    costs["frozen"] = trainer.do(rounds)
    print(
        "add_scalar with the daemon",
        ", ".join(f"{state} {cost * 1e6:.2f} us" for state, cost in costs.items()),
    )


SWEEP = """
import statistics, time
seconds = []
for trial in range(200):
    started = time.perf_counter()
    with summaryd.SummaryWriter(f"sweep/{trial}") as w:
        w.add_scalar("loss", 1, 0)
    seconds.append(time.perf_counter() - started)
print(statistics.median(seconds[1:]))
"""


def sweep(box):
    seconds = float(box.run(SWEEP).stdout)
    print(
        f"Opening, logging and closing: {seconds * 1e3:.1f} ms; goal 5: {verdict(seconds <= 5e-3)}"
    )
