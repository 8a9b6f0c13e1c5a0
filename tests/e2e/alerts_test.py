"""Alerts with no configuration."""

import signal
import socket

import pytest

from support import events
from support.sandbox import UNSHARE
from support.waiting import wait_for
from support.webhook import assert_told_with_its_end

OPEN = "w = summaryd.SummaryWriter('run')\nw.add_scalar('loss', 1.0, 41)\n"


def summary(alerts):
    return [(alert["reason"], alert["severity"], alert["step"]) for alert in alerts]


def test_a_lasting_nan_is_one_incident_that_shows_everywhere(box, folder, webhook):
    trainer = box.trainer()
    trainer.do("""
        for step in range(10_000):
            w.add_scalar("loss", nan if step >= 412 else 1.0, step)
            if step % 500 == 0:
                w.add_histogram("weights", [1.0, nan, inf] if step > 412 else [1.0], step)
    """)
    assert trainer.do("w.flush(30)")
    (alert,) = box.alerts()
    counts = {"nan": 1, "pos_inf": 0, "neg_inf": 0, "size": 1}
    place = {"step": 412, "rank": 0, "host": socket.gethostname()}
    assert alert["first"] == {"name": "loss", "phase": "summary", **place, **counts}
    expected = {
        "run": "run",
        "rule": "default",
        "reason": "nonfinite",
        "severity": "critical",
        "state": "firing",
        "step": 412,
    }
    assert expected.items() <= alert.items()
    assert [(tensor["name"], tensor["step"]) for tensor in alert["followed"]] == [("weights", 500)]

    line = f'"loss" is NaN in run "run" at step 412. More: summaryd explain {alert["id"]}'
    assert trainer.stderr.count("ALERT") == trainer.stderr.count(line) == 1
    logs = [path.read_text() for path in box.spool.glob("*.log")] + [box.children[0].stderr] * (
        folder.parent == box.logdir
    )
    assert "".join(logs).count(line) == 1
    (text,) = events.alert_texts(folder)
    assert all(part in text for part in ("`run`", "`loss`", "step 412", "is NaN", alert["id"]))
    assert '"loss" is NaN at step 412' in box.cli("alerts", "--logdir", folder).stdout

    trainer.finish()
    (post,) = webhook.posts
    assert (post["id"], post["state"], post["first"]) == (alert["id"], "firing", alert["first"])
    assert [alert["state"] for alert in box.alerts()] == ["ended"]


@pytest.mark.parametrize(
    ("call", "counts"),
    [
        ("add_histogram('x', [1, nan, inf, -inf, -inf], 7)", (1, 1, 2, 5)),
        ("add_image('x', [[[0.5, inf]]], 7)", (0, 1, 0, 2)),
        ("add_images('x', [[[[nan]]], [[[0.0]]]], 7)", (1, 0, 0, 2)),
    ],
)
def test_histograms_and_images_alert_with_their_counts(box, call, counts):
    box.run(f"summaryd.SummaryWriter('run').{call}")
    (alert,) = box.alerts()
    assert summary([alert]) == [("nonfinite", "critical", 7)]
    assert tuple(alert["first"][key] for key in ("nan", "pos_inf", "neg_inf", "size")) == counts


def test_a_best_loss_is_a_warning_and_takes_no_blame(box):
    box.run("""
        w = summaryd.SummaryWriter("run")
        for step in range(50):
            w.add_scalar("best_loss", inf, step)
            w.add_scalar("loss", inf if step >= 30 else 1.0, step)
    """)
    alerts = box.alerts()
    assert summary(alerts) == [("nonfinite", "warning", 0), ("nonfinite", "critical", 30)]
    assert [alert["first"]["name"] for alert in alerts] == ["best_loss", "loss"]


def test_scattered_nans_are_one_incident_that_resolves(box, folder, webhook):
    box.run("""
        w = summaryd.SummaryWriter("run")
        for step in range(10_000):
            w.add_scalar("loss", nan if step % 200 == 7 else 1.0, step)
    """)
    assert [(alert["step"], alert["state"]) for alert in box.alerts()] == [(7, "resolved")]
    assert [post["state"] for post in webhook.posts] == ["firing", "resolved"]
    assert len(events.alert_texts(folder)) == 2


@pytest.mark.usefixtures("folder")
def test_a_restarted_job_gets_a_new_incident(box, webhook):
    for _ in range(2):
        box.run(OPEN + "w.add_scalar('loss', nan, 42)")
    assert len({alert["id"] for alert in box.alerts()}) == len(webhook.posts) == 2


def test_a_notebook_cell_that_runs_again_gets_a_new_incident(box):
    trainer = box.trainer()
    for _ in range(2):
        trainer.do("w = summaryd.SummaryWriter('run'); w.flush(30); w.add_scalar('loss', nan, 1)")
        assert trainer.do("w.flush(30)")
    assert [alert["state"] for alert in box.alerts()] == ["ended", "firing"]


def test_ranks_share_a_helper_and_an_incident_whose_first_is_revised(box, folder, webhook):
    ranks = [box.trainer(env={"RANK": str(rank), "WORLD_SIZE": "3"}) for rank in range(3)]
    for rank, step in [(0, 11), (2, 10), (1, 11)]:
        assert ranks[rank].do(f"w.add_scalar('loss', nan, {step}) or w.flush(30)")
    assert len(box.helpers()) == 1
    for rank in ranks:
        rank.finish()
    (alert,) = box.alerts()
    assert (alert["step"], alert["first"]["rank"], alert["followed_count"]) == (10, 2, 2)
    assert len(webhook.posts) == 1
    assert [events.steps(folder / sub) for sub in (".", "rank_1", "rank_2")] == [[11], [11], [10]]


def test_a_webhook_that_fails_is_retried_and_its_url_stays_secret(box, folder, webhook):
    webhook.refusals = [503]
    trainer = box.run(OPEN + "w.add_scalar('loss', nan, 42)")
    assert "did not reach the webhook: it answered HTTP 503; will retry" in trainer.stderr
    wait_for(lambda: webhook.posts)
    written = [*folder.iterdir(), *box.spool.glob("*.log"), *box.path.glob("stderr-*")]
    assert not [path for path in written if b"secret-token" in path.read_bytes()]


@pytest.mark.parametrize("ending", ["os._exit(0)", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_a_killed_trainer_loses_nothing_and_its_last_nan_alerts(box, folder, webhook, ending):
    box.run(
        f"""
        w = summaryd.SummaryWriter("run")
        for step in range(1005):
            w.add_scalar("loss", nan if step == 1004 else step, step)
        {ending}
        """,
        expect=None,
    )
    box.wait_until_delivered()
    assert events.steps(folder) == list(range(1005))
    (alert,) = box.alerts()
    assert (alert["reason"], alert["step"], alert["exit"]) == (
        "nonfinite",
        1004,
        {"reason": "died"},
    )
    assert_told_with_its_end(webhook, alert)


@pytest.mark.parametrize(
    "ending", ["os._exit(0)", "os.abort()", "os.kill(os.getpid(), signal.SIGKILL)"]
)
def test_a_death_is_a_warning(box, ending):
    box.run(OPEN + ending, expect=None)
    box.wait_until_delivered()
    (alert,) = box.alerts()
    assert (summary([alert]), alert["first"]) == ([("died", "warning", 41)], None)


def test_a_death_is_noticed_while_forked_children_live_on(box):
    trainer = box.trainer()
    trainer.do("""
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
    """)
    trainer.kill()
    assert summary(wait_for(box.alerts)) == [("died", "warning", 0)]


@pytest.mark.parametrize(
    "ending",
    [
        "w.close(); os._exit(1)",
        "sys.exit(0)",
        "signal.signal(2, signal.default_int_handler); os.kill(os.getpid(), 2); signal.pause()",
        "try:\n    1 / 0\nexcept Exception:\n    (lambda: sys.excepthook(*sys.exc_info()))()",
        "import threading; threading.Thread(target=lambda: 1 / 0).start()",
        "sys.modules['ipykernel'] = sys.ps1 = ''; summaryd.SummaryWriter('run'); os._exit(0)",
    ],
)
def test_ordinary_endings_raise_no_alert(box, ending):
    box.run(OPEN + ending, expect=None)
    box.wait_until_delivered()
    assert (events.steps(box.path / "run"), box.alerts()) == ([41], [])


@pytest.mark.parametrize(
    "before", ["", "w.close()", "del w", "sys.excepthook = sys.__excepthook__"]
)
@pytest.mark.usefixtures("folder")
def test_an_uncaught_exception_is_reported_with_its_type_and_last_frame(box, webhook, before):
    trainer = box.run(f"{OPEN}{before}\ndef step():\n    raise KeyError('oops')\nstep()", expect=1)
    (alert,) = box.alerts()
    assert summary([alert]) == summary(webhook.posts) == [("failed", "critical", 41)]
    assert (alert["exit"]["type"], alert["exit"]["message"]) == ("KeyError", "'oops'")
    assert alert["exit"]["source"].endswith(".py:7 in step")
    assert "Traceback" in trainer.stderr and "the job failed after step 41" in trainer.stderr


@pytest.mark.usefixtures("folder")
def test_a_failure_is_listed_under_the_nan_that_it_followed(box, webhook):
    box.run(
        """
        with summaryd.SummaryWriter("run") as w:
            w.add_scalar("loss", nan, 5)
            raise FloatingPointError
        """,
        expect=1,
    )
    (alert,) = box.alerts()
    assert (alert["reason"], alert["exit"]["type"], alert["state"]) == (
        "nonfinite",
        "FloatingPointError",
        "ended",
    )
    assert_told_with_its_end(webhook, alert)


@pytest.mark.parametrize("ending", ["pass", "raise ValueError"])
def test_a_containers_first_process_loses_neither_data_nor_alert(box, folder, webhook, ending):
    box.run(
        f"""
        assert os.getpid() == 1
        w = summaryd.SummaryWriter("run")
        for step in range(20_000):
            w.add_scalar("loss", nan if step == 19_999 else step, step)
        {ending}
        """,
        launcher=[*UNSHARE, "--pid", "--fork"],
        expect=0 if ending == "pass" else 1,
    )
    assert not box.helpers()
    assert events.steps(folder) == list(range(20_000))
    (alert,) = box.alerts()
    assert (alert["exit"] or {}).get("type") == (None if ending == "pass" else "ValueError")
    assert alert["step"] == 19_999
    assert_told_with_its_end(webhook, alert)


def test_a_job_whose_every_process_gets_sigterm_is_stored_and_graded(box):
    trainer = box.trainer()
    trainer.do("[w.add_scalar('loss', step, step) for step in range(5000)] and None")
    box.signal_helpers(signal.SIGTERM)
    trainer.signal(signal.SIGTERM)
    wait_for(lambda: not box.helpers())
    assert events.steps(box.path / "run") == list(range(5000))
    assert summary(box.alerts()) == [("preempted", "info", 4999)]


def test_alerts_says_when_there_are_none_or_the_folder_is_missing(box):
    assert "No incidents" in box.cli("alerts", "--logdir", ".").stdout
    assert "nowhere: No such file" in box.cli("alerts", "--logdir", "nowhere", expect=2).stderr


def test_a_harmless_nan_metric_does_not_hide_a_later_divergence(box):
    box.run("""
        w = summaryd.SummaryWriter("run")
        for step in range(5100):
            if step % 100 == 0:
                w.add_scalar("precision", nan, step)
                w.add_scalar("grad_norm", nan if step >= 5000 else 1, step)
            w.add_scalar("loss", nan if step >= 5000 else 1, step)
    """)
    found = [(a["first"]["name"], a["step"], a["followed_count"]) for a in box.alerts()]
    assert found == [("precision", 0, 0), ("grad_norm", 5000, 1)]


def test_a_restarted_daemon_goes_on_retrying_for_a_job_that_has_ended(box, webhook):
    webhook.refusals = [503] * 100
    daemon = box.serve("--webhook", webhook.url)
    box.run("summaryd.SummaryWriter('deep/run').add_scalar('loss', nan, 42)")
    daemon.kill()
    webhook.refusals = []
    box.serve("--webhook", webhook.url)
    assert summary(wait_for(lambda: webhook.posts)) == [("nonfinite", "critical", 42)]


@pytest.mark.parametrize(
    ("launch", "ending", "expected"),
    [
        ("spawn.Process(target=child, daemon=True).start(); logged.wait()", "signal.pause()", []),
        ("p = spawn.Process(target=child); p.start(); p.join()", "sys.exit(0)", []),
        ("p = spawn.Process(target=child); p.start(); p.join()", "sys.exit(1)", ["exit status 1"]),
        ("p = spawn.Process(target=child); p.start(); p.join()", "raise KeyError", ["KeyError"]),
        ("__import__('torch').multiprocessing.spawn(child)", "raise KeyError", ["KeyError"]),
    ],
)
def test_the_end_of_a_spawned_child_is_graded(box, launch, ending, expected):
    box.run(
        f"""
        import functools, multiprocessing
        def work(logged, *_):
            w = summaryd.SummaryWriter("run")
            w.add_scalar("loss", 1.0, 41)
            logged.set()
            {ending}
        if __name__ == "__main__":
            spawn = multiprocessing.get_context("spawn")
            logged = spawn.Event()
            child = functools.partial(work, logged)
            {launch}
        """,
        expect=None,
    )
    box.wait_until_delivered()
    assert events.steps(box.path / "run") == [41]
    assert [alert["exit"].get("type") for alert in box.alerts()] == expected
