"""Rules, and how a config file is taken in."""

import os
import re
import signal
from pathlib import Path

import pytest

from support import events
from support.sandbox import BUILD, REPO, Child
from support.waiting import wait_for
from support.webhook import Webhook

OPEN = "w = summaryd.SummaryWriter('run')\n"


def gist(alerts):
    return [(a["reason"], a["rule"], a["severity"], a["step"], a["state"]) for a in alerts]


def test_rules_match_on_run_tensor_and_kind(box, configure, webhook):
    masks = {"runs": "llm/*", "tensors": "*mask*", "kinds": "-inf", "severity": "ignore"}
    configure(masks, {"name": "minor", "tensors": "precision", "severity": "info"})
    trainer = box.run("""
        for run, tag, value in [("llm/a", "a/mask", -inf), ("llm/b", "mask", nan),
                                ("cnn", "mask", -inf), ("llm/c", "precision", nan)]:
            with summaryd.SummaryWriter(run) as w:
                w.add_histogram(tag, [0, value], 1)
    """)
    assert [(a["run"], a["rule"], a["severity"]) for a in box.alerts()] == [
        ("llm/b", "default", "critical"),
        ("cnn", "default", "critical"),
        ("llm/c", "minor", "info"),
    ]
    assert [post["run"] for post in webhook.posts] == ["llm/b", "cnn"]
    assert trainer.stderr.count("ALERT") == 2


def test_a_rule_chooses_its_receivers(box, configure, serving):
    hooks = {name: serving(Webhook()) for name in ("team", "alice", "pager")}
    extras = {"team": {}, "alice": {"default": False}, "pager": {"min_severity": "critical"}}
    configure(
        {"runs": "alice", "notify": "alice"},
        {"runs": "minor", "severity": "warning"},
        {"runs": "hushed", "notify": []},
        receivers=[
            {"name": name, "type": "webhook", "url": hook.url, **extras[name]}
            for name, hook in hooks.items()
        ],
    )
    box.run("""
        for run in ("alice", "minor", "hushed", "other"):
            with summaryd.SummaryWriter(run) as w:
                w.add_scalar("loss", nan, 1)
    """)
    told = {name: [post["run"] for post in hook.posts] for name, hook in hooks.items()}
    assert told == {"team": ["minor", "other"], "alice": ["alice"], "pager": ["other"]}


@pytest.mark.parametrize("count", [3, 37])
def test_in_a_row_is_exact(box, configure, count):
    configure({"in_a_row": count})
    trainer = box.trainer()
    trainer.do(f"""
        for step in range({5 * count}):
            w.add_scalar("loss", nan if (step + 1) % {count} else 1.0, step)
        for step in range(1000, {999 + count}):
            w.add_scalar("loss", nan, step)
    """)
    assert trainer.do("w.flush(30)") and box.alerts() == []
    assert trainer.do("w.add_scalar('loss', nan, 2000) or w.flush(30)")
    assert gist(box.alerts()) == [("nonfinite", "rule-1", "critical", 1000, "firing")]


def test_a_tag_that_a_rule_waited_for_keeps_its_place_in_the_order(box, configure):
    configure({"tensors": "loss", "in_a_row": 5})
    box.run("""
        w = summaryd.SummaryWriter("run")
        for step in range(20):
            values = {"loss": nan if step >= 10 else 1, "norm": nan if step >= 11 else 1}
            w.add_scalar_dict(values, step)
    """)
    assert [(a["first"]["name"], a["step"]) for a in box.alerts()] == [("loss", 10)]


def test_bounds_spikes_and_quiet_are_off_by_default(box, configure):
    configure()
    box.run(OPEN + "for s in range(200): w.add_scalar('loss', 1e30 if s == 150 else 1.0, s)")
    assert box.alerts() == []


def test_a_bound_fires_and_resolves(box, configure, webhook):
    configure({"name": "norm", "on": "bound", "tensors": "grad*", "min": 0, "max": 100})
    box.run("""
        w = summaryd.SummaryWriter("run")
        for step in range(100):
            w.add_scalar("loss", 1e6, step)
            w.add_scalar("grad_norm", 250 if 40 <= step < 60 else 100, step)
            w.add_histogram("grads", [-3 if step == 41 else 0, 1], step)
    """)
    (alert,) = box.alerts()
    assert gist([alert]) == [("bound", "norm", "warning", 40, "resolved")]
    assert alert["message"] == '"grad_norm" is 250 at step 40, above the maximum of 100'
    assert (alert["first"]["value"], alert["followed"][0]["value"]) == (250, -3)
    assert [post["state"] for post in webhook.posts] == ["firing", "resolved"]
    (folder,) = (path.parent for path in box.path.rglob("*tfevents*"))
    assert events.steps(folder, "grad_norm") == list(range(100))
    assert "above the maximum" in events.alert_texts(folder)[0]


def test_a_spike_is_told_before_the_nan_and_explains_it(box, configure, webhook):
    configure({"on": "spike", "tensors": "loss"})
    trainer = box.trainer()
    trainer.do("for s in range(201): w.add_scalar('loss', 40 if s == 200 else 2 + s % 3 / 10, s)")
    assert gist(wait_for(lambda: webhook.posts)) == [("spike", "rule-1", "warning", 200, "firing")]
    trainer.do("w.add_scalar('loss', nan, 201)")
    trainer.finish()
    spike, nan = box.alerts()
    assert (spike["state"], nan["reason"], nan["step"]) == ("ended", "nonfinite", 201)
    assert nan["last_values"][-1] == {"step": 200, "value": 40}
    story = box.cli("explain", nan["id"][:6], "--logdir", ".").stdout
    assert (
        f'before, {spike["id"]} (warning): "loss" is 40 at step 200, a jump from about 2.1' in story
    )
    assert re.search(r"step 200 +40\n", story) and "webhook: told at" in story


def test_a_bound_in_the_last_data_of_a_job_ends_with_it(box, configure):
    configure({"on": "bound", "max": 299_998})
    box.run(OPEN + "for step in range(300_000): w.add_scalar('loss', step, step)")
    assert gist(box.alerts()) == [("bound", "rule-1", "warning", 299_999, "ended")]


def test_a_restarted_daemon_neither_doubles_a_bound_nor_forgets_it(box, webhook):
    box.configure([{"type": "webhook", "url": webhook.url}], [{"on": "bound", "max": 5}])
    daemon = box.serve()
    trainer = box.trainer()
    trainer.log(range(7))
    wait_for(lambda: "told at" in "".join(box.cli("explain", a["id"]).stdout for a in box.alerts()))
    daemon.kill()
    box.serve()
    trainer.log(range(7, 30), offset=-100)
    trainer.finish()
    assert gist(box.alerts()) == [("bound", "rule-1", "warning", 6, "resolved")]
    assert [post["state"] for post in webhook.posts] == ["firing", "resolved"]


def test_a_live_run_that_stops_logging_is_quiet_until_it_logs(box, configure, webhook):
    configure({"on": "quiet", "runs": "run", "after": "2s"})
    trainer = box.trainer()
    trainer.do("w.add_scalar('loss', 1, 7); other = summaryd.SummaryWriter('other')")
    (post,) = wait_for(lambda: webhook.posts)
    assert (post["reason"], post["first"], post["run"]) == ("quiet", None, "run")
    assert post["message"] == "the job logged nothing for 2s after step 7"
    trainer.do("w.add_scalar('loss', 1, 8); w.close()")
    assert gist(box.alerts()) == [("quiet", "rule-1", "warning", 7, "resolved")]
    assert [post["state"] for post in webhook.posts] == ["firing", "resolved"]


def test_endings_are_regraded(box, configure):
    configure({"on": "died", "severity": "ignore"}, {"on": "failed", "severity": "warning"})
    for ending in ("os._exit(1)", "raise KeyError"):
        box.run(OPEN + ending, expect=1)
    box.wait_until_delivered()
    assert gist(box.alerts()) == [("failed", "rule-2", "warning", 0, "ended")]


def test_stop_raises_once_on_every_rank_and_loses_nothing(box, configure, webhook):
    configure({"name": "halt", "tensors": "loss", "severity": "warning", "stop": True})
    other = box.trainer(env={"RANK": "1", "WORLD_SIZE": "2"})
    trainer = box.run(
        """
        w = summaryd.SummaryWriter("run")
        try:
            w.add_scalar(tag := "loss", nan, 2)  # The request may arrive before this call returns.
            assert w.flush(30)
            w.add_histogram(tag := "weights", [1.0], 2)
        except summaryd.Stopped as stop:
            w.add_scalar("saved", 1, 2)
            print(stop.incident, tag)
            raise
        """,
        env={"RANK": "0", "WORLD_SIZE": "2"},
        expect=1,
    )
    other.do("""
        def stopped():
            try:
                w.add_scalar("x", 1, 0)
            except summaryd.Stopped as stop:
                return stop.incident
    """)
    (alert,) = box.alerts()
    incident, last_tag = trainer.stdout.split()
    assert wait_for(lambda: other.do("stopped()")) == incident == alert["id"]
    assert (
        f'summaryd.Stopped: rule "halt" stops this job over incident {alert["id"]}'
        in trainer.stderr
    )
    assert (alert["severity"], alert["stop"], len(webhook.posts)) == ("warning", True, 1)
    (folder,) = [Path(top) for top, _, _ in os.walk(box.path) if top.endswith("/run")]
    assert events.steps(folder, last_tag) == events.steps(folder, "saved") == [2]
    other.finish()
    box.run(OPEN + "w.flush(30); w.add_scalar('loss', 1.0, 1)")


def test_stop_reaches_a_cpp_program(box):
    box.configure(rules=[{"stop": True}])
    program = Child(box, [BUILD / "bin/ending_program", "stop"]).finish(3)
    assert [alert["id"] for alert in box.alerts()] == program.stdout.split()


def test_reminders_come_while_it_fires(box, configure, webhook):
    configure(repeat="200ms")
    trainer = box.trainer()
    trainer.do("w.add_scalar('loss', nan, 1)")
    wait_for(lambda: len(webhook.posts) >= 3)
    trainer.do("for step in range(10): w.add_scalar('loss', 1, step)")
    trainer.finish()
    said = [request.headers["X-Summaryd-Event"] for request in webhook.requests]
    assert said == ["opened", *["repeated"] * (len(said) - 2), "resolved"]
    assert webhook.requests[2].time - webhook.requests[1].time >= 0.2
    assert len({post["id"] for post in webhook.posts}) == 1


def test_a_long_group_wait_gathers_and_does_not_hold_up_the_exit(box, configure, webhook):
    configure(group_wait="1h")
    trainer = box.trainer()
    assert trainer.do("w.add_scalar('loss', nan, 1) or w.flush(30)") and not webhook.posts
    trainer.do("w.add_scalar('norm', nan, 2)")
    assert "not fully delivered" not in trainer.finish().stderr
    assert [post["followed_count"] for post in webhook.posts] == [1]


@pytest.mark.parametrize("text", [b"[[rule]]\nseverty = 'ignore'", b"\x00\xff[", None])
def test_a_trainer_with_a_bad_config_warns_once_and_has_the_defaults(box, webhook, text):
    if text:
        (box.path / "bad.toml").write_bytes(text)
    trainer = box.run(
        "for run in 'ab': summaryd.SummaryWriter(run).add_scalar('loss', nan, 1)",
        env={"SUMMARYD_CONFIG": "bad.toml", "SUMMARYD_WEBHOOK": webhook.url},
    )
    (warning,) = (line for line in trainer.stderr.splitlines() if "ALERT" not in line)
    assert "SUMMARYD_CONFIG is NOT in force" in warning and "bad.toml" in warning
    assert [post["severity"] for post in webhook.posts] == ["critical"] * 2


def test_sighup_reloads_and_a_bad_file_leaves_the_old_rules(box):
    path = box.configure(rules=[{"name": "old", "severity": "info"}])
    daemon = box.serve()
    trainer = box.trainer()

    def rule_for(run):
        trainer.do(f"with summaryd.SummaryWriter({run!r}) as v: v.add_scalar('loss', nan, 1)")
        return box.alerts(box.logdir / run)[0]["rule"]

    path.write_text("[[rule]]\nnme = 'new'")
    daemon.signal(signal.SIGHUP)
    error = wait_for(lambda: box.status()["daemon"]["last_error"])
    assert "old config stays in force" in error and "alerts.toml:2:" in error
    assert rule_for("a") == "old"

    box.configure(rules=[{"name": "new"}, {"on": "bound", "max": 1}])
    daemon.signal(signal.SIGHUP)
    wait_for(lambda: "reloaded" in daemon.stderr)
    assert rule_for("b") == "new"
    assert trainer.do("w.add_scalar('loss', 2, 1) or w.flush(30)")
    assert [alert["reason"] for alert in box.alerts(box.logdir / "run")] == ["bound"]


def test_check_and_serve_name_every_mistake(box):
    path = box.configure([{"type": "slack", "url_env": "NO_URL"}], [{"notify": "slak"}], repeat="x")
    lines = box.cli("config", "check", path, expect=2).stderr.splitlines()
    assert [line.split(":")[1] for line in lines] == ["2", "7"]
    assert 'did you mean "slack"?' in box.cli("serve", "--logdir", "logs", expect=2).stderr

    box.configure([{"type": "slack", "url_env": "NO_URL"}])
    assert "NO_URL is not set" in box.cli("config", "check", path).stderr
    assert "NO_URL is not set" in box.cli("serve", "--logdir", "logs", expect=2).stderr
    assert "NO_URL is not set, so that receiver is OFF" in box.run(OPEN).stderr


RECIPES = [
    recipe
    for page in (REPO / "README.md", *sorted(REPO.glob("docs/*.md")))
    for recipe in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize(
    ("tag", "stops"), [("loss", True), ("train/loss", True), ("best_loss", False)]
)
def test_the_readmes_rule_stops_a_job_whose_loss_is_bad(box, webhook, tag, stops):
    (box.path / "readme.toml").write_text(RECIPES[0])
    job = box.run(
        f"""
        w = summaryd.SummaryWriter("run")
        for step in range(3):
            w.add_scalar({tag!r}, nan if {stops} else inf, step)
            w.flush(60)
        """,
        env={"SUMMARYD_CONFIG": "readme.toml", "SLACK_WEBHOOK_URL": webhook.url},
        expect=int(stops),
    )
    assert ("summaryd.Stopped" in job.stderr) == stops and webhook.posts


@pytest.mark.parametrize("number", range(max(len(RECIPES), 1)))
def test_the_recipes_in_the_docs_load(box, number):
    (box.path / "recipe.toml").write_text(RECIPES[number])
    assert "is valid" in box.cli("config", "check", "recipe.toml").stdout
