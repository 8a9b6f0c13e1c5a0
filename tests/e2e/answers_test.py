"""What an incident says of a watch's cause, and the remedy that it gives."""

import time
from math import inf, nan

import pytest

from summaryd._watch.checks import Phase, Replay, Subject
from support.reporting import Watched, facts

STACK = [("/job/train.py", 12, "main"), ("/site-packages/lib/norm.py", 7, "normalize")]
AT = {"source": "/job/train.py:12", "stack": STACK, "blamed": True}


def explained(box, watched):
    watched.close()
    (incident,) = box.alerts()
    return incident, box.cli("explain", incident["id"], "--logdir", ".").stdout


def spoil_loss(watched, **fields):
    watched.check("loss", Subject.LOSS, nan)
    watched.end_step(**fields)


@pytest.mark.parametrize(
    ("framework", "code"),
    [("torch", "x.clamp_min"), ("jax", "jnp.maximum"), ("keras", "keras.ops"), ("", "max(x, eps)")],
)
def test_an_op_has_its_stack_and_a_remedy_in_the_users_framework(box, writer, framework, code):
    watched = Watched(writer, framework=framework)
    watched.check("norm", Subject.INNER, nan, op="sqrt", facts=facts("sqrt", -1, nan), **AT)
    spoil_loss(watched)
    incident, story = explained(box, watched)
    assert incident["answer"] == "made_here" and "made here: " in story and code in story
    assert incident["first"]["stack"] == [f"{path}:{line} in {name}" for path, line, name in STACK]
    assert "> /job/train.py:12 in main\n    /site-packages/lib/norm.py:7 in normalize" in story


@pytest.mark.parametrize("is_data", [True, False])
def test_only_data_is_called_bad_data(box, writer, is_data):
    watched = Watched(writer)
    watched.check("batch.age", Subject.INPUT, nan, is_data=is_data, sample=3, **AT)
    spoil_loss(watched)
    incident, story = explained(box, watched)
    assert (incident["answer"], incident["first"]["sample"]) == ("came_in_here", 3)
    assert incident["message"] == (
        'NaN at step 0: input "batch.age" has 1 NaN of 2 (float32 [2]), first in sample 3 of the '
        "batch; first read at train.py:12"
    )
    assert ("The data is bad: find sample 3" in story) is is_data


def test_a_weight_that_came_in_is_put_down_to_its_checkpoint(box, writer):
    watched = Watched(writer)
    watched.check("table", Subject.WEIGHT, nan, Phase.INPUT, **AT)
    watched.check("lookup", Subject.OUTPUT, nan)
    spoil_loss(watched)
    incident, story = explained(box, watched)
    assert incident["answer"] == "came_in_here" and "checkpoint" in story
    assert "update" not in story and "made here" not in story


def test_a_value_that_was_not_seen_gets_no_guess_and_a_note_in_flags(box, writer):
    watched = Watched(writer, by_flags=True)
    watched.check("x", Subject.INPUT, nan)
    spoil_loss(watched, replay=Replay.UNAVAILABLE, note="the batch is gone. Use ops=True.")
    incident, story = explained(box, watched)
    assert incident["answer"] == "not_seen"
    assert "What usually helps\n  No op is named: the batch is gone. Use --ops.\n\n" in story


@pytest.mark.parametrize(
    ("steps", "factor", "advice"),
    [
        (6, 100, "lower the learning rate from 0.5, warm"),
        (200, 1.2, 'Training diverged: weight "w" grew from 1 at step 0'),
        (20, 1, "Nothing grew"),
        (0, 1, "Find where the op's operands became so large"),
    ],
)
def test_growth_is_mentioned_only_if_it_was_seen(box, writer, steps, factor, advice):
    watched = Watched(writer)
    for step in range(steps):
        watched.check("w", Subject.WEIGHT, factor**step)
        watched.end_step(learning_rates=[0.5])
    watched.check("norm", Subject.INNER, nan, op="norm", facts=facts("norm", 1e20, nan), **AT)
    spoil_loss(watched)
    story = explained(box, watched)[1]
    assert advice in story
    assert ("diverged" in story, "Nothing grew" in story) == (factor > 1, steps == 20)


def evaluate(watched, value, blame=False):
    if blame:
        watched.check("attention", Subject.INNER, value, op="exp", evaluating=True, **AT)
    made = watched.check("encoder", Subject.OUTPUT, value, evaluating=True)
    watched.check("head", Subject.OUTPUT, value, evaluating=True, given=[made])
    return watched.end_call()


def train(watched, steps):
    for _ in range(steps):
        watched.check("encoder", Subject.OUTPUT, 1)
        watched.seconds = max(watched.seconds, time.time())
        watched.end_step(seconds=10)


@pytest.mark.parametrize(("value", "blame"), [(nan, False), (nan, True), (inf, True)])
def test_bad_evaluations_are_one_warning_until_one_is_clean(box, writer, value, blame):
    watched = Watched(writer)
    for evaluation in range(3):
        train(watched, 20)
        evaluate(watched, value, blame and evaluation == 0)
        evaluate(watched, 1)
    assert writer.flush(30)
    (incident,) = box.alerts()
    seen = [incident[key] for key in ("severity", "state", "step", "relapses")]
    assert seen == ["warning", "firing", 19, 0]
    assert "in an evaluation or inference call" in incident["message"]
    train(watched, 20)
    assert evaluate(watched, 1) == ""
    train(watched, 20)
    assert explained(box, watched)[0]["state"] == "resolved"


@pytest.mark.parametrize("damage", ["val_loss", "val_loss by epoch", "training"])
def test_damage_turns_an_evaluations_warning_critical(box, writer, damage):
    watched = Watched(writer)
    train(watched, 20)
    evaluate(watched, nan)
    if damage == "training":
        watched.check("encoder", Subject.OUTPUT, nan)
        spoil_loss(watched)
    else:
        writer.add_scalar("val_loss", nan, 19 if damage == "val_loss" else 0)
    incident = explained(box, watched)[0]
    assert (incident["severity"], incident["first"]["name"]) == ("critical", "encoder")


def test_masks_in_inference_are_info_and_leave_room_for_a_nan(box, writer):
    watched = Watched(writer)
    for _ in range(3000):
        assert evaluate(watched, -inf) == ""
    assert "encoder" in evaluate(watched, nan)
    watched.close()
    assert [incident["severity"] for incident in box.alerts()] == ["info", "warning"]


def test_a_bad_copy_of_the_weights_is_damage_that_lasts(box, writer):
    watched = Watched(writer)
    for _ in range(3):
        train(watched, 50)
        watched.check("ema.w", Subject.WEIGHT, nan)
        watched.end_call()
    incident = explained(box, watched)[0]
    seen = [incident[key] for key in ("severity", "step", "relapses")]
    assert seen == ["critical", 49, 0]


def test_magnitudes_from_long_ago_are_left_out(box, writer):
    watched = Watched(writer)
    watched.check("root", Subject.FLOW, 1, Phase.BACKWARD)
    train(watched, 30)
    watched.check("root", Subject.FLOW, nan, Phase.BACKWARD)
    watched.check("w", Subject.GRADIENT, nan, Phase.BACKWARD)
    watched.end_step()
    incident = explained(box, watched)[0]
    assert (incident["first"]["name"], incident["last_values"]) == ("root", [])


def test_spikes_in_a_row_are_one_incident(box, writer):
    watched = Watched(writer, framework="torch", by_flags=True)
    for step in range(55):
        watched.end_step(sizes=[((1 + step % 3 / 100) * 1000.0 ** max(0, step - 49), nan)])
    incident, story = explained(box, watched)
    assert [one["step"] for one in (incident, *incident["followed"])] == [50, 51, 52, 53, 54]
    assert "With --skip-spikes" in story
