"""A job's own config and webhook, beside those of a shared daemon."""

import json
import signal

import pytest

from support.waiting import wait_for
from support.webhook import Webhook

NAN = "w = summaryd.SummaryWriter('run'); w.add_scalar('loss', 1, 0); w.add_scalar('loss', nan, 1)"


@pytest.fixture
def lab(box, serving):
    """The webhook of a daemon that ignores the tags below `lab/`."""
    hook = serving(Webhook())
    box.configure(
        [{"type": "webhook", "url": hook.url}], [{"tensors": "lab/*", "severity": "ignore"}]
    )
    hook.daemon = box.serve()
    return hook


@pytest.fixture
def own(box, lab, webhook):
    """Writes a job's config, whose alerts go to `webhook`. Returns the job's environment."""

    def write(*rules, receivers=({"type": "webhook", "url": webhook.url},)):
        path = box.configure(receivers, rules).rename(box.path / "own.toml")
        del box.env["SUMMARYD_CONFIG"]
        return {"SUMMARYD_CONFIG": str(path)}

    return write


def test_both_hear_once_of_one_incident_and_other_jobs_are_apart(box, lab, own, webhook):
    job = box.run(NAN, env=own())
    box.run(NAN.replace("'run'", "'other'"))
    mine, other = box.alerts("logs")
    assert [post["id"] for post in webhook.posts] == [mine["id"]]
    assert [post["id"] for post in lab.posts] == [mine["id"], other["id"]]
    assert job.stderr.count("ALERT") == 1
    story = box.cli("explain", mine["id"], "--logdir", "logs").stdout
    assert "webhook: told" in story and "webhook (the job's own): told" in story


def test_neither_config_mutes_the_other(box, lab, own, webhook):
    code = """
        w = summaryd.SummaryWriter("run")
        w.add_scalar("lab/x", nan, 0); w.add_scalar("mine/x", nan, 0)
    """
    box.run(code, env=own({"tensors": "mine/*", "severity": "ignore"}))
    assert [post["tensors"] for post in lab.posts] == [["mine/x"]]
    assert [post["tensors"] for post in webhook.posts] == [["lab/x"]]


def test_the_jobs_rules_page_only_the_jobs_receivers(box, lab, own, webhook):
    env = own({"on": "bound", "max": 5, "severity": "critical"}, {"on": "quiet", "after": "300ms"})
    trainer = box.trainer(env=env)
    trainer.log([1, 2, 9])
    wait_for(lambda: {post["reason"] for post in webhook.posts} == {"bound", "quiet"})
    trainer.finish()
    assert not lab.posts
    assert {one["reason"] for one in box.alerts("logs")} == {"bound", "quiet"}


def test_ranks_on_two_hosts_send_one_message_and_all_stop(box, lab, own, webhook):
    env = own({"tensors": "*loss", "stop": True})
    env |= {"WORLD_SIZE": "2", "MASTER_ADDR": "x", "MASTER_PORT": "1"}
    ranks = [
        box.trainer(env=env | {"RANK": str(n), "SUMMARYD_SPOOL": f"{box.path}/spool-{n}"})
        for n in range(2)
    ]
    bystander = box.trainer("'other'")
    for rank in ranks:
        assert rank.do("w.flush(30)")
    ranks[1].do("w.add_scalar('train/loss', nan, 0)")
    for rank in ranks:
        rank.do("""
            try:
                while w.flush(30): w.add_scalar("lr", 1, 1)
            except summaryd.Stopped as error: stop = error.incident
        """)
        assert rank.do("stop") == webhook.posts[0]["id"]
        rank.finish()
    bystander.do("for step in range(3): w.add_scalar('loss', nan, step); w.flush(30)")
    assert len(webhook.posts) == 1


def test_the_helper_runs_the_command_and_the_daemon_sees_no_secret(box, lab, own, webhook):
    command = ["sh", "-c", "cat >post; cat /proc/$PPID/cmdline >parent; echo $MINE >>post"]
    env = own(receivers=[{"type": "command", "command": command}])
    box.run(NAN, env=env | {"SUMMARYD_WEBHOOK": webhook.url, "MINE": "of the job"})
    assert (box.path / "parent").read_text().split("\0")[1] == "helper"
    post, variable = (box.path / "post").read_text().splitlines()
    assert (json.loads(post)["step"], variable) == (1, "of the job")
    assert len(webhook.posts) == 1
    stored = b"".join(path.read_bytes() for path in box.logdir.rglob("*") if path.is_file())
    assert webhook.url.encode() not in stored and b"$PPID" not in stored


def test_a_receiver_that_both_configs_have_hears_once(box, lab, own):
    box.run(
        NAN, env=own({"on": "bound", "max": 0}, receivers=[{"type": "webhook", "url": lab.url}])
    )
    assert sorted(post["reason"] for post in lab.posts) == ["bound", "nonfinite"]


def test_it_also_hears_once_if_the_jobs_rule_waits_for_a_streak(box, lab, own):
    code = NAN + "; [w.add_scalar('loss', nan, step) for step in range(2, 9)]"
    box.run(code, env=own({"in_a_row": 3}, receivers=[{"type": "webhook", "url": lab.url}]))
    assert [post["step"] for post in lab.posts] == [1]


def test_a_message_under_way_is_not_doubled_by_the_daemons_restart(box, lab, own, webhook):
    trainer = box.trainer(
        env=own(receivers=[{"type": "webhook", "url": webhook.url, "timeout": "1m"}])
    )
    webhook.gate.clear()
    trainer.do("w.add_scalar('loss', nan, 1)")
    wait_for(lambda: webhook.requests)
    lab.daemon.signal(signal.SIGKILL)
    webhook.gate.set()
    box.serve()
    wait_for(lambda: trainer.do("w.flush(5)"))
    trainer.finish()
    box.wait_until_delivered()
    assert len(webhook.posts) == 1


def test_the_job_keeps_its_config_if_the_file_is_gone_at_a_reconnect(box, lab, own, webhook):
    trainer = box.trainer(env=own())
    assert trainer.do("w.flush(30)")
    (box.path / "own.toml").unlink()
    lab.daemon.kill()
    box.serve()
    wait_for(lambda: trainer.do("w.add_scalar('loss', nan, 1) or w.flush(5)"))
    wait_for(lambda: webhook.posts)
    trainer.wait_for_stderr("goes on with the config that it had")


def test_a_mistake_in_the_jobs_config_is_told_and_the_daemons_holds(box, lab, own):
    job = box.run(NAN, env=own({"severity": "loud"}))
    assert "SUMMARYD_CONFIG is NOT in force" in job.stderr
    assert len(lab.posts) == 1
