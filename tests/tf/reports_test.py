"""What the watch of a `fit` or a tape loop tells of the data, the stack and the basic curves."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import summaryd
import summaryd.keras
from support import events
from support.training import incidents


def dense():
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])


@pytest.mark.parametrize("field", ["x", "y"])
def test_bad_data_in_fit_has_its_field_and_its_sample(box, writer, field):
    data = {"x": np.ones((16, 3), "f"), "y": np.ones((16, 1), "f")}
    data[field][10] = np.nan
    model = dense()
    model.compile(keras.optimizers.SGD(0.125), "mse")
    callbacks = [summaryd.keras.Callback(writer)]
    model.fit(**data, batch_size=4, shuffle=False, verbose=0, callbacks=callbacks)
    (incident,) = incidents(box, writer)
    first = incident["first"]
    assert (incident["answer"], incident["step"]) == ("came_in_here", 2)
    assert (first["name"], first["sample"], first["is_data"]) == (field, 2, True)
    assert events.scalars(writer.log_dir, "watch/learning_rate")[:2] == [(0, 0.125), (1, 0.125)]


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_a_tape_loop_gets_its_curves_and_a_stack(box, writer, wrap):
    model = dense()
    optimizer = keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.125, 1, 0.5))
    with summaryd.watch(model, optimizer, writer=writer) as watch:

        @wrap
        def step(level):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(tf.ones((2, 3))) * 0) - keras.ops.sqrt(level)
            weights = model.trainable_weights
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return loss

        for level in (4.0, 9.0, -1.0):
            watch.step(step(tf.constant(level)))
    (incident,) = incidents(box, writer)
    *outer, innermost = incident["first"]["stack"]
    assert incident["first"]["source"] + " in step" in outer and "/keras/" in innermost
    assert events.scalars(writer.log_dir, "watch/loss") == [(0, -2), (1, -3)]
    rates = events.scalars(writer.log_dir, "watch/learning_rate")
    assert rates == [(0, 0.125), (1, 0.0625), (2, 0.03125)]
