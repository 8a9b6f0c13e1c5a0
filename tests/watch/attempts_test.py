"""A watch's incidents across attempts, and beside the values that the script logs."""

import pytest

from support.waiting import wait_for

SETUP = """
    import torch
    def experiment(w, bad_step, steps=6, before_step=lambda: None):
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        watch = summaryd.watch(model, optimizer, writer=w)
        for step in range(steps):
            optimizer.zero_grad()
            loss = model(torch.randn(8, 4) * (nan if step == bad_step else 1)).square().mean()
            w.add_scalar("train_loss", loss, step)
            before_step()
            loss.backward()
            optimizer.step()
            watch.step(loss)
"""


def test_each_experiment_of_a_notebook_alerts(box):
    box.run(f"""{SETUP}
    for bad_step in (3, 0, 1):
        experiment(summaryd.SummaryWriter("new_writers"), bad_step)
    w = summaryd.SummaryWriter("one_writer")
    for bad_step in (3, 1, 1):
        experiment(w, bad_step)
    """)
    for run, steps in (("new_writers", [3, 0, 1]), ("one_writer", [3, 1, 1])):
        alerts = box.alerts(run, "--severity", "critical")
        assert [(alert["step"], alert["first"]["phase"]) for alert in alerts] == [
            (step, "input") for step in steps
        ]


@pytest.mark.parametrize("killed", [False, True])
def test_a_logged_symptom_is_told_with_its_cause_even_if_the_job_dies(box, webhook, killed):
    # Each step goes on only once the daemon has stored its loss, so the finding had time to leave.
    trainer = box.run(
        f"""{SETUP}
    import glob, time
    def stored():
        paths = glob.glob("run/events*")
        return sum(open(path, "rb").read().count(b"train_loss") for path in paths)
    def wait_for_the_daemon(counts=iter(range(1, 100))):
        count = next(counts)
        while stored() < count:
            time.sleep(0.01)
        if {killed} and count == 4:
            os.kill(os.getpid(), signal.SIGKILL)
    experiment(summaryd.SummaryWriter("run"), 3, 4, wait_for_the_daemon)
    """,
        env={"SUMMARYD_WEBHOOK": webhook.url},
        expect=None,
    )
    first = wait_for(lambda: webhook.posts)[0]["first"]
    assert (first["step"], first["phase"]) == (3, "input")
    if not killed:
        (line,) = trainer.stderr.splitlines()
        assert "ALERT" in line and "train_loss" not in line
