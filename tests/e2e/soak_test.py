"""Random kills of trainers, helpers and the daemon. SOAK_KILLS and SOAK_SEED set the run."""

import collections
import os
import random
import signal
import struct
import time

from support import events
from support.waiting import wait_for

# Counts each call in a mapped file once it has returned, which a kill cannot undo.
TRAINER = """
    import mmap, struct, time
    name = os.environ["ATTEMPT"]
    w = summaryd.SummaryWriter(os.environ["FOLDER"])
    with open(name + ".count", "r+b") as file:
        count = mmap.mmap(file.fileno(), 8)
    w.add_scalar(name + "/bad", nan, 0)
    print("ready", flush=True)
    for step in range(10**9):
        w.add_scalar(name, step % 4096, step)
        count[:] = struct.pack("q", step + 1)
        if step % 50 == 0:
            w.add_histogram(name + "/bad/h", [nan, 1.0], step)
            time.sleep(0.005)
"""


class Job:
    """A job that is started again whenever it is killed."""

    def __init__(self, box, name, address):
        self.box, self.name = box, name
        self.folder = (box.logdir if address else box.path) / name
        self.env = {"FOLDER": name, "SUMMARYD_ADDRESS": address}
        self.attempts = []
        self.start()

    def start(self):
        attempt = f"{self.name}{len(self.attempts)}"
        self.attempts.append(attempt)
        (self.box.path / f"{attempt}.count").write_bytes(bytes(8))
        self.trainer = self.box.start(TRAINER, {**self.env, "ATTEMPT": attempt})
        self.trainer.read_line()

    def check(self):
        """Returns how many records were checked."""
        stored = collections.defaultdict(list)
        # A stream moves on from the run's folder, or the one beside it, to a late one.
        for folder in [self.folder, *self.folder.glob("job_*"), *self.folder.glob("late_*")]:
            for event in events.events(folder):
                for value in event.summary.value:
                    stored[value.tag].append((event.step, value.simple_value))
        for attempt in self.attempts:
            (returned,) = struct.unpack("q", (self.box.path / f"{attempt}.count").read_bytes())
            assert len(stored[attempt]) in (returned, returned + 1), attempt
            assert stored[attempt] == [(step, step % 4096) for step in range(len(stored[attempt]))]
        alerts = self.box.alerts(self.folder)
        assert [alert["first"]["name"] for alert in alerts] == [f"{a}/bad" for a in self.attempts]
        assert all(alert["exit"] == {"reason": "died"} for alert in alerts)
        for alert in alerts:
            # One note of the NaN at step 0, and one of the death.
            first_step, _ = (step for step, _ in stored[f"summaryd/alerts/{alert['id']}"])
            assert first_step == 0
        return sum(map(len, stored.values()))


def test_random_kills_lose_and_double_nothing(box, webhook):
    kills, seed = int(os.environ.get("SOAK_KILLS", "15")), int(os.environ.get("SOAK_SEED", "1"))
    generator = random.Random(seed)
    box.env["SUMMARYD_WEBHOOK"] = webhook.url
    daemon = box.serve()
    jobs = [Job(box, "served", box.address), Job(box, "embedded", "")]

    victims = collections.Counter()
    for _ in range(kills):
        time.sleep(generator.uniform(0, 0.6))  # The moment of the kill, not a wait.
        victim = generator.choice(["trainer", "helper", "daemon"])
        victims[victim] += 1
        if victim == "trainer":
            job = generator.choice(jobs)
            job.trainer.kill()
            job.start()
        elif victim == "helper":
            pids = wait_for(box.helpers)
            try:
                os.kill(pids[generator.randrange(1000) % len(pids)], signal.SIGKILL)
            except ProcessLookupError:
                box.kill_helpers()  # It had just finished by itself.
        else:
            daemon.kill()
            daemon = box.serve()

    for job in jobs:
        job.trainer.kill()
    box.cli("sync")
    box.wait_until_delivered()
    records = sum(job.check() for job in jobs)
    incidents = {alert["id"] for alert in box.alerts()}
    assert {post["id"] for post in webhook.posts} == incidents
    print(f"\nseed {seed}: killed {dict(victims)}")
    print(f"checked {records} records, {len(incidents)} incidents, {len(webhook.posts)} posts")
