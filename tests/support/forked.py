"""Runs many scripts under one `summaryd run`, which imports their libraries only once."""

import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

from support.sandbox import SUMMARYD, Child

# Each script runs in a forked child, in its own folder, and ends as an interpreter would.
_FORKS = """
import atexit, gc, os, runpy, sys, threading
gc.freeze()
for folder in sys.argv[1:]:
    if (pid := os.fork()) == 0:
        os.chdir(folder)
        for number in (1, 2):
            os.dup2(os.open(f"output{number}", os.O_WRONLY | os.O_CREAT), number)
        sys.argv[:] = ["train.py"]
        variables = runpy.run_path(os.path.abspath("train.py"), run_name="__main__")
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush(), sys.stderr.flush()
        os._exit(0)  # It takes long to free the libraries.
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""
# Two ranks that share one import of PyTorch. They need a network of their own.
_RANKS = """
import multiprocessing, os, runpy, sys, torch._dynamo
def run(rank):
    os.environ.update(RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    runpy.run_path(os.path.abspath(sys.argv[1]), run_name="__main__")
ranks = [multiprocessing.get_context("fork").Process(target=run, args=rank) for rank in "01"]
[rank.start() for rank in ranks], [rank.join() for rank in ranks]
sys.exit(any(rank.exitcode for rank in ranks))
"""
# The start of a small PyTorch script. The batch of step 3 is all zeros.
HEAD = """
import copy, sys, numpy as np, torch, torch.nn.functional as F
from torch import nn
def mlp(): return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
def sgd(weights): return torch.optim.SGD(weights, 0.01)
def fit(optimizer, loss): optimizer.zero_grad(); loss.backward(); optimizer.step()
def batch(step): return torch.rand(6, 4) * (step != 3) + 0.5 * (step != 3)
"""
FORKED_RANKS = sys.executable, "-c", _RANKS
TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"


class Outcome(NamedTuple):
    folder: Path
    status: int
    stdout: str
    stderr: str
    incidents: list  # Those that notify.


def run_each(box, scripts, *flags, imports="torch, torch._dynamo", env=None):
    """Takes scripts by their names, and returns their outcomes by the same names."""
    folders = [box.path / f"job{len(box.children)}-{number}" for number in range(len(scripts))]
    for folder, code in zip(folders, scripts.values(), strict=True):
        folder.mkdir()
        (folder / "train.py").write_text(textwrap.dedent(code))
    command = sys.executable, "-c", f"import {imports}\n{_FORKS}", *folders
    done = Child(box, [SUMMARYD, "run", *flags, "--", *command], env).finish()
    return {
        name: Outcome(
            folder,
            int(status),
            (folder / "output1").read_text(),
            (folder / "output2").read_text(),
            box.alerts(folder, "--severity", "warning"),
        )
        for name, folder, status in zip(scripts, folders, done.stdout.split(), strict=True)
    }


def place_of(incident):
    first = incident["first"]
    return incident["step"], first["name"], first.get("op"), first.get("source", "").split("/")[-1]


def guilty_lines(code):
    """The lines that end in "# guilty", as `place_of` gives them."""
    lines = enumerate(code.splitlines(), 1)
    return [f"train.py:{number}" for number, line in lines if line.endswith("# guilty")]
