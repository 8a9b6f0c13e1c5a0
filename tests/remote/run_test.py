"""`summaryd run`."""

import ast
import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from support import events
from support.sandbox import REPO, SUMMARYD, Child
from support.waiting import wait_for

RUN = [SUMMARYD, "run", "--"]


def script(box, code):
    """One that knows nothing of summaryd."""
    path = box.path / "train.py"
    path.write_text(code)
    return [sys.executable, path]


def test_pytorch_and_tensorboardx_writers_of_child_processes_are_carried(box, folder, webhook):
    command = script(
        box,
        """
import multiprocessing, os, numpy as np
def child():
    import tensorboardX
    with tensorboardX.SummaryWriter(logdir="x", purge_step=0) as w:
        w.add_scalar("a b", 2, 5, display_name="A")
        w.add_scalars("pair", {"left": 1}, 5)
        w.add_histogram("h", np.arange(4), 5)
        w.add_image("i", np.zeros((3, 2, 2)), 5)
        w.add_text("t", "words", 5)
        w.add_pr_curve("p", np.ones(3), np.ones(3), 5)
        w.add_hparams({"lr": 0.1}, {"score": 1.0}, name="h")
if __name__ == "__main__":
    from torch.utils.tensorboard import SummaryWriter
    w = SummaryWriter("run")
    process = multiprocessing.get_context("spawn").Process(target=child)
    process.start(); process.join()
    assert process.exitcode == 0
    w.add_scalar("loss", float("nan"), 3)
""",
    )
    Child(box, [*RUN, *command]).finish()
    assert [(post["run"], post["step"]) for post in webhook.posts] == [("run", 3)]
    other = folder.with_name("x")
    assert all(".summaryd." in path.name for path in box.path.rglob("*tfevents*"))
    assert events.scalars(other / "pair/left", "pair") == [(5, 1)]
    assert events.scalars(other / "h", "score") == [(0, 1)]
    for tag in ("a_b", "h", "i", "t/text_summary", "p"):
        assert events.steps(other, tag) == [5]


def test_scripts_that_reach_behind_the_writer_still_work(box):
    code = """
import pickle, tensorboardX.writer
from torch.utils.tensorboard import FileWriter, SummaryWriter, summary

class Counting(tensorboardX.writer.EventFileWriter):
    def close(self):
        super().close()

Counting("x").close()
assert pickle.loads(pickle.dumps(SummaryWriter)) is SummaryWriter
SummaryWriter("unused").file_writer.event_writer.flush()
FileWriter("runs/low").add_summary(summary.scalar("loss", float("nan")), 3)
"""
    Child(box, [*RUN, *script(box, code)]).finish()
    assert [alert["step"] for alert in box.alerts("runs")] == [3]


def test_a_checkpoint_that_holds_a_writer_loads_with_and_without_summaryd(box):
    code = """
import pathlib, pickle, sys
from torch.utils.tensorboard import SummaryWriter

class Counting(SummaryWriter):
    step = 0

saved = pathlib.Path("saved")
w = pickle.loads(saved.read_bytes()) if saved.exists() else Counting("runs/a", purge_step=0)
w.add_scalar("loss", 1, w.step)
w.step += 1
w.close()
saved.write_bytes(pickle.dumps(w))
assert b"summaryd" not in saved.read_bytes()
"""
    for launcher in (RUN, RUN, (), RUN):
        Child(box, [*launcher, *script(box, code)]).finish()
    assert sorted(events.steps(box.path / "runs/a")) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("ending", "status", "reason", "said"),
    [
        ("sys.exit(3)", 3, "failed", "exit status 3"),
        ("1 / 0", 1, "failed", "ZeroDivisionError"),
        ("os.kill(os.getpid(), 9)", -9, "failed", "signal 9"),
        ("w.add_scalar('loss', nan, 401); sys.exit(1)", 1, "nonfinite", "exit status 1"),
        ("raise KeyboardInterrupt", -2, None, None),
        ("pass", 0, None, None),
    ],
)
def test_the_exit_passes_through_and_a_failure_is_one_incident(
    box, folder, webhook, ending, status, reason, said
):
    code = f"w = summaryd.SummaryWriter('run'); w.add_scalar('loss', 1, 400); {ending}"
    box.run(code, expect=status, launcher=RUN)
    found = [(a["run"], a["reason"], a["severity"], a["step"] // 100) for a in box.alerts(folder)]
    assert found == ([("run", reason, "critical", 4)] if reason else [])
    if reason:
        assert said in box.alerts(folder)[0]["exit"]["type"]
        assert webhook.posts[-1]["severity"] == "critical"
    assert not list(box.spool.glob("roster-*"))


def test_a_command_that_opened_no_writer_still_fails_aloud(box, webhook):
    box.env["SUMMARYD_WEBHOOK"] = webhook.url
    assert "cannot start nothing" in box.cli("run", "nothing", "--token=secret", expect=127).stderr
    assert [post["exit"]["message"] for post in webhook.posts] == ["nothing"]


@pytest.mark.parametrize("shell", [[], ["sh", "-c", '"$@"; exit', "-"]], ids=["python", "shell"])
def test_the_exception_of_a_script_with_no_writer_is_reported(box, shell):
    command = script(box, "import json\ndef load():\n    json.loads('?')\nload()")
    Child(box, [*RUN, *shell, *command]).finish(1)
    (alert,) = box.alerts()
    assert alert["exit"]["type"] == "JSONDecodeError"
    assert alert["exit"]["message"].startswith("Expecting value")
    assert alert["exit"]["source"].endswith("train.py:3 in load")


def test_an_exception_that_the_command_survived_is_not_blamed(box):
    Child(box, [*RUN, "sh", "-c", '"$@"; exit 4', "-", *script(box, "1 / 0")]).finish(4)
    assert [alert["exit"]["type"] for alert in box.alerts()] == ["exit status 4"]


def test_the_boot_file_is_python_3_6():
    path = REPO / "runtime/python/summaryd/_run/boot/sitecustomize.py"
    assert ast.parse(path.read_text(), feature_version=(3, 6)).body


SECRET = "s3cr3t-0123456789"


@pytest.mark.parametrize(
    "command",
    [
        ["env", f"HF_TOKEN={SECRET}", "false"],
        [f"HF_TOKEN={SECRET}", "false"],
        [f"false {SECRET}"],
        ["false", SECRET],
        ["false", f"https://example.invalid/x?sig={SECRET}"],
        ["env", f"HF_TOKEN={SECRET}", sys.executable, "train.py"],
        ["sh", "-c", f"HF_TOKEN='{SECRET}' {sys.executable} train.py"],
        [sys.executable, "train.py", "--api-key", SECRET],
        [sys.executable, "train.py", f"wandb.key={SECRET}"],
        [sys.executable, "train.py", "writer", f"--password={SECRET}"],
    ],
)
def test_a_secret_in_the_command_reaches_no_receiver_and_no_folder(box, webhook, command):
    code = """import os, sys
if "writer" in sys.argv:
    writer = __import__("summaryd").SummaryWriter()
raise ValueError("refused " + os.environ.get("HF_TOKEN", sys.argv[-1].split("=")[-1]))
"""
    script(box, code)
    Child(box, [*RUN, *command], {"SUMMARYD_WEBHOOK": webhook.url}).finish(None)
    assert [post["reason"] for post in webhook.posts] == ["failed"]
    assert SECRET not in str(webhook.posts)
    files = [path for path in (box.path / "runs").rglob("*") if path.is_file()]
    assert files and not [path for path in files if SECRET.encode() in path.read_bytes()]


COUNT_SIGNALS = """
import os, signal, sys
wanted = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", os.isatty(0) and os.tcgetpgrp(0) == os.getpgrp(), flush=True)
while (number := signal.sigwait(wanted)) != signal.SIGUSR1:
    print(number.name, flush=True)
print("end", flush=True)
"""


def test_each_signal_arrives_once_and_the_terminal_is_the_commands(box):
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        ["setsid", "--ctty", *RUN, *script(box, COUNT_SIGNALS)],
        stdin=theirs,
        stdout=subprocess.PIPE,
        env=box.env,
        bufsize=0,
    )

    def line():
        assert select.select([process.stdout], [], [], 60)[0]
        return process.stdout.readline().decode().strip()

    def bystanders():
        with open(f"/proc/{process.pid}/task/{process.pid}/children") as children:
            return set(children.read().split())

    try:
        assert line() == "ready True"
        process.terminate()
        assert line() == "SIGTERM"
        for send, name in [
            (lambda: os.write(ours, b"\x03"), "SIGINT"),
            (lambda: os.killpg(process.pid, signal.SIGTERM), "SIGTERM"),
        ]:
            before = bystanders()
            send()
            assert line() == name
            wait_for(lambda before=before: bystanders() - before)
        process.send_signal(signal.SIGUSR1)
        assert line() == "end"
        assert process.wait() == 0
    finally:
        process.kill()
        process.stdout.close()
        os.close(ours)
        os.close(theirs)


def test_the_users_own_sitecustomize_and_arguments_are_kept(box):
    (box.path / "sitecustomize.py").write_text("mark = 7")
    code = "import sys, sitecustomize as s; print(s.mark, sys.argv[1:], 'summaryd' in sys.modules)"
    done = box.cli(
        "run",
        "--",
        sys.executable,
        "-c",
        code,
        "--help",
        "--",
        "a b",
        env={"PYTHONPATH": str(box.path)},
    )
    assert done.stdout == "7 ['--help', '--', 'a b'] False\n"
