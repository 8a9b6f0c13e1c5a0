"""The examples, and the C++ package as an outside project sees it."""

import re
import signal
import subprocess
import sys

import pytest

from support import events
from support.sandbox import BUILD, REPO, Child


def assert_diverged(box, folder, histogram, image):
    (alert,) = box.alerts()
    assert (alert["severity"], alert["first"]["name"]) == ("critical", "loss")
    losses = dict(events.scalars(folder))
    assert alert["step"] > 50 and losses[alert["step"] - 1] < losses[0] / 2
    assert events.values(folder, histogram)[0][1].histo.num > 0
    assert events.values(folder, image)[0][1].image.width > 0


def test_the_demo_diverges_alerts_and_ends_by_itself(box):
    demo = Child(box, [sys.executable, REPO / "examples/demo.py"]).finish()
    assert re.search(r'ALERT \(critical\): .*(NaN|Inf) in run "digits"', demo.stderr)
    assert re.search(r"from log at \S*train_digits.py:\d+", demo.stderr)
    assert "# The bug." in demo.stdout
    assert "TensorBoard shows the run" in demo.stdout
    (folder,) = box.path.glob("runs/demo-*/digits")
    assert_diverged(box, folder, "parameters/0.weight", "batch")


def test_an_outside_project_builds_the_cpp_example_against_an_installation(box):
    prefix, build = box.path / "prefix", box.path / "build"
    for arguments in (
        ["--install", BUILD, "--prefix", prefix],
        ["-S", REPO / "examples/cpp", "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", build],
    ):
        subprocess.run(["cmake", *arguments], check=True)
    box.serve()
    trainer = Child(box, [build / "train_glyphs", box.address], {"PATH": "/nowhere"}).finish()
    assert re.search(r'ALERT \(critical\): .*(NaN|Inf) in run "runs/glyphs"', trainer.stderr)
    assert_diverged(box, box.logdir / "runs/glyphs", "fc1/weights", "input")


@pytest.mark.parametrize(
    ("ending", "status", "expected"),
    [
        ("exit", 0, None),
        ("exit-in-handler", 0, None),
        ("interrupt", -signal.SIGINT, None),
        (
            "throw",
            -signal.SIGABRT,
            {"reason": "failed", "type": "std::out_of_range", "message": "too far"},
        ),
        ("status", 2, {"reason": "failed", "type": "exit status 2"}),
        ("abort", -signal.SIGABRT, {"reason": "died"}),
    ],
)
def test_the_end_of_a_cpp_program_is_graded(box, ending, status, expected):
    Child(box, [BUILD / "bin/ending_program", ending]).finish(status)
    box.wait_until_delivered()
    assert events.steps(box.path / "run") == [41]
    assert [alert["exit"] for alert in box.alerts()] == ([expected] if expected else [])
