"""Jobs under Debian's Slurm, which kills a job's helper with the job. `./dev slurm` runs these."""

import contextlib
import math
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

from support import events
from support.sandbox import REPO, SUMMARYD, Sandbox
from support.slurm import Cluster
from support.waiting import wait_for

pytestmark = pytest.mark.timeout(900)

PLACES = ("embedded", "served")
LAUNCHERS = {"python": "python", "run": "summaryd run -- python"}
PLAIN = [f"{place}-{launcher}" for place in PLACES for launcher in LAUNCHERS]
WITH_RECIPE = [kind + handler for kind in [*PLAIN, "recipe"] for handler in ("", "-handler")]
KINDS_BY_ENDING = {
    "cancel": WITH_RECIPE,
    "limit": WITH_RECIPE,
    "requeue": WITH_RECIPE,
    "notice": [f"{kind}-submitit" for kind in PLAIN],
    "resubmit": [f"{kind}-submitit-requeues" for kind in PLAIN],
}
REQUEUES = ("requeue", "resubmit")


def recipe():
    """The manual's, with one process on each node."""
    section = (REPO / "docs/remote.md").read_text().partition("\n## Slurm\n")[2]
    script = re.search(r"```bash\n(.*?)```", section, re.DOTALL)[1]
    script, count = re.subn(r"--nproc-per-node=\d+", "--nproc-per-node=1", script)
    assert count == 1
    return script


class Job:
    """Submits train.py. The words of `name` choose the launcher, the server and the shape."""

    def __init__(self, cluster, name, *flags):
        self.cluster, self.name, self.box = cluster, name, cluster.box
        words = name.split("-")
        self.is_recipe, self.is_embedded = "recipe" in words, "embedded" in words
        # On each node it has a spool to itself, or a later job would deliver what this one left.
        self.env = {"SHAPE": " ".join(words), "SUMMARYD_SPOOL": f"/var/tmp/{name}"}
        if self.is_embedded:
            self.env["SUMMARYD_WEBHOOK"] = cluster.webhook.url
        elif not self.is_recipe:
            self.env["SUMMARYD_CREDENTIALS"] = str(self.box.path / "job.json")
        if self.is_recipe:
            script = recipe()
        else:
            script = f"#!/bin/sh\nsrun {LAUNCHERS['run' if 'run' in words else 'python']} train.py"
        self.id = cluster.submit(name, script, *flags, env=self.env)

    def run(self, task=0):
        if self.is_recipe:
            return f"llm/{self.name}-{self.task_id(task)}"
        return f"runs/{self.name}/{task}"

    def task_id(self, task):
        return next(self.box.path.glob(f"{self.name}.up.0.{task}.*")).read_text()

    def folder(self, task=0):
        return (self.box.path if self.is_embedded else self.box.logdir) / self.run(task)

    def incidents(self, task=0):
        logdir = self.folder(task) if self.is_embedded else self.box.logdir
        if not logdir.exists():
            return []
        found = self.box.alerts(logdir)
        return [one for one in found if self.is_embedded or one["run"] == self.run(task)]

    def posts(self, task=0):
        return [post for post in self.cluster.webhook.posts if post["run"] == self.run(task)]

    def nodes(self, attempt=0):
        """The node of each process that has begun to train."""
        return [path.suffix[1:] for path in self.box.path.glob(f"{self.name}.up.{attempt}.*")]

    def wait_until(self, condition, what):
        try:
            wait_for(condition, timeout=240, what=f"{self.name} {what}")
        except AssertionError as error:
            output = self.box.path / f"{self.name}.out"
            states = self.cluster.states(self.id)
            pytest.fail(f"{error}: {states}\n{output.read_text() if output.exists() else ''}")

    def wait_until_training(self, processes=1, attempt=0):
        self.wait_until(lambda: len(self.nodes(attempt)) == processes, "to train")

    def wait_for_state(self, *states):
        self.wait_until(lambda: self.cluster.states(self.id) <= set(states), f"to be {states}")

    def finish(self):
        (self.box.path / f"{self.name}.finish").touch()

    def sync(self):
        for node in self.cluster.nodes:
            node.run(SUMMARYD, "sync", env=self.env)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        # SIGTERM acts as Ctrl-C does, so that it leaves no cgroup behind.
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        cleanup.callback(signal.signal, signal.SIGTERM, previous)
        box = cleanup.enter_context(contextlib.closing(Sandbox(tmp_path_factory.mktemp("slurm"))))
        shutil.copy(Path(__file__).with_name("train.py"), box.path)
        yield Cluster(box, cleanup)


def wait_for_late_messages(cluster):
    """Loses a job on purpose. Once that is told, so is any earlier job that `serve` has lost."""
    run = f"lost/{len(cluster.box.children)}"
    code = f"""
import os, summaryd
writer = summaryd.SummaryWriter(run={run!r})
writer.add_scalar("loss", 1, 0)
assert writer.flush(60)
os._exit(0)
"""
    # The kernel kills the helper along with the first process of a PID namespace.
    cluster.head.start(
        *("unshare", "--pid", "--fork", "--mount-proc", sys.executable, "-c", code),
        env={"SUMMARYD_CREDENTIALS": "job.json", "SUMMARYD_SPOOL": f"/var/tmp/{run}"},
    ).finish()
    wait_for(lambda: run in [post["run"] for post in cluster.webhook.posts], what="a lost job")


@pytest.mark.parametrize("place", PLACES)
def test_a_crash_after_nan_is_stored_and_told_10_times_of_10(cluster, place):
    job, tasks = Job(cluster, f"{place}-crashes", "--array=0-9%2"), range(10)
    job.wait_for_state("FAILED")
    wait_for_late_messages(cluster)

    def is_stored(task):
        return any(math.isnan(value) for _, value in events.scalars(job.folder(task)))

    def times_told(task):
        opened = [(post["reason"], post["step"]) for post in job.posts(task) if post["is_first"]]
        return opened.count(("nonfinite", 3))

    stored, told = sum(map(is_stored, tasks)), sum(times_told(task) > 0 for task in tasks)
    assert stored == told == 10, f"of 10 crashes, {stored} were stored and {told} told"
    job.sync()
    wait_for_late_messages(cluster)
    assert [times_told(task) for task in tasks] == [1] * 10
    assert [events.steps(job.folder(task)) for task in tasks] == [[0, 1, 2, 3]] * 10


def move_to_node2(cluster, jobs):
    """Lets jobs that were requeued and held train on, and then finish."""
    for job in jobs:
        job.wait_for_state("PENDING")
    wait_for_late_messages(cluster)  # A job stays in a real queue for longer than --lost-after.
    for job in jobs:
        cluster.head.run("scontrol", "update", f"JobId={job.id}", "ReqNodeList=node2")
        cluster.head.run("scontrol", "update", f"JobId={job.id}", "StartTime=now")
        cluster.head.run("scontrol", "release", job.id)
    for job in jobs:
        job.wait_until_training(attempt=1)
        job.finish()


def end_jobs(cluster, ending):
    """Returns a job of each kind, by kind, once Slurm has ended them in that way."""
    jobs, sizes = {}, {}
    for kind in KINDS_BY_ENDING[ending]:
        nodes = ["node1", "node2"] if "recipe" in kind and ending not in REQUEUES else ["node1"]
        flags = (f"--nodes={len(nodes)}", f"--nodelist={','.join(nodes)}")
        jobs[kind], sizes[kind] = Job(cluster, f"{ending}-{kind}", *flags), len(nodes)
    for kind, job in jobs.items():
        job.wait_until_training(sizes[kind])
    command, state = {
        "cancel": ("scancel {}", "CANCELLED"),
        # Slurm's shortest limit at submission is a minute. It checks limits every 30 s.
        "limit": ("scontrol update JobId={} TimeLimit=0", "TIMEOUT"),
        "requeue": ("scontrol requeuehold {}", "COMPLETED"),
        "notice": ("scancel --signal=USR2 {}", "FAILED"),
        "resubmit": ("scancel --signal=USR2 {}", "COMPLETED"),
    }[ending]
    for job in jobs.values():
        cluster.head.run(*command.format(job.id).split())
    if ending in REQUEUES:
        move_to_node2(cluster, jobs.values())
    for job in jobs.values():
        job.wait_for_state(state)
    wait_for_late_messages(cluster)
    for job in jobs.values():
        job.incidents_before_sync = job.incidents()
        job.sync()
    wait_for_late_messages(cluster)
    return jobs


@pytest.fixture(scope="module")
def jobs_by_ending():
    return {}


@pytest.fixture
def ended(cluster, jobs_by_ending, request):
    """The first test of an ending runs all of its jobs."""
    ending, kind = request.param.split("-", 1)
    if ending not in jobs_by_ending:
        jobs_by_ending[ending] = None
        jobs_by_ending[ending] = end_jobs(cluster, ending)
    assert jobs_by_ending[ending], "these jobs failed to run, as an earlier test shows"
    return jobs_by_ending[ending][kind]


def each_job_of(*endings):
    names = [f"{ending}-{kind}" for ending in endings for kind in KINDS_BY_ENDING[ending]]
    return pytest.mark.parametrize("ended", names, indirect=True)


def outline(incidents):
    return [(one["severity"], one["reason"]) for one in incidents]


@each_job_of(*KINDS_BY_ENDING)
def test_an_end_by_the_scheduler_raises_no_alarm(ended):
    assert [one["message"] for one in ended.incidents() if one["severity"] != "info"] == []
    assert [post["message"] for post in ended.posts()] == []


@each_job_of(*KINDS_BY_ENDING)
def test_an_end_by_the_scheduler_is_recorded_as_preempted(ended):
    assert outline(ended.incidents()) == [("info", "preempted")]
    assert ended.incidents()[0]["job"] == ended.id


@each_job_of(*KINDS_BY_ENDING)
def test_that_record_needs_no_sync(ended):
    assert outline(ended.incidents_before_sync) == [("info", "preempted")]


@each_job_of(*REQUEUES)
def test_a_requeued_job_goes_on_in_its_run(ended):
    assert (ended.nodes(attempt=0), ended.nodes(attempt=1)) == (["node1"], ["node2"])
    assert {0, 1, 2, 1_000_000, 1_000_001, 1_000_002} <= set(events.steps(ended.folder()))


def test_the_recipe_makes_an_array_separate_runs(cluster):
    """The tasks share a node, so each needs a rendezvous port of its own."""
    job = Job(cluster, "array-recipe", "--array=0-2", "--nodes=1", "--nodelist=node1")
    job.wait_until_training(processes=3)
    listening = cluster.head.run("ss", "-Hltn")
    assert len(set(re.findall(r":(2\d{4})\s", listening))) == 3, listening
    job.finish()
    job.wait_for_state("COMPLETED")
    runs = [job.folder(task) for task in range(3)]
    assert sorted(cluster.box.logdir.glob("llm/array-recipe*")) == sorted(runs)
    for task, run in enumerate(runs):
        steps, values = zip(*events.scalars(run), strict=True)
        assert steps == tuple(range(len(steps))) and set(values) == {task}
        assert job.incidents(task) == []


def outgrow_memory(cluster, kind):
    job = Job(cluster, f"{kind}-grows", "--mem=600M", "--nodes=1")
    job.wait_for_state("OUT_OF_MEMORY", "FAILED")
    assert "oom-kill" in (cluster.box.path / f"{job.name}.out").read_text()
    wait_for_late_messages(cluster)
    return job


@pytest.mark.parametrize("place", PLACES)
def test_with_no_launcher_it_is_told_that_the_job_is_gone(cluster, place):
    """Slurm kills the helper about a millisecond after such a task, and removes the cgroup."""
    job = outgrow_memory(cluster, f"{place}-python")
    job.sync()
    reasons = wait_for(lambda: {post["reason"] for post in job.posts()})
    assert reasons <= {"died", "lost"}


@pytest.mark.parametrize("kind", ["embedded-run", "served-run", "recipe"])
def test_a_job_over_its_memory_limit_is_told_as_out_of_memory(cluster, kind):
    job = outgrow_memory(cluster, kind)
    messages = [post["message"] for post in job.posts()]
    assert len(messages) == 1 and re.search("out.of.memory", messages[0]), messages
    assert job.posts()[0]["job"] == job.id
