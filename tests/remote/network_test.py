"""A job on one host, and the daemon on another."""

import shlex
import signal

from support import events
from support.sandbox import SUMMARYD
from support.waiting import wait_for


def test_a_partition_is_noticed_at_both_ends_and_heals_with_nothing_lost(box, network):
    job = box.token("--address", "desk")
    flags = ("--listen", "0.0.0.0:7006", "--lost-after", "1s")
    network.desk.start(SUMMARYD, "serve", "--logdir", "logs", *flags).read_line()
    trainer = box.trainer(env=job, launcher=network.node.enter)
    trainer.log(range(1000))
    assert trainer.do("w.flush(60)")

    network.cut()
    trainer.log(range(1000, 50_000))
    trainer.do("w.add_scalar('other', nan, 49_999)")
    wait_for(lambda: not trainer.do("w.flush(1)") and "is away" in trainer.stderr)
    (lost,) = wait_for(network.posts, timeout=90)
    assert (lost["reason"], lost["host"], lost["step"]) == ("lost", "node", 999)

    network.heal()
    wait_for(lambda: trainer.do("w.flush(5)"), timeout=120)
    assert events.steps(box.logdir / "run") == list(range(50_000))
    wait_for(lambda: len(network.posts()) == 3)
    assert {(post["reason"], post["state"]) for post in network.posts()[1:]} == {
        ("lost", "resolved"),
        ("nonfinite", "firing"),
    }


def test_a_node_with_no_route_out_streams_through_a_reverse_tunnel(box, network):
    ssh = shlex.split(network.start_sshd())
    job = box.token("--address", "localhost:7007")
    network.desk.start(SUMMARYD, "serve", "--logdir", "logs", "--tls").read_line()
    trainer = box.trainer(env=job, launcher=network.node.enter)
    for first in (0, 100):
        trainer.log(range(first, first + 100))
        assert not trainer.do("w.flush(5)")
        tunnel = network.desk.start(*ssh, "-N", "-R", "7007:127.0.0.1:7006", "gpu")
        wait_for(lambda: trainer.do("w.flush(5)"), what=tunnel.stderr)
        tunnel.kill()
    assert events.steps(box.logdir / "run") == list(range(200))


def test_attach_through_sshd_survives_a_dropped_link_and_fetches_only_new_bytes(box, network):
    ssh = network.start_sshd()
    source = box.path / '-it\'s a "run" $(touch hacked); dir'
    file = source / "-a b" / "events.out.tfevents.1.it's"
    events.append(file, events.scalar_frames([1.0] * 100_000))
    flags = ("--ssh", ssh, "--logdir", "logs", "--lost-after", "0s")
    attach = box.attach(f"gpu:{source}", *flags, launcher=network.desk.enter)
    mirror = box.logdir / "-a b"

    def received():
        with open(f"/proc/{network.desk.pid}/net/dev") as devices:
            return next(int(line.split()[1]) for line in devices if "wire" in line)

    before = received()
    assert before > file.stat().st_size
    network.stop_sshd()
    (lost,) = wait_for(network.posts)
    assert (lost["reason"], lost["host"]) == ("lost", "gpu")
    events.append(file, events.scalar_frames([2.0, float("nan")], 100_000))
    network.start_sshd()
    wait_for(lambda: len(network.posts()) == 3, what=attach.stderr)
    (alert,) = [post for post in network.posts() if post["reason"] == "nonfinite"]
    assert (alert["run"], alert["step"]) == ("-a b", 100_001)
    assert events.steps_up_to(100_001, mirror) == list(range(100_002))
    assert received() - before < file.stat().st_size / 20
    assert [path for path in source.rglob("*") if path.is_file()] == [file]
    assert not list(box.path.rglob("hacked"))

    def desk(*arguments, expect):
        return network.desk.start(SUMMARYD, *arguments, "--ssh", ssh).finish(expect)

    assert "100001" in desk("check", f"gpu:{source}", expect=1).stdout
    assert "cannot enter the folder" in desk("attach", "gpu:/nowhere", expect=2).stderr
    assert "Permission denied" in desk("attach", "nobody@gpu:/", expect=2).stderr
    inside = desk("attach", f"gpu:{source}", "--logdir", source / "x", expect=2)
    assert "inside the source" in inside.stderr


def test_a_host_with_busybox_alone_and_a_talkative_login_can_be_read(box, network):
    tools = box.path / "busybox"
    tools.mkdir()
    for name in ("sh", "find", "stat", "dd", "head", "date"):
        (tools / name).symlink_to("/bin/busybox")
    ssh = network.start_sshd(f"ForceCommand=echo Welcome; PATH={tools} exec sh")
    events.append(
        box.path / "runs/a b/events.out.tfevents.1", events.scalar_frames([1, float("inf")])
    )
    found = network.desk.start(SUMMARYD, "check", f"gpu:{box.path}/runs", "--ssh", ssh).finish(1)
    assert found.stdout.splitlines()[1].split() == ["a", "b", "loss", "1", "+Inf"]


def test_busybox_does_not_read_the_bytes_before_those_that_are_asked_for(box, network):
    tools, fetched = box.path / "busybox", box.path / "fetched"
    tools.mkdir()
    for name in ("sh", "find", "stat", "dd", "head", "tail", "date"):
        (tools / name).symlink_to("/bin/busybox")
    # A shell's counters include those of the children that it has waited for.
    ssh = network.start_sshd(f"ForceCommand=PATH={tools} sh; grep rchar /proc/$$/io >{fetched}")
    file = box.path / "runs/a/events.out.tfevents.1"
    events.append(file, events.scalar_frames([1.0] * 200_000))
    arguments = (f"gpu:{box.path}/runs", "--ssh", ssh, "--logdir", "logs")
    for step in (200_000, 200_001):
        fetched.unlink(missing_ok=True)
        events.append(file, events.scalar_frames([2.0], step))
        attach = box.attach(*arguments, launcher=network.desk.enter)
        attach.signal(signal.SIGTERM)
        attach.finish()
        read = int(wait_for(lambda: fetched.exists() and fetched.read_text()).split()[1])
        assert (read > file.stat().st_size / 4) == (step == 200_000)
