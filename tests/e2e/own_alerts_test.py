"""`writer.alert`."""

import pytest

from support.sandbox import BUILD, Child


def test_each_text_is_one_incident_at_its_highest_severity(box, folder, webhook):
    job = box.run("""
        w = summaryd.SummaryWriter("run")
        for step in range(7, 500):
            w.add_scalar("loss", 1, step)
            w.alert("the eval set is empty")
        w.alert("the eval set is empty", "critical")
        w.alert("the warm-up is over", severity="info")
    """)
    found = [(x["reason"], x["severity"], x["step"], x["message"]) for x in box.alerts(folder)]
    assert found == [
        ("custom", "critical", 7, "the eval set is empty"),
        ("custom", "info", 499, "the warm-up is over"),
    ]
    assert [post["severity"] for post in webhook.posts] == ["warning", "critical"]
    assert "ALERT (warning)" in job.stderr and "warm-up" not in job.stderr


def test_a_cpp_program_raises_them_too(box, folder, webhook):
    Child(box, [BUILD / "bin/ending_program", "alert"]).finish()
    told = sorted((x["severity"], x["step"], x["message"]) for x in webhook.posts)
    assert told == [("critical", 41, "out of disk"), ("warning", 41, "the eval set is empty")]


def test_ranks_share_an_incident_and_a_rule_can_stop_them(box, configure):
    configure({"on": "custom", "stop": True})
    launch = {"WORLD_SIZE": "2", "MASTER_ADDR": "x", "MASTER_PORT": "1"}
    ranks = [box.trainer(env=launch | {"RANK": str(n)}) for n in range(2)]
    for rank in ranks:
        rank.do("""
            try:
                while w.flush(30): w.alert("no data")
            except summaryd.Stopped as error: stop = error.incident
        """)
    (alert,) = box.alerts()
    assert [rank.do("stop") for rank in ranks] == [alert["id"]] * 2


def test_a_flood_of_texts_is_bounded_and_hides_no_graver_one(box):
    job = box.run("""
        w = summaryd.SummaryWriter("run")
        for step in range(5000): w.alert(f"bad batch {step}", "info")
        w.alert("out of disk", "critical")
    """)
    assert [x["severity"] for x in box.alerts()] == ["info"] * 100 + ["critical"]
    assert "100 different texts" in job.stderr


def test_a_secret_in_the_text_is_masked(box):
    code = "summaryd.SummaryWriter('run').alert('refused: ' + os.environ['HF_TOKEN'] + 'x' * 9000)"
    box.run(code, env={"HF_TOKEN": "not-a-real-one"})
    assert box.alerts()[0]["message"] == "refused: ***".ljust(500, "x")


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (("x", "fatal"), ValueError, 'the severity is "fatal"'),
        ((" ",), ValueError, "has no text"),
        ((None,), TypeError, "text must be a str"),
    ],
)
def test_a_wrong_call_names_its_mistake(writer, arguments, error, words):
    with pytest.raises(error, match=words):
        writer.alert(*arguments)
