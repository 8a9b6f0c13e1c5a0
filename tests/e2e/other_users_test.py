"""What other users of a shared host can and cannot do. These need root, to become them."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest

from support import events
from support.board import Board
from support.sandbox import SUMMARYD, Child, Sandbox
from support.waiting import wait_for

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")

LOG = "summaryd.SummaryWriter('theirs').add_scalar('loss', 1, 0)"


def user(uid):
    """A launcher. The capability lets the user read this checkout, wherever it is."""
    ids = [f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
    return ["setpriv", *ids, "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]


@pytest.fixture
def box():
    folder = tempfile.mkdtemp()
    os.chmod(folder, 0o777)
    sandbox = Sandbox(folder)
    sandbox.spool.mkdir()
    sandbox.spool.chmod(0o1777)
    yield sandbox
    sandbox.close()
    shutil.rmtree(folder)


def as_user(box, uid, *arguments, expect=0, env=None):
    return Child(box, [*user(uid), SUMMARYD, *arguments], env).finish(expect)


def serve_as(box, uid, *flags):
    box.use_daemon()
    argv = [SUMMARYD, "serve", "--logdir", box.logdir, "--listen", box.address, *flags]
    daemon = Child(box, [*user(uid), *argv])
    assert "listening on" in daemon.read_line()
    return daemon


@pytest.mark.parametrize("listen", ["tcp", "ipv6", "unix"])
def test_a_default_daemon_admits_only_its_own_user_and_root(box, listen):
    if (
        listen == "ipv6"
        and "00000000000000000000000000000001" not in Path("/proc/net/if_inet6").read_text()
    ):
        pytest.skip("this host has no IPv6")
    if listen != "tcp":
        box.address = (
            f"unix:{box.path}/socket" if listen == "unix" else f"[::1]:{7100 + os.getpid() % 20000}"
        )
    daemon = serve_as(box, 5001)
    for command in (["status"], ["silence", "--for", "30d"]):
        refusal = as_user(box, 5002, *command, expect=2).stderr
        assert "only from its own user and root" in refusal and "--tls" in refusal
    assert "only from its own user and root" in box.run(LOG, launcher=user(5002)).stderr
    assert not (box.logdir / "theirs").exists()

    box.run(LOG.replace("theirs", "own"), launcher=user(5001))
    assert events.steps(box.logdir / "own") == [0]
    as_user(box, 5001, "silence", "--for", "1h", "--run", "a")
    box.cli("silence", "--for", "1h", "--run", "b")
    assert 'set by uid5001, mutes run "a"' in daemon.stderr
    assert 'set by root, mutes run "b"' in daemon.stderr
    assert "uid5001" in box.cli("silence").stdout


@pytest.mark.parametrize("listen", ["tcp", "unix"])
def test_insecure_opens_writing_only(box, listen):
    if listen == "unix":
        box.address = f"unix:{box.path}/socket"
    serve_as(box, 5001, "--insecure")
    box.run(LOG, launcher=user(5002))
    assert events.steps(box.logdir / "theirs") == [0]
    as_user(box, 5002, "status", expect=2)
    as_user(box, 5002, "silence", "--for", "1h", expect=2)
    assert "theirs" in as_user(box, 5001, "status").stdout


def test_with_tls_a_token_decides_and_not_the_user(box):
    job, admin = box.token(), box.token("--admin", "--name", "ops", name="admin.json")
    daemon = box.serve("--tls")
    box.run(LOG.replace("theirs", "roots"))
    box.run(LOG, launcher=user(5002), env=job)
    assert [folder.name for folder in box.logdir.glob("[a-z]*")] == ["theirs"]
    as_user(box, 5002, "silence", "--for", "1h", expect=2, env=job)
    as_user(box, 5002, "silence", "--for", "1h", env=admin)
    assert "(ops), mutes everything" in daemon.stderr


def test_a_colleagues_resume_goes_on_in_the_same_folders(box):
    (box.path / "run").mkdir()
    (box.path / "run").chmod(0o777)
    for step, uid in enumerate((5001, 5002, 5001)):
        code = f"""
            os.umask(0o022)
            w = summaryd.SummaryWriter("run")
            w.add_scalar("loss", 1, {step})
            w.add_scalars("acc", {{"top1": 1}}, {step})
        """
        assert box.run(code, launcher=user(uid)).stderr == ""
    assert events.steps(box.path / "run") == [0, 1, 2]
    assert events.steps(box.path / "run/acc_top1", "acc") == [0, 1, 2]


def test_a_colleagues_live_job_keeps_the_folder(box):
    (box.path / "run").mkdir()
    (box.path / "run").chmod(0o777)
    box.run("summaryd.SummaryWriter('run').add_scalar('loss', 1, 0)", launcher=user(5001))
    live = box.trainer(launcher=user(5002))
    assert live.do("w.flush(60)")
    for uid in (5001, 5003):
        box.run(f"summaryd.SummaryWriter('run').add_scalar('val', 1, {uid})", launcher=user(uid))
    (beside,) = wait_for(lambda: list(box.path.glob("run/job_*")))
    assert events.steps(beside, "val") == [5001, 5003]


def test_only_its_own_user_reads_from_a_daemon_or_from_tensorboards_port(box):
    serve_as(box, 5001)
    assert as_user(box, 5001, "alerts").stdout.startswith("No incidents")
    assert "own user" in as_user(box, 5002, "alerts", expect=2).stderr
    pid = Board.ours(box, box.logdir).child.process.pid
    child = Path(f"/proc/{pid}/task/{pid}/children").read_text().strip()
    address = re.search(r"provider=([\d.:]+)", Path(f"/proc/{child}/cmdline").read_text())[1]
    assert box.cli("alerts", "--address", address).stdout.startswith("No incidents")
    assert (
        "no daemon answers" in as_user(box, 5002, "alerts", "--address", address, expect=2).stderr
    )
