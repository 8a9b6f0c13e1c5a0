"""Releases of Python and the frameworks that are too old, or lack a private API."""

import ast
from pathlib import Path

import pytest

import summaryd
from summaryd._backends.floors import FLOORS
from support import events
from support.sandbox import REPO

REFUSED = """
import torch
{change}
writer = summaryd.SummaryWriter("run")
for call in ("summaryd.watch(model)", "summaryd.tap(model.weight, 'w')", "summaryd.capture(model)"):
    try:
        eval(call, {{"model": torch.nn.Linear(1, 1), "summaryd": summaryd}})
    except RuntimeError as error:
        print(error)
assert not torch.nn.modules.module._global_forward_hooks
writer.add_scalar("loss", torch.ones(()), 3)
"""


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ("torch.__version__ = '2.4.1+cu121'", "needs torch 2.5 or later"),
        ("del torch._C._current_graph_task_id", "with this release of torch"),
    ],
)
def test_a_watch_is_refused_at_the_call_and_the_writer_works(box, change, says):
    assert box.run(REFUSED.format(change=change)).stdout.count(says) == 3
    assert events.steps(box.path / "run") == [3]


@pytest.mark.parametrize(
    ("package", "call"),
    [
        ("keras", "summaryd.keras.Callback()"),
        ("tensorflow", "summaryd.tap(tensorflow.ones(1), 'x')"),
        ("jax", "summaryd.jax.check(1.0, 'x')"),
        ("lightning", "summaryd.lightning.Callback()"),
        ("transformers", "summaryd.transformers.Callback()"),
    ],
)
def test_each_framework_has_its_floor(box, package, call):
    code = f"""
        import {package}, summaryd.{package}
        writer = summaryd.SummaryWriter("run")
        sys.modules["{package}"].__version__ = "0.1.0"
        {call}
    """
    assert f"RuntimeError: summaryd needs {package} " in box.run(code, expect=1).stderr


def test_the_floors_are_the_releases_that_are_tested_and_documented():
    pins = (REPO / "tests/install/floors.txt").read_text().replace("-cpu", "")
    manual = (REPO / "docs/install.md").read_text().lower()
    for package in FLOORS.keys() - {"pytorch_lightning"}:
        floor = ".".join(map(str, FLOORS[package]))
        assert f"\n{package}=={floor}" in pins and f"{package} | {floor} |" in manual


def test_sitecustomize_is_written_for_python_3_6():
    path = Path(summaryd.__file__).parent / "_run/boot/sitecustomize.py"
    tree = ast.parse(path.read_text(), feature_version=(3, 6))
    assert "__future__" not in {x.module for x in ast.walk(tree) if isinstance(x, ast.ImportFrom)}
