"""Nothing is dropped while a daemon is taking data, and no wait outlasts its progress."""

import signal
import socket
import threading
import time
from pathlib import Path

import pytest

from support import events
from support.sandbox import UNSHARE
from support.waiting import wait_for

NOISE = "import numpy; noise = numpy.random.default_rng(0).integers(0, 255, (3, 512, 512), 'uint8')"
SMALL_SPOOL = {"SUMMARYD_SPOOL_CAP_MB": "4"}


class SlowLink:
    """A loopback proxy that carries so many bytes a second toward `address`."""

    def __init__(self, address, rate):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        host, port = address.split(":")
        threading.Thread(target=self._accept, args=((host, int(port)), rate), daemon=True).start()

    def _accept(self, target, rate):
        while True:
            try:
                near = self._listener.accept()[0]
                far = socket.create_connection(target)
            except OSError:
                return
            for args in ((near, far, rate), (far, near, 1e12)):
                threading.Thread(target=self._pipe, args=args, daemon=True).start()

    @staticmethod
    def _pipe(source, sink, rate):
        with source, sink:
            try:
                while data := source.recv(8192):
                    sink.sendall(data)
                    time.sleep(len(data) / rate)
            except OSError:
                pass

    def close(self):
        self._listener.close()


def test_a_burst_far_beyond_the_spool_loses_nothing(box, folder):
    code = f"""
        {NOISE}
        import threading
        w = summaryd.SummaryWriter("run")
        def log(tag):
            for step in range(40):
                w.add_image(tag, noise, step)
        threads = [threading.Thread(target=log, args=(tag,)) for tag in "ab"]
        for thread in threads:
            thread.start()
        w.add_image("over the cap", numpy.zeros((3, 2000, 2000), "uint8"), 0)
        for step in range(200_000):
            w.add_scalar("loss", step, step)
        for thread in threads:
            thread.join()
    """
    assert box.run(code, env=SMALL_SPOOL).stderr == ""
    steps = {}
    for event in events.events(folder):
        for value in event.summary.value:
            steps.setdefault(value.tag, []).append(event.step)
    counts = {"a": 40, "b": 40, "over the cap": 1, "loss": 200_000}
    assert steps == {tag: list(range(count)) for tag, count in counts.items()}


def test_a_container_waits_for_one_record_that_takes_15_seconds(box, serving):
    box.serve()
    link = serving(SlowLink(box.address, 50_000))
    code = f"""
        {NOISE}
        w = summaryd.SummaryWriter("run")
        w.add_image("samples", noise, 0)
        w.add_scalar("final", 1, 1)
    """
    trainer = box.run(
        code, env={"SUMMARYD_ADDRESS": link.address}, launcher=[*UNSHARE, "--pid", "--fork"]
    )
    assert events.steps(box.logdir / "run", "samples") == [0]
    assert events.steps(box.logdir / "run", "final") == [1]
    lines = trainer.stderr.splitlines()
    assert lines and all("waiting for the delivery of run" in line for line in lines)


def fill_the_spool_of_a_frozen_daemon(box, setup=""):
    """Returns the daemon, and a trainer that is waiting in its call for step 100."""
    daemon = box.serve()
    trainer = box.trainer(env=SMALL_SPOOL)
    trainer.do(f"{NOISE}\n{setup}")
    assert trainer.do("w.flush(60)")
    daemon.signal(signal.SIGSTOP)
    trainer.do("for step in range(3): w.add_image('image', noise, step)")
    print(
        "\"w.add_image('image', numpy.tile(noise, 4), 100)\"",
        file=trainer.process.stdin,
        flush=True,
    )
    wait_for(lambda: "futex" in Path(f"/proc/{trainer.process.pid}/wchan").read_text())
    return daemon, trainer


def test_a_waiting_call_lets_threads_and_signal_handlers_log(box):
    daemon, trainer = fill_the_spool_of_a_frozen_daemon(
        box,
        "import threading\n"
        "def handle(*_):\n"
        "    thread = threading.Thread(target=w.add_scalar, args=('loss', nan, 7))\n"
        "    thread.start(); thread.join(); print('handled', file=sys.stderr)\n"
        "signal.signal(signal.SIGUSR1, handle)",
    )
    trainer.signal(signal.SIGUSR1)
    trainer.wait_for_stderr("handled")
    daemon.signal(signal.SIGCONT)
    trainer.finish()
    assert events.steps(box.logdir / "run", "image") == [0, 1, 2, 100]
    assert [alert["step"] for alert in box.alerts(".", "--reason", "nonfinite")] == [7]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_wait_and_the_record_is_kept(box, number):
    daemon, trainer = fill_the_spool_of_a_frozen_daemon(
        box, f"signal.signal({number.value}, lambda *_: None)"
    )
    trainer.signal(number)
    trainer.read_line()
    daemon.signal(signal.SIGCONT)
    trainer.finish()
    assert events.steps(box.logdir / "run", "image") == [0, 1, 2, 100]


def test_a_handler_that_raises_ends_the_wait_with_its_exception(box):
    daemon, trainer = fill_the_spool_of_a_frozen_daemon(
        box, "signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)"
    )
    trainer.signal(signal.SIGUSR1)
    trainer.wait_for_stderr("ZeroDivisionError")
    daemon.signal(signal.SIGCONT)
    trainer.finish(expect=1)
    assert events.steps(box.logdir / "run", "image") == [0, 1, 2, 100]


def test_after_a_timeout_calls_drop_at_once_until_delivery_advances(box):
    daemon, trainer = fill_the_spool_of_a_frozen_daemon(box)
    trainer.read_line()
    # If each of these waited its 10 s, the test would run out of time.
    trainer.do("for step in range(101, 201): w.add_image('image', numpy.tile(noise, 4), step)")
    daemon.signal(signal.SIGCONT)
    wait_for(lambda: trainer.do("w.flush(60)"))
    trainer.do("for step in range(201, 220): w.add_image('image', noise, step)")
    trainer.finish()
    assert events.steps(box.logdir / "run", "image") == [0, 1, 2, *range(201, 220)]
    assert "dropped 101 records in all" in trainer.stderr


def test_summaryd_exit_wait_caps_the_wait(box):
    box.serve().signal(signal.SIGSTOP)
    code = "summaryd.SummaryWriter('run').add_scalar('loss', 1, 0)"
    trainer = box.run(code, env={"SUMMARYD_EXIT_WAIT": "0.2"})
    assert "(1 record waiting): SUMMARYD_EXIT_WAIT ended the wait" in trainer.stderr
    assert "safe" not in trainer.stderr
    refused = box.run(code, expect=1, env={"SUMMARYD_EXIT_WAIT": "soon"})
    assert 'SUMMARYD_EXIT_WAIT is "soon"' in refused.stderr


def test_closed_writers_hold_no_descriptor_and_their_parked_backlog_is_delivered(box):
    box.use_daemon()
    trainer = box.trainer()
    count = "len(os.listdir('/proc/self/fd'))"
    before = trainer.do(count)
    trainer.do("""
        for number in range(50):
            with summaryd.SummaryWriter(f"sweep/{number}") as other:
                other.add_scalar("loss", 1, number)
    """)
    assert trainer.do(count) == before
    box.serve()
    wait_for(lambda: len(box.spooled("job-*/stream-*")) == 1)
    assert [events.steps(box.logdir / f"sweep/{n}") for n in range(50)] == [[n] for n in range(50)]
