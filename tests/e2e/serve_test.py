"""`summaryd serve` and `summaryd status` as commands."""

import signal
import socket

import pytest

from support import events
from support.sandbox import SUMMARYD, Child
from support.waiting import wait_for


def one_line(box, *flags):
    refused = box.cli("serve", *flags, expect=2)
    (line,) = refused.stderr.splitlines()
    assert refused.stdout == ""
    return line


def test_a_busy_port_is_one_clear_line(box):
    box.serve()
    line = one_line(box, "--logdir", "other", "--listen", box.address)
    assert line == f"summaryd: cannot listen on {box.address}: Address already in use"


def test_a_port_that_is_busy_on_one_of_a_names_addresses_is_refused(box):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"localhost:{taken.getsockname()[1]}"
        assert "already in use" in one_line(box, "--logdir", "logs", "--listen", address)


def test_an_unwritable_logdir_is_one_clear_line(box):
    (box.path / "file").touch()
    assert "cannot create the logdir file/logs: Not a directory" in one_line(
        box, "--logdir", "file/logs"
    )
    box.mount_small_disk(box.logdir, "1m,ro")
    assert "cannot write to the logdir logs: Read-only" in one_line(box, "--logdir", "logs")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--logdir is required"),
        (["--logdir", "logs", "--listen", "7006"], "neither HOST:PORT"),
        (["--logdir", "logs", "--webhook", "file:///secret"], "not an http"),
        (["--logdir", "logs", "--colour"], "--colour"),
    ],
)
def test_a_bad_flag_is_one_clear_line(box, flags, cause):
    assert cause in one_line(box, *flags)


def test_listens_on_a_unix_socket(box):
    daemon = Child(box, [SUMMARYD, "serve", "--logdir", "logs", "--listen", "unix:socket"])
    daemon.read_line()
    box.run("summaryd.SummaryWriter('run', address='unix:socket').add_scalar('loss', 1, 0)")
    assert events.steps(box.logdir / "run") == [0]
    assert "already in use" in one_line(box, "--logdir", "logs", "--listen", "unix:socket")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_signal_drains_data_and_alerts(box, webhook, number):
    daemon = box.serve("--webhook", webhook.url)
    trainer = box.trainer()
    assert trainer.do("w.add_scalar('loss', nan, 0) or w.flush(30)")
    daemon.signal(number)
    daemon.finish()
    assert len(webhook.posts) == 1

    trainer.do("w.add_scalar('loss', nan, 1)")
    box.serve("--webhook", webhook.url)
    trainer.finish()
    assert (events.steps(box.logdir / "run"), len(webhook.posts)) == ([0, 1], 1)


def test_status_shows_runs_backlog_and_the_last_error(box):
    daemon = box.serve()
    trainer = box.trainer()
    assert trainer.do("[w.add_scalar('loss', 1, step) for step in range(7)] and w.flush(30)")
    counts = {"open_streams": 1, "written": 7, "backlog": 0, "dropped": 0, "refused": 0}
    assert box.status()["daemon"]["runs"] == [{"run": "run", **counts, "last_error": None}]
    assert box.cli("status").stdout.splitlines()[2].split() == ["run", "1", "7", "0", "0", "0", "-"]

    daemon.kill()
    trainer.do("[w.add_scalar('loss', 1, step) for step in range(5)] and None")
    wait_for(lambda: box.status()["spool"][0]["last_error"])
    (stream,) = box.status()["spool"]
    assert (stream["run"], stream["running"], stream["backlog"]) == ("run", True, 5)
    unreachable = box.cli("status", expect=1)
    assert "No daemon answers" in unreachable.stdout and "Connection refused" in unreachable.stdout
