"""The writer in the places where trainers put it."""

import os
import re
import signal
import subprocess
import sys

import pytest

import summaryd._native
from support import events
from support.waiting import wait_for


def test_importing_loads_no_framework_and_a_writer_starts_one_thread(box):
    box.run("""
        w = summaryd.SummaryWriter("run")
        assert os.path.isdir("run")
        w.add_scalar("loss", 1.0, 0)
        assert w.flush(30)
        assert not {"torch", "tensorflow", "jax", "numpy", "grpc", "google"} & set(sys.modules)
        assert len(os.listdir("/proc/self/task")) == 2
        maps = open("/proc/self/maps").read()
        assert "libgrpc" not in maps and "libprotobuf" not in maps
    """)


def test_the_module_exports_its_entry_point_alone():
    symbols = subprocess.check_output(
        ["nm", "-D", "--defined-only", summaryd._native.__file__], text=True
    )
    assert [line.split()[-1] for line in symbols.splitlines()] == ["PyInit__native"]


def test_works_after_tensorflow_and_before_the_other_frameworks(box):
    (box.path / "first.py").write_text("import tensorflow, runpy, sys; runpy.run_path(sys.argv[2])")
    box.run(
        """
        import tensorflow as tf
        w = summaryd.SummaryWriter("run")
        w.add_scalar("loss", tf.Variable(1.0), tf.Variable(0, dtype=tf.int64))
        import jax.numpy, torch
        w.add_scalar("loss", jax.numpy.ones(()) * 2, 1)
        w.add_scalar("loss", torch.tensor(3.0), 2)
        w.add_scalar("loss", tf.reduce_sum(tf.ones(4)), 3)
        """,
        launcher=[sys.executable, "first.py"],
    )
    assert events.scalars(box.path / "run") == [(0, 1), (1, 2), (2, 3), (3, 4)]


def test_needs_no_close_and_leaves_nothing_behind(box, folder):
    trainer = box.run("""
        w = summaryd.SummaryWriter("run")
        for step in range(1000):
            w.add_scalar("loss", step, step)
    """)
    assert events.scalars(folder) == [(step, step) for step in range(1000)]
    assert (trainer.stderr, box.alerts()) == ("", [])
    wait_for(lambda: not box.helpers())
    assert not list(box.spool.glob("job-*"))


def test_a_writer_that_is_garbage_is_still_waited_for(box):
    box.run("summaryd.SummaryWriter('run').add_scalar('loss', 1, 0)")
    assert events.steps(box.path / "run") == [0]


def test_threads_keep_their_own_order(box):
    box.run("""
        import threading, numpy
        w = summaryd.SummaryWriter("run")
        def log(name):
            for step in range(2000):
                w.add_scalar(name, step, step)
                if step % 500 == 0:
                    w.add_histogram(name + "/h", numpy.ones(1 << 18), step)
                    assert w.flush(30)
        threads = [threading.Thread(target=log, args=(f"t{i}",)) for i in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    """)
    for i in range(4):
        assert events.steps(box.path / "run", f"t{i}") == list(range(2000))
        assert events.steps(box.path / "run", f"t{i}/h") == [0, 500, 1000, 1500]


def test_a_flush_covers_forked_children_whose_ends_raise_no_alert(box, folder):
    trainer = box.trainer()
    trainer.do("""
        for child in range(4):
            if (pid := os.fork()) == 0:
                for step in range(500):
                    w.add_scalar(f"child{child}", step, step)
                os._exit(0) if child % 2 else os.kill(os.getpid(), signal.SIGKILL)
            os.waitpid(pid, 0)
    """)
    assert trainer.do("w.flush(30)")
    for child in range(4):
        assert events.steps(folder, f"child{child}") == list(range(500))
    assert len(box.helpers()) == 1
    trainer.finish()
    assert (len(events.event_files(folder)), box.alerts()) == (1, [])


def test_a_fork_while_other_threads_log_does_not_hang(box):
    box.run("""
        import threading, numpy
        w = summaryd.SummaryWriter("run")
        stop = threading.Event()
        def log():
            while not stop.is_set():
                w.add_histogram("busy", numpy.ones(1 << 18), 0)
        thread = threading.Thread(target=log)
        thread.start()
        for step in range(30):
            if (pid := os.fork()) == 0:
                w.add_histogram("child", [1.0], step)
                os._exit(0)
            os.waitpid(pid, 0)
        stop.set()
        thread.join()
    """)
    assert sorted(events.steps(box.path / "run", "child")) == list(range(30))


def test_data_loader_workers_can_log_and_alert(box):
    trainer = box.run("""
        import torch
        w = summaryd.SummaryWriter("run")
        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 20
            def __getitem__(self, i):
                w.add_scalar("item", nan if i == 13 else i, i)
                return i
        list(torch.utils.data.DataLoader(Data(), num_workers=2, multiprocessing_context="fork"))
    """)
    assert sorted(events.steps(box.path / "run", "item")) == list(range(20))
    assert [(alert["step"], alert["state"]) for alert in box.alerts()] == [(13, "ended")]
    assert trainer.stderr.count("ALERT") == 1


def test_a_spawned_child_shares_its_parents_helper(box):
    trainer = box.trainer()
    child = "import summaryd; summaryd.SummaryWriter('run').add_scalar('loss', 1, 5)"
    trainer.do(f"__import__('subprocess').check_call([sys.executable, '-c', {child!r}])")
    assert (len(box.helpers()), events.steps(box.path / "run")) == (1, [5])


def test_the_helper_is_apart_from_the_job(box):
    trainer = box.trainer()
    (helper,) = box.helpers()
    assert os.getpgid(helper) != os.getpgid(trainer.process.pid)
    pipes = {os.readlink(f"/proc/{trainer.process.pid}/fd/{fd}") for fd in (0, 1, 2)}
    assert not pipes & {os.readlink(f"/proc/{helper}/fd/{fd}") for fd in (0, 1, 2)}
    trainer.do("""
        try:
            assert not os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            pass
    """)
    assert box.spool.stat().st_mode & 0o777 == 0o700


def test_logging_after_close_reopens(box, folder):
    box.run("""
        w = summaryd.SummaryWriter("run", filename_suffix=".mine")
        for step in range(3):
            w.add_scalar("loss", step, step)
            w.close()
            w.close()
        assert w.flush()
    """)
    assert events.steps(folder) == [0, 1, 2]
    assert all(path.name.endswith(".mine") for path in events.event_files(folder))


def test_the_default_folder_is_named_as_pytorch_names_it(box):
    log_dir = box.trainer("comment='_lr3'").do("w.flush(30) and w.get_logdir()")
    assert re.fullmatch(r"runs/\w{3}\d\d_\d\d-\d\d-\d\d_.+_lr3", log_dir)
    assert events.event_files(box.path / log_dir)


def test_ctrl_c_ends_a_wait(box):
    trainer = box.trainer()
    box.signal_helpers(signal.SIGSTOP)
    trainer.do("""
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            outcome = w.flush(None)
        except KeyboardInterrupt:
            outcome = "interrupted"
    """)
    assert trainer.do("outcome") == "interrupted"


def test_proxy_variables_do_not_divert_loopback(box, webhook):
    for name in ("http_proxy", "https_proxy", "grpc_proxy", "all_proxy"):
        box.env[name] = box.env[name.upper()] = "http://127.0.0.1:1"
    box.env["no_proxy"] = box.env["NO_PROXY"] = ""
    box.serve("--webhook", webhook.url)
    box.run("summaryd.SummaryWriter('run').add_scalar('loss', nan, 3)")
    assert (events.steps(box.logdir / "run"), len(webhook.posts)) == ([3], 1)
    assert box.status()["daemon"] is not None


@pytest.mark.parametrize(
    "call",
    [
        "w.add_scalar('x', Array(), 0)",
        "w.add_scalar('x', Array(), 0, new_style=True)",
        "w.add_scalar('x', 1, Array())",
        "w.add_scalar('x', Tensor(), 0)",
        "w.add_histogram('x', Array(), 0)",
    ],
)
def test_a_daemon_thread_whose_value_is_being_converted_does_not_spoil_the_exit(box, call):
    trainer = box.run(f"""
        import ctypes, threading
        w = summaryd.SummaryWriter("run")
        inside, (reading, writing) = threading.Event(), os.pipe()
        def stall(*args, **options):
            inside.set()
            os.read(reading, 1)
        class Array:
            __array__ = __index__ = stall
        class Tensor:
            is_cpu = property(stall)
        threading.Thread(target=lambda: {call}, daemon=True).start()
        inside.wait()
        # Once Python is gone, the thread asks for the GIL, and a library takes its time to end.
        libc = ctypes.CDLL(None)
        libc.__cxa_atexit(libc.usleep, ctypes.c_void_p(200_000), None)
        libc.__cxa_atexit(libc.close, ctypes.c_void_p(writing), None)
    """)
    assert trainer.stderr == ""


@pytest.mark.parametrize("call", ["w.flush(30)", "w.add_histogram('h', values, 0)"])
def test_a_daemon_thread_that_is_in_a_call_does_not_spoil_the_exit(box, call):
    trainer = box.run(f"""
        import threading, numpy
        w = summaryd.SummaryWriter("run")
        values = numpy.ones(1 << 18)
        busy = threading.Event()
        def log():
            while True:
                {call}
                busy.set()
        threading.Thread(target=log, daemon=True).start()
        busy.wait()
    """)
    box.wait_until_delivered()
    assert (trainer.stderr, box.alerts()) == ("", [])


def test_a_fork_waits_for_the_one_import_that_calls_make(box):
    box.run("""
        import threading, numpy
        w = summaryd.SummaryWriter("run")
        importing, forking = threading.Event(), threading.Event()
        os.register_at_fork(before=forking.set)
        class Stall:
            def find_spec(self, name, *_):
                if name == "summaryd._writer.arrays":
                    importing.set()
        sys.meta_path.insert(0, Stall())
        sys.addaudithook(lambda event, _: event == "exec" and importing.is_set() and forking.wait())
        before = set(sys.modules)
        thread = threading.Thread(target=w.add_histogram, args=("parent", numpy.ones(3), 0))
        thread.start()
        importing.wait()
        if (pid := os.fork()) == 0:
            signal.alarm(60)
            w.add_histogram("child", numpy.ones(3), 0)
            w.add_scalar("scalar", numpy.ones(1), 0)
            os._exit("numpy.ma" in set(sys.modules) - before)
        assert os.waitpid(pid, 0)[1] == 0
        thread.join()
    """)
    assert events.steps(box.path / "run", "child") == [0]


def test_a_finalizer_at_exit_can_be_the_first_to_log_an_array(box):
    trainer = box.run("""
        class Logger:
            def __del__(self):
                self.writer.add_histogram("histogram", [1, 2, 3], 1)
                self.writer.add_image("image", [[0.5]], 2, dataformats="HW")
                self.writer.add_pr_curve("curve", [0, 1], [0.1, 0.9], 3)
        logger = Logger()
        logger.writer = summaryd.SummaryWriter("run")
    """)
    assert trainer.stderr == ""
    stored = [events.steps(box.path / "run", tag) for tag in ("histogram", "image", "curve")]
    assert stored == [[1], [2], [3]]


def test_file_writer_is_none_while_the_writer_is_closed(writer):
    writer.close()
    assert (writer.file_writer, writer.all_writers) == (None, None)
    writer.add_scalar("loss", 1, 0)
    assert writer.file_writer.get_logdir() == writer.log_dir
