"""The manual's recipe: Debian's HAProxy in front of two daemons with one logdir."""

import json
import re
import shutil

from support import events
from support.sandbox import REPO, SUMMARYD
from support.waiting import wait_for

RUNS, RANKS = 6, 2


def start_daemons(box, desk, *flags):
    """Returns them by their addresses."""
    keys = box.path / "keys"
    (keys / "proxy.pem").write_text(
        "".join((keys / x).read_text() for x in ("cert.pem", "key.pem"))
    )
    config = (REPO / "examples/haproxy.cfg").read_text().replace("/var/lib/summaryd", str(box.path))
    (box.path / "haproxy.cfg").write_text(config)
    daemons = {
        address: desk.start(
            SUMMARYD, "serve", "--logdir", "logs", "--tls", "--listen", address, *flags
        )
        for address in re.findall(r"server \w+ (127\S+)", config)
    }
    for daemon in daemons.values():
        daemon.read_line()
    desk.start(shutil.which("haproxy", path="/usr/sbin"), "-db", "-f", "haproxy.cfg")
    return daemons


def test_a_silent_host_is_lost_and_an_idle_one_is_not(box, network):
    job = box.token("--address", "desk")
    start_daemons(box, network.desk, "--lost-after", "1s")
    trainers = [
        box.trainer(repr(host.name), job, host.enter) for host in (network.desk, network.node)
    ]
    for trainer in trainers:
        trainer.log([0])
        wait_for(lambda trainer=trainer: trainer.do("w.flush(5)"))
    warnings = trainers[0].stderr.count("away")  # It may have started before the proxy.
    network.cut()
    (post,) = wait_for(network.posts)
    assert (post["run"], post["reason"]) == ("node", "lost")
    assert [one["run"] for one in box.alerts("logs")] == ["node"]
    assert trainers[0].stderr.count("away") == warnings


def test_ranks_meet_and_a_dead_daemon_loses_and_doubles_nothing(box, network):
    desk = network.desk
    job = box.token("--address", "desk")
    reader = box.token("--address", "desk", "--read", name="me.json")
    daemons = start_daemons(box, desk)
    launch = job | {"WORLD_SIZE": str(RANKS), "MASTER_ADDR": "node", "MASTER_PORT": "1"}
    ranks = [
        box.trainer(
            "'run0'",
            launch | {"RANK": str(rank)},
            [*network.node.enter, f"SUMMARYD_SPOOL={box.path}/spool-{rank}"],
        )
        for rank in range(RANKS)
    ]

    def train(steps, value="step"):
        for rank in ranks:
            rank.do(f"for step in {steps}:\n for w in all_: w.add_scalar('loss', {value}, step)")

    def flush():
        for rank in ranks:
            wait_for(lambda rank=rank: rank.do("all([w.flush(5) for w in all_])"))

    for rank in ranks:
        rank.do(f"all_ = [w, *(summaryd.SummaryWriter(f'run{{i}}') for i in range(1, {RUNS}))]")
    train(range(1000))
    flush()
    for address in daemons:
        status = desk.start(SUMMARYD, "status", "--json", "--address", address).finish().stdout
        assert {run["open_streams"] for run in json.loads(status)["daemon"]["runs"]} == {RANKS}
    train(range(1000, 9000))
    next(iter(daemons.values())).kill()
    train(range(9000, 10_000))
    train([10_000], "nan")
    flush()
    listed = network.node.start(SUMMARYD, "alerts", "--json", env=reader).finish().stdout
    found = sorted((one["run"], one["ranks"]) for one in json.loads(listed))
    assert found == [(f"run{i}", [0, 1]) for i in range(RUNS)]
    for folder in (box.logdir / f"run{i}" / name for i in range(RUNS) for name in ("", "rank_1")):
        assert events.steps(folder) == list(range(10_001))
