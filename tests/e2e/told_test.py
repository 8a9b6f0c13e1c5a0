"""Under default settings, someone hears of each cause and of each failure."""

import signal
import time

import pytest

from support import events
from support.sandbox import delete_in_use
from support.waiting import wait_for

BY_EPOCH = """
    w = summaryd.SummaryWriter("run")
    for epoch in range(90):
        w.add_scalar("loss", nan if epoch >= {diverges} else 1 / (epoch + 1), epoch)
        w.add_scalar("val/precision", nan, epoch)
        if epoch == 0:
            w.flush(60)
"""


def firsts(alerts):
    return [(alert["first"]["name"], alert["step"]) for alert in alerts]


def test_a_harmless_nan_hides_no_divergence(box, folder, webhook):
    trainer = box.run(BY_EPOCH.format(diverges=60))
    assert firsts(webhook.posts) == [("val/precision", 0), ("loss", 60)]
    assert '"loss" is NaN in run "run" at step 60' in trainer.stderr


def test_a_harmless_nan_hides_no_crash(box, folder, webhook):
    trainer = box.trainer()
    trainer.do("w.add_scalar('val/precision', nan, 0)")
    wait_for(lambda: webhook.posts)
    print('"1 / 0"', file=trainer.process.stdin)
    trainer.finish(expect=1)
    assert [post["exit"] and post["exit"]["type"] for post in webhook.posts] == [
        None,
        "ZeroDivisionError",
    ]
    assert "then the job failed with ZeroDivisionError" in trainer.stderr


def test_a_silence_for_an_incident_does_not_cover_the_crash_after_it(box, folder, webhook):
    trainer = box.trainer()
    trainer.do("w.add_scalar('val/precision', nan, 0)")
    (post,) = wait_for(lambda: webhook.posts)
    box.cli("silence", "--logdir", folder, "--incident", post["id"], "--for", "1h")
    trainer.kill()
    assert wait_for(lambda: webhook.posts[1:])[0]["exit"] == {"reason": "died"}


def test_each_new_empty_class_is_named_to_receivers_and_on_stderr(box, folder, webhook):
    trainer = box.run("""
        w = summaryd.SummaryWriter("run")
        for evaluation in range(100):
            for number in range(100):
                w.add_scalar(f"class{number}", nan if number <= evaluation else 1, evaluation)
        w.add_scalar("loss", nan, 0)
    """)
    names = {f"class{number}" for number in range(100)} | {"loss"}
    assert {name for post in webhook.posts for name in post["tensors"]} == names
    assert [name for name in names if f'"{name}"' not in trainer.stderr] == []
    assert len(webhook.posts) <= len(names)


def test_a_loss_that_joins_an_incident_gets_a_follow_up_while_the_job_runs(box, webhook):
    trainer = box.trainer(env={"SUMMARYD_WEBHOOK": webhook.url})
    trainer.do("w.add_scalar('grad_norm', nan, 0)")
    wait_for(lambda: webhook.posts)
    trainer.do("w.add_scalar('loss', nan, 1)")
    wait_for(lambda: len(webhook.posts) == 2)
    assert [post["tensors"] for post in webhook.posts] == [["grad_norm"], ["grad_norm", "loss"]]
    assert webhook.requests[1].headers["X-Summaryd-Event"] == "updated"
    wait_for(lambda: trainer.do("w.flush(60)") and 'has spread to "loss"' in trainer.stderr)
    trainer.do("w.add_scalar('weights', nan, 2)")
    trainer.finish()
    assert len(webhook.posts) == 2 and "weights" not in trainer.stderr


def test_a_loss_that_spreads_to_500_tags_is_one_message(box, folder, webhook):
    trainer = box.run("""
        w = summaryd.SummaryWriter("run")
        for step in range(20):
            for tag in ["loss", *map(str, range(500))]:
                w.add_scalar(tag, nan if step >= 10 else 1, step)
    """)
    assert firsts(webhook.posts) == [("loss", 10)]
    assert len(trainer.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("start", "close", "expected"),
    [("0", False, [0, 1, 0]), ("0", True, [0, 1, 0]), ("cell * 5", True, [0])],
)
def test_a_new_writer_is_a_new_attempt_only_if_its_steps_start_again(
    box, folder, webhook, start, close, expected
):
    box.run(f"""
        writers = []
        for cell in range(3):
            w = summaryd.SummaryWriter("run")
            writers.append(w)
            for step in range({start}, {start} + 5):
                w.add_scalar("loss", nan if step >= cell % 2 else 1, step)
            w.close() if {close} else w.flush(60)
    """)
    assert [alert["step"] for alert in box.alerts()] == expected
    assert [post["step"] for post in webhook.posts] == expected


def test_writers_side_by_side_share_an_attempt(box, folder, webhook):
    box.run("""
        for cell in range(2):
            pair = [summaryd.SummaryWriter("run") for _ in range(2)]
            for step in range(5):
                for w in pair:
                    w.add_scalar("loss", nan if step >= 3 else 1, step)
            for w in pair:
                w.flush(60)
    """)
    assert firsts(webhook.posts) == [("loss", 3)] * 2


@pytest.mark.parametrize("name", ["urgent-*", "data-*", "control", "header", "job", "socket", "*"])
@pytest.mark.parametrize("kill_helper", [False, True])
def test_no_removed_spool_file_turns_alerts_off(box, webhook, name, kill_helper):
    box.configure([{"type": "webhook", "url": webhook.url}])
    trainer = box.trainer()
    trainer.log(range(10))
    assert trainer.do("w.flush(60)")
    for path in box.spooled(f"job-*/**/{name}"):
        if not path.is_dir():
            path.unlink()
    if kill_helper:
        box.kill_helpers()
    trainer.do("w.add_scalar('loss', nan, 10)")
    trainer.do("w.flush(60)")
    assert firsts(wait_for(lambda: webhook.posts)) == [("loss", 10)]
    trainer.do("other = summaryd.SummaryWriter('other'); other.add_scalar('loss', nan, 5)")
    trainer.finish()
    wait_for(lambda: len({post["id"] for post in webhook.posts}) == 2)
    assert events.steps(box.path / "run") == list(range(11))
    assert "not fully delivered" not in trainer.stderr


def test_an_idle_job_whose_job_file_was_removed_still_has_its_death_told(box, webhook):
    trainer = box.trainer(env={"SUMMARYD_WEBHOOK": webhook.url})
    assert trainer.do("w.flush(60)")
    old = box.helpers()
    box.spooled("job-*/job")[0].unlink()
    wait_for(lambda: box.helpers() and not set(old) & set(box.helpers()))
    trainer.kill()
    assert wait_for(lambda: webhook.posts)[0]["reason"] == "died"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_restarted_daemon_misses_a_dead_job_and_not_a_live_one(box, webhook, number):
    daemon = box.serve()
    dead = box.trainer("'dead'")
    assert dead.do("w.add_scalar('loss', nan, 7) or w.flush(60)")
    box.kill_helpers()
    dead.kill()
    delete_in_use(box.spool)
    box.trainer("'ended'").finish()
    live = box.trainer("'live'")
    assert live.do("w.flush(60)")
    daemon.signal(number)
    daemon.finish(expect=None)
    box.serve("--lost-after", "8s", "--webhook", webhook.url)
    wait_for(lambda: live.do("w.flush(60)"))
    wait_for(lambda: len(box.alerts(box.logdir)) > 1)
    assert [(a["run"], a["reason"], a["state"], a["step"]) for a in box.alerts(box.logdir)] == [
        ("dead", "nonfinite", "ended", 7),
        ("dead", "lost", "firing", 7),
    ]
    wait_for(lambda: [post for post in webhook.posts if post["reason"] == "lost"])


HANDLE = "signal.signal(signal.{0}, lambda *_: sys.exit(1)); signal.raise_signal(signal.{0})"


@pytest.mark.parametrize(
    ("ending", "status", "failed"),
    [
        ("sys.exit(3)", 3, True),
        ("raise SystemExit('bad config')", 1, True),
        ("w.close(); exit(2)", 2, True),
        ("sys.exit(0)", 0, False),
        ("raise KeyboardInterrupt", -2, False),
        ("signal.signal(2, signal.default_int_handler); signal.raise_signal(2)", -2, False),
        (HANDLE.format("SIGTERM"), 1, False),
        (HANDLE.format("SIGINT"), 1, False),
        (
            "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
            "try: signal.raise_signal(signal.SIGINT)\nexcept KeyboardInterrupt: sys.exit(1)",
            1,
            False,
        ),
    ],
)
def test_an_exit_status_is_a_failure_except_after_a_signal(box, webhook, ending, status, failed):
    code = f"w = summaryd.SummaryWriter('run')\nw.add_scalar('loss', 1, 9)\n{ending}"
    box.run(code, expect=status, env={"SUMMARYD_WEBHOOK": webhook.url})
    told = [(post["step"], post["exit"]) for post in webhook.posts]
    assert told == [(9, {"reason": "failed", "type": f"exit status {status}"})] * failed


def test_a_stored_exception_holds_no_secret(box, webhook):
    code = """
        summaryd.SummaryWriter("run")
        raise OSError(f"cannot reach https://me:hunter2@db/x with {os.environ['HF_TOKEN']}")
    """
    box.run(code, expect=1, env={"SUMMARYD_WEBHOOK": webhook.url, "HF_TOKEN": "hf_abcdefgh"})
    assert webhook.posts[0]["exit"]["message"] == "cannot reach https://me:***@db/x with ***"
    stored = b"".join(path.read_bytes() for path in (box.path / "run").iterdir())
    assert b"hunter2" not in stored and b"hf_abcdefgh" not in stored


def test_a_job_of_one_process_waits_for_no_ranks(box, webhook):
    """The least of ten waits shows how long the daemon gathers, however busy this machine is."""
    box.serve("--webhook", webhook.url)
    waits = {}
    for name, env in [("ranks", {"RANK": "0", "WORLD_SIZE": "2"}), ("alone", {})]:
        trainer = box.trainer(repr(name), env=env)
        assert trainer.do("w.flush(60)")
        for attempt in range(10):
            count = len(webhook.posts)
            trainer.do(f"for step in range(3): w.add_scalar('m{attempt}', 1, step)")
            started = time.monotonic()
            trainer.do(f"w.add_scalar('m{attempt}', nan, 3)")
            wait_for(lambda count=count: len(webhook.posts) > count)
            waits.setdefault(name, []).append(webhook.requests[-1].time - started)
    assert min(waits["alone"]) < 0.5 <= waits["ranks"][0]  # Later ones are shorter.


def abandon_job_with_its_own_url(box, webhook):
    box.configure([{"type": "webhook", "url_env": "HOOK"}])
    trainer = box.trainer(env={"HOOK": webhook.url + "/own"})
    assert trainer.do("w.flush(60)")
    box.kill_helpers()
    trainer.kill()
    (settings,) = box.spooled("job-*/receivers-*")
    return settings


def test_an_adopted_jobs_alert_goes_to_its_own_receivers(box, webhook):
    settings = abandon_job_with_its_own_url(box, webhook)
    assert settings.stat().st_mode & 0o777 == 0o600
    box.trainer("'next'", env={"HOOK": webhook.url + "/other"})
    wait_for(lambda: webhook.posts and not settings.exists())
    assert [request.path.rpartition("/")[2] for request in webhook.requests] == ["own"]
    assert not any(b"/own" in path.read_bytes() for path in (box.path / "run").iterdir())


def test_without_its_settings_an_adopted_jobs_alert_stays_pending(box, webhook):
    abandon_job_with_its_own_url(box, webhook).unlink()
    refused = box.cli("sync", expect=1, env={"HOOK": webhook.url + "/other"})
    assert "the environment variable HOOK is not set" in refused.stderr
    assert not webhook.requests
    box.cli("sync", "--use-environment", env={"HOOK": webhook.url + "/own"})
    assert [request.path.rpartition("/")[2] for request in webhook.requests] == ["own"]


def test_an_adopted_jobs_command_gets_that_jobs_environment(box):
    box.configure([{"type": "command", "command": ["sh", "-c", 'echo "$TEAM" > told']}])
    trainer = box.trainer(env={"TEAM": "own"})
    assert trainer.do("w.flush(60)")
    box.kill_helpers()
    trainer.kill()
    box.cli("sync", env={"TEAM": "other"})
    assert (box.path / "told").read_text() == "own\n"
