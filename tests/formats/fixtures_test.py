"""What released versions stored. Fixtures are added for new formats, and never changed."""

import math
import shutil

import pytest
import torch

from support import events
from support.sandbox import REPO

FIXTURES = REPO / "tests/fixtures"
INCIDENT = {
    "id": "d7c5c6308a41",
    "run": "fixture",
    "rule": "default",
    "reason": "nonfinite",
    "severity": "critical",
    "state": "ended",
    "step": 3,
    "exit": {
        "reason": "failed",
        "type": "ValueError",
        "message": "bad batch",
        "source": "/tmp/job/train.py:12 in step",
    },
    "host": "node1",
    "followed_count": 0,
}
FIRST = {
    "name": "loss",
    "phase": "summary",
    "rank": 0,
    "nan": 1,
    "pos_inf": 0,
    "neg_inf": 0,
    "size": 1,
}


def assert_whole(box, alert_texts):
    folder = box.logdir / "fixture"
    losses = [
        (step, "nan" if math.isnan(value) else value) for step, value in events.scalars(folder)
    ]
    assert losses == [(0, 0), (1, 0.5), (2, 1), (3, "nan"), (4, 2)]
    ((_, weights),), ((_, image),), ((_, note),) = (
        events.values(folder, tag) for tag in ("weights", "image", "note/text_summary")
    )
    assert (weights.histo.sum, image.image.width, note.tensor.string_val) == (3, 2, ["é".encode()])
    assert (events.gaps(folder), len(events.alert_texts(folder))) == ([("full", 1)], alert_texts)
    (alert,) = box.alerts(folder)
    assert INCIDENT.items() <= alert.items() and FIRST.items() <= alert["first"].items()
    assert box.cli("alerts", "--logdir", folder).stderr == ""

    (watched,) = box.alerts(box.logdir / "watched")
    assert (watched["id"], watched["step"], watched["first"]["shape"]) == (
        "9a22cd68d43c",
        2,
        [3, 2],
    )
    chain = [
        (tensor["phase"], tensor["name"]) for tensor in [watched["first"], *watched["followed"]]
    ]
    assert chain[:4] == [("input", "input"), ("forward", "0"), ("forward", "1"), ("loss", "loss")]


def deliver_spool(box):
    shutil.copytree(FIXTURES / "spool-1", box.spool)
    box.serve()
    assert box.cli("sync", "--address", box.address).stdout == "Delivered 2 streams.\n"


def test_spool_format_1_is_delivered_whole(box):
    deliver_spool(box)
    assert_whole(box, alert_texts=2)  # The NaN, and the job's failure.


def test_journal_format_1_is_read_whole(box):
    shutil.copytree(FIXTURES / "run-1", box.logdir, dirs_exist_ok=True)
    assert_whole(box, alert_texts=1)
    assert "default-webhook" in box.cli("explain", INCIDENT["id"], "--logdir", "logs").stdout
    assert "a long sweep" in box.cli("silence", "--logdir", "logs").stdout
    (evidence,) = box.logdir.glob("watched/*.pt")
    assert torch.load(evidence, weights_only=True)["batches"][0]["inputs"]["input"].isnan().all()


@pytest.mark.parametrize("index", ["kept", "lost"])
def test_a_released_folder_recognizes_what_it_holds(box, index):
    shutil.copytree(FIXTURES / "run-1", box.logdir, dirs_exist_ok=True)
    if index == "lost":
        (box.logdir / "fixture/.summaryd-index").unlink()
    deliver_spool(box)
    assert_whole(box, alert_texts=1)


def test_attach_format_1_goes_on_where_it_was(box):
    shutil.copytree(FIXTURES / "attach-1", box.path, dirs_exist_ok=True)
    (source,) = (box.path / "runs/fixture").iterdir()
    (start,) = box.logdir.glob(".summaryd-attach-*")
    # The name has the source's path in it, which only an attach can work out.
    box.attach("runs", "--logdir", "other").kill()
    (name,) = (box.path / "other").glob(".summaryd-attach-*.lock")
    stored = start.read_bytes()
    start = start.rename(box.logdir / name.stem)

    # Only a position that is honoured keeps this damage from being seen.
    damaged = bytearray(source.read_bytes())
    damaged[20] ^= 1
    source.write_bytes(damaged + events.scalar_frames([2.5], 3))
    attach = box.attach("runs", "--logdir", "logs")
    assert "warn" not in attach.stderr and "corrupt" not in attach.stderr
    assert events.steps(box.logdir / "fixture") == [0, 1, 2, 3]
    assert [(alert["id"], alert["step"]) for alert in box.alerts("logs")] == [("9b3d0df7eb43", 1)]
    assert start.read_bytes() == stored
