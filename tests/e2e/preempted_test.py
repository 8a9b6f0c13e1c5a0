"""Ends that a scheduler or the kernel brings about: a preemption, a requeue, a lack of memory."""

import os
import signal
import sys
import uuid
from pathlib import Path

import pytest

from support import events
from support.sandbox import BUILD, SUMMARYD, UNSHARE, Child
from support.waiting import wait_for

RUN = [SUMMARYD, "run", "--"]
LAUNCHERS = pytest.mark.parametrize("launcher", [[], RUN], ids=["alone", "run"])
PREEMPTED, FAILED, DIED = ("preempted", "info"), ("failed", "critical"), ("died", "warning")

# It waits for a signal that it handles, and then runs the code that follows.
JOB = """
w = summaryd.SummaryWriter("run")
def train(steps):
    for step in range(10, 10 + steps):
        w.add_scalar("loss", 1, step)
for step in range(-100, 10):
    w.add_scalar("loss", 1, step)
wake, woken = os.pipe()
{setup}
print(os.getpid(), flush=True)
os.read(wake, 1)
{then}
"""
NOTE = "signal.signal({}, lambda *_: os.write(woken, b'x'))"


def told(box):
    box.wait_until_delivered()
    return [(alert["reason"], alert["severity"]) for alert in box.alerts()]


def signalled(box, number, setup="", then="", launcher=()):
    job = box.start(JOB.format(setup=setup, then=then), launcher=launcher)
    job.read_line()
    job.signal(number)
    return job.finish(None)


@LAUNCHERS
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2])
def test_a_job_with_no_handler_dies_of_the_signal(box, folder, webhook, launcher, number):
    setup = f"assert signal.getsignal({number.value}) == signal.SIG_DFL"
    assert signalled(box, number, setup, launcher=launcher).process.returncode == -number
    assert (told(box), webhook.posts, events.steps(folder)[-1]) == ([PREEMPTED], [], 9)


@LAUNCHERS
@pytest.mark.parametrize(
    ("name", "then", "expected"),
    [
        ("SIGTERM", "sys.exit(0)", PREEMPTED),
        ("SIGTERM", "train(5); w.close(); sys.exit(1)", PREEMPTED),
        ("SIGTERM", "train(50); sys.exit(143)", PREEMPTED),
        ("SIGTERM", "train(50); os.kill(os.getpid(), 9)", PREEMPTED),
        ("SIGTERM", "with w: train(1); raise RuntimeError", PREEMPTED),
        ("SIGTERM", "signal.signal(15, signal.SIG_DFL); signal.raise_signal(15)", PREEMPTED),
        ("SIGUSR2", "sys.exit(-1)", PREEMPTED),
        ("SIGXCPU", "os._exit(1)", PREEMPTED),
        ("SIGTERM", "with w: train(50); raise RuntimeError", FAILED),
        ("SIGUSR1", "train(50); sys.exit(1)", FAILED),
        ("SIGUSR1", "train(50)", None),
        ("SIGTERM", "[w.add_scalar('val', 1, n) for n in range(50)]; sys.exit(1)", PREEMPTED),
        ("SIGUSR1", "w.close(); train(50)", None),
        ("SIGTERM", "w.add_scalar_dict(dict.fromkeys('abcdefghijklm', 1), 99); 1 / 0", PREEMPTED),
    ],
)
def test_the_end_after_a_handled_signal(box, launcher, name, then, expected):
    signalled(box, getattr(signal, name), NOTE.format(f"signal.{name}"), then, launcher)
    assert told(box) == ([expected] if expected else [])


@pytest.mark.parametrize(("launcher", "expected"), [([], DIED), (RUN, FAILED)])
def test_a_job_that_trains_on_and_crashes_was_not_preempted(box, launcher, expected):
    job = signalled(box, signal.SIGTERM, NOTE.format(15), "train(50); os.abort()", launcher)
    assert (job.process.returncode, told(box)) == (-signal.SIGABRT, [expected])


def test_under_run_the_script_alone_may_get_the_signal(box):
    code = JOB.format(setup=NOTE.format(15), then="sys.exit(255)")
    job = box.start(code, launcher=[*RUN, "sh", "-c", '"$@"; exit', "-"])
    os.kill(int(job.read_line()), signal.SIGTERM)
    job.finish(255)
    assert told(box) == [PREEMPTED]


@pytest.mark.parametrize(
    ("ending", "status", "expected"),
    [("term", -15, PREEMPTED), ("term-handled", 3, PREEMPTED), ("term-trained-on", 3, FAILED)],
)
def test_a_cpp_program(box, ending, status, expected):
    Child(box, [BUILD / "bin/ending_program", ending]).finish(status)
    assert told(box) == [expected]


def test_a_rule_makes_it_notify(box, configure, webhook):
    configure({"on": "preempted", "severity": "warning"})
    signalled(box, signal.SIGTERM)
    (post,) = wait_for(lambda: webhook.posts)
    assert (post["reason"], post["severity"], post["step"]) == ("preempted", "warning", 9)


def test_it_adds_no_page_to_a_nan(box, folder, webhook):
    signalled(box, signal.SIGTERM, "w.add_scalar('loss', nan, 10); w.flush(60)")
    assert told(box) == [("nonfinite", "critical"), PREEMPTED]
    wait_for(lambda: not box.helpers())
    assert [post["reason"] for post in webhook.posts] == ["nonfinite"]


def test_the_daemon_has_the_end_before_the_process_is_gone(box):
    box.serve()
    signalled(box, signal.SIGTERM, "w.flush(60)")
    box.kill_helpers()
    assert [alert["reason"] for alert in box.alerts()] == ["preempted"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("daemon", [True, False])
def test_a_worker_that_its_parent_ends_is_no_incident(box, method, daemon):
    box.run(f"""
        import multiprocessing
        def work(ready):
            w = summaryd.SummaryWriter("run")
            w.flush(60)
            ready.set()
            signal.pause()
        if __name__ == "__main__":
            w = summaryd.SummaryWriter("run")
            context = multiprocessing.get_context("{method}")
            ready = context.Event()
            worker = context.Process(target=work, args=(ready,), daemon={daemon})
            worker.start()
            ready.wait()
            worker.terminate()
            worker.join()
            assert worker.exitcode == -15
    """)
    assert told(box) == []


def ranks(box):
    meeting = {"MASTER_ADDR": "node0", "MASTER_PORT": "1"}
    jobs = [box.trainer(env={**meeting, "RANK": str(rank)}) for rank in range(2)]
    for job in jobs:
        assert job.do("w.add_scalar('loss', 1, 9) or w.flush(60)")
    return jobs


def fail(job, message):
    print(f'"raise RuntimeError({message!r})"', file=job.process.stdin, flush=True)
    job.finish(1)


def test_a_rank_whose_collective_breaks_shares_the_preemption(box, folder, webhook):
    first, second = ranks(box)
    first.signal(signal.SIGTERM)
    first.finish(-15)
    fail(second, "Connection closed by peer")
    assert (told(box), webhook.posts) == ([PREEMPTED], [])


# torchrun listens on every interface, so it gets a network of its own.
TORCHRUN = [
    *(*UNSHARE, "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-", sys.executable),
    *("-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"),
]


@pytest.mark.parametrize(
    ("has_writer", "ending", "expected"),
    [
        (True, "raise KeyError", FAILED),
        (True, "os.kill(os.getpid(), 9)", DIED),
        (False, "raise KeyError", DIED),
        (False, "os.kill(os.getppid(), 15); signal.pause()", PREEMPTED),
    ],
)
def test_torchruns_sigterm_hides_no_failure(box, has_writer, ending, expected):
    os.mkfifo(box.path / "ready")
    code = f"""
        is_first = os.environ["RANK"] == "0"
        if is_first or {has_writer}:
            w = summaryd.SummaryWriter("run")
            w.flush(60)
        open("ready", "w" if is_first else "r").close()
        if is_first:
            signal.pause()
        {ending}
    """
    box.run(code, expect=1, launcher=TORCHRUN)
    assert told(box) == [expected]
    if has_writer:
        assert " rank 1" in box.alerts()[0]["message"]


def node(box, name):
    job = box.trainer(env={"SUMMARYD_SPOOL": str(box.path / name)})
    assert job.do("w.add_scalar('loss', 1, 9) or w.flush(60)")
    return job


def lose(box, job, name):
    for pid in box.helpers():
        if f"/{name}/".encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
            os.kill(pid, signal.SIGKILL)
    job.kill()


def test_a_resumed_run_settles_lost_and_a_job_beside_it_does_not(box):
    box.serve("--lost-after", "1s")
    first, beside = node(box, "first"), node(box, "beside")
    lose(box, first, "first")
    wait_for(box.alerts)
    assert beside.do("summaryd.SummaryWriter('run').flush(60)")
    assert [(a["reason"], a["state"]) for a in box.alerts()] == [("lost", "firing")]
    node(box, "second")
    assert [(a["reason"], a["state"]) for a in box.alerts()] == [("lost", "resolved")]


def test_a_run_that_is_resumed_in_time_is_never_lost(box):
    box.serve("--lost-after", "4s")
    second = box.start(
        "sys.stdin.readline(); print(summaryd.SummaryWriter('run').flush(60), flush=True)",
        {"SUMMARYD_SPOOL": str(box.path / "second")},
    )
    lose(box, node(box, "first"), "first")
    wait_for(lambda: not any(run["open_streams"] for run in box.status()["daemon"]["runs"]))
    second.finish()
    # This one is lost later, so its incident shows that the first one's time has passed.
    other = box.trainer("'other'", {"SUMMARYD_SPOOL": str(box.path / "other-spool")})
    assert other.do("w.flush(60)")
    lose(box, other, "other-spool")
    assert [alert["run"] for alert in wait_for(box.alerts)] == ["other"]


@pytest.fixture
def small_cgroup(box):
    """A launcher for a task in a cgroup whose parent has 300 MiB, as under Slurm."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = [line.split(":", 2)[2] for line in lines if ":memory:" in line]
    if not own:
        pytest.skip("needs the memory controller of cgroup v1")
    job = Path(f"/sys/fs/cgroup/memory{own[0]}") / f"summaryd-test-{uuid.uuid4().hex}"
    try:
        job.mkdir()
    except OSError:
        pytest.skip("cannot make a cgroup")
    (job / "memory.limit_in_bytes").write_text(str(300 << 20))
    (job / "memory.swappiness").write_text("0")
    (job / "task").mkdir()
    yield ["sh", "-c", f'echo $$ > {job}/task/cgroup.procs && exec "$@"', "-"]
    box.close()
    wait_for(lambda: not (job / "task/cgroup.procs").read_text())
    (job / "task").rmdir()
    job.rmdir()


HOG = "hog = b'x' * (1 << 30)"


@pytest.mark.parametrize(
    ("launcher", "code", "reason", "out_of_memory"),
    [
        ([], HOG, "died", True),
        (RUN, HOG, "failed", True),
        ([], f"signal.signal(15, lambda *_: 0); signal.raise_signal(15); {HOG}", "died", True),
        (RUN, f"signal.signal(15, lambda *_: 0); signal.raise_signal(15); {HOG}", None, True),
        ([], f"if not os.fork(): {HOG}\nwith w: os.wait(); raise OSError", "failed", True),
        ([], "os.kill(os.getpid(), 9)", "died", False),
    ],
)
def test_an_out_of_memory_kill_is_named(box, small_cgroup, launcher, code, reason, out_of_memory):
    opening = "w = summaryd.SummaryWriter('run'); w.flush(60)\n"
    box.run(opening + code, expect=None, launcher=[*small_cgroup, *launcher])
    box.wait_until_delivered()
    (alert,) = box.alerts()
    assert alert["reason"] in ([reason] if reason else ["died", "failed"])
    assert alert["exit"].get("out_of_memory", False) == out_of_memory


def test_run_names_the_out_of_memory_kill_of_a_script_with_no_writer(box, small_cgroup):
    box.run(HOG, expect=-9, launcher=[*small_cgroup, *RUN])
    assert [alert["exit"]["out_of_memory"] for alert in box.alerts()] == [True]


def test_a_crash_after_training_on_is_seen_past_faulthandler(box):
    setup = "import faulthandler; faulthandler.enable(); " + NOTE.format(15)
    job = signalled(box, signal.SIGTERM, setup, "train(50); os.abort()")
    assert job.process.returncode == -signal.SIGABRT and "Fatal Python error" in job.stderr
    assert told(box) == [DIED]


def test_sigterm_that_is_handled_as_ctrl_c_is_a_preemption(box):
    signalled(box, signal.SIGTERM, "signal.signal(15, signal.default_int_handler)")
    assert told(box) == [PREEMPTED]


def test_the_failure_of_a_spawned_rank_with_no_writer_is_no_preemption(box):
    box.run(
        """
        import torch.multiprocessing as mp
        def work(rank, ready):
            if rank == 0:
                w = summaryd.SummaryWriter("run"); w.add_scalar("loss", 1, 0)
                ready.set(); signal.pause()
            ready.wait(); raise KeyError
        if __name__ == "__main__":
            mp.spawn(work, (mp.get_context("spawn").Event(),), 2)
        """,
        expect=1,
    )
    assert told(box) == [DIED]


def test_a_launcher_that_passes_on_143_does_not_hide_a_ranks_exception(box):
    code = """
        import subprocess
        subprocess.run([sys.executable, "-c", "raise KeyError"])
        os._exit(143)
    """
    box.run(code, expect=143, launcher=RUN)
    assert told(box) == [FAILED] and box.alerts()[0]["exit"]["type"] == "KeyError"


def test_the_steps_of_a_second_phase_count(box):
    setup = "w.add_scalar('tune', 1, 0); " + NOTE.format(15)
    signalled(box, signal.SIGTERM, setup, "[w.add_scalar('tune', 1, n) for n in range(50)]; 1 / 0")
    assert told(box) == [FAILED]


def test_a_writer_that_reopens_has_not_trained_on(box):
    signalled(box, signal.SIGUSR2, NOTE.format(12), "w.close(); train(1); sys.exit(1)")
    assert told(box) == [PREEMPTED]


def test_a_parent_that_passes_sigterm_on_to_spawned_ranks_is_preempted(box):
    box.run("""
        import torch.multiprocessing as mp
        def work(rank, ready):
            if rank == 0:
                w = summaryd.SummaryWriter("run"); w.add_scalar("loss", 1, 0)
                ready.set()
            signal.pause()
        if __name__ == "__main__":
            ready = mp.get_context("spawn").Event()
            ranks = mp.spawn(work, (ready,), 2, join=False).processes
            ready.wait()
            for rank in ranks: rank.terminate()
            for rank in ranks: rank.join()
    """)
    assert told(box) == [PREEMPTED]


def test_a_kill_after_training_on_past_an_early_notice_is_a_death(box):
    signalled(box, signal.SIGUSR2, NOTE.format(12), "train(50); os.kill(os.getpid(), 9)")
    assert told(box) == [DIED]


@pytest.mark.parametrize(("fails", "expected"), [(True, DIED), (False, PREEMPTED)])
def test_any_launcher_that_ends_the_other_ranks_hides_no_failure(box, fails, expected):
    code = f"""
        import subprocess
        def start(rank, code):
            env = dict(os.environ, RANK=str(rank), WORLD_SIZE="2")
            return subprocess.Popen([sys.executable, "-c", code], env=env, stdin=-1, stdout=-1)
        other = start(1, "input()")
        first = start(0, "import summaryd as s; w = s.SummaryWriter('run'); input('\\\\n')")
        first.stdout.readline()
        if {fails}:
            other.communicate()
        for rank in (first, other):
            rank.terminate()
            rank.wait()
    """
    box.run(code)
    assert told(box) == [expected]
