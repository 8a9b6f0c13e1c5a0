"""One writer whose steps start again."""

import pytest


def opened(webhook):
    return [post["step"] for post in webhook.posts if post["state"] == "firing"]


@pytest.mark.parametrize("call", ["add_scalar('loss', value", "add_histogram('w', [1, value]"])
def test_each_fold_that_diverges_is_told(box, folder, webhook, call):
    box.run(f"""
        w = summaryd.SummaryWriter("run")
        for bad in [20, 500, 1]:
            for step in range(bad + 3):
                value = float("nan") if step >= bad else 1.0
                w.{call}, step)
    """)
    assert sorted(opened(webhook)) == [1, 20, 500]
    found = [(alert["step"], alert["state"]) for alert in box.alerts(folder)]
    assert found == [(20, "resolved"), (500, "resolved"), (1, "ended")]


def test_epochs_that_begin_and_end_with_a_bad_batch_make_few_messages(box, folder, webhook):
    box.run("""
        w = summaryd.SummaryWriter("run")
        for epoch in range(100):
            for step in range(20):
                w.add_scalar("recall", nan if step in (0, 19) else 1, step)
    """)
    assert 1 <= len(opened(webhook)) <= 5


@pytest.mark.parametrize("bad_from", [(0, 10), (10, 0)])
def test_a_fold_may_be_bad_at_its_first_step(box, folder, webhook, bad_from):
    box.run(f"""
        w = summaryd.SummaryWriter("run")
        for bad in {bad_from}:
            for step in range(bad + 1):
                w.add_scalar("loss", nan if step == bad else 1, step)
    """)
    assert tuple(opened(webhook)) == bad_from
