"""What a watch adds to a training step, beside the usual ways to look for a NaN."""

import contextlib
import ctypes
import os
import statistics
import time

import torch
from torch import nn
from verdicts import verdict

import summaryd


@contextlib.contextmanager
def plain_hooks(model, optimizer):
    def check(module, args, output):
        for tensor in output if isinstance(output, tuple) else [output]:
            assert tensor is None or tensor.isfinite().all()

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(module.register_forward_hook(check))
        yield lambda loss: [p.grad.isfinite().all().item() for p in model.parameters()]


@contextlib.contextmanager
def watched(model, optimizer, **options):
    with summaryd.watch(model, optimizer, **options) as watch:
        yield watch.step


CHECKS = {
    "nothing again": lambda *_: contextlib.nullcontext(),
    "summaryd.watch": lambda *job: watched(*job, log_every=0),
    "the same, on a step that logs": lambda *job: watched(*job, log_every=1),
    "summaryd.watch, ops=True": lambda *job: watched(*job, log_every=0, ops=True),
    "isfinite hooks and gradients": plain_hooks,
    "detect_anomaly": lambda *_: torch.autograd.set_detect_anomaly(True),
}


def compare(title, model, x, rounds, steps, goal=None):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step(batch, after):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        if callable(after):
            after(loss)

    def seconds(check):
        with check(model, optimizer) as after:
            step(x[:1], after)  # A check sets itself up in its first step.
            started = time.process_time()
            for _ in range(steps):
                step(x, after)
            return (time.process_time() - started) / steps

    plain = [seconds(CHECKS["nothing again"]) for _ in range(3)][-1:]
    ratios = {name: [] for name in CHECKS}
    for number in range(rounds):
        for name, check in CHECKS.items():
            # The dear ones need fewer turns to stand out from the noise.
            if number % 7 == 0 or name in ("nothing again", "summaryd.watch"):
                checked = seconds(check)
                plain.append(seconds(CHECKS["nothing again"]))
                ratios[name].append(checked / statistics.mean(plain[-2:]))
    print(f"{title}: a plain step takes {statistics.median(plain) * 1e3:.3g} ms")
    for name, values in ratios.items():
        added = statistics.median(values) - 1
        met = (
            f"; goal {goal:.0%}: {verdict(added <= goal)}"
            if goal and name == "summaryd.watch"
            else ""
        )
        print(f"  {name:32}{added:+8.1%}{met}")


def hold_the_heap():
    """Otherwise a step takes from 0 to 27,000 page faults at random, which drown a few percent."""
    trim_threshold, mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    assert libc.mallopt(trim_threshold, 2**31 - 1) and libc.mallopt(mmap_threshold, 32 << 20)


def watch(box):
    hold_the_heap()
    os.environ["SUMMARYD_SPOOL"] = str(box.spool)
    os.environ.pop("SUMMARYD_ADDRESS", None)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
    mlp = nn.Sequential(
        nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )
    with summaryd.SummaryWriter(box.path / "run"):
        compare(
            "Transformer", nn.TransformerEncoder(layer, 4), torch.randn(16, 128, 256), 35, 1, 0.03
        )
        compare("MLP", mlp, torch.randn(64, 784), 35, 20)
    assert box.alerts() == []
