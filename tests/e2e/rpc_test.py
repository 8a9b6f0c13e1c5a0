"""The public RPCs, and clients that misuse them."""

import itertools
import math
import os
import queue
import random
import signal

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support import events
from support.rpc import Client
from support.waiting import wait_for


@pytest.fixture
def daemon(box):
    return box.serve()


@pytest.fixture
def client(box, daemon):
    connected = Client(box.address)
    yield connected
    connected.channel.close()


def scalar(step, value=1.0, **fields):
    return {"tag": "loss", "step": step, "scalar": value, **fields}


def refusal(call):
    with pytest.raises(grpc.RpcError) as raised:
        call()
    return raised.value.code().name, raised.value.details()


def test_has_health_and_reflection(client):
    assert {"summaryd.v1.Ingest", "summaryd.v1.Status"} <= set(client.reflection.get_services())
    for service in ("", "summaryd.v1.Ingest"):
        reply = health_pb2_grpc.HealthStub(client.channel).Check(
            health_pb2.HealthCheckRequest(service=service)
        )
        assert reply.status == health_pb2.HealthCheckResponse.SERVING


def test_write_stores_each_kind_and_alerts(box, client):
    histogram = {"min": 1, "max": 1, "num": 2, "bucket_limits": [2], "bucket_counts": [2]}
    records = [
        scalar(1),
        {"tag": "h", "step": 2, "histogram": {**histogram, "nonfinite": {"nan": 3, "size": 5}}},
        {"tag": "i", "image": {"height": 1, "width": 2, "channels": 1, "pixels": b"\x00\xff"}},
        {"tag": "t", "text": "hello"},
        *(scalar(step, math.nan) for step in range(3, 100)),
    ]
    assert client.write("a/b", records, sync=True).stored == len(records)
    folder = box.logdir / "a/b"
    assert events.steps(folder) == [1, *range(3, 100)]
    assert events.values(folder, "h")[0][1].histo.bucket == [2]
    assert events.values(folder, "i")[0][1].image.encoded_image_string.startswith(b"\x89PNG")
    assert events.values(folder, "t/text_summary")[0][1].tensor.string_val == [b"hello"]
    (alert,) = box.alerts()
    assert (alert["run"], alert["first"]["name"], alert["first"]["nan"]) == ("a/b", "h", 3)
    assert len(events.alert_texts(folder)) == 1

    client.write("a/b", [{"step": 99, "exit": {}}])
    assert [alert["state"] for alert in box.alerts()] == ["ended"]


def test_the_run_may_come_from_the_calls_metadata(box, client):
    request = client.message("WriteRequest", records=[scalar(1)]).SerializeToString()
    client.write_bytes(request, metadata=[("summaryd-run", "caf%C3%A9")])
    assert events.steps(box.logdir / "café") == [1]


def test_a_numbered_retry_stores_nothing_twice_even_after_a_kill(box, daemon, client):
    records = [scalar(step, math.nan, sequence=step + 1) for step in range(6)]
    client.write("run", records[:4], stream_id=7)
    daemon.kill()
    box.serve()
    assert Client(box.address).write("run", records, stream_id=7).stored == 6
    assert (events.steps(box.logdir / "run"), len(box.alerts())) == (list(range(6)), 1)


def test_bad_records_are_refused_alone_and_told_why(box, client):
    def histogram(**fields):
        return {
            "tag": "h",
            "histogram": {"num": 2, "bucket_limits": [1, 2], "bucket_counts": [1, 1], **fields},
        }

    bad = [
        (scalar(0, tag="BAD!"), "is not UTF-8"),
        (scalar(0, wall_time_unix_seconds=math.nan), "the wall time is nan"),
        (histogram(bucket_counts=[1]), "2 bucket limits and 1 bucket counts"),
        (histogram(bucket_limits=[2, 1]), "do not ascend"),
        (histogram(max=math.inf), "NaN or Inf"),
        (histogram(num=1), "its num is 1"),
        (
            {"tag": "i", "image": {"height": 2, "width": 2, "channels": 3, "pixels": b"x"}},
            "1 bytes of pixels",
        ),
        (
            {"tag": "i", "image": {"height": 1, "width": 1, "channels": 3, "png": b"GIF8"}},
            "nor a PNG",
        ),
        (scalar(0, tag="x" * 1025), "tag length limit of 1024"),
        (scalar(0, tag="summaryd/x"), "reserved"),
        ({"tag": "x"}, "no value"),
        ({"tag": "t", "text": "x" * (65 << 20)}, "summary size limit of 64 MiB"),
    ]
    records = [record for step, (wrong, _) in enumerate(bad) for record in (wrong, scalar(step))]
    request = client.message("WriteRequest", run="run", records=records).SerializeToString()
    reply = client.write_bytes(request.replace(b"BAD!", b"\xff\xfe\xfd\xfc"))

    assert (reply.stored, reply.refused) == (len(bad), len(bad))
    for index, (given, (_, cause)) in enumerate(zip(reply.refusals, bad, strict=True)):
        assert given.index == 2 * index and cause in given.reason
    assert events.steps(box.logdir / "run") == list(range(len(bad)))
    assert box.status()["daemon"]["runs"][0]["refused"] == len(bad)


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        ("../out", "leave the logdir"),
        ("a/../../out", "leave the logdir"),
        ("{box}/out", "leave the logdir"),
        ("link", "is a symlink"),
        ("link/deeper", "is a symlink"),
        ("a\0b", "control character"),
        ("", "empty"),
        ("x/" * 513, "run name length limit of 1024"),
        ("x" * 241, "run name part limit of 240"),
    ],
)
def test_no_run_name_leaves_the_logdir(box, client, run, cause):
    (box.path / "out").mkdir()
    (box.logdir / "link").symlink_to(box.path / "out")
    code, details = refusal(lambda: client.write(run.format(box=box.path), [scalar(0, math.nan)]))
    assert code == "INVALID_ARGUMENT" and cause in details
    assert not list((box.path / "out").iterdir())


def test_planted_files_neither_divert_nor_hang_a_write(box, client):
    target = box.path / "precious"
    target.write_text("safe")
    for name in (".summaryd-index", ".summaryd-owner", "events.out.tfevents.1.h.summaryd.000000"):
        for run, plant in (("links", lambda path: path.symlink_to(target)), ("fifos", os.mkfifo)):
            (box.logdir / run).mkdir(exist_ok=True)
            plant(box.logdir / run / name)
    for run in ("links", "fifos"):
        assert box.run(f"summaryd.SummaryWriter({run!r}).add_scalar('loss', 1, 0)").stderr == ""
    (box.logdir / "lock").mkdir()
    (box.logdir / "lock/.summaryd-lock").symlink_to(box.path / "created")
    assert "summaryd-lock" in refusal(lambda: client.write("lock", [scalar(0)]))[1]
    assert target.read_text() == "safe" and not (box.path / "created").exists()


def test_a_run_has_a_limit_of_tags(box, client):
    reply = client.write(
        "run", [*(scalar(0, tag=f"t{i}") for i in range(100_001)), scalar(1, tag="t0")]
    )
    assert (reply.stored, reply.refused) == (100_001, 1)
    assert "limit of 100000 tags a run" in reply.refusals[0].reason
    assert events.steps(box.logdir / "run", "t0") == [0, 1]


def test_a_message_over_the_limit_is_refused_whole(client):
    code, details = refusal(lambda: client.write_bytes(bytes(68 << 20)))
    assert code == "RESOURCE_EXHAUSTED" and "larger than max" in details
    assert (
        "limit of 1000000 records" in refusal(lambda: client.write_bytes(b"\x12\0" * 1_000_001))[1]
    )


def test_garbage_harms_nobody(box, client):
    generator = random.Random(0)
    for _ in range(100):
        garbage = b"\x0f" + generator.randbytes(generator.randrange(200))
        assert refusal(lambda: client.write_bytes(garbage))[0] == "INVALID_ARGUMENT"  # noqa: B023
        assert refusal(lambda: list(client.ship(iter([garbage]))))[0] == "INVALID_ARGUMENT"  # noqa: B023
    assert client.write("run", [scalar(0)]).stored == 1


def test_a_client_at_its_limit_of_streams_does_not_keep_others_out(box, daemon, client):
    silence = queue.Queue()
    calls = [client.ship(iter(silence.get, None)) for _ in range(2049)]
    refused = wait_for(lambda: [call for call in calls if call.done()])
    assert [call.details() for call in refused] == [
        "this connection is at its limit of 2048 open streams"
    ]
    box.run("summaryd.SummaryWriter('run').add_scalar('loss', 1, 0)")
    assert events.steps(box.logdir / "run") == [0]
    daemon.signal(signal.SIGTERM)
    daemon.finish()
    for _ in calls:
        silence.put(None)


def test_a_flood_that_reads_no_answers_does_not_stall_others(box, client):
    header = client.message("ShipRequest", header={"stream_id": 1, "run": "flood"})
    junk = client.message("ShipRequest", records=[{"tag": "x"}] * 20_000).SerializeToString()
    flood = client.ship(
        itertools.chain([header.SerializeToString()], itertools.repeat(junk, 100_000))
    )
    wait_for(lambda: any(run["refused"] for run in box.status()["daemon"]["runs"]))
    trainer = box.trainer()
    for step in range(20):
        assert trainer.do(f"w.add_scalar('loss', 1, {step}) or w.flush(10)")
    assert not flood.done()
    flood.cancel()


def test_a_crowd_of_clients_does_not_cost_a_busy_one_its_incident(box, client):
    for number in range(1100):
        client.write("crowd", [scalar(number)], stream_id=number + 1)
        if number % 25 == 0:
            client.write("run", [scalar(number, math.nan)])
    assert len(box.alerts()) == 1
    wait_for(lambda: sum(run["open_streams"] for run in box.status()["daemon"]["runs"]) == 1024)
