"""A job that logs a bad loss may be killed, with its helper, before the watched step ends."""

import textwrap

import pytest

SETUP = """
import torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
scaler = torch.amp.GradScaler("cpu", enabled={scaled})
watch = summaryd.watch(model, optimizer, writer=w, on_nonfinite={action!r}, replay={replay})
def forward(step, bad):
    optimizer.zero_grad()
    return (model(torch.randn(8, 4)).square() + (-100 if step == bad else 1)).sqrt().mean()
def update(loss):
    scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()
for step in range(3):
    loss = forward(step, 3); w.add_scalar("train/loss", loss.item(), step)
    update(loss); watch.step(loss)
"""


def start(box, webhook, scaled=False, action="alert", replay=True):
    trainer = box.trainer(env={"SUMMARYD_WEBHOOK": webhook.url})
    trainer.do(textwrap.dedent(SETUP.format(scaled=scaled, action=action, replay=replay)))
    return trainer


@pytest.mark.parametrize(
    ("scaled", "before", "tag"),
    [
        (False, "pass", "train/loss"),
        (False, "update(loss)", "train/loss"),
        (False, "loss.backward(); loss = model.weight.grad.norm()", "grad_norm"),
        (True, "pass", "train/loss"),
        (True, "update(loss)", "nll"),
    ],
)
def test_the_line_is_told_when_the_logging_call_returns(box, webhook, scaled, before, tag):
    trainer = start(box, webhook, scaled)
    trainer.do(f"loss = forward(3, 3); {before}; w.add_scalar({tag!r}, loss.item(), 3)")
    (post,) = webhook.posts
    assert (post["severity"], post["step"], post["first"]["op"]) == ("critical", 3, "sqrt")
    assert post["evidence"]


@pytest.mark.parametrize("action", ["alert", "skip"])
def test_the_step_goes_on_as_it_would_have(box, webhook, action):
    trainer = start(box, webhook, action=action)
    trainer.do("""
        loss = forward(3, 3); w.add_scalar("train/loss", loss.item(), 3)
        update(loss); watch.step(loss)
    """)
    assert trainer.do("watch.skipped") == (action == "skip")
    trainer.finish()
    (alert,) = box.alerts()
    assert (alert["first"]["op"], alert["skipped"]) == ("sqrt", action == "skip")
    assert len(webhook.posts) == len(list((box.path / "run").glob("*evidence*"))) == 1


def test_a_bad_loss_that_the_job_discards_drops_no_update_and_resolves(box, webhook):
    trainer = start(box, webhook, action="skip")
    trainer.do("""
        for step in range(3, 20):
            extra = forward(step, 3); w.add_scalar("extra_loss", extra.item(), step)
            loss = forward(step, -1); update(loss); watch.step(loss)
    """)
    assert trainer.do("watch.skipped") == 0
    trainer.finish()
    assert [alert["state"] for alert in box.alerts(".", "--severity", "warning")] == ["resolved"]


def test_a_rule_that_ignores_the_tag_holds_until_a_step_does_damage(box, webhook):
    box.configure(rules=[{"tensors": "extra_loss", "severity": "ignore"}])
    trainer = start(box, webhook)
    trainer.do("""
        extra = forward(3, 3); w.add_scalar("extra_loss", extra.item(), 3)
        loss = forward(3, -1); update(loss); watch.step(loss); del extra
    """)
    assert trainer.do("w.flush(30)") and not box.alerts(".", "--severity", "warning")
    trainer.do("loss = forward(4, 4); update(loss); watch.step(loss)")
    trainer.finish()
    assert [(post["step"], post["first"]["op"]) for post in webhook.posts] == [(4, "sqrt")]
    assert "step4" in webhook.posts[0]["evidence"]


def test_a_line_of_a_chart_is_told_as_any_other_value_is(box, webhook):
    trainer = start(box, webhook)
    trainer.do("loss = forward(3, 3); w.add_scalars('loss', {'train': loss.item()}, 3)")
    assert webhook.posts[0]["first"]["op"] == "sqrt"


def test_a_value_that_is_logged_between_steps_waits_for_no_step(box, webhook):
    trainer = start(box, webhook)
    trainer.do("w.add_scalar('val/accuracy', nan, 0)")
    assert [post["first"]["name"] for post in webhook.posts] == ["val/accuracy"]


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(
    ("before", "first"), [("pass", "train/loss"), ("model.bias.data += nan", "Linear")]
)
def test_a_watch_with_no_replay_holds_no_loss_back(box, webhook, scaled, before, first):
    trainer = start(box, webhook, scaled, replay=False)
    trainer.do(f"{before}; loss = forward(3, 3); w.add_scalar('train/loss', loss.item(), 3)")
    (post,) = webhook.posts
    assert (post["severity"], post["step"]) == ("critical", 3) and first in post["message"]
    trainer.do("update(loss); watch.step(loss)")
    trainer.finish()
    assert len(box.alerts(".", "--severity", "warning")) == 1
