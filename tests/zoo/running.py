"""Runs one program in one mode, and returns what could be seen of it."""

import dataclasses
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from support.sandbox import Sandbox
from zoo.catalog import FOLDER

# The flags of `summaryd run`. The mode "again" is a second run alone, which checks the program.
MODES = {
    "again": None,
    "watch": ("--watch",),
    "skip": ("--watch", "--on-nonfinite", "skip"),
    "ops": ("--ops",),
}
PACKAGE = Path(importlib.util.find_spec("summaryd").origin).resolve().parent
SUMMARYD = PACKAGE / "_bin" / "summaryd"
_TIMEOUT_SECONDS = 280
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "JAX_PLATFORMS": "cpu",
    "MKL_NUM_THREADS": "1",
    "MPLBACKEND": "agg",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "TF_NUM_INTEROP_THREADS": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
# These warnings pass Python's `warnings` by: those of PyTorch's C++ and of its loggers, and errors
# in a thread or a finalizer.
_LOGGED_WARNING = re.compile(
    r"^\[?W\d{3,4} [\d:.]+ +(?:\d+ )?(\S+:\d+\] .*)|^(Exception (?:ignored|in thread) .*)", re.M
)


@dataclasses.dataclass
class Phase:
    descriptors: list[str]
    tensors: list[list]  # Each is [kind, bytes, type and shape].


@dataclasses.dataclass
class Run:
    """In its texts, the run's own folder is written as `.`, so that two runs can be compared."""

    status: int | str
    stderr: str
    incidents: list[dict]
    results: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    phases: dict[str, Phase] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    peak_bytes: int | None = None  # The costs are None if the program was killed.
    cpu_seconds: float | None = None


def run(path, flags=None, eager=False):
    """Runs the script at `path` in an empty folder: alone, or under `summaryd run` with `flags`."""
    with tempfile.TemporaryDirectory(prefix="zoo-") as folder:
        box = Sandbox(folder)
        try:
            launcher = [] if flags is None else [SUMMARYD, "run", *flags, "--"]
            status = _execute([*launcher, sys.executable, path], box.path, environment(box, eager))
            box.wait_until_delivered()
            return _read(box, status)
        finally:
            box.close()


def environment(box, eager=False):
    env = {**box.env, **_ENVIRONMENT, "ZOO_MARKS": str(box.path / "marks")}
    env.pop("_SUMMARYD_STRICT", None)  # The zoo tests the guard that users get.
    for name in ("HF_HOME", "KERAS_HOME", "TORCHINDUCTOR_CACHE_DIR"):
        env[name] = str(box.path / name.lower())
    inherited = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    env["PYTHONPATH"] = os.pathsep.join([*map(os.path.abspath, inherited), str(FOLDER)])
    if eager:
        env["TORCHDYNAMO_DISABLE"] = env["ZOO_EAGER"] = "1"
    return env


def _execute(argv, folder, env):
    with (folder / "stderr").open("wb") as stderr:
        process = subprocess.Popen(
            argv,
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            start_new_session=True,
        )
    try:
        return process.wait(_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"no end within {_TIMEOUT_SECONDS} s"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _read(box, status):
    def text_of(name):
        path = box.path / name
        text = path.read_text(errors="replace") if path.exists() else ""
        return text.replace(str(box.path), ".")

    listing = [SUMMARYD, "alerts", "--logdir", box.path, "--json"]
    incidents = json.loads(subprocess.check_output(listing, env=box.env))
    seen = Run(status, text_of("stderr"), incidents)
    for mark in map(json.loads, text_of("marks").splitlines()):
        match mark["kind"]:
            case "result":
                seen.results.append((mark["name"], mark["value"]))
            case "phase":
                assert mark["name"] not in seen.phases, f"two phases are named {mark['name']!r}"
                seen.phases[mark["name"]] = Phase(mark["descriptors"], mark["tensors"])
            case "warning":
                seen.warnings.append(mark["text"])
            case "costs":
                seen.peak_bytes, seen.cpu_seconds = mark["peak_bytes"], mark["cpu_seconds"]
    seen.warnings += map("".join, _LOGGED_WARNING.findall(seen.stderr))
    return seen


def run_pairs(program, modes):
    """Yields each mode, the run alone that it must agree with, and the run in that mode."""
    alone = {}
    for mode in modes:
        eager = program.is_compiled and mode == "ops"
        if eager not in alone:
            alone[eager] = run(program.path, eager=eager)
        yield mode, alone[eager], run(program.path, MODES[mode])
