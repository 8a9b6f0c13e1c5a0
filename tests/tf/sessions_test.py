"""TensorFlow 1's graphs, and `summaryd run`."""

import sys

import numpy as np
import pytest
import tensorflow as tf

import summaryd
from support import events
from support.board import LOADERS, Board
from support.sandbox import SUMMARYD, Child
from support.training import cause
from support.waiting import wait_for

v1 = tf.compat.v1


@pytest.fixture
def graph():
    with tf.Graph().as_default() as made:
        yield made


def next_of(values):
    return v1.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices(values)).get_next()


@pytest.mark.parametrize("hooked", [True, False])
def test_taps_and_histograms_survive_nan_and_other_data_is_left_alone(box, writer, graph, hooked):
    x, held_out = next_of([1.0, 4.0, -1.0, 9.0]), next_of([7.0, 8.0])
    summaryd.tap(tf.sqrt(x), "side")
    summaryd.tap(tf.cast(x, tf.int64), "whole", stats=True)
    v1.summary.histogram("roots", tf.sqrt([x, 1.0]))
    v1.summary.scalar("held_out", held_out)
    v1.summary.scalar("unfed", v1.placeholder(tf.float32, ()))
    loss = v1.get_variable("w", initializer=1.0) * x
    train_op = v1.train.GradientDescentOptimizer(0.1).minimize(
        loss, v1.train.get_or_create_global_step()
    )
    hooks = [summaryd.tensorflow.Hook(tensors={"loss": loss}, every=2)] * hooked
    if not hooked:
        train_op = summaryd.tensorflow.wrap_train_op(train_op, tensors={"loss": loss}, every=2)
    with v1.train.MonitoredSession(hooks=hooks) as session:
        for _ in range(4):
            session.run(train_op)
        assert session.run(held_out) == 7
    assert cause(box, writer) == ("critical", 2, "summary", "side")
    assert events.scalars(writer.log_dir, "whole/max") == [(0, 1), (1, 4), (2, -1), (3, 9)]
    assert events.steps(writer.log_dir, "roots") == events.steps(writer.log_dir) == [0, 2]


def test_a_tap_that_nothing_reads_warns(writer, graph, capfd):
    summaryd.tap(tf.constant(1.0), "unread")
    looped = tf.while_loop(
        lambda i: i < 2, lambda i: summaryd.tap(i + 1, "looped", print=True), [0]
    )
    with v1.Session() as session:
        session.run(looped)
    said = capfd.readouterr().err
    assert "nothing reads the tap 'unread'" in said and "'looped' is inside a loop" in said
    assert said.count("summaryd: 'looped' at step") == 2
    with pytest.raises(ValueError, match="no tensor or variable 'nope'"):
        summaryd.tensorflow.Hook(tensors=["nope"]).begin()


def test_capture_keeps_to_what_the_run_computes(graph):
    x = v1.placeholder(tf.float32, (2,), name="x")
    wanted = tf.tanh(tf.nn.relu(x, name="first"), name="second")
    tf.nn.relu(v1.placeholder(tf.float32), name="other_head")
    with v1.Session() as session:
        with summaryd.capture(session) as activations:
            for _ in range(2):
                result = session.run({"y": "second:0"}, {"x:0": [-1, 1]})
        assert list(activations) == ["first", "second", "first#2", "second#2"]
        np.testing.assert_array_equal(result["y"], activations["second"])
        np.testing.assert_array_equal(result["y"], session.run(wanted, {x: [-1, 1]}))


UNMODIFIED = """
import keras, numpy as np, tensorflow as tf
writer = tf.summary.create_file_writer("run")

def log(step, x):
    with writer.as_default(step):
        tf.summary.scalar("loss", x)
        tf.summary.histogram("weights", [x, 1.0])
        tf.summary.image("image", tf.ones((2, 3, 3, 1)))
        tf.summary.text("note", "words\\0")
        tf.summary.audio("sound", tf.zeros((1, 8, 1)), 8000)

log(0, 1.0)
traced = tf.function(log)
for step, x in ((1, 2.0), (2, float("nan"))):
    traced(tf.constant(step, tf.int64), tf.constant(x))
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
callback = keras.callbacks.TensorBoard("fit", histogram_freq=1)
model.fit(np.ones(2), np.ones(2), verbose=0, callbacks=[callback])
with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    with tf.compat.v1.summary.FileWriter("old", session.graph) as old:
        old.add_summary(session.run(tf.compat.v1.summary.scalar("loss", 5.0)), 9)
"""


def test_run_carries_unmodified_summaries_to_a_daemon(box):
    box.serve()
    (box.path / "train.py").write_text(UNMODIFIED)
    child = Child(box, [SUMMARYD, "run", "--", sys.executable, "train.py"]).finish()
    assert "summaryd: warning" not in child.stderr
    assert [path for path in box.path.rglob("*tfevents*") if box.logdir not in path.parents] == []
    (incident,) = box.alerts("logs")
    assert [(t["name"], t["step"]) for t in (incident["first"], *incident["followed"])] == [
        ("loss", 2),
        ("weights", 2),
    ]
    for loader in LOADERS:
        board = Board.start(box, box.logdir, loader)
        board.expect_scalars("run", [(0, 1), (1, 2), (2, "NaN")])
        board.expect_scalars("old", [(9, 5)])
        wait_for(lambda board=board: board.scalars("fit/train", "epoch_loss"))
        assert len(board.json("plugin/histograms/histograms", run="run", tag="weights")) == 3
        assert len(board.json("plugin/images/images", run="run", tag="image", sample=1)) == 3
        assert len(board.json("plugin/audio/audio", run="run", tag="sound")) == 3
        assert len(board.texts("run")["note"]) == 3


def test_run_falls_back_where_tensorflow_has_changed(box):
    (box.path / "tensorflow.py").write_text("")
    child = Child(box, [SUMMARYD, "run", "--", sys.executable, "-c", "import tensorflow"]).finish()
    assert "tensorflow keeps its own writer" in child.stderr and "summaryd attach" in child.stderr
