"""The job of the Slurm tests. The variable SHAPE has words that say how it behaves."""

import itertools
import math
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import summaryd

shape = os.environ["SHAPE"].split()
job = os.environ["SLURM_JOB_ID"]
name = os.environ["SLURM_JOB_NAME"]
task = int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))
attempt = int(os.environ.get("SLURM_RESTART_COUNT", 0))
is_rank = "RANK" in os.environ


def save_and_exit(number, _):
    writer.add_text("checkpoint", "saved")
    sys.exit(128 + number)


def requeue_and_exit(*_):
    if "requeues" in shape:
        subprocess.run(["scontrol", "requeuehold", job], check=True)
    sys.exit(-1)


if is_rank:
    import torch

    torch.distributed.init_process_group("gloo")

writer = summaryd.SummaryWriter(f"runs/{name}/{task}")
if "handler" in shape:
    signal.signal(signal.SIGTERM, save_and_exit)
if "submitit" in shape:
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.signal(signal.SIGUSR2, requeue_and_exit)

first = 1_000_000 * attempt
for step in itertools.count(first):
    if is_rank:
        torch.distributed.all_reduce(torch.ones(1))
    writer.add_scalar("loss", task, step)
    if step == 2 and "crashes" in shape:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        writer.add_scalar("loss", math.nan, 3)
        os.abort()
    if step == first + 2:
        assert writer.flush(60)
        Path(f"{name}.up.{attempt}.{task}.{socket.gethostname()}").write_text(job)
    if step > first + 2 and "grows" in shape:
        ballast = b"x" * (1 << 30)
    if step > first + 2 and Path(f"{name}.finish").exists():
        break
    time.sleep(0.1)
writer.close()
