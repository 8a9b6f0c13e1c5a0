"""A scheduler kills the helper with the job, so the call with a new cause waits for its alert."""

import signal

import pytest

from support import events
from support.waiting import wait_for

# The job's own clock, so that a slow test process does not count.
TIMED = """
import time
def seconds(*calls):
    start = time.monotonic()
    for call in calls: w.add_scalar(*call)
    return time.monotonic() - start
"""


def ready_trainer(box):
    trainer = box.trainer()
    trainer.do(TIMED)
    trainer.log([0, 1])
    assert trainer.do("w.flush(60)")
    return trainer


def kill_all(box, trainer):
    box.signal_helpers(signal.SIGSTOP)
    trainer.kill()
    box.kill_helpers()


@pytest.mark.parametrize(
    "call",
    [
        "w.add_scalar('loss', nan, 2)",
        "w.add_scalar_dict({'lr': 1, 'loss': nan}, 2)",
        "w.add_scalars('loss', {'train': nan}, 2)",
        "w.add_histogram('loss', [1, nan], 2)",
        "summaryd.tap(__import__('numpy').array([nan]), 'loss', writer=w).size",
    ],
)
def test_the_alert_is_out_when_the_call_returns(box, folder, webhook, call):
    trainer = ready_trainer(box)
    trainer.do(call)
    assert [post["first"]["name"] for post in webhook.posts] == ["loss"]
    assert "ALERT (critical)" in trainer.stderr


def test_the_value_is_stored_when_the_call_returns(box, folder):
    trainer = ready_trainer(box)
    trainer.do("w.add_scalar('loss', nan, 2)")
    kill_all(box, trainer)
    assert events.steps(folder) == [0, 1, 2]


def test_a_log_dir_that_cannot_be_written_does_not_cut_the_wait_short(box, webhook):
    (box.path / "file").touch()
    trainer = box.trainer("'file/run'", {"SUMMARYD_WEBHOOK": webhook.url})
    trainer.wait_for_stderr("is not being stored")
    trainer.do("w.add_scalar('loss', nan, 2)")
    assert len(webhook.posts) == 1 and "ALERT (critical)" in trainer.stderr


def test_the_value_that_completes_a_rules_streak_waits(box, configure, webhook):
    configure({"in_a_row": 3})
    trainer = ready_trainer(box)
    trainer.do("for step in (2, 3, 4): w.add_scalar('loss', nan, step)")
    assert [post["step"] for post in webhook.posts] == [2]


def test_an_inf_that_turns_into_nan_waits_again(box, folder, webhook):
    trainer = ready_trainer(box)
    trainer.do("for step, best in enumerate([inf, inf, nan]): w.add_scalar('best', best, step)")
    assert [post["severity"] for post in webhook.posts] == ["warning", "critical"]


def test_ignored_tensors_leave_time_for_the_next_cause(box, configure, webhook):
    configure({"tensors": "class/*", "severity": "ignore"})
    trainer = ready_trainer(box)
    trainer.do("for i in range(20_000): w.add_scalar(f'class/{i}', nan, 2)")
    assert trainer.do("w.flush(60)")
    trainer.do("w.add_scalar('loss', nan, 2)")
    assert len(webhook.posts) == 1


def test_a_later_step_is_a_new_cause_however_many_tensors_were_ignored(box, configure, webhook):
    configure({"tensors": "class/*", "severity": "ignore"})
    trainer = ready_trainer(box)
    trainer.do("for i in range(20_000): w.add_scalar(f'class/{i}', nan, 2)")
    assert trainer.do("w.flush(60)")
    trainer.do("w.add_scalar('val/nll', nan, 200)")
    assert len(webhook.posts) == 1


def test_the_wait_for_other_ranks_leaves_time_for_a_fifth_cause(box, folder, webhook):
    trainer = box.trainer(env={"RANK": "0", "WORLD_SIZE": "2"})
    trainer.do("""
        for bad in range(5):
            for step in range(3):
                w.add_scalar(f"metric{bad}", nan if step == 2 else 1, 10 * bad + step)
    """)
    assert len(webhook.posts) == 5


def test_a_repeat_while_the_daemon_is_away_is_no_news(box):
    daemon = box.serve()
    trainer = ready_trainer(box)
    assert trainer.do("w.add_scalar('loss', nan, 2) or w.flush(60)")
    daemon.kill()
    trainer.do("w.add_scalar('loss', nan, 3); w.add_scalar('other', nan, 3)")
    trainer.wait_for_stderr('ALERT: "other" is NaN')
    assert 'ALERT: "loss"' not in trainer.stderr


def test_a_receiver_that_hangs_costs_2_s_in_a_minute_and_no_gil(box, configure, webhook):
    configure(receivers=[{"type": "webhook", "url": webhook.url, "timeout": "10m"}])
    trainer = ready_trainer(box)
    webhook.gate.clear()
    trainer.do("""
        import threading
        ticks = []
        def tick():
            while True: ticks.append(time.monotonic()); time.sleep(0.01)
        threading.Thread(target=tick, daemon=True).start()
    """)
    start, waited = trainer.do("time.monotonic(), seconds(('loss', nan, 2))")
    assert waited > 1.5
    assert any(start + 0.2 < tick < start + 1.5 for tick in trainer.do("ticks"))
    causes = [(f"t{i}", "nan" if step == 2 else 1, step) for i in range(30) for step in range(3)]
    assert trainer.do(f"seconds(*[(t, float(v), s) for t, v, s in {causes}])") < 1.5


@pytest.mark.parametrize("held_by", ["rule", "group_wait", "silence", "repeat", "down"])
def test_no_wait_for_a_message_that_is_not_about_to_go(box, configure, webhook, held_by):
    """The receiver never answers, so any wait for it would take its full 2 s."""
    configure(
        *[{"in_a_row": 5}] * (held_by == "rule"),
        receivers=[{"type": "webhook", "url": webhook.url, "timeout": "10m"}],
        group_wait="1h" if held_by == "group_wait" else "0s",
    )
    if held_by == "silence":
        box.logdir.mkdir(exist_ok=True)
        for logdir in ("logs", "."):
            box.cli("silence", "--logdir", logdir, "--for", "1h")
    trainer = ready_trainer(box)
    if held_by == "repeat":
        trainer.do("w.add_scalar('loss', nan, 2)")
    if held_by == "down":
        webhook.refusals = [503] * 100
        trainer.do("w.alert('an earlier one')")
    webhook.gate.clear()
    assert trainer.do("seconds(('loss', nan, 3), ('loss', nan, 4))") < 1.5


def test_no_wait_for_a_daemon_that_is_away(box):
    box.use_daemon()
    trainer = box.trainer()
    trainer.do(TIMED)
    trainer.wait_for_stderr("is away")
    assert trainer.do("seconds(('loss', nan, 2))") < 1.5
    assert "No daemon has heard of it yet" in trainer.stderr


def test_ctrl_c_ends_the_wait(box, configure, webhook):
    configure()
    webhook.gate.clear()
    job = box.start("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try: summaryd.SummaryWriter("run").add_scalar("loss", nan, 0); signal.pause()
        except KeyboardInterrupt: os._exit(7)
    """)
    wait_for(lambda: webhook.requests)
    job.signal(signal.SIGINT)
    job.finish(7)
