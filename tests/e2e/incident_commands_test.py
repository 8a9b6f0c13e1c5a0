"""`alerts`, `explain` and `silence`."""

import getpass
import json
import re

import pytest

from support.sandbox import SUMMARYD, Child
from support.waiting import wait_for


def diverge(box, *runs, tags=("loss",)):
    box.run(f"""
        for run in {runs}:
            with summaryd.SummaryWriter(run) as w:
                for tag in {tags}:
                    w.add_scalar(tag, nan, 1)
    """)


def test_alerts_is_a_table_with_filters(box):
    diverge(box, "llm/é", tags=("loss", "norm"))
    box.run("summaryd.SummaryWriter('cnn').add_scalar('best', inf, 0)")
    box.run("w = summaryd.SummaryWriter('llm/b'); raise KeyError", expect=1)
    heading, *rows = box.cli("alerts", "--logdir", ".").stdout.splitlines()
    assert [row[heading.index("RUN") :].split()[0] for row in rows] == ["llm/é", "cnn", "llm/b"]
    assert rows[0][heading.index("WHAT") :].startswith('"loss" is NaN at step 1')
    assert rows[0].endswith("then 1 more")
    for filters, runs in [
        (["--run", "llm/*"], ["llm/é", "llm/b"]),
        (["--run", "cnn", "--run", "*/b"], ["cnn", "llm/b"]),
        (["--tensor", "n*"], ["llm/é"]),
        (["--reason", "Failed"], ["llm/b"]),
        (["--severity", "critical", "--since", "1h"], ["llm/é", "llm/b"]),
        (["--state", "firing"], []),
        (["--since", "1ms"], []),
    ]:
        assert [alert["run"] for alert in box.alerts(".", *filters)] == runs
    assert "the filters hide 3" in box.cli("alerts", "--logdir", ".", "--run", "x").stdout
    wrong = box.cli("alerts", "--logdir", ".", "--state", "fring", expect=2)
    assert 'did you mean "firing"?' in wrong.stderr


def grave_then_harmless(box):
    """Returns the incidents: two critical ones, and then two of `info`."""
    box.configure(rules=[{"tensors": "harmless", "severity": "info"}])
    diverge(box, "runs/a", "runs/b")
    diverge(box, "runs/c", "runs/d", tags=("harmless",))
    return box.alerts()


def test_the_table_folds_info_unless_asked(box):
    alerts = grave_then_harmless(box)
    assert [alert["severity"] for alert in alerts] == ["critical"] * 2 + ["info"] * 2
    _, *rows, count = box.cli("alerts", "runs").stdout.splitlines()
    assert [row.split()[0] for row in rows] == [alert["id"] for alert in alerts[:2]]
    assert count == "2 info incidents not shown; --all lists them."
    assert box.cli("alerts", "runs/c").stdout == "1 info incident not shown; --all lists it.\n"
    for asking in (["--all"], ["--severity", "info"], ["--reason", "nonfinite"]):
        _, *rows = box.cli("alerts", *asking, "runs").stdout.splitlines()
        assert [row.split()[0] for row in rows] == [alert["id"] for alert in alerts]
    follower = Child(box, [SUMMARYD, "alerts", "runs", "--follow"])
    assert [follower.read_line().strip() for _ in range(4)][-1] == count
    for twice in (["--logdir", "runs"], ["--address", box.address]):
        assert "excludes" in box.cli("alerts", "runs", *twice, expect=2).stderr
    assert "No such file" in box.cli("alerts", "nowhere", expect=2).stderr


def test_explain_with_no_id_takes_the_latest_grave_incident(box):
    a, b, *_ = (alert["id"] for alert in grave_then_harmless(box))
    for arguments, explained in [
        ([], b),
        (["runs"], b),
        (["--logdir", "runs/a"], a),
        ([a, "runs"], a),
    ]:
        assert box.cli("explain", *arguments).stdout.startswith(f"Incident {explained}")
    assert "no critical or warning incident" in box.cli("explain", "runs/c", expect=2).stderr


def test_explain_with_no_id_asks_a_daemon(box):
    box.serve()
    diverge(box, "a", "b")
    assert 'in run "b"' in box.cli("explain", "--address", box.address).stdout.splitlines()[0]


@pytest.mark.parametrize("command", [[], ["alerts"], ["run"], ["config", "check"]])
def test_help_is_a_command_too(box, command):
    assert box.cli("help", *command).stdout == box.cli(*command, "--help").stdout
    assert 'no command "nope"' in box.cli("help", *command, "nope", expect=2).stderr


def test_follow_prints_news_and_ends_with_its_reader(box):
    diverge(box, "old")
    follower = Child(box, [SUMMARYD, "alerts", "--logdir", ".", "--follow", "--json"])
    assert json.loads(follower.read_line())["run"] == "old"
    trainer = box.trainer()
    trainer.do("w.add_scalar('loss', nan, 1)")
    assert json.loads(follower.read_line())["state"] == "firing"
    trainer.finish()
    assert json.loads(follower.read_line())["state"] == "ended"
    follower.process.stdout.close()
    assert follower.process.wait(60) == 0


def test_explain_tells_the_story_or_says_why_not(box):
    box.run(
        """
        w = summaryd.SummaryWriter("run")
        for step, loss in enumerate([0.5, 3e20, inf]):
            w.add_scalar("loss", loss, step)
        w.add_histogram("weights", [nan, 1], 2)
        raise OverflowError("too far")
        """,
        expect=1,
    )
    story = box.cli("explain", box.alerts()[0]["id"].upper(), "--logdir", "run").stdout
    parts = [
        '"loss" is +Inf at step 2',
        "0.5",
        "3e+20",
        '"weights"',
        "too far",
        "no receiver",
    ]
    assert re.search(".*".join(map(re.escape, parts)), story, re.DOTALL)
    assert "no incident" in box.cli("explain", "xyz", "--logdir", ".", expect=2).stderr


@pytest.mark.parametrize(
    ("match", "told"),
    [
        (["--run", "sweep/*"], ["other"]),
        (["--tensor", "loss"], ["other"]),
        (["--reason", "died"], ["sweep/1", "other"]),
        ([], []),
    ],
)
def test_a_silence_mutes_what_it_matches_and_is_recorded(box, configure, webhook, match, told):
    configure(group_wait="1h")
    where = [] if "SUMMARYD_ADDRESS" in box.env else ["--logdir", "."]
    silence = box.cli("silence", *where, "--for", "1h", *match).stdout.split()[1]
    diverge(box, "sweep/1")
    diverge(box, "other", tags=("loss", "norm"))
    assert [post["run"] for post in webhook.posts] == told
    assert [a["silenced_by"] for a in box.alerts()] == [
        None if run in told else silence for run in ("sweep/1", "other")
    ]


def test_a_silence_survives_a_restart_and_what_still_fires_is_told_after_it(box, webhook):
    daemon = box.serve("--webhook", webhook.url)
    silence = box.cli("silence", "--for", "2 days", "--comment", "known").stdout.split()[1]
    daemon.kill()
    box.serve("--webhook", webhook.url)
    assert re.search(
        rf"{silence} .* everything +{getpass.getuser()} +known", box.cli("silence").stdout
    )
    diverge(box, "ended")
    trainer = box.trainer()
    assert trainer.do("w.add_scalar('loss', nan, 1) or w.flush(30)")
    assert "(silenced)" in box.cli("alerts", "--logdir", "logs/run").stdout
    box.cli("silence", "--logdir", "logs", "--remove", silence)
    assert [post["run"] for post in wait_for(lambda: webhook.posts)] == ["run"]
    assert "No silence" in box.cli("silence").stdout


@pytest.mark.parametrize("where", [[], ["--logdir", "logs"]])
def test_a_silence_for_an_unknown_incident_is_kept_with_a_warning(box, where):
    box.serve()
    diverge(box, "sweep/1")
    (alert,) = box.alerts("logs")
    silence = ["silence", *where, "--for", "1h", "--incident"]
    assert box.cli(*silence, alert["id"][:6].upper()).stderr == ""
    assert 'warning: no incident "nope"' in box.cli(*silence, "nope").stderr
    assert 'incident "nope"' in box.cli("silence", *where).stdout


def test_a_silence_runs_out(box, webhook):
    box.env["SUMMARYD_WEBHOOK"] = webhook.url
    trainer = box.trainer()
    box.cli("silence", "--logdir", "run", "--for", "3s")
    trainer.do("w.add_scalar('loss', nan, 1)")
    wait_for(lambda: webhook.posts)
    assert "No silence" in box.cli("silence", "--logdir", "run").stdout


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--logdir", ".", "--run", "a"], "say how long"),
        (["--logdir", ".", "--for", "2"], "not a duration"),
        (["--logdir", ".", "--for", "1h", "--reason", "spiek"], 'did you mean "spike"?'),
        (["--logdir", ".", "--remove", "../x"], "no silence"),
        (["--logdir", "nowhere", "--for", "1h"], "No such file"),
        (["--for", "1h"], "no daemon answers"),
    ],
)
def test_a_wrong_silence_is_refused(box, flags, says):
    box.use_daemon()
    assert says in box.cli("silence", *flags, expect=2).stderr
