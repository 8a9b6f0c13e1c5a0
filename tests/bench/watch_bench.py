"""What a watch adds to a training step, beside the usual ways to look for a NaN."""

import contextlib
import ctypes
import os
import statistics
import subprocess
import sys
import time

import torch
from torch import nn
from verdicts import compare_in_turns, verdict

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
    "the same, layers_every=20": lambda *job: watched(*job, log_every=0, layers_every=20),
    "the same, on a step that logs": lambda *job: watched(*job, log_every=1),
    "summaryd.watch, ops=True": lambda *job: watched(*job, log_every=0, ops=True),
    "isfinite hooks and gradients": plain_hooks,
    "detect_anomaly": lambda *_: torch.autograd.set_detect_anomaly(True),
}


def compare(title, model, x, rounds, steps, goals, checks=CHECKS):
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
            # A check sets itself up in its first step. Another shape would be compiled anew.
            step(x if steps > 1 else x[:1], after)
            started = time.process_time()
            for _ in range(steps):
                step(x, after)
            return (time.process_time() - started) / steps

    plain = [seconds(CHECKS["nothing again"]) for _ in range(3)][-1:]
    ratios = {name: [] for name in checks}
    for number in range(rounds):
        for name in checks:
            # The dear ones need fewer turns to stand out from the noise.
            if number % 7 == 0 or name == "nothing again" or name in goals:
                checked = seconds(CHECKS[name])
                plain.append(seconds(CHECKS["nothing again"]))
                ratios[name].append(checked / statistics.mean(plain[-2:]))
    print(f"{title}: a plain step takes {statistics.median(plain) * 1e3:.3g} ms")
    for name, values in ratios.items():
        added = statistics.median(values) - 1
        goal = goals.get(name)
        met = f"; goal {goal:.0%}: {verdict(added <= goal)}" if goal else ""
        print(f"  {name:32}{added:+8.1%}{met}")


def hold_the_heap():
    """Otherwise a step takes from 0 to 27,000 page faults at random, which drown a few percent."""
    trim_threshold, mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    assert libc.mallopt(trim_threshold, 2**31 - 1) and libc.mallopt(mmap_threshold, 32 << 20)


PEAK_MEMORY = """
import resource, sys, torch, summaryd
layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
model, x = torch.nn.TransformerEncoder(layer, 4), torch.randn(16, 128, 256)
optimizer = torch.optim.AdamW(model.parameters())
watch = sys.argv[1] == "watched" and summaryd.watch(model, optimizer)
for _ in range(3):
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    watch and watch.step(loss)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def peak_memory(box):
    # With this threshold glibc returns each freed tensor, so the peak is the same in every run.
    env = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    plain, checked = (
        int(
            subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, how], cwd=box.path, env=env)
        )
        for how in ("plain", "watched")
    )
    added = checked / plain - 1
    print(f"Peak memory: {plain >> 10} MiB, {added:+.1%}; goal 5%: {verdict(added < 0.05)}")


def watch(box):
    hold_the_heap()
    os.environ["SUMMARYD_SPOOL"] = str(box.spool)
    os.environ.pop("SUMMARYD_ADDRESS", None)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    peak_memory(box)  # First, since a child's peak starts from its parent's.
    large, small = (
        nn.TransformerEncoder(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True), layers
        )
        for width, layers in ((256, 4), (64, 6))
    )
    mlp = nn.Sequential(
        nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )
    with summaryd.SummaryWriter(box.path / "run"):
        default, sampled = "summaryd.watch", "the same, layers_every=20"
        compare("MLP", mlp, torch.randn(64, 784), 35, 20, {default: 0.2})
        x = torch.randn(4, 32, 64)
        compare("Small Transformer", small, x, 15, 20, {default: 0.15, sampled: 0.05})
        both = ["nothing again", default]
        compare("The same, compiled", torch.compile(small), x, 15, 20, {default: 0.05}, both)
        compare("Transformer", large, torch.randn(16, 128, 256), 21, 1, {default: 0.03})
    assert box.alerts() == []


LOOP = """
import time, torch
from torch import nn
torch.set_num_threads(1)
model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 256, 0, batch_first=True), 6)
if os.environ["TOOL"] == "summaryd":
    os.environ["TOOL"] = "run"
    os.execv(summaryd._writer.program.PATH, ["summaryd", "run", "--watch", "--", *sys.orig_argv])
optimizer, x = torch.optim.AdamW(model.parameters(), 1e-5), torch.randn(4, 32, 64)
watch = os.environ["TOOL"] != "run" and summaryd.watch(model, optimizer)
for _ in sys.stdin:
    started = time.process_time()
    for _ in range(10):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        watch and watch.step(loss)
    print((time.process_time() - started) / 10, flush=True)
"""


def run_watch(box):
    compare_in_turns(box, "run --watch, against a watch placed by hand", LOOP, {}, [], 0.03)
