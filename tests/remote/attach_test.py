import json
import os
import random
import signal
import subprocess
import time

import pytest

from support import events
from support.board import LOADERS, Board
from support.events import append, scalar_frames
from support.sandbox import SUMMARYD, Child, delete_in_use
from support.waiting import wait_for

NAN = float("nan")
NAME = "events.out.tfevents.1700000000.worker7"

WRITERS = """
import numpy as np, keras, tensorboardX, tensorflow as tf
from torch.utils import tensorboard

def values(step):
    return np.array([1, 2, nan if step == 3 else 3], np.float32)

for name, kind in [("torch", tensorboard.SummaryWriter), ("x", tensorboardX.SummaryWriter)]:
    with kind(f"runs/{name}") as w:
        for step in range(5):
            w.add_histogram("weights", values(step), step)
            w.add_scalar("loss", inf if step == 4 else 1, step)
            w.add_image("image", np.zeros((3, 2, 2)), step)
        w.add_pr_curve("curve", np.zeros(4), np.zeros(4), 0)
        w.add_hparams({"lr": 0.1}, {"score": 1.0})
with tensorboard.SummaryWriter("runs/new_style") as w:
    for step in range(5):
        w.add_scalar("loss", values(step)[2], step, new_style=True, double_precision=True)
with tf.summary.create_file_writer("runs/tf2").as_default():
    for step in range(5):
        tf.summary.histogram("weights", values(step), step)
        tf.summary.write("half", tf.constant(-inf if step == 4 else 1, tf.float16), step)
        tf.summary.text("note", "nan", step)
with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    loss = tf.compat.v1.placeholder(tf.float32, ())
    summary = tf.compat.v1.summary.scalar("loss", loss)
    with tf.compat.v1.summary.FileWriter("runs/tf1", session.graph) as w:
        for step in range(5):
            w.add_summary(session.run(summary, {loss: values(step)[2]}), step)
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
for epoch in range(4):
    model.fit(values(epoch), np.ones(3), initial_epoch=epoch, epochs=epoch + 1, verbose=0,
              callbacks=[keras.callbacks.TensorBoard("runs/keras")])
"""


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def stop(attach):
    attach.signal(signal.SIGTERM)
    return attach.finish()


def mirrored(folder, count):
    wait_for(lambda: len(events.steps(folder)) >= count)
    return events.steps(folder)


def test_every_writer_is_judged_and_mirrored_and_check_agrees(box):
    (box.path / "runs").mkdir()
    box.attach("runs", "--logdir", "logs")
    box.run(WRITERS)
    before = snapshot(box.path / "runs")
    expected = {
        **{"torch": "weights", "x": "weights", "tf2": "weights"},
        **{"new_style": "loss", "tf1": "loss", "keras/train": "epoch_loss"},
    }
    wait_for(lambda: len(box.alerts("logs")) >= len(expected))
    found = [(alert["run"], alert["first"]["name"], alert["step"]) for alert in box.alerts("logs")]
    assert sorted(found) == sorted((run, tag, 3) for run, tag in expected.items())
    (torch,) = box.alerts("logs", "--run", "torch")
    assert (torch["first"]["nan"], torch["first"]["size"]) == (1, 3)

    checked = json.loads(box.cli("check", "runs", "--json", expect=1).stdout)
    assert checked["errors"] == []
    assert {(entry["run"], entry["tag"], entry["step"]) for entry in checked["nonfinite"]} == {
        *found,
        ("torch", "loss", 4),
        ("x", "loss", 4),
        ("tf2", "half", 4),
    }
    for loader in LOADERS:
        board = Board.start(box, box.logdir, loader)
        board.expect_scalars("x", [(0, 1), (1, 1), (2, 1), (3, 1), (4, "Infinity")])
        board.expect_scalars("tf1", [(0, 3), (1, 3), (2, 3), (3, "NaN"), (4, 3)])
        assert len(board.json("plugin/images/images", run="torch", tag="image")) == 5
        assert f"summaryd/alerts/{torch['id']}" in board.texts("torch")
        assert board.get("plugin/graphs/graph", run="tf1")
    assert snapshot(box.path / "runs") == before


def test_a_first_attach_records_the_past_and_tells_only_of_the_living(box, webhook):
    box.configure([{"type": "webhook", "url": webhook.url}])
    runs = box.path / "runs"
    for run in ("dead", "copied"):
        append(runs / run / NAME, scalar_frames([1, NAN], age=3600))
    os.utime(runs / "dead" / NAME, (time.time() - 3600,) * 2)
    append(runs / "healed" / NAME, scalar_frames([NAN], age=300) + scalar_frames([1] * 20, 1))
    append(runs / "alive" / NAME, scalar_frames([1, NAN], age=3600) + scalar_frames([NAN], 2))
    attach = box.attach("runs")
    wait_for(lambda: webhook.posts)
    stop(attach)
    assert [(post["run"], post["step"], post["host"]) for post in webhook.posts] == [
        ("alive", 1, "worker7")
    ]
    assert {alert["run"]: alert["state"] for alert in box.alerts(attach.folder)} == {
        "dead": "ended",
        "copied": "ended",
        "healed": "resolved",
        "alive": "firing",
    }
    assert not events.steps(attach.folder / "alive")

    # What happens while nobody follows is news, however old it is by then.
    append(runs / "meanwhile" / NAME, scalar_frames([NAN]))
    os.utime(runs / "meanwhile" / NAME, (time.time() - 3600,) * 2)
    append(runs / "copied_late" / NAME, scalar_frames([1, NAN], age=3600))
    append(runs / "dead" / NAME, scalar_frames([NAN], 2))
    append(runs / "alive" / NAME, scalar_frames([1] * 20, 3, age=-60))
    attach = box.attach("runs")

    def told():
        return sorted(
            (p["run"], p["state"])
            for post in webhook.posts[1:]
            for p in post.get("incidents", [post])
        )

    wait_for(lambda: len(told()) >= 3)
    stop(attach)
    assert told() == [("alive", "resolved"), ("dead", "firing"), ("meanwhile", "firing")]
    assert len(box.alerts(attach.folder)) == 6


def test_rules_apply(box, webhook):
    box.configure(
        [{"type": "webhook", "url": webhook.url}],
        [
            {"tensors": ["metric"], "severity": "ignore"},
            {"on": "bound", "max": 10},
            {"on": "quiet", "after": "1s"},
        ],
    )
    (box.path / "runs").mkdir()
    attach = box.attach("runs")
    append(box.path / "runs" / NAME, scalar_frames([NAN], tag="metric") + scalar_frames([1, 11]))
    wait_for(lambda: len(box.alerts(attach.folder)) == 2)
    assert [(a["run"], a["reason"], a["step"]) for a in box.alerts(attach.folder)] == [
        (".", "bound", 1),
        (".", "quiet", 1),
    ]


def test_a_run_that_goes_on_in_another_file_is_not_quiet(box):
    box.configure(rules=[{"on": "quiet", "after": "4s"}])
    runs = box.path / "runs"
    runs.mkdir()
    box.attach("runs", "--logdir", "logs")
    for run in ("restarted", "stuck"):
        append(runs / run / NAME, scalar_frames([1]))

    def go_on():
        append(runs / "restarted" / f"{NAME}.2", scalar_frames([1], 1))
        return box.alerts("logs")

    wait_for(go_on)
    assert [alert["run"] for alert in go_on()] == ["stuck"]


def test_a_full_logdir_holds_back_no_alert_and_loses_nothing(box, webhook):
    box.configure([{"type": "webhook", "url": webhook.url}])
    disk = box.mount_small_disk(box.path / "disk", "24m")
    (disk / "ballast").write_bytes(bytes(23 << 20))
    (box.path / "runs").mkdir()
    attach = box.attach("runs", "--logdir", "disk/logs")
    append(box.path / "runs/a" / NAME, scalar_frames([1] * 50_000, tag="x" * 150))
    attach.wait_for_stderr("No space")
    append(box.path / "runs/a" / NAME, scalar_frames([1, NAN], 50_000))
    assert [post["step"] for post in wait_for(lambda: webhook.posts)] == [50_001]
    (disk / "ballast").unlink()
    assert mirrored(disk / "logs/a", 2) == [50_000, 50_001]
    assert events.steps(disk / "logs/a", "x" * 150) == list(range(50_000))
    stop(attach)
    assert len(webhook.posts) == 1


@pytest.mark.parametrize("prefix", ["", "far:"])
def test_a_symlink_doubles_nothing_and_the_file_names_its_host(box, prefix):
    runs = box.path / "runs"
    append(runs / "real/events.out.tfevents.1700000000.10.0.0.5.77.0", scalar_frames([NAN]))
    (runs / "latest").symlink_to("real")
    (runs / "loop").symlink_to(".")
    shell = box.path / "shell"
    shell.write_text("#!/bin/sh\nexec sh\n")
    shell.chmod(0o755)
    source = (f"{prefix}{runs}", "--ssh", shell)
    box.attach(*source, "--logdir", "logs")
    assert [(a["run"], a["host"]) for a in box.alerts("logs")] == [("real", "10.0.0.5")]
    assert "in 1 event file" in box.cli("check", *source, expect=1).stdout


def test_a_torn_tail_is_waited_for_and_damage_is_passed(box):
    file, mirror = box.path / "runs/a" / NAME, box.logdir / "a"
    data = scalar_frames([1, 2, 3])
    append(file, data[:-7])
    attach = box.attach("runs", "--logdir", "logs")
    assert events.steps(mirror) == [0, 1]
    append(file, data[-7:])
    assert mirrored(mirror, 3) == [0, 1, 2]
    assert "corrupt" not in attach.stderr
    append(file, scalar_frames([4], 3)[:-7] + scalar_frames([5, NAN], 4))
    assert mirrored(mirror, 5) == [0, 1, 2, 4, 5]
    assert f"corrupt at offset {len(data)}" in attach.stderr
    assert [alert["step"] for alert in wait_for(lambda: box.alerts("logs"))] == [5]


def test_files_that_rsync_replaces(box):
    file, copy, mirror = box.path / "far/a" / NAME, box.path / "runs/a" / NAME, box.logdir / "a"

    def rsync():
        subprocess.run(["rsync", "-aI", "far/", "runs/"], cwd=box.path, check=True)

    append(file, old := scalar_frames([1] * 10))
    rsync()
    attach = box.attach("runs", "--logdir", "logs")
    append(file, scalar_frames([1] * 10, 10))
    append(copy.with_name(f".{NAME}.Xy12Ab"), file.read_bytes())
    rsync()
    assert mirrored(mirror, 20) == list(range(20))

    copy.write_bytes(old)  # From a stale copy.
    append(box.path / "runs/b" / NAME, old)
    mirrored(box.logdir / "b", 10)
    append(file, scalar_frames([1], 20))
    rsync()
    assert mirrored(mirror, 21) == list(range(21))

    for first, count in ((100, 30), (200, 2)):
        total = len(events.steps(mirror)) + count
        file.write_bytes(scalar_frames([2] * count, first))
        rsync()
        assert mirrored(mirror, total)[-count:] == list(range(first, first + count))
    assert attach.stderr.count("replaced by another file") == 2


def test_kills_double_nothing(box):
    box.configure(rules=[{"on": "bound", "max": 10}])
    file, count = box.path / "runs/a" / NAME, 60_000
    values = [1.0] * count
    values[20_000], values[40_000] = NAN, 11
    data = scalar_frames(values)
    cuts = sorted(random.Random(1).sample(range(len(data)), 12))
    file.parent.mkdir(parents=True)
    for begin, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
        attach = Child(box, [SUMMARYD, "attach", "runs", "--logdir", "logs"])
        append(file, data[begin:end])
        attach.read_line()
        if end % 3:
            attach.wait_for_stderr("caught up")
        attach.kill() if end % 2 else stop(attach)
    stop(box.attach("runs", "--logdir", "logs"))
    assert events.steps(box.logdir / "a") == list(range(count))
    assert [(a["reason"], a["step"]) for a in box.alerts("logs")] == [
        ("nonfinite", 20_000),
        ("bound", 40_000),
    ]


def test_a_restarted_job_is_a_new_attempt_and_an_idle_one_ends(box):
    append(box.path / "runs/a" / NAME, scalar_frames([1, NAN]))
    box.attach("runs", "--logdir", "logs", "--alive-for", "1s")
    append(box.path / "runs/a" / f"{NAME}.2", scalar_frames([1, NAN], 2))
    wait_for(
        lambda: (
            [(a["step"], a["state"]) for a in box.alerts("logs")] == [(1, "ended"), (3, "ended")]
        )
    )


def test_a_file_that_was_deleted_meanwhile_ends_its_job_and_no_other_sources(box):
    for source, runs in (("runs", ("gone", "kept")), ("others", ("other",))):
        for run in runs:
            append(box.path / source / run / NAME, scalar_frames([1, NAN]))
        stop(box.attach(source, "--logdir", "logs"))
    (box.path / "runs/gone" / NAME).unlink()
    attach = box.attach("runs", "--logdir", "logs")

    def states():
        return {alert["run"]: alert["state"] for alert in box.alerts("logs")}

    wait_for(lambda: states()["gone"] == "ended")
    stop(attach)
    assert states() == {"gone": "ended", "kept": "firing", "other": "firing"}


@pytest.mark.parametrize("stopped", [True, False])
@pytest.mark.parametrize("whole_folder", [True, False])
def test_a_deleted_mirror_is_made_anew_in_order(box, webhook, stopped, whole_folder):
    box.configure([{"type": "webhook", "url": webhook.url}], rules=[{"on": "bound", "max": 10}])
    old, live, mirror = box.path / "runs/a" / NAME, box.path / f"runs/a/{NAME}.2", box.logdir / "a"
    append(old, scalar_frames([1, NAN, 1], age=3600))
    os.utime(old, (time.time() - 3600,) * 2)
    append(live, scalar_frames([1, 11], 3))
    attach = box.attach("runs", "--logdir", "logs")
    assert mirrored(mirror, 5) == list(range(5))
    before = [post["id"] for post in wait_for(lambda: webhook.posts)]
    if stopped:
        stop(attach)
    if whole_folder:
        mirror.rename(box.path / "moved")
        delete_in_use(box.path / "moved")
    else:
        for file in mirror.glob("events.*"):
            file.unlink()
    append(live, scalar_frames([11], 5))
    if stopped:
        attach = box.attach("runs", "--logdir", "logs")
    assert mirrored(mirror, 6) == list(range(6))
    append(live, scalar_frames([NAN], 6))
    wait_for(lambda: any(post["step"] == 6 for post in webhook.posts))
    stop(attach)
    assert events.steps(mirror) == list(range(7))
    found = sorted((alert["step"], alert["reason"]) for alert in box.alerts("logs"))
    # Of a journal that is deleted under it, a daemon writes again only what still fires.
    past = [] if whole_folder and not stopped else [(1, "nonfinite")]
    assert found == [*past, (4, "bound"), (6, "nonfinite")]
    assert 1 not in [post["step"] for post in webhook.posts]
    if not whole_folder:
        assert [post["id"] for post in webhook.posts if post["step"] == 4] == before


def test_a_sub_run_named_job_1_does_not_pass_for_a_mirror(box):
    for run in ("runs", "runs/job_1"):
        append(box.path / run / NAME, scalar_frames([1, 1]))
    stop(box.attach("runs", "--logdir", "logs"))
    (file,) = box.logdir.glob("events.*")
    file.unlink()
    stop(box.attach("runs", "--logdir", "logs"))
    assert len(list(box.logdir.glob("events.*"))) == 1
    assert events.steps(box.logdir) == [0, 1]


def test_a_mirror_beside_another_daemons_run_is_not_taken_for_deleted(box):
    box.serve()
    trainer = box.trainer()
    assert trainer.do("w.add_scalar('own', 1, 0) or w.flush(30)")
    append(box.path / "runs/run" / NAME, scalar_frames([1]))
    attach = box.attach("runs", "--logdir", "logs")
    (beside,) = (box.logdir / "run").glob("job_*")
    for file in (box.logdir / "run").glob("events.*"):
        file.unlink()
    append(box.path / "runs/run" / NAME, scalar_frames([1], 1))
    assert mirrored(beside, 2) == [0, 1]
    stop(attach)
    assert "made anew" not in attach.stderr


def test_summaryds_own_files_bring_their_findings(box):
    box.run(
        "w = summaryd.SummaryWriter('runs/a')\n"
        "w.add_histogram('h', [1, nan], 4); w.add_scalar('loss', 1, 5)"
    )
    box.attach("runs", "--logdir", "logs")
    assert [(a["first"]["name"], a["step"]) for a in box.alerts("logs")] == [("h", 4)]
    assert events.steps(box.logdir / "a") == [5]
    assert box.cli("check", "runs", expect=1).stdout.splitlines()[1].split()[:3] == ["a", "h", "4"]


def test_a_long_backlog_shows_progress(box):
    append(box.path / "runs/a" / NAME, scalar_frames([1] * 1000) * 400)
    slow = box.path / "slow"
    slow.write_text("#!/bin/sh\nsh | pv -qL 6m\n")
    slow.chmod(0o755)
    assert "catching up: " in box.attach(f"far:{box.path}/runs", "--ssh", slow).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["runs", "--logdir", "runs/mirror"], "inside the source"),
        (["runs", "--logdir", "link/mirror"], "inside the source"),
        (["runs", "--logdir", "runs"], "inside the source"),
        (["runs", "--logdir", "."], "inside the logdir"),
        (["."], "inside the source"),
        (["missing"], "No such file"),
        (["--", "-oProxyCommand=x:y"], "neither a folder nor a host"),
        (["gs://bucket/runs"], "is a URL"),
        (["runs", "--tensorboard"], "needs a --logdir"),
    ],
)
def test_refusals_leave_the_source_alone(box, arguments, cause):
    append(box.path / "runs" / NAME, scalar_frames([1]))
    (box.path / "link").symlink_to("runs")
    before = snapshot(box.path / "runs")
    assert cause in box.cli("attach", *arguments, expect=2).stderr
    assert snapshot(box.path / "runs") == before


def test_odd_folders_and_a_second_attach(box):
    append(box.path / "-a:b c" / "run" / NAME, scalar_frames([1]))
    (box.path / "-a:b c" / "loop").symlink_to(".")
    (box.path / "-a:b c" / "mirror").symlink_to(box.logdir)
    attach = box.attach("--logdir", "logs", "--", "-a:b c")
    assert "another attach" in box.cli("attach", "./-a:b c/", "--logdir", "logs", expect=2).stderr
    stop(attach)
    assert [path.name for path in box.logdir.iterdir() if path.is_dir()] == ["run"]


def test_check_has_an_exit_status_for_each_outcome(box):
    file = box.path / "runs/a" / NAME
    file.parent.mkdir(parents=True)
    assert "no event file" in box.cli("check", "runs", expect=2).stderr
    clean = scalar_frames([1, 2])
    append(file, clean + scalar_frames([3], 2)[:20])
    assert "2 values in 1 event file: all are finite" in box.cli("check", "runs").stdout

    flipped = bytearray(scalar_frames([3], 2))
    flipped[20] ^= 1
    file.write_bytes(clean + flipped + scalar_frames([NAN, NAN], 3))
    corrupt = box.cli("check", "runs", "--json", expect=2)
    assert f"a/{NAME} is corrupt at offset {len(clean)}" in corrupt.stderr
    report = json.loads(corrupt.stdout)
    assert [error["offset"] for error in report["errors"]] == [len(clean)]
    assert [entry["step"] for entry in report["nonfinite"]] == [3]
    file.write_bytes(clean + flipped)
    assert f"offset {len(clean)}" in box.cli("check", "runs", expect=2).stderr

    file.write_bytes(clean + scalar_frames([1], tag="x" * 50_000)[:400] + scalar_frames([NAN], 3))
    report = json.loads(box.cli("check", "runs", "--json", expect=2).stdout)
    assert (report["errors"][0]["offset"], report["nonfinite"][0]["step"]) == (len(clean), 3)


def test_check_and_attach_pass_over_a_file_that_is_no_event_file(box):
    events.append(box.path / "runs/a/events.out.tfevents.1", events.scalar_frames([1, 2]))
    (box.path / "runs/a/events.out.tfevents.0.csv").write_text("step,tag,value\n0,loss,1.0\n")
    checked = box.cli("check", "runs")
    assert "Checked 2 values in 1 event file" in checked.stdout
    attached = box.attach("runs", "--logdir", box.logdir)
    for output in (checked.stderr, attached.stderr):
        assert output.count('.csv" is no event file') == 1 and "corrupt" not in output
    assert events.steps(box.logdir / "a") == [0, 1]
