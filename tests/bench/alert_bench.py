"""The time from a logging call to the webhook."""

import contextlib
import signal
import statistics

from verdicts import verdict

from support.sandbox import REPO
from support.waiting import wait_for
from support.webhook import Webhook

SAMPLES = 200
BACKLOG = 1_000_000
READER = """
from tensorboard.data.proto.data_provider_pb2 import ReadScalarsRequest
from support.provider import Provider
request = ReadScalarsRequest(plugin_filter={"plugin_name": "scalars"}, downsample={})
method = "/tensorboard.data.TensorBoardDataProvider/ReadScalars"
read = Provider(os.environ["SUMMARYD_ADDRESS"]).channel.unary_unary(method)
read(request.SerializeToString())
print(flush=True)
while True:
    read(request.SerializeToString())
"""


def alert_after(trainer, webhook, number):
    """Each NaN is far enough from the last to be an incident of its own."""
    logged = trainer.do(f"diverge({number})")
    wait_for(lambda: len(webhook.requests) > number)
    assert webhook.posts[number]["first"]["name"] == f"loss{number}"
    return webhook.requests[number].time - logged


def report(name, seconds):
    p99 = statistics.quantiles(seconds, n=100, method="inclusive")[98]
    print(
        f"{name:44} median {statistics.median(seconds) * 1e3:5.1f} ms, p99 {p99 * 1e3:5.1f} ms"
        f" of {len(seconds)}; goal 50 ms: {verdict(p99 < 0.05)}"
    )


def measure(box, name, daemon=None):
    with contextlib.closing(Webhook()) as webhook:
        config = box.configure([{"type": "webhook", "url": webhook.url}])
        config.write_text(config.read_text().replace('group_wait = "0s"', ""))  # The default.
        if daemon:
            daemon.signal(signal.SIGHUP)
        trainer = box.trainer(repr(name))
        trainer.do("""
            import time
            def diverge(number):
                for step in (0, 500):
                    w.add_scalar(f"loss{number}", 1.0, 1000 * number + step)
                started = time.monotonic()
                w.add_scalar(f"loss{number}", nan, 1000 * number + 501)
                return started
        """)
        assert trainer.do("w.flush(60)")
        report(name, [alert_after(trainer, webhook, number) for number in range(SAMPLES)])

        seconds = []
        while len(seconds) < SAMPLES:
            # The helper is held still, so that the backlog is whole when the NaN is logged.
            box.signal_helpers(signal.SIGSTOP)
            trainer.log(range(2 * BACKLOG))
            box.signal_helpers(signal.SIGCONT)
            while len(seconds) < SAMPLES and backlog_of(box, name) >= BACKLOG:
                seconds.append(alert_after(trainer, webhook, SAMPLES + len(seconds)))
            assert trainer.do("w.flush(120)")
        report(f"{name}, behind {BACKLOG:,} scalars or more", seconds)
        if daemon:
            readers = [box.start(READER, {"PYTHONPATH": str(REPO / "tests")}) for _ in range(2)]
            for reader in readers:
                reader.read_line()
            seconds = [alert_after(trainer, webhook, 2 * SAMPLES + i) for i in range(SAMPLES)]
            report(f"{name}, beside two readers", seconds)
        trainer.finish()


def backlog_of(box, run):
    return sum(stream["backlog"] for stream in box.status()["spool"] if stream["run"] == run)


def alerts(box):
    measure(box, "embedded")
    measure(box, "served", box.serve())
