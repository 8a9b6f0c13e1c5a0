"""Each kind of receiver, and what happens when one is down."""

import contextlib
import hashlib
import hmac
import html
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.servers import Alertmanager, MailServer
from support.waiting import wait_for
from support.webhook import Discord, PagerDuty, Slack, Webhook

DIVERGE = """
    for step in range(12):
        w.add_scalar("loss", step / 4, step)
    w.add_scalar("loss", nan, 12)
    w.add_histogram("weights", [nan], 12)
"""
RECOVER = """
    for step in range(13, 30):
        w.add_scalar("loss", 1.0, step)
        w.add_histogram("weights", [1.0], step)
    w.close()
"""
ONE_NAN = "summaryd.SummaryWriter('run').add_scalar('loss', nan, 1)"


def hook(server, kind="webhook", **more):
    return {"type": kind, "url": server.url, **more}


@pytest.fixture
def services(box, serving):
    """One of each service that people read, and a config for them."""
    found = [serving(s) for s in (Slack(), Discord(), PagerDuty(), MailServer(box))]
    slack, discord, pagerduty, mail = found
    receivers = [
        hook(slack, "slack"),
        hook(discord, "discord"),
        hook(pagerduty, "pagerduty", routing_key=PagerDuty.KEY),
        mail.receiver(),
    ]
    return (*found, receivers)


def test_each_service_gets_the_whole_story_and_its_end(box, configure, services):
    slack, discord, pagerduty, mail, receivers = services
    configure(receivers=receivers, group_wait="1s", tensorboard_url="http://board:6006")
    trainer = box.trainer()
    trainer.do(DIVERGE)
    wait_for(lambda: slack.posts and discord.posts and pagerduty.open and mail.mails)
    (alert,) = box.alerts()
    page = pagerduty.posts[0]["payload"]
    for text in (
        html.unescape(slack.posts[0]["text"]),
        discord.posts[0]["content"].replace("`", '"').replace("**", ""),
        page["summary"] + page["custom_details"]["text"],
        mail.mails[0].get_content(),
    ):
        assert 'ALERT (critical): "loss" is NaN in run "run" at step 12' in text
        assert f'Host "{alert["host"]}", rank 0' in text
        assert "last finite values: 1.75, 2, 2.25, 2.5, 2.75 (steps 7 to 11)" in text
        assert 'Then: "weights" at step 12' in text
        assert f"http://board:6006/?runFilter=run#numerics&incident={alert['id']}" in text
        assert f"summaryd explain {alert['id']}" in text
    assert mail.mails[0].recipients == ["a@example.org", "b@example.org"]

    trainer.do(RECOVER)
    wait_for(lambda: len(slack.posts) == len(discord.posts) == len(mail.mails) == 2)
    wait_for(lambda: not pagerduty.open)
    for text in (slack.posts[1]["text"], discord.posts[1]["content"], mail.mails[1]["Subject"]):
        assert "Resolved" in text


def test_a_real_alertmanager_fires_and_resolves(box, configure, webhook):
    alertmanager = Alertmanager(box, webhook)
    configure(receivers=[hook(alertmanager, "alertmanager", hold="0s")])
    trainer = box.trainer()
    trainer.do(DIVERGE)
    (fired,) = wait_for(lambda: webhook.posts)[0]["alerts"]
    (alert,) = box.alerts()
    assert {"run": "run", "rule": "default", "incident": alert["id"]}.items() <= fired[
        "labels"
    ].items()
    assert (fired["status"], fired["annotations"]["step"]) == ("firing", "12")
    trainer.do(RECOVER)
    wait_for(lambda: webhook.posts[-1]["status"] == "resolved")
    assert alertmanager.alerts() == []


def test_a_brief_nan_outlasts_alertmanagers_group_wait(box, webhook):
    box.configure([hook(Alertmanager(box, webhook), "alertmanager")])
    box.run("w = summaryd.SummaryWriter('run')\nif True:" + DIVERGE + RECOVER)
    assert [alert["state"] for alert in box.alerts()] == ["resolved"]
    assert wait_for(lambda: webhook.posts)[0]["status"] == "firing"


def test_a_sweep_of_200_runs_is_a_few_digests(box, services, webhook):
    slack, discord, _, mail, receivers = services
    box.configure([*receivers[:2], receivers[3], hook(webhook)])
    box.serve()
    box.run("""
        writers = [summaryd.SummaryWriter(f"sweep/{number}") for number in range(200)]
        for w in writers:
            w.add_scalar("loss", nan, 1)
    """)
    wait_for(lambda: all(r["delivered"] == 200 for r in box.status()["daemon"]["receivers"]), 120)
    assert len(webhook.posts) == 200
    bodies = [message.get_content() for message in mail.mails]
    for texts in ([p["text"] for p in slack.posts], [p["content"] for p in discord.posts], bodies):
        counts = [int((re.match(r"(\d+) incidents in", text) or [0, 1])[1]) for text in texts]
        assert sum(counts) == 200 and len(counts) <= 7
    assert len(set(re.findall(r"sweep/\d+", "".join(bodies)))) == 200


def test_users_text_stays_text(box, services, webhook):
    slack, discord, pagerduty, mail, receivers = services
    box.configure([*receivers, hook(webhook)], group_wait="1h")
    tag = "<!channel> @everyone `[x](http://e)` \x1b[2J\x9b\u202e\r\nBcc: e@example.org\r\n.\r\n"
    tag += "&" * 800
    trainer = box.run(
        f"""
        w = summaryd.SummaryWriter("<b>é**")
        for number in range(9):
            w.add_scalar({tag!r} + str(number), nan, 1)
        sys.stderr = open(os.devnull, "w")
        raise ValueError({tag!r})
        """,
        expect=1,
    )
    assert webhook.posts[0]["first"]["name"] == tag + "0"
    assert "&lt;!channel&gt;" in slack.posts[0]["text"]
    outside_code = "".join(discord.posts[0]["content"].split("`")[::2])
    assert not re.search(r"[@<\[]", outside_code)
    (message,) = mail.mails
    assert "Bcc" not in message and "<b>é**" in message["Subject"]
    assert message.get_content_type() == "text/plain" and len(message.recipients) == 2
    shown = [
        box.cli(*command, "--logdir", ".").stdout
        for command in (["alerts"], ["alerts", "--json"], ["explain", webhook.posts[0]["id"]])
    ]
    shown += [trainer.stderr, slack.posts[0]["text"], pagerduty.posts[0]["payload"]["summary"]]
    for text in shown:
        assert "everyone" in text and not re.search("[\x1b\x9b\u202e\r]|\nBcc", text)


def test_a_webhook_has_its_headers_and_a_signature(box, configure, webhook):
    box.env.update(KEY="hunter2", TOKEN="Bearer abc")
    more = {"secret_env": "KEY", "headers.X-Team": "ml", "headers_env.Authorization": "TOKEN"}
    configure(receivers=[hook(webhook, **more)])
    box.run(ONE_NAN)
    (request,) = webhook.requests
    signature = hmac.new(b"hunter2", request.body, hashlib.sha256).hexdigest()
    assert request.headers["X-Summaryd-Signature"] == f"sha256={signature}"
    assert (request.headers["X-Team"], request.headers["Authorization"]) == ("ml", "Bearer abc")


def test_a_command_gets_its_arguments_as_they_are_and_the_json(box, configure):
    script = box.path / "notify.py"
    script.write_text(
        f"#!{sys.executable}\nimport json, os, sys\n"
        "got = [sys.argv[1:], os.environ['SUMMARYD_EVENT'], json.load(sys.stdin)]\n"
        "json.dump(got, open('got', 'w'))"
    )
    script.chmod(0o755)
    configure(receivers=[{"type": "command", "command": ["./notify.py", "$HOME; a b", "*"]}])
    box.run(ONE_NAN)
    wait_for(lambda: "told at" in box.cli("explain", box.alerts()[0]["id"]).stdout)
    arguments, event, incident = json.loads((box.path / "got").read_text())
    assert (arguments, event, incident["step"]) == (["$HOME; a b", "*"], "opened", 1)


def test_a_command_that_hangs_is_killed_with_its_children(box):
    command = ["sh", "-c", "sleep 1000 & echo $! > pid; wait"]
    path = box.configure([{"type": "command", "command": command, "timeout": "1s"}])
    assert "did not finish in time" in box.cli("config", "test", path, expect=1).stdout
    child = Path(f"/proc/{(box.path / 'pid').read_text().strip()}")
    wait_for(lambda: not child.exists() or ") Z " in (child / "stat").read_text())


@pytest.mark.parametrize(
    "refusal",
    [
        (429, {"Retry-After": "2.5"}, ""),
        (429, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset-After": "2.5"}, ""),
    ],
)
def test_an_asked_pause_is_honoured(box, webhook, refusal):
    webhook.refusals = [refusal]
    box.configure([hook(webhook)])
    box.run(ONE_NAN)
    wait_for(lambda: webhook.posts)
    assert webhook.requests[1].time - webhook.requests[0].time >= 2.5


def test_a_dead_receiver_delays_nothing_and_shows_in_status(box, configure, serving, webhook):
    hanging, down = serving(Webhook()), serving(Webhook())
    hanging.gate.clear()
    down.refusals = [503] * 1000
    configure(
        receivers=[
            hook(hanging, name="hanging", timeout="10m"),
            hook(down, name="down"),
            hook(webhook, name="up"),
        ]
    )
    trainer = box.trainer()
    trainer.do("writers = [summaryd.SummaryWriter(f'run{number}') for number in range(20)]")
    trainer.do("for v in writers: v.add_scalar('loss', nan, 1)")
    assert trainer.do("all([v.flush(30) for v in writers])")

    def receivers():
        status = box.status()
        found = (status["daemon"] or status["helpers"][0])["receivers"]
        return [(r["name"], r["pending"], r["delivered"], r["error"]) for r in found]

    expected = [
        ("hanging", 20, 0, None),
        ("down", 20, 0, "it answered HTTP 503"),
        ("up", 0, 20, None),
    ]
    wait_for(lambda: receivers() == expected)
    assert re.search(r"down +webhook +20 +0 +0 +it answered HTTP 503", box.cli("status").stdout)


def test_a_served_job_exits_while_a_receiver_hangs(box, webhook):
    webhook.gate.clear()
    box.configure([hook(webhook, timeout="10m")])
    box.serve()
    assert "not fully delivered" not in box.run(ONE_NAN).stderr


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_pending_messages_survive_a_restart_and_others_are_not_repeated(box, serving, number):
    down, up, new = (serving(Webhook()) for _ in range(3))
    receivers = [hook(down, name="down"), hook(up, name="up")]
    box.configure(receivers, [{"runs": "run", "notify": "up"}])
    daemon = box.serve()
    down.refusals = [503] * 1000
    box.run(ONE_NAN)
    wait_for(lambda: up.posts).clear()
    box.run("w = summaryd.SummaryWriter('deep/run')\nif True:" + DIVERGE + RECOVER)
    wait_for(lambda: "up: told that" in box.cli("explain", box.alerts()[1]["id"]).stdout)
    daemon.signal(number)
    daemon.finish(None)
    down.refusals = []
    box.configure([*receivers, hook(new, name="new")])
    box.serve()
    wait_for(lambda: len(down.posts) == 2)
    assert (
        [p["state"] for p in down.posts] == [p["state"] for p in up.posts] == ["firing", "resolved"]
    )
    assert {post["run"] for post in wait_for(lambda: new.posts)} == {"deep/run"}


@pytest.mark.parametrize("status", [403, 503])
def test_a_corrected_receiver_gets_what_it_missed(box, serving, webhook, status):
    wrong = serving(Webhook())
    wrong.refusals = [(status, {"Retry-After": "1000"}, "")]
    box.configure([hook(wrong)])
    daemon = box.serve()
    trainer = box.trainer()
    trainer.do("w.add_scalar('loss', nan, 1)")
    wait_for(lambda: box.status()["daemon"]["last_error"])
    box.configure([hook(webhook)])
    daemon.signal(signal.SIGHUP)
    assert wait_for(lambda: webhook.posts)[0]["step"] == 1


def test_a_discord_webhook_that_is_gone_is_left_alone(box, serving):
    discord = serving(Discord())
    discord.refusals = [(404, {}, '{"message": "Unknown Webhook", "code": 10015}')]
    box.configure([hook(discord, "discord")])
    box.serve()
    for _ in range(2):
        box.run(ONE_NAN)
    wait_for(lambda: box.status()["daemon"]["receivers"][0]["failed"] == 2)
    assert len(discord.requests) == 1
    assert "Unknown Webhook" in box.status()["daemon"]["receivers"][0]["error"]


def test_secrets_reach_no_log(box, configure, serving):
    echo, mail = serving(Webhook()), serving(MailServer(box))
    echo.refusals = [
        (404, {}, json.dumps({"message": "no /secret-token for Bearer s3cr3t-abc"}))
    ] * 9
    configure(
        receivers=[
            hook(echo, **{"headers.Authorization": "Bearer s3cr3t-abc"}),
            mail.receiver(password="s3cr3t-def"),
            {"type": "command", "command": ["sh", "-c", "echo s3cr3t-ghi; exit 1"]},
        ]
    )
    box.run(ONE_NAN)
    explain = ("explain", box.alerts()[0]["id"])
    wait_for(lambda: all(w in box.cli(*explain).stdout for w in ("404", "password", "status 1")))
    # The job's owner-only spool folder holds its receivers' settings while a message waits.
    private = {*box.spooled("job-*/receivers-*"), box.path / "alerts.toml"}
    wait_for(lambda: not box.helpers() or box.spooled("job-*/stream-*"))
    texts = [box.cli(*explain).stdout.encode(), box.cli("status", "--json").stdout.encode()]
    for path in (Path(top, name) for top, _, names in os.walk(box.path) for name in names):
        with contextlib.suppress(FileNotFoundError):  # The helper may be clearing the spool.
            texts += [path.read_bytes()] if path.is_file() and path not in private else []
    assert not [text for text in texts if re.search(b"s3cr3t|secret-token", text)]


def test_config_test_reports_what_each_answered(box, services, serving, webhook):
    slack, _, pagerduty, mail, receivers = services
    archived = serving(Slack())
    archived.refusals = [(410, {}, "channel_is_archived")]
    path = box.configure(
        [
            *receivers,
            hook(Alertmanager(box, webhook), "alertmanager"),
            hook(archived, "slack", name="old"),
            {"type": "webhook", "url": f"http://{box.host}:1/secret-token"},
            {"type": "command", "command": "no-such-program"},
        ]
    )
    lines = box.cli("config", "test", path, expect=1).stdout.splitlines()
    expected = [
        r"slack +slack +ok +HTTP 200 \(ok\)",
        "discord +discord +ok +HTTP 200",
        r"pagerduty +pagerduty +ok +HTTP 202 \(Event processed\)",
        "email +email +ok +SMTP 250",
        "alertmanager +alertmanager +ok +HTTP 200",
        r"old +slack +FAILED +it answered HTTP 410 \(channel_is_archived\)",
        "webhook +webhook +FAILED +Could(n't| not) connect to server",
        "command +command +FAILED +cannot start no-such-program: No such file or directory",
    ]
    for line, pattern in zip(lines, expected, strict=True):
        assert re.fullmatch(pattern, line)
    assert "only_a_test" in slack.posts[0]["text"] and len(mail.mails) == 1
    assert len(pagerduty.posts) == 2 and not pagerduty.open
    assert len(box.cli("config", "test", path, "--receiver", "email").stdout.splitlines()) == 1


@pytest.mark.parametrize(
    ("server", "changes", "says"),
    [
        ({"scheme": "smtps"}, {}, "ok  SMTP 250"),
        ({}, {"password": "wrong"}, "refused the user and password"),
        ({}, {"ca_file": "/etc/ssl/certs/ca-certificates.crt"}, "its certificate is not"),
        ({"tls": False}, {}, "offers no TLS"),
        ({"tls": False}, {"tls": False}, "ok  SMTP 250"),
    ],
)
def test_mail_goes_over_tls_or_says_why_not(box, serving, server, changes, says):
    mail = serving(MailServer(box, **server))
    path = box.configure([mail.receiver(**changes)])
    assert says in box.cli("config", "test", path, expect=None).stdout
    assert len(mail.mails) == says.startswith("ok")


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "SSL_CERT_DIR"])
def test_the_hosts_issuers_follow_its_variables_and_ca_file_replaces_them(box, serving, variable):
    mail = serving(MailServer(box))
    subprocess.run(["openssl", "rehash", box.path], check=True, capture_output=True)
    env = {variable: str(mail.ca_file if variable == "SSL_CERT_FILE" else box.path)}
    receiver = mail.receiver()
    del receiver["ca_file"]
    path = box.configure([receiver])
    assert "is not trusted" in box.cli("config", "test", path, expect=None).stdout
    assert "ok  SMTP 250" in box.cli("config", "test", path, env=env).stdout
    box.configure([{**receiver, "ca_file": "/etc/ssl/certs/ca-certificates.crt"}])
    assert "is not from ca_file" in box.cli("config", "test", path, env=env, expect=None).stdout


def test_mail_that_is_deferred_is_retried(box, serving):
    mail = serving(MailServer(box))
    mail.refusals = ["451 greylisted"]
    box.configure([mail.receiver()])
    assert "it answered SMTP 451; will retry" in box.run(ONE_NAN).stderr
    assert "is NaN" in wait_for(lambda: mail.mails)[0]["Subject"]


def test_a_mail_server_that_is_slow_to_confirm_gets_one_copy(box, serving):
    server = serving(MailServer(box))
    server.confirm_after = 6
    box.configure([server.receiver()])
    box.serve()
    box.run("summaryd.SummaryWriter('run').add_scalar('loss', nan, 0)")
    wait_for(lambda: box.status()["daemon"]["receivers"][0]["delivered"])
    assert len(server.mails) == 1


@pytest.mark.parametrize("restart", [False, True])
def test_a_recipient_who_is_put_off_gets_the_same_mail_later(box, serving, restart):
    server = serving(MailServer(box))
    server.put_off = {"b@example.org"}
    box.configure([server.receiver()])
    daemon = box.serve()
    box.run("summaryd.SummaryWriter('run').add_scalar('loss', nan, 0)")
    daemon.wait_for_stderr("SMTP 450 for b@example.org; will retry")
    if restart:
        daemon.signal(signal.SIGTERM)
        daemon.finish()
        box.serve()
    server.put_off = set()
    wait_for(lambda: box.status()["daemon"]["receivers"][0]["delivered"])
    assert [mail.recipients for mail in server.mails] == [["a@example.org"], ["b@example.org"]]
    assert len({mail["Message-ID"] for mail in server.mails}) == 1


def test_an_escalation_pages_again_and_replaces_the_warning(box, serving):
    pagerduty = serving(PagerDuty())
    box.configure([hook(pagerduty, "pagerduty", routing_key=PagerDuty.KEY)])
    trainer = box.trainer()
    trainer.do("w.add_scalar('loss', inf, 0)")
    (warning,) = wait_for(lambda: set(pagerduty.open))
    trainer.do("w.add_scalar('loss', nan, 1)")
    wait_for(lambda: warning not in pagerduty.open)
    assert [post["payload"]["severity"] for post in pagerduty.posts[:2]] == ["warning", "critical"]
    assert len(pagerduty.open) == 1
    trainer.log(range(2, 20))
    trainer.finish()
    wait_for(lambda: not pagerduty.open)


def test_a_resolve_within_alertmanagers_hold_takes_effect_when_the_hold_ends(
    box, configure, webhook
):
    configure(receivers=[hook(Alertmanager(box, webhook), "alertmanager", hold="8s")])
    box.run("w = summaryd.SummaryWriter('run')\nif True:" + DIVERGE + RECOVER)
    wait_for(lambda: [post["status"] for post in webhook.posts] == ["firing", "resolved"])


def test_alertmanager_notifies_of_a_crash_after_a_nan(box, webhook):
    box.configure([hook(Alertmanager(box, webhook), "alertmanager")])
    trainer = box.trainer()
    trainer.do(DIVERGE)
    wait_for(lambda: webhook.posts)
    trainer.kill()
    wait_for(lambda: "the job died" in json.dumps(webhook.posts[1:]))
