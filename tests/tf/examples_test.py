"""The five problems, as a user runs them."""

import io
import sys

import numpy as np
import pytest
from PIL import Image

from support import events
from support.sandbox import REPO, Child


def run(box, name, *arguments):
    return Child(box, [sys.executable, REPO / "examples/tf" / f"{name}.py", *arguments]).finish()


def printed(child, name):
    return [
        line.split(" at step ")[1]
        for line in child.stderr.splitlines()
        if line.startswith(f"summaryd: '{name}'")
    ]


def test_a_tap_in_a_loss_prints_at_every_step(box):
    child = run(box, "tap_in_loss")
    assert [line[0] for line in printed(child, "error")] == list("0123")
    assert "[nan]" in child.stderr.replace(" ", "")
    (incident,) = box.alerts("runs")
    first = incident["first"]
    assert (incident["step"], first["op"], first["nan"]) == (2, "Log", 1)
    assert first["source"].endswith("tap_in_loss.py:14")
    assert "error" in [one["name"] for one in incident["followed"]]


def test_an_unused_tensor_of_integers_is_not_pruned(box):
    assert printed(run(box, "unused_tensor"), "gate/choice") == ["0: [2 0]", "1: [1 1]"]
    found = events.values(box.path / "runs/unused_tensor", "gate/choice")
    assert [(step, value.histo.sum) for step, value in found] == [(0, 2), (1, 2)]


@pytest.mark.parametrize("ops", [False, True])
def test_one_incident_names_where_the_nan_started(box, ops):
    run(box, "first_nan", *["--ops"] * ops)
    (incident,) = box.alerts("runs")
    first = incident["first"]
    assert (incident["step"], first["phase"], first["name"]) == (5, "backward", "length")
    if ops:
        path, line = first["source"].rsplit(":", 1)
        assert first["op"] == "Sqrt" and "ops.sqrt" in open(path).readlines()[int(line) - 1]  # noqa: SIM115
        saved = np.load(incident["evidence"])
        assert not saved["x"][2].any() and saved["op_input_0"][2] == 0


@pytest.mark.parametrize("arguments", [(), ("--hook",)])
def test_a_librarys_loop_logs_each_batch_and_loses_none(box, arguments):
    run(box, "library_loop", *arguments)
    folder = box.path / "runs/library_loop"
    assert events.scalars(folder, "brightness") == [(step, step) for step in range(5)]
    images = [
        Image.open(io.BytesIO(value.image.encoded_image_string))
        for _, value in events.values(folder, "input")
    ]
    assert [image.getpixel((0, 0))[0] for image in images] == list(range(5))
    steps, gains = zip(*events.scalars(folder, "model/gain"), strict=True)
    assert steps == tuple(range(5)) and list(gains) == sorted(set(gains))


def test_every_activation(box):
    assert run(box, "activations").stdout.splitlines() == [
        "{'hidden': (2, 8), 'head': (2, 3)}",
        "{'low': 0.0, 'high': 8.0}",
    ]
