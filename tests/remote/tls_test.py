import json
import stat
import subprocess

import grpc
import pytest

from support import events
from support.rpc import Client
from support.sandbox import SUMMARYD, Child
from support.waiting import wait_for


def delivered(trainer):
    return wait_for(lambda: trainer.do("w.flush(5)"))


def complaints(trainer, cause):
    """The lines of a trainer that has logged on through several retries."""
    trainer.log(range(3))
    wait_for(lambda: not trainer.do("w.flush(5)") and cause in trainer.stderr, what=cause)
    trainer.do("w.add_scalar('loss', nan, 3)")
    wait_for(lambda: not trainer.do("w.flush(5)") and "No daemon has heard" in trainer.stderr)
    return [line for line in trainer.stderr.splitlines() if "warning" in line]


def own_certificate(box, name, days=30):
    """Signed by the sandbox's own authority. Returns the flags that adopt it."""

    def openssl(*words):
        subprocess.run(["openssl", *words], cwd=box.path, check=True, capture_output=True)

    key = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes")
    if not (box.path / "ca.crt").exists():
        openssl("req", "-x509", *key, "-subj", "/CN=ca", "-keyout", "ca.key", "-out", "ca.crt")
        (box.path / "index").touch()
        (box.path / "ca.cnf").write_text(
            "[ca]\ndefault_ca=x\n[x]\ndatabase=index\nnew_certs_dir=.\nrand_serial=yes\npolicy=p\n"
            "default_md=sha256\ncopy_extensions=copy\nunique_subject=no\n[p]\ncommonName=supplied"
        )
    openssl(
        "req",
        *key,
        "-subj",
        "/CN=own",
        "-addext",
        f"subjectAltName={name}",
        "-keyout",
        "own.key",
        "-out",
        "csr",
    )
    dates = (
        ("-days", str(days))
        if days
        else ("-startdate", "200101000000Z", "-enddate", "200102000000Z")
    )
    openssl(
        "ca",
        "-batch",
        "-config",
        "ca.cnf",
        "-cert",
        "ca.crt",
        "-keyfile",
        "ca.key",
        *dates,
        "-in",
        "csr",
        "-out",
        "own.crt",
    )
    return ("--cert", "own.crt", "--key", "own.key", "--ca", "ca.crt")


def test_one_file_is_all_that_a_job_needs_and_no_secret_is_stored(box):
    job = box.token()
    box.serve("--tls")
    del box.env["SUMMARYD_ADDRESS"]
    box.run("summaryd.SummaryWriter('run').add_scalar('loss', 1, 7)", env=job)
    assert events.scalars(box.logdir / "run") == [(7, 1)]

    secret = json.loads((box.path / "job.json").read_text())["token"].split(".")[1].encode()
    stored = [
        path for top in ("keys", "logs") for path in (box.path / top).rglob("*") if path.is_file()
    ]
    assert len(stored) > 3
    assert not any(
        secret in path.read_bytes() or b"job.json" in path.read_bytes() for path in stored
    )
    for name in ("job.json", "keys", "keys/key.pem", "keys/socket-7006"):
        assert stat.S_IMODE((box.path / name).stat().st_mode) & 0o077 == 0


def test_beyond_loopback_needs_tls_or_the_flag(box, network):
    serve = (SUMMARYD, "serve", "--logdir", "logs", "--listen")
    for address in ("0.0.0.0:7006", "[::]:7006", "desk:7006"):
        refused = network.desk.start(*serve, address).finish(2)
        assert "summaryd token" in refused.stderr and "--insecure" in refused.stderr
    assert not box.logdir.exists()

    network.desk.start(*serve, "0.0.0.0:7006", "--insecure").read_line()
    remote = {"SUMMARYD_ADDRESS": "desk:7006"}
    network.node.python("summaryd.SummaryWriter('run').add_scalar('loss', 1, 7)", remote).finish()
    assert events.steps(box.logdir / "run") == [7]
    assert "Unix socket" in network.node.start(SUMMARYD, "status", env=remote).finish(2).stderr
    assert "1 run" in network.desk.start(SUMMARYD, "status").finish().stdout


def test_admin_calls_need_an_admin_token_or_the_socket(box):
    job, admin = box.token(), box.token("--admin", name="admin.json")
    box.serve("--tls")
    elsewhere = {"SUMMARYD_KEYS": str(box.path / "none")}
    for command in (["status"], ["silence", "--for", "1h"]):
        assert "--admin" in box.cli(*command, env=job, expect=2).stderr
        assert "SUMMARYD_CREDENTIALS" in box.cli(*command, env=elsewhere, expect=2).stderr
        box.cli(*command, env=admin | elsewhere)
        box.cli(*command)
    assert len(box.cli("silence").stdout.splitlines()) == 3


def wrong_token(box):
    box.token()
    path = box.path / "job.json"
    good = json.loads(path.read_text())
    path.write_text(json.dumps({**good, "token": good["token"][:-4] + "zzzz"}))
    return "does not know this token"


def revoked(box):
    box.token("--name", "laptop")
    box.cli("token", "--revoke", "laptop")
    assert "revoked" in box.cli("token", "--list").stdout
    return "was revoked"


def other_prefix(box):
    box.token("--prefix", "ru")
    return 'only to runs under "ru/"'


def other_daemon(box):
    box.token("--keys", "other")
    box.token(name="unused.json")
    return "wrong host"


def other_name(box):
    box.token(*own_certificate(box, f"IP:{box.host}"))
    own_certificate(box, "DNS:elsewhere")
    return f"its certificate is not for {box.host}"


def expired(box):
    box.token(*own_certificate(box, f"IP:{box.host}", days=0))
    return "its certificate expired on 2020-01-02"


def missing_file(box):
    box.token(name="unused.json")
    return "job.json: No such file"


@pytest.mark.parametrize(
    "fault", [wrong_token, revoked, other_prefix, other_daemon, other_name, expired, missing_file]
)
def test_a_fault_is_named_once_and_the_data_waits_until_it_is_mended(box, fault):
    cause = fault(box)
    daemon = box.serve("--tls")
    trainer = box.trainer(env={"SUMMARYD_CREDENTIALS": "job.json"})
    assert len(complaints(trainer, cause)) == 1
    assert not (box.logdir / "run").exists()

    daemon.kill()
    box.token(*own_certificate(box, f"IP:{box.host}"), name="new.json")
    (box.path / "new.json").replace(box.path / "job.json")
    box.serve("--tls")
    delivered(trainer)
    assert events.steps(box.logdir / "run") == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--tls"], "set SUMMARYD_CREDENTIALS"), ([], "does not speak TLS")]
)
def test_tls_on_one_end_alone_is_named(box, flags, cause):
    job = box.token()
    box.serve(*flags)
    assert len(complaints(box.trainer(env={} if flags else job), cause)) == 1


def test_a_revocation_ends_an_open_stream_and_sync_takes_new_credentials(box):
    job = box.token("--name", "old", "--prefix", "team/")
    box.serve("--tls")
    trainer = box.trainer("'team/run'", job)
    trainer.log([0])
    delivered(trainer)
    box.cli("token", "--revoke", "old")
    steps = [0]

    def refused():
        steps.append(len(steps))
        trainer.log(steps[-1:])
        return not trainer.do("w.flush(5)")

    wait_for(refused)
    trainer.kill()
    box.kill_helpers()
    assert len(events.steps(box.logdir / "team/run")) < len(steps)
    box.cli("sync", env=box.token(name="new.json"))
    assert events.steps(box.logdir / "team/run") == steps


def test_write_takes_a_bearer_token_and_keeps_to_its_prefix(box):
    box.token("--prefix", "team")
    box.serve("--tls")
    credentials = json.loads((box.path / "job.json").read_text())
    client = Client(box.address, credentials)
    bearer = [("authorization", "Bearer " + credentials["token"])]

    def write(run, metadata):
        request = client.message("WriteRequest", run=run, records=[{"tag": "loss", "scalar": 1}])
        try:
            return client.write_bytes(request.SerializeToString(), metadata).stored
        except grpc.RpcError as error:
            return error.code().name

    assert write("team/a", bearer) == write("./team//b", bearer) == 1
    assert write("team/a", None) == "UNAUTHENTICATED"
    assert write("team/a", [("authorization", "Bearer ../../key.pem")]) == "UNAUTHENTICATED"
    assert (
        write("team2/a", bearer)
        == write("", [*bearer, ("summaryd-run", "x")])
        == "PERMISSION_DENIED"
    )
    assert write("team/../x", bearer) == "INVALID_ARGUMENT"
    assert [path.name for path in box.logdir.glob("[!.]*")] == ["team"]


def test_token_names_each_mistake(box):
    flags = own_certificate(box, "DNS:right")
    for arguments, cause in [
        ((*flags, "--address", "wrong:1"), 'not for "wrong"'),
        (("--cert", "own.crt", "--key", "ca.key"), "is not the key of"),
        (("--cert", "own.key", "--key", "own.key"), "holds no certificate"),
        (("--address", "0.0.0.0:7006"), "where jobs reach"),
        (("--output", "ca.key"), "exists already"),
        (("--prefix", "../x"), '".."'),
        (("--revoke", "nobody"), "names 0 tokens"),
    ]:
        assert cause in Child(box, [SUMMARYD, "token", *arguments]).finish(2).stderr
    assert "no token" in box.cli("token", "--list").stdout
