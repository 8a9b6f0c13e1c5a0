"""What the native module does for a watch's guard and for its replays."""

import math
import threading

import numpy as np

from summaryd import _native
from support import events

WHAT = "the layers' outputs are no longer checked"
REPORTS = f"""
    from summaryd import _native
    writer = summaryd.SummaryWriter("run")
    for model in range(200):
        _native.report_unchecked(writer, {WHAT!r}, f"TypeError: {{model}} at layers.py:40", 3)
    assert writer.flush(30)
    writer.add_scalar("loss", 1.0, 4)
    writer.close()
    """
MESSAGE = f"the watch failed, so {WHAT} (TypeError: 0 at layers.py:40)"


def test_a_lost_check_is_told_once_and_stops_no_job(box, configure, webhook):
    configure({"stop": True})
    assert box.run(REPORTS).stderr.count(MESSAGE) == 1
    (incident,) = box.alerts(".", "--reason", "unchecked")
    assert [
        incident[key] for key in ("reason", "severity", "step", "first", "stop", "message")
    ] == [
        "unchecked",
        "warning",
        3,
        None,
        False,
        MESSAGE,
    ]
    assert [body["message"] for body in webhook.posts] == [MESSAGE]
    assert "goes on without" in box.cli("explain", incident["id"], "--logdir", ".").stdout


def test_a_rule_grades_a_lost_check(box, configure):
    configure({"on": "unchecked", "severity": "critical"})
    box.run(REPORTS)
    assert [incident["severity"] for incident in box.alerts()] == ["critical"]


def test_any_text_can_be_reported(box, writer):
    _native.report_unchecked(writer, WHAT, "\udcff\n" + "é" * 100_000, 0)
    assert writer.flush(30)
    (incident,) = box.alerts()
    assert "(? éé" in incident["message"] and len(incident["message"]) < 1000


def test_a_replay_mutes_only_its_own_thread(box, writer):
    writer.add_scalar("loss", 1.0, 1)
    _native.set_replaying(True)
    try:
        assert _native.is_replaying()
        other = threading.Thread(target=writer.add_scalar, args=("loss", 2.0, 2))
        other.start()
        other.join()
        writer.add_scalar("loss", 3.0, 3)
        writer.add_scalar("loss", math.nan, 3, new_style=True)
        writer.add_scalars("group", {"a": math.nan}, 3)
        writer.add_histogram("histogram", np.full(4, math.nan), 3)
        writer.add_image("image", np.full((3, 2, 2), math.nan), 3)
        writer.add_text("text", "words", 3)
        writer.add_hparams({"rate": 1}, {"score": math.nan})
        _native.tap(writer, "tap", _native.Stats(nan=1, size=1), 3, 0, False)
        _native.purge(writer, 0)
        assert _native.latest_step(writer) == 2
        _native.report_unchecked(writer, WHAT, "", 2)
    finally:
        _native.set_replaying(False)
    writer.add_scalar("loss", 4.0, 4)
    assert writer.flush(30)
    assert events.scalars(writer.log_dir, "loss") == [(1, 1), (2, 2), (4, 4)]
    assert [incident["reason"] for incident in box.alerts()] == ["unchecked"]
    assert not any(path.is_dir() for path in (box.path / "run").iterdir())
