"""`on = "finished"`, and a webhook with a body of its own."""

import json
import re
import signal

import pytest

from support.sandbox import BUILD, REPO, SUMMARYD, Child

JOB = """
writer = summaryd.SummaryWriter("run")
for step in range(1000):
    writer.add_scalar_dict({"accuracy": step / 1000, "train/loss": 1000.0 - step}, step)
writer.add_scalars("parts", {"a": 1}, 999)
"""


RUN = [SUMMARYD, "run", "--"]


@pytest.mark.parametrize(
    "ending",
    [
        "",
        "writer.close()",
        "sys.exit(0)",
        "try:\n    with writer: sys.exit(2)\nexcept SystemExit: pass",
        "writer.close(); writer.add_scalar('accuracy', 0.999, 999); writer.close()",
        "writer.close(); summaryd.SummaryWriter('run').close()",
    ],
)
def test_a_normal_end_is_told_once_with_its_last_values(box, configure, webhook, ending):
    configure({"on": "finished"})
    done = box.run(JOB + ending)
    (told,) = webhook.posts
    assert [told[key] for key in ("reason", "severity", "state", "step")] == [
        "finished",
        "info",
        "ended",
        999,
    ]
    assert told["last_values"] == [
        {"name": "train/loss", "step": 999, "value": 1},
        {"name": "accuracy", "step": 999, "value": 0.999},
    ]
    assert 0 < told["duration_seconds"] < 60 and "ALERT" not in done.stderr
    story = box.cli("explain", told["id"], "--logdir", ".").stdout
    assert (
        "the job finished at step 999, after " in story and '"train/loss" is 1 at step 999' in story
    )


def test_it_is_off_until_a_rule_asks(box, configure, webhook):
    configure()
    box.run(JOB)
    assert webhook.posts == [] == box.alerts()


@pytest.mark.parametrize(
    "ending",
    [
        "raise KeyError",
        "with writer: raise KeyError",
        "sys.exit(3)",
        "exit(3)",
        "raise SystemExit(1)",
        "writer.close(); raise SystemExit(1)",
        "writer.close(); raise KeyError",
        "writer.close(); raise KeyboardInterrupt",
        "writer.close(); os.abort()",
        "quit('no data')",
        "with writer: sys.exit(3)",
        "signal.signal(2, signal.default_int_handler); signal.raise_signal(signal.SIGINT)",
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit()); signal.raise_signal(signal.SIGTERM)",
    ],
)
def test_any_other_end_is_no_finish(box, configure, ending):
    configure({"on": "finished"})
    box.run(JOB + ending, expect=None)
    assert box.alerts(".", "--reason", "finished") == []


@pytest.mark.parametrize("launcher", [[], RUN], ids=["alone", "run"])
@pytest.mark.parametrize("status", [0, 1])
def test_each_run_of_a_job_waits_for_its_status(box, configure, webhook, launcher, status):
    configure({"on": "finished"})
    code = f"""
        for name in "ab":
            with summaryd.SummaryWriter(name) as writer:
                writer.add_scalar("loss", 1, 7)
        sys.exit({status})
    """
    box.run(code, expect=status, launcher=launcher)
    told = sorted((post["reason"], post["run"], post["step"]) for post in webhook.posts)
    assert told == ([("failed", "b", 7)] if status else [("finished", run, 7) for run in "ab"])


@pytest.mark.parametrize(
    ("shell", "ending", "told"),
    [
        ('"$@"; true', "", ["finished"]),
        ('"$@"; false', "", ["failed"]),
        ('"$@"; true', "writer.close(); os.abort()", []),
    ],
)
def test_under_run_the_whole_command_must_succeed(box, configure, webhook, shell, ending, told):
    configure({"on": "finished"})
    box.run(JOB + ending, expect=None, launcher=[*RUN, "sh", "-c", shell, "-"])
    assert [post["reason"] for post in webhook.posts] == told


@pytest.mark.parametrize(("ending", "told"), [("exit", "finished"), ("status", "failed")])
def test_a_cpp_program_finishes_only_with_status_0(box, configure, webhook, ending, told):
    configure({"on": "finished"})
    Child(box, [BUILD / "bin/ending_program", ending]).finish(None)
    assert [post["reason"] for post in webhook.posts] == [told]


def test_a_notebook_finishes_at_close(box, configure, webhook):
    configure({"on": "finished"})
    kernel = box.trainer()
    kernel.do("sys.modules['ipykernel'] = sys.ps1 = ''; c = summaryd.SummaryWriter('cell')")
    kernel.do("for _ in range(2): c.add_scalar('loss', 1, 0); c.close()")
    assert [(post["reason"], post["run"]) for post in webhook.posts] == [("finished", "cell")]


def test_it_mentions_what_still_fires(box, configure, webhook):
    configure({"on": "finished"})
    box.run(JOB + "writer.add_scalar('val/loss', nan, 999)")
    (told,) = [post for post in webhook.posts if post["reason"] == "finished"]
    assert ["val/loss" in headline for headline in told["still_firing"]] == [True]


def test_a_forked_child_and_another_rank_do_not_finish_the_run(box, configure, webhook):
    configure({"on": "finished"})
    job = box.trainer()
    job.do("if os.fork() == 0: w.add_scalar('x', 1, 0); w.close(); os._exit(0)\nos.wait()")
    box.run("summaryd.SummaryWriter('run', rank=1).close()")
    assert webhook.posts == []
    job.signal(signal.SIGKILL)


def recipes():
    text = (REPO / "docs/receivers.md").read_text()
    return re.findall(r"^body = '''(.*?)'''", text, re.M | re.S)


@pytest.mark.parametrize("index", range(3), ids=["Telegram", "Teams", "ntfy"])
def test_each_recipe_gives_json_in_which_a_tag_stays_text(box, webhook, index):
    tag = 'a"}, "b": "{{run}}\\é'
    box.configure([{"type": "webhook", "url": webhook.url, "body": recipes()[index]}])
    box.run(f"summaryd.SummaryWriter('run').add_scalar({tag!r}, nan, 7)")
    (body,) = webhook.posts
    assert body.keys() == json.loads(recipes()[index]).keys()
    text = (
        [body.get("text"), body.get("message")][index // 2]
        if index != 1
        else body["attachments"][0]["content"]["body"][0]["inlines"][0]["text"]
    )
    assert (
        text.startswith("ALERT (critical)")
        and "{{run}}" in text
        and "é" in text
        and "\nMore: " in text
    )


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ('{"text": "{{txet}}"}', 'did you mean "text"'),
        ('{"text": {{text}}}', "inside quotes"),
        ('{"text": "{{text"}', "no }}"),
        ("text={{text}}", "must be JSON"),
    ],
)
def test_a_wrong_body_is_refused_with_its_line(box, body, complaint):
    path = box.configure([{"type": "webhook", "url": "http://127.0.0.1:1", "body": body}])
    said = box.cli("config", "check", path, expect=None)
    assert said.process.returncode != 0 and ":5:" in said.stderr + said.stdout
    assert complaint in said.stderr + said.stdout
