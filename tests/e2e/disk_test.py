"""Full, deleted and damaged storage."""

import re

import pytest

from support import events
from support.sandbox import delete_in_use, fill_disk
from support.waiting import wait_for


def flushed(trainer):
    return wait_for(lambda: trainer.do("w.flush(30)"))


@pytest.mark.parametrize("served", [False, True])
def test_a_full_log_disk_is_reported_still_alerts_and_loses_nothing(box, webhook, served):
    disk = box.mount_small_disk(box.logdir, "2m")
    box.env["SUMMARYD_WEBHOOK"] = webhook.url
    if served:
        box.serve()
    trainer = box.trainer("'logs/run', run='run'")
    trainer.log(range(100))
    flushed(trainer)
    filler = fill_disk(disk)
    trainer.log(range(100, 5000))
    trainer.do("w.add_scalar('loss', nan, 5000)")
    assert trainer.do("w.flush(None)") is False
    wait_for(lambda: webhook.posts)
    wait_for(lambda: trainer.do("w.flush(0)") or "ALERT (critical)" in trainer.stderr)
    assert trainer.stderr.count("is not being stored") == 1
    assert "No space left on device" in trainer.stderr
    assert "No space left" in wait_for(lambda: box.status()["spool"][0]["last_error"])

    filler.unlink()
    flushed(trainer)
    trainer.finish()
    assert events.steps(disk / "run") == list(range(5001))
    assert len(events.event_files(disk / "run")) == 2
    assert (
        len(box.alerts("logs")) == len(webhook.posts) == len(events.alert_texts(disk / "run")) == 1
    )


def test_a_deleted_logdir_is_reported_and_writing_resumes(box, folder, webhook):
    trainer = box.trainer()
    trainer.log(range(100))
    flushed(trainer)
    delete_in_use(box.logdir if folder.parent == box.logdir else folder)
    trainer.log(range(100, 200))
    trainer.do("w.add_scalar('loss', nan, 200)")
    flushed(trainer)
    # What the daemon had not yet synced comes back too.
    assert events.steps(folder) in (list(range(100, 201)), list(range(201)))
    trainer.finish()
    assert "was deleted" in trainer.stderr
    assert len(box.alerts()) == len(webhook.posts) == 1


def test_an_unwritable_log_dir_raises_nothing_and_still_alerts(box, webhook):
    (box.path / "file").touch()
    box.env["SUMMARYD_WEBHOOK"] = webhook.url
    trainer = box.run("summaryd.SummaryWriter('file/run').add_scalar('loss', nan, 3)")
    assert "Not a directory" in trainer.stderr and "`summaryd sync`" in trainer.stderr
    assert "ALERT (critical)" in trainer.stderr and len(webhook.posts) == 1
    (box.path / "file").unlink()
    box.cli("sync")
    assert events.steps(box.path / "file/run") == [3]


@pytest.mark.parametrize("limit", ["cap", "disk"])
def test_a_full_spool_refuses_bulk_first_and_findings_last(box, webhook, limit):
    if limit == "cap":
        box.env["SUMMARYD_SPOOL_CAP_MB"] = "4"
    else:
        box.mount_small_disk(box.spool, "4m")
    box.use_daemon()
    trainer = box.trainer()
    trainer.do("""
        import numpy
        for step in range(100_000):
            w.add_scalar("loss", step, step)
            if step % 100 == 0:
                w.add_image("image", numpy.zeros((3, 64, 64)), step)
        w.add_scalar("last", nan, 100_000)
    """)
    assert ("near its cap of 4 MiB" if limit == "cap" else "is nearly full") in trainer.stderr
    assert sum(path.stat().st_size for path in box.spool.glob("*/*/*")) <= 4 << 20
    dropped = box.status()["spool"][0]["dropped"]

    box.serve("--webhook", webhook.url)
    flushed(trainer)
    wait_for(
        lambda: (
            trainer.do("w.add_scalar('again', 1, 0) or w.flush(30)")
            and events.steps(box.logdir / "run", "again")
        )
    )
    trainer.do("w.close()")
    losses, images = (events.steps(box.logdir / "run", tag) for tag in ("loss", "image"))
    assert losses == list(range(len(losses))) and images == list(range(0, 100 * len(images), 100))
    assert 0 < images[-1] < losses[-1] - 1000 and losses[-1] < 99_999
    assert dropped == 101_001 - len(losses) - len(images)
    assert [post["first"]["name"] for post in webhook.posts] == ["last"]

    reported = int(re.search(r"dropped (\d+) records in all", trainer.stderr)[1])
    gaps = events.gaps(box.logdir / "run")
    assert {cause for cause, _ in gaps} == {"full"}
    assert dropped <= reported == sum(count for _, count in gaps)
    assert box.status()["daemon"]["runs"][0]["dropped"] == reported


def test_a_spool_disk_that_others_fill_causes_no_sigbus_and_keeps_findings(box):
    disk = box.mount_small_disk(box.spool, "1m")
    trainer = box.trainer()
    flushed(trainer)
    filler = fill_disk(disk)
    trainer.log(range(50_000))
    trainer.do("w.add_scalar('loss', nan, 50_000)")
    flushed(trainer)
    assert [alert["step"] for alert in box.alerts()] == [50_000]
    filler.unlink()
    trainer.finish()
    stored = len(events.steps(box.path / "run"))
    assert stored + sum(count for _, count in events.gaps(box.path / "run")) == 50_001


def test_a_small_spool_is_enough_while_the_daemon_keeps_up(box):
    box.env["SUMMARYD_SPOOL_CAP_MB"] = "1"
    trainer = box.trainer()
    for start in range(0, 100_000, 2000):
        trainer.log(range(start, start + 2000))
        assert trainer.do("w.flush(30)")
    trainer.finish()
    assert (events.steps(box.path / "run"), trainer.stderr) == (list(range(100_000)), "")


def test_a_deleted_spool_is_made_again(box):
    box.serve()
    trainer = box.trainer()
    trainer.log(range(10))
    flushed(trainer)
    delete_in_use(box.spool)
    flushed(trainer)
    trainer.log(range(10, 20))
    trainer.finish()
    assert (events.steps(box.logdir / "run"), box.alerts()) == (list(range(20)), [])
    assert "was deleted; starting a new one" in trainer.stderr


def abandoned_stream(box):
    box.abandon_job(range(5000))
    (stream,) = box.spooled("job-*/stream-*")
    return stream


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def truncate(path, size):
    path.write_bytes(path.read_bytes()[:size])


@pytest.mark.parametrize(
    ("damage", "least_lost", "most_lost"),
    [
        (lambda segments: overwrite(segments[1], 5000, b"\xff" * 200), 4, 6),
        (lambda segments: overwrite(segments[1], 0, bytes(4096)), 70, 90),
        (lambda segments: truncate(segments[-1], 10_000), 1, 1000),
        (lambda segments: segments[1].unlink(), 1300, 1400),
    ],
    ids=["overwritten", "no-preamble", "torn", "missing"],
)
def test_a_damaged_spool_yields_its_whole_records_and_counts_the_rest(
    box, damage, least_lost, most_lost
):
    damage(sorted(abandoned_stream(box).glob("data-*")))
    report = box.cli("sync").stdout
    stored = events.scalars(box.path / "run")
    lost = 5000 - len(stored)
    assert least_lost <= lost <= most_lost
    assert stored == sorted({(step, step) for step, _ in stored})
    assert events.gaps(box.path / "run") == [("damaged", lost)]
    assert f"Lost {lost} records to damage" in report


def test_a_spool_survives_damage_to_all_of_its_bookkeeping(box):
    stream = abandoned_stream(box)
    for path in (stream / "header", stream / "control", stream.parent / "job"):
        path.write_bytes(b"\xa5" * 100)
    box.cli("sync")
    assert events.steps(box.path / "run") == list(range(5000))


def test_a_stream_with_no_whole_header_is_set_aside_and_reported(box):
    for path in abandoned_stream(box).iterdir():
        overwrite(path, 30, b"????")
    assert "has no whole header" in box.cli("sync", expect=1).stderr
    assert len(list(box.spool.glob("damaged-*/data-*"))) > 1
    assert "Nothing is waiting" in box.cli("sync").stdout


def test_a_damaged_journal_yields_its_whole_incidents_and_counts_the_rest(box):
    box.serve()
    keeper = box.trainer()  # Keeps the run open, so that one journal gets all three.
    flushed(keeper)
    for step in range(3):
        box.run(f"summaryd.SummaryWriter('run').add_scalar('loss', nan, {step})")
    (journal,) = (box.logdir / "run").glob(".summaryd-incidents.*")
    second = box.alerts()[1]["id"].encode()
    journal.write_bytes(journal.read_bytes().replace(second, bytes(len(second))) + b"torn")

    assert [alert["step"] for alert in box.alerts()] == [0, 2]
    assert re.search(
        r"torn or corrupt: skipped \d+ bytes in 2 places", box.cli("alerts", "--logdir", ".").stderr
    )


def test_deleting_the_folder_does_not_double_a_firing_incident(box, folder, webhook):
    trainer = box.trainer()
    trainer.do("w.add_scalar('loss', nan, 0)")
    wait_for(lambda: webhook.posts)
    flushed(trainer)
    delete_in_use(folder.rename(box.path / "moved"))
    trainer.do("for step in range(1, 20): w.add_scalar('loss', nan, step)")
    trainer.finish()
    assert [alert["id"] for alert in box.alerts(folder)] == [post["id"] for post in webhook.posts]
    assert len(webhook.posts) == 1
