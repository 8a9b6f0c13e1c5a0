"""Many ranks, and other writers' files."""

import contextlib
import json
import signal
import subprocess
import time

import tensorboard_data_server
from verdicts import verdict

from summaryd._writer.program import PATH
from support import events
from support.sandbox import Child
from support.waiting import wait_for
from support.webhook import Webhook

RANKS, HOSTS, CULPRIT = 256, 8, 171
SCALARS, TAGS = 2_000_000, 200


def ranks(box):
    """Each process stands for a host, with a spool, a helper and a TLS connection of its own."""
    with contextlib.closing(Webhook()) as webhook:
        launch = {**box.token(), "MASTER_ADDR": "simulated"}
        daemon = box.serve("--tls", "--webhook", webhook.url)
        each = RANKS // HOSTS
        hosts = [
            box.trainer(
                f"'run', rank={host * each}",
                {**launch, "SUMMARYD_SPOOL": str(box.path / f"spool{host}")},
            )
            for host in range(HOSTS)
        ]
        for number, host in enumerate(hosts):
            host.do(f"""
                first = {number * each}
                others = range(first + 1, first + {each})
                writers = [w] + [summaryd.SummaryWriter("run", rank=rank) for rank in others]
                def train(steps, rank):
                    for step in steps:
                        born = step > 100 or (step == 100 and rank == {CULPRIT})
                        writer = writers[rank - first]
                        writer.add_scalar("loss", nan if born else 1, step)
                        writer.add_scalar("grad_norm", nan if step >= 100 else 1, step)
                def start(steps):  # A rank that waits for its alert holds up no other.
                    for rank in range(first, first + {each}):
                        threading.Thread(target=train, args=(steps, rank)).start()
                import threading
                for rank in range(first, first + {each}):
                    train(range(100), rank)
            """)
            assert host.do("w.flush(120)")
        started = time.monotonic()
        for host in hosts:
            host.do("start(range(100, 110))")
        wait_for(lambda: webhook.posts)
        for host in hosts:
            host.finish()
        box.cli("sync")
        daemon.signal(signal.SIGTERM)
        daemon.finish()
        (incident,) = box.alerts("logs")
        named = [post["first"]["rank"] for post in webhook.posts]
        print(
            f"{len(incident['ranks'])} ranks on {HOSTS} connections went NaN: {len(named)} "
            f"notification after {webhook.requests[0].time - started:.2f} s, naming rank "
            f"{named[0]}; goal one, naming {CULPRIT}: {verdict(named == [CULPRIT])}"
        )


def write_scalars(folder, count):
    for step in range(count // TAGS):
        data = b"".join(events.scalar_frames([1.5], step, f"layer{i}/loss") for i in range(TAGS))
        events.append(folder / "events.out.tfevents.1.host", data)


def time_check(folder):
    """Returns the seconds, the peak memory in MiB, and the number of values."""
    started = time.perf_counter()
    done = subprocess.run(
        ["/usr/bin/time", "-f%M", PATH, "check", folder, "--json"], capture_output=True, check=True
    )
    return time.perf_counter() - started, int(done.stderr) / 1024, json.loads(done.stdout)["values"]


def time_loader(box, folder):
    started = time.perf_counter()
    server = Child(
        box,
        [
            tensorboard_data_server.server_binary(),
            "--logdir",
            folder,
            "--port=0",
            "--reload=once",
            "-v",
        ],
    )
    server.wait_for_stderr("Finished load cycle")
    seconds = time.perf_counter() - started
    server.kill()
    return seconds


def check(box):
    small, large = box.path / "small", box.path / "large"
    write_scalars(small, SCALARS // 10)
    write_scalars(large, SCALARS)
    ours, peak, values = min(time_check(large) for _ in range(5))
    theirs = min(time_loader(box, large) for _ in range(5))
    assert values == SCALARS
    print(
        f"{SCALARS:,} scalars: check {ours:.2f} s, TensorBoard's Rust loader {theirs:.2f} s, "
        f"{theirs / ours:.1f}x; goal 1x: {verdict(ours <= theirs)}"
    )
    print(
        f"peak memory: {time_check(small)[1]:.0f} MiB for a tenth of them, {peak:.0f} MiB for all"
    )
    started = time.perf_counter()
    box.attach(large, "--logdir", box.logdir)
    print(f"attach judges and mirrors them in {time.perf_counter() - started:.2f} s")
