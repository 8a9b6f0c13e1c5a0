"""Daemons and helpers that are killed, frozen or absent."""

import signal

import pytest

from support import events
from support.sandbox import Sandbox
from support.waiting import wait_for

LOG_AND_END = """
    w = summaryd.SummaryWriter("run")
    for step in range(1000):
        w.add_scalar("loss", nan if step == 999 else step, step)
"""


def leave_a_backlog(box):
    """A job that ended while the daemon was away, and whose helper is gone."""
    box.use_daemon()
    box.run(LOG_AND_END + "    os._exit(0)")
    box.kill_helpers()


@pytest.mark.parametrize("fault", ["absent", "frozen"])
def test_an_outage_gives_one_warning_and_then_a_catch_up_with_findings_first(box, webhook, fault):
    box.use_daemon()
    if fault == "frozen":
        daemon = box.serve("--webhook", webhook.url)
    trainer = box.trainer()
    if fault == "frozen":
        assert trainer.do("w.flush(30)")
        daemon.signal(signal.SIGSTOP)
    # More than any buffer on the way holds: these calls return only if none of them waits.
    trainer.log(range(300_000))
    trainer.do("w.add_scalar('loss', nan, 300_000)")
    # With no timeout, only knowing that the daemon is away can end this.
    assert trainer.do("w.flush(None)") is False
    wait_for(lambda: trainer.do("w.flush(None)") or "No daemon has heard of it" in trainer.stderr)

    if fault == "frozen":
        daemon.signal(signal.SIGCONT)
    else:
        box.serve("--webhook", webhook.url)
    wait_for(lambda: trainer.do("w.flush(30)"))
    trainer.finish()

    tags = [
        value.tag for event in events.events(box.logdir / "run") for value in event.summary.value
    ]
    assert [tag == "loss" for tag in tags].index(False) < 50_000
    assert events.steps(box.logdir / "run") == list(range(300_001))
    assert [post["step"] for post in webhook.posts] == [300_000]
    assert trainer.stderr.count("warning") == trainer.stderr.count("is away") == 1


def test_a_slow_daemon_gets_everything(box):
    daemon = box.serve()
    trainer = box.trainer()
    for start in range(0, 100_000, 5000):
        daemon.signal(signal.SIGSTOP)
        trainer.log(range(start, start + 5000))
        assert trainer.do("w.flush(0.05)") is False
        daemon.signal(signal.SIGCONT)
    trainer.finish()
    assert events.steps(box.logdir / "run") == list(range(100_000))
    assert trainer.stderr.count("flush timed out with") == 1


@pytest.mark.parametrize("fault", ["absent", "frozen"])
def test_a_job_that_ends_in_an_outage_says_where_its_data_is_and_sync_delivers_it(box, fault):
    daemon = box.serve()
    daemon.signal(signal.SIGKILL if fault == "absent" else signal.SIGSTOP)
    trainer = box.trainer()
    trainer.do("other = summaryd.SummaryWriter('other')")
    trainer.log(range(1000))
    trainer.finish()
    assert "(1000 records waiting): " in trainer.stderr
    assert f"What is left is in {box.spool}/job-" in trainer.stderr
    assert "waiting for the delivery" not in trainer.stderr or fault == "frozen"

    assert "1000 records still in" in box.cli("sync", expect=1).stderr
    assert not box.helpers()
    daemon.kill()
    box.serve()
    # Each run has a second stream, with the exit status.
    assert "Delivered 4 streams" in box.cli("sync").stdout
    assert (events.steps(box.logdir / "run"), box.alerts()) == (list(range(1000)), [])
    assert "Nothing is waiting" in box.cli("sync").stdout
    assert not list(box.spool.glob("job-*"))


def test_sync_waits_for_a_helper_that_is_still_trying(box):
    box.use_daemon()
    box.run(LOG_AND_END + "    os._exit(0)")
    box.serve()
    box.cli("sync")
    assert events.steps(box.logdir / "run") == list(range(1000))


def test_sync_can_deliver_to_another_address(box):
    leave_a_backlog(box)
    box.address = Sandbox(box.path).address
    box.serve()
    box.cli("sync", "--address", box.address)
    assert events.steps(box.logdir / "run") == list(range(1000))


def test_the_next_helper_delivers_a_backlog_ahead_of_its_own_job(box, webhook):
    leave_a_backlog(box)
    box.serve("--webhook", webhook.url)
    box.run("summaryd.SummaryWriter('run').add_scalar('loss', 0, 1000)")
    box.wait_until_delivered()
    assert events.steps(box.logdir / "run") == list(range(1001))
    assert [post["step"] for post in webhook.posts] == [999]


def test_sync_delivers_a_job_that_had_no_address(box):
    box.abandon_job(range(1000))
    box.cli("sync")
    assert events.steps(box.path / "run") == list(range(1000))
    assert [(alert["reason"], alert["step"]) for alert in box.alerts()] == [("died", 999)]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_helper_that_dies_or_freezes_is_replaced(box, folder, webhook, number):
    trainer = box.trainer()
    assert trainer.do("w.add_scalar('bad', nan, 0) or w.flush(30)")
    wait_for(lambda: webhook.posts)
    for start in (0, 5000):
        trainer.log(range(start, start + 2500))
        old = box.signal_helpers(number)
        trainer.log(range(start + 2500, start + 5000))
        assert trainer.do("w.flush(60)")
        wait_for(lambda old=old: not set(old) & set(box.helpers()))
    trainer.finish()
    assert events.steps(folder) == list(range(10_000))
    assert (
        len(box.alerts())
        == len(events.alert_texts(folder))
        == len({post["id"] for post in webhook.posts})
        == 1
    )


def test_a_daemon_killed_before_it_notifies_does_so_after_its_restart(box, webhook):
    daemon = box.serve()
    trainer = box.trainer()
    assert trainer.do("w.add_scalar('loss', nan, 0) or w.flush(30)")
    daemon.kill()
    (box.logdir / "run/.summaryd-index").unlink(missing_ok=True)
    box.serve("--webhook", webhook.url)
    trainer.finish()
    assert [post["id"] for post in webhook.posts] == [alert["id"] for alert in box.alerts()]
    assert len(webhook.posts) == len(events.alert_texts(box.logdir / "run")) == 1


def test_a_missing_helper_program_raises_nothing_and_loses_nothing(box):
    trainer = box.run("    summaryd._writer.program.PATH = '/nowhere/summaryd'" + LOG_AND_END)
    assert "the helper: cannot start /nowhere/summaryd: No such file" in trainer.stderr
    box.cli("sync")
    assert events.steps(box.path / "run") == list(range(1000))


def test_a_close_and_an_exception_after_it_share_one_deadline(box):
    box.serve().signal(signal.SIGSTOP)
    trainer = box.trainer()
    print('"with w: 1 / 0"', file=trainer.process.stdin)
    trainer.finish(expect=1)
    # A wait reports after 5 s, so a second long wait would show.
    assert trainer.stderr.count("not fully delivered") == 2
    assert "waiting for the delivery" not in trainer.stderr.partition("not fully delivered")[2]
