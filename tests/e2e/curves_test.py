"""The basic curves of a watch, and what a run records of its origin."""

import signal
import socket
import subprocess
import sys
from math import nan

import pytest

import summaryd
from support import events
from support.reporting import Watched
from support.sandbox import SUMMARYD

ALL = {"loss", "learning_rate", "step_seconds", "data_wait_share", "peak_memory_mb"}


def train(watched, steps, log=lambda step: None):
    for step in steps:
        watched.number = step
        watched.end_step(0.01, sizes=[(step, nan)], learning_rates=[0.5], data_seconds=0.0025)
        log(step)
    watched.close()


def curves(folder):
    tags = {value.tag for event in events.events(folder) for value in event.summary.value}
    return {tag.removeprefix("watch/") for tag in tags if tag.startswith("watch/")}


def test_a_short_run_gets_a_point_for_each_step(writer):
    train(Watched(writer, log_every=100), range(20))
    assert curves(writer.log_dir) == ALL
    assert events.scalars(writer.log_dir, "watch/loss") == [(step, step) for step in range(20)]
    for name, value in {
        "learning_rate": 0.5,
        "step_seconds": 0.01,
        "data_wait_share": 0.25,
    }.items():
        assert events.scalars(writer.log_dir, f"watch/{name}")[-1] == (
            19,
            pytest.approx(value, 1e-3),
        )


def test_a_long_run_gets_means_down_to_one_in_log_every(writer):
    train(Watched(writer, log_every=10), range(3000))
    *_, (before, _), (step, mean), (last, _) = events.scalars(writer.log_dir, "watch/loss")
    assert (step - before, mean, last) == (10, step - 4.5, 2999)


def test_what_the_script_logs_is_left_out(writer):
    def log(step):
        if step % 10 == 9:
            for tag in ("train/Loss", "optim/lr", "val/step_time", "loss_scale"):
                writer.add_scalar(tag, 1, step)

    train(Watched(writer, log_every=100), range(20), log)
    assert curves(writer.log_dir) == ALL - {"loss", "learning_rate"}


def test_the_first_points_follow_a_resumed_scripts_steps(writer):
    train(Watched(writer, log_every=100), [0, 1, 502, 503])
    assert events.steps(writer.log_dir, "watch/loss") == [500, 501, 502, 503]


def test_with_log_every_0_nothing_is_logged(writer):
    train(Watched(writer, log_every=0), range(20))
    assert not any(event.summary.value for event in events.events(writer.log_dir))


@pytest.mark.parametrize("layout", ["loose", "packed", "worktree"])
def test_a_run_records_its_command_its_commit_and_its_host(box, layout):
    def git(*words):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@b", *words]
        return subprocess.check_output(command, cwd=box.path, text=True).strip()

    git("init", "-q")
    git("commit", "-q", "--allow-empty", "-m", "first")
    if layout == "packed":
        git("pack-refs", "--all")
    if layout == "worktree":
        git("worktree", "add", "-q", "job")
        git("-C", "job", "commit", "-q", "--allow-empty", "-m", "second")
    script = box.path / "job/train.py"
    script.parent.mkdir(exist_ok=True)
    script.write_text("import summaryd\nsummaryd.SummaryWriter('run').add_scalar('loss', 1, 5)")
    words = ["--lr", "0.1", "--api-key", "hunter2hunter2", "--password=it's mine", "--token", "ab1"]
    box.cli("run", "--", sys.executable, script, *words)
    ((_, value),) = events.values(box.path / "run", "run_info/text_summary")
    text = value.tensor.string_val[0].decode()
    assert "train.py --lr 0.1 --api-key *** '--password=***' --token ***\n" in text
    assert git("-C", "job", "rev-parse", "HEAD") in text and socket.gethostname() in text


def test_a_bound_applies_to_a_curve_only_if_it_names_it(box, writer, monkeypatch):
    rules = [
        {"name": "aimed", "on": "bound", "tensors": "watch/loss", "max": 15},
        {"name": "wide", "on": "bound", "tensors": "*", "max": 15},
    ]
    monkeypatch.setenv("SUMMARYD_CONFIG", str(box.configure(rules=rules)))
    train(Watched(summaryd.SummaryWriter(box.path / "ruled"), log_every=100), range(20))
    assert [(one["rule"], one["tensors"]) for one in box.alerts()] == [("aimed", ["watch/loss"])]


def test_run_says_while_the_command_computes_that_it_has_nothing_to_watch(box):
    # A shell has its background jobs ignore SIGINT.
    code = "import signal; signal.signal(2, signal.default_int_handler)\nwhile True: pass"
    job = box.start(code, launcher=[SUMMARYD, "run", "--watch", "--"])
    job.wait_for_stderr("--watch found nothing to watch so far")
    job.signal(signal.SIGINT)
    assert job.finish(expect=None).stderr.count("nothing to watch") == 1
