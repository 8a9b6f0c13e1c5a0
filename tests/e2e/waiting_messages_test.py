"""An alert whose receiver is down outlives its job, with no server and beside one."""

import shutil

import pytest

from support import events
from support.waiting import wait_for


@pytest.fixture(params=["embedded", "served"])
def ended(request, box, webhook):
    """A job has ended with a NaN, and the webhook has refused it. Returns the run's folder."""
    if request.param == "served":
        box.serve()
    webhook.refusals = [503] * 1000
    job = box.run(
        "summaryd.SummaryWriter('run').add_scalar('loss', nan, 0)",
        env={"SUMMARYD_WEBHOOK": webhook.url},
    )
    assert "waits for the webhook (it answered HTTP 503)" in job.stderr
    assert "not fully delivered" not in job.stderr
    return (box.logdir if request.param == "served" else box.path) / "run"


def test_sync_fails_while_it_waits_and_then_sends_it_once(box, ended, webhook):
    box.kill_helpers()
    assert "waits for the webhook" in box.cli("sync", expect=1).stderr
    assert not box.spooled("job-*/stream-*/data-*")
    webhook.refusals.clear()
    box.cli("sync")
    assert "Nothing is waiting" in box.cli("sync").stdout
    assert [post["step"] for post in webhook.posts] == [0]
    assert events.steps(ended) == [0] and len(box.alerts(ended)) == 1


@pytest.mark.parametrize("helper_lives", [False, True])
def test_the_next_job_sends_it(box, ended, webhook, helper_lives):
    if not helper_lives:
        box.kill_helpers()
    webhook.refusals.clear()
    box.run("summaryd.SummaryWriter('run').add_scalar('loss', 1, 1)")
    box.wait_until_delivered()
    assert [post["step"] for post in webhook.posts] == [0]
    assert events.steps(ended) == [0, 1]


def test_a_deleted_run_is_not_made_again(box, ended, webhook):
    box.kill_helpers()
    webhook.refusals.clear()
    shutil.rmtree(ended)
    box.cli("sync")
    assert not list(ended.glob("*tfevents*"))


def test_it_does_not_hold_up_a_resume(box, ended, webhook):
    trainer = box.trainer()
    trainer.log([1])
    assert trainer.do("w.flush(30)") and events.steps(ended) == [0, 1]
    trainer.finish()
    webhook.refusals.clear()
    wait_for(lambda: box.cli("sync", expect=None).process.returncode == 0)
    assert len(webhook.posts) == 1
    assert not list(ended.glob("job_*"))
