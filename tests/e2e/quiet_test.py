"""Which tags and ranks a `quiet` incident is about."""

import pytest

from support.waiting import wait_for

CHATTER = """
import threading, time
def chatter():
    while True: w.add_scalar("system/cpu", 1, 0); time.sleep(0.01)
threading.Thread(target=chatter, daemon=True).start()
"""


@pytest.mark.parametrize(
    "rules",
    [
        [{"on": "quiet", "tensors": "*loss", "after": "500ms"}],
        [
            {"on": "quiet", "tensors": "system/*", "severity": "ignore"},
            {"on": "quiet", "after": "500ms"},
        ],
    ],
)
def test_a_thread_that_logs_other_tags_hides_no_hang(box, configure, webhook, rules):
    configure(*rules)
    trainer = box.trainer()
    trainer.do(CHATTER)
    wait_for(lambda: webhook.posts)
    assert trainer.do("w.flush(30)")
    assert [(x["reason"], x["state"]) for x in box.alerts()] == [("quiet", "firing")]
    trainer.log([5])
    wait_for(lambda: len(webhook.posts) > 1)
    assert webhook.posts[1]["state"] == "resolved"


def test_no_rank_is_blamed(box, configure, webhook):
    configure({"on": "quiet", "after": "2s"})
    launch = {"WORLD_SIZE": "2", "MASTER_ADDR": "x", "MASTER_PORT": "1"}
    for rank in range(2):
        box.trainer(env=launch | {"RANK": str(rank)}).log(range(10 - rank))
    post = wait_for(lambda: webhook.posts)[0]
    assert "rank" not in box.cli("explain", post["id"]).stdout.lower().replace(str(box.path), "")
