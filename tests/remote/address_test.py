"""The addresses that a daemon gives in its messages."""

import json
import math
import re

import pytest

from support.rpc import Client
from support.sandbox import SUMMARYD
from support.waiting import wait_for

NAN = "summaryd.SummaryWriter('run').add_scalar('loss', nan, 3)"
# Passes each connection to the first address on to the second, as a proxy or a tunnel does.
FORWARD = """
import socket, threading
def copy(source, sink):
    while data := source.recv(65536):
        sink.sendall(data)
listener = socket.create_server({!r})
print(flush=True)
while True:
    ends = listener.accept()[0], socket.create_connection({!r})
    for pair in (ends, ends[::-1]):
        threading.Thread(target=copy, args=pair).start()
"""


def serve(host, *flags, program=SUMMARYD):
    daemon = host.start(program, "serve", "--logdir", "logs", *flags)
    assert "listening" in daemon.read_line()
    return daemon


def address_told(host, job):
    return re.search(r"More: .* --address (\S+)", host.python(NAN, job).finish().stderr)[1]


def test_a_readers_token_goes_before_the_hosts_name(box, network):
    job = box.token("--address", "desk")
    box.token("--address", "10.0.0.1", "--read", name="me.json")
    box.token("--address", "10.0.0.1:7999", "--read", name="of-another-daemon.json")
    box.token("--address", "gone", "--read", "--name", "old", name="old.json")
    box.cli("token", "--revoke", "old")
    serve(network.desk, "--listen", "0.0.0.0:7006")
    assert address_told(network.node, job) == "10.0.0.1:7006"


@pytest.mark.parametrize("front", [("desk", 7006), ("localhost", 7008)], ids=["proxy", "tunnel"])
def test_behind_a_proxy_or_a_tunnel_it_is_the_address_that_the_job_came_by(box, network, front):
    address = "{}:{}".format(*front)
    job = box.token("--address", address)
    box.token("--address", "10.0.0.1:7007", "--read", name="unused.json")
    serve(network.desk, "--tls", "--listen", "127.0.0.1:7007")
    network.desk.python(FORWARD.format(front, ("127.0.0.1", 7007))).read_line()
    assert address_told(network.desk, job) == address


@pytest.mark.parametrize("has_moved", [False, True])
def test_a_caller_that_overrides_its_tokens_address_does_not_vouch_for_it(box, has_moved):
    old = f"{box.host}:7999"
    box.token("--address", old)
    daemon = box.serve("--tls")
    credentials = json.loads((box.path / "job.json").read_text())
    client = Client(box.address, credentials)
    request = client.message("WriteRequest", run="run", records=[{"tag": "x", "scalar": math.nan}])
    metadata = {
        "authorization": "Bearer " + credentials["token"],
        "summaryd-address": box.address if has_moved else old,
    }
    client.write_bytes(request.SerializeToString(), list(metadata.items()))
    daemon.wait_for_stderr(f"--address {metadata['summaryd-address']}")


def test_a_daemon_that_has_moved_does_not_give_its_old_address(box, network):
    job = box.token("--address", "10.0.0.1:7006")
    serve(network.desk, "--listen", "0.0.0.0:7010")
    assert address_told(network.node, job | {"SUMMARYD_ADDRESS": "10.0.0.1:7010"}) == "desk:7010"


def test_a_token_with_no_recorded_address_works(box, network):
    job = box.token("--address", "10.0.0.1")
    (record,) = (box.path / "keys/tokens").iterdir()
    fields = json.loads(record.read_text())
    del fields["address"]
    record.write_text(json.dumps(fields))
    serve(network.desk, "--listen", "0.0.0.0:7006")
    assert address_told(network.node, job) == "desk:7006"


@pytest.mark.parametrize(
    ("printed", "linked"),
    [("0.0.0.0", "10.0.0.1"), ("[::]", "10.0.0.1"), ("desk", "10.0.0.1"), ("localhost",) * 2],
)
def test_a_link_has_another_host_only_if_tensorboard_listens_there(box, network, printed, linked):
    board = box.path / "bin/tensorboard"
    board.parent.mkdir()
    said = f"TensorBoard 2.20.0 at http://{printed}:6006/ (Press CTRL+C to quit)"
    board.write_text(f"#!/bin/sh\necho '{said}'\nexec sleep 600")
    board.chmod(0o755)
    program = board.with_name("summaryd")
    program.symlink_to(SUMMARYD)
    job = box.token("--address", "10.0.0.1")
    daemon = serve(network.desk, "--listen", "0.0.0.0:7006", "--tensorboard", program=program)
    assert "TensorBoard is at" in daemon.read_line()
    network.node.python(NAN, job).finish()
    assert wait_for(network.posts)[0]["link"].startswith(f"http://{linked}:6006/?")
