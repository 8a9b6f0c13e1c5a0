"""Alerts show in a process that makes no further call, and its thread leaves no mark on the job."""

import json
import sys


def test_an_alert_shows_with_no_later_call(box, configure):
    configure({"on": "bound", "max": 5})
    trainer = box.trainer()
    trainer.log([9])
    trainer.wait_for_stderr("ALERT (warning)")


def test_alerts_show_in_the_cell_of_a_real_kernel(box):
    """The kernel does not capture the descriptor here, as some hosted ones do not."""
    box.configure(rules=[{"on": "bound", "max": 5}])
    job = box.run(f"""
        import json
        from jupyter_client import KernelManager
        manager = KernelManager(transport="ipc", ip="kernel")
        manager.kernel_spec.argv[0] = {sys.executable!r}
        manager.start_kernel(extra_arguments=["--IPKernelApp.capture_fd_output=False"])
        client = manager.client()
        client.wait_for_ready(60)

        def next_alert(code, before_idle):
            cell = client.execute(code)
            while True:
                message = client.get_iopub_msg(timeout=60)
                content, is_own = message["content"], message["parent_header"].get("msg_id") == cell
                if "ALERT" in content.get("text", ""):
                    return is_own, content["text"]
                assert not (before_idle and is_own and content.get("execution_state") == "idle")

        try:
            start = "import summaryd; w = summaryd.SummaryWriter('run'); "
            print(json.dumps([
                next_alert(start + "w.add_scalar('loss', float('nan'), 1)", before_idle=True),
                next_alert("w.add_scalar('norm', 9, 2)", before_idle=False),
            ]))
        finally:
            manager.shutdown_kernel(now=True)
    """)
    (nan_is_own, nan), (bound_is_own, bound) = json.loads(job.stdout)
    assert nan_is_own and '"loss" is NaN' in nan
    assert bound_is_own and '"norm"' in bound


def test_a_job_may_join_all_its_threads_and_wait_for_its_signals(box):
    box.run("""
        import threading
        summaryd.SummaryWriter("run").flush(30)
        assert threading.enumerate() == [threading.main_thread()]
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
        os.kill(os.getpid(), signal.SIGALRM)
        assert signal.sigwait([signal.SIGALRM]) == signal.SIGALRM
    """)
