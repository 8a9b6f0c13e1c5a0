"""The cost of a call, against PyTorch's writer."""

import os
import signal
import statistics
import time

import torch
from torch.utils.tensorboard import SummaryWriter as TorchWriter

import summaryd
from support import events
from support.waiting import wait_for

ROUNDS = 15
TAGS = [f"layer{i}/loss" for i in range(200)]


def log_scalars(value):
    def log(writer):
        for step in range(50):
            for tag in TAGS:
                writer.add_scalar(tag, value, step)
        return 50 * len(TAGS)

    return log


def log_arrays(method, array):
    def log(writer):
        for step in range(5):
            getattr(writer, method)(method, array, step)
        return 5

    return log


def measure(log, writers):
    """For each writer, the median seconds a call: in the caller, and until readers can see it."""
    samples = [[] for _ in writers]
    for _ in range(ROUNDS):
        for writer, times in zip(writers, samples, strict=True):
            started = time.perf_counter()
            calls = log(writer)
            returned = time.perf_counter()
            writer.flush()
            times.append(((returned - started) / calls, (time.perf_counter() - started) / calls))
    return [[statistics.median(column) for column in zip(*times, strict=True)] for times in samples]


def writer(box):
    os.environ["SUMMARYD_SPOOL"] = str(box.spool)
    os.environ.pop("SUMMARYD_ADDRESS", None)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    weights = torch.randn(1 << 20)
    ramp = torch.linspace(0, 1, 512)
    picture = (ramp[:, None] * ramp + 0.02 * torch.randn(3, 512, 512)).clamp(0, 1)
    cases = [
        ("add_scalar, a float", log_scalars(1.5), 100),
        ("add_scalar, a tensor", log_scalars(torch.tensor(1.5)), None),
        ("add_histogram, 2^20 float32", log_arrays("add_histogram", weights), 15),
        ("add_histogram, 2^20 bfloat16", log_arrays("add_histogram", weights.bfloat16()), None),
        ("add_image, 3x512x512 float32", log_arrays("add_image", picture), None),
    ]
    print(f"{'':30}{'PyTorch':>12}{'summaryd':>12}{'in caller':>11}{'to flush':>10}")
    with TorchWriter(box.path / "torch") as peer, summaryd.SummaryWriter(box.path / "ours") as ours:
        assert ours.flush(30)
        for name, log, goal in cases:
            (peer_call, peer_flush), (our_call, our_flush) = measure(log, [peer, ours])
            ratio = peer_call / our_call
            verdict = (
                "" if goal is None else f"  goal {goal}x: {'met' if ratio >= goal else 'MISSED'}"
            )
            print(
                f"{name:30}{peer_call * 1e6:9.2f} us{our_call * 1e6:9.2f} us"
                f"{ratio:10.0f}x{peer_flush / our_flush:9.1f}x{verdict}"
            )
    counts = [
        sum(len(event.summary.value) for event in events.events(box.path / name))
        for name in ("torch", "ours")
    ]
    assert counts[0] == counts[1], f"the writers stored {counts} values"
    outages(box)


def outages(box):
    box.use_daemon()
    trainer = box.trainer()
    trainer.do(f"""
        import statistics, time
        def one_round():
            started = time.perf_counter()
            for step in range(50):
                for tag in {tuple(TAGS)}:
                    w.add_scalar(tag, 1.5, step)
            return (time.perf_counter() - started) / {50 * len(TAGS)}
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
