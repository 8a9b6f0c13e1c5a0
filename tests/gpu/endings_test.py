"""A device that lags, hangs or fails."""

import math
import signal
import struct

import pytest

from support.training import BAD
from support.waiting import wait_for


def test_the_last_value_needs_no_later_call_and_survives_sigterm(box, script):
    job = script("""
        writer = summaryd.SummaryWriter("run")
        writer.add_scalar("loss", torch.tensor(1.0), 6)
        writer.add_scalar("val_loss", torch.full((), nan, device=device), 7)
        gpu.catch_up()
        sys.stdin.read()
    """)
    wait_for(box.alerts)
    job.signal(signal.SIGTERM)
    job.finish(-signal.SIGTERM)
    found = box.alerts(".", "--reason", "nonfinite")
    assert [(x["first"]["name"], x["step"]) for x in found] == [("val_loss", 7)]


def test_a_forked_child_neither_hangs_nor_logs_its_parents_values(box, script):
    script("""
        writer = summaryd.SummaryWriter("run")
        for step in range(20):
            writer.add_scalar("loss", torch.full((), nan, device=device), step)
            if (child := os.fork()) == 0:
                writer.add_scalar("child", 1.0, step)
                os._exit(0 if writer.flush(60) else 1)
            assert os.waitpid(child, 0)[1] == 0
    """).finish()
    (incident,) = box.alerts()
    stored = b"".join(path.read_bytes() for path in box.path.glob("run/**/events.*"))
    assert incident["step"] == 0 and stored.count(b"loss\x15" + struct.pack("<f", math.nan)) == 20


@pytest.mark.parametrize("inside", ["if True", "with writer"])
def test_a_hung_device_holds_up_neither_flush_nor_an_exception(box, script, inside):
    job = script(f"""
        writer, model, x = summaryd.SummaryWriter("run"), net().to(device), data().to(device)
        watch = summaryd.watch(model)
        for hangs in (False, True):  # The first round loads each kernel, which waits.
            hangs and gpu.hang()
            writer.add_scalar("loss", model(x[0]).sum(), 0)
        assert not writer.flush(0.1)
        summaryd._writer.deferred.PATIENCE_SECONDS = 1000
        {inside}:
            raise RuntimeError("an error of the job's")
    """)
    job.wait_for_stderr("RuntimeError: an error of the job's")
    wait_for(lambda: [x["reason"] for x in box.alerts()] == ["failed"])


def test_the_exit_gives_up_on_a_hung_device_and_says_so(script):
    job = script("""
        summaryd._writer.deferred.PATIENCE_SECONDS = 0.3
        writer, one = summaryd.SummaryWriter("run"), torch.ones((), device=device)
        writer.add_scalar("loss", one, 0)
        gpu.hang()
        writer.add_scalar("loss", one, 1)
        writer.close()
    """)
    job.wait_for_stderr("logged values were lost, since the device did not answer")


@pytest.mark.parametrize("watched", [False, True])
def test_after_a_device_side_assert_what_had_arrived_is_reported(box, script, watched):
    script(f"""
        writer = summaryd.SummaryWriter("run")
        model = net(unit=lambda x: x / x.sum(-1, keepdim=True)).to(device)
        loss_of = lambda y: nn.BCELoss()(y.sigmoid(), torch.ones_like(y))
        train(model, data(0.0).to(device), loss_of, watched={watched})
        gpu.catch_up()
    """).finish(None)
    (incident,) = box.alerts()
    story = box.cli("explain", incident["id"], "--logdir", ".").stdout
    if watched:
        found = incident["severity"], incident["step"], incident["first"]["name"]
        assert found == ("critical", BAD, "unit") and "ops=True" in story
    else:
        assert "CUDA_LAUNCH_BLOCKING=1" in story
