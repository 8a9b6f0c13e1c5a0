"""Code that TensorFlow traces early, once, or for several replicas."""

import gc
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import summaryd
import summaryd.keras
from support.training import incidents

ONES = np.ones((4, 2), np.float32)


def fit(model, writer, x, **options):
    callback = summaryd.keras.Callback(writer, **options)
    model.fit(x, ONES, batch_size=4, verbose=0, callbacks=[callback])


def test_a_tap_in_a_function_that_keras_traced_for_its_shapes(writer, capfd):
    class Tapped(keras.Layer):
        @tf.function(input_signature=[tf.TensorSpec((None, 2))])
        def call(self, x):
            return summaryd.tap(x, "inner", print=True) * 2

    model = keras.Sequential([keras.Input((2,)), Tapped(), keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    fit(model, writer, ONES)
    assert "'inner' at step 0" in capfd.readouterr().err


def test_skip_holds_for_a_step_that_was_traced_before(writer):
    class Decorated(keras.Sequential):
        @tf.function
        def train_step(self, data):
            return super().train_step(data)

    model = Decorated([keras.Input((2,)), keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    model.fit(ONES, ONES, batch_size=4, verbose=0)
    for _ in range(2):
        fit(model, writer, ONES * np.nan, on_nonfinite="skip")
    assert np.isfinite(model.get_weights()[0]).all()
    with pytest.raises(summaryd.NonFiniteError, match=r'"x" is not finite at step \d \(8 NaN'):
        fit(model, writer, ONES * np.nan, on_nonfinite="raise")


def test_a_bad_loss_with_finite_gradients_stops_the_update(writer):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model.compile("sgd", lambda truth, prediction: keras.ops.sum(prediction) + np.nan)
    before = model.get_weights()[0]
    with pytest.raises(summaryd.NonFiniteError, match='"loss" is not finite at step 0'):
        fit(model, writer, ONES, on_nonfinite="raise")
    assert (model.get_weights()[0] == before).all()


def upstream(nodes, name):
    found, waiting = set(), [name]
    while waiting:
        inputs = {one.lstrip("^").split(":")[0] for one in nodes[waiting.pop()].input}
        waiting += inputs - found
        found |= inputs
    return found


@pytest.mark.parametrize("loop", ["fit", "tape"])
@pytest.mark.parametrize("on_nonfinite", ["alert", "skip"])
def test_no_update_can_overtake_the_forward_pass(writer, loop, on_nonfinite):
    """The head's gradient does not need its output, so Grappler lets the two race."""

    class Linear(keras.Sequential):
        def train_step(self, x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self(x) * tf.math.log(x[:, :1]))
            weights = self.trainable_weights
            self.optimizer.apply(tape.gradient(loss, weights), weights)
            return {"loss": loss}

    layers = keras.layers.Dense(16, "relu"), keras.layers.Dense(1, name="head")
    model, x = Linear([keras.Input((1,)), *layers]), np.ones((1, 1), np.float32)
    model.compile("sgd")
    context.enable_run_metadata()
    try:
        if loop == "fit":
            callback = summaryd.keras.Callback(writer, on_nonfinite=on_nonfinite)
            model.fit(x, batch_size=1, verbose=0, callbacks=[callback])
        else:
            with summaryd.watch(model, model.optimizer, on_nonfinite=on_nonfinite):
                tf.function(model.train_step)(x)
        functions = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    graphs = [part.node for function in functions for part in function.partition_graphs]
    (nodes,) = [{n.name: n for n in g} for g in graphs if any("/head" in n.name for n in g)]
    (head,) = [name for name in nodes if re.search("/head(_1)?/(Bias)?Add$", name)]
    updates = [name for name, node in nodes.items() if node.op == "AssignSubVariableOp"]
    assert [head in upstream(nodes, update) for update in updates] == [True] * 4


def test_an_xla_tap_is_read_after_its_function_is_gone(box, writer):
    tf.function(lambda x: summaryd.tap(x, "gone"), jit_compile=True)(tf.constant(np.nan))
    gc.collect()
    assert [alert["first"]["name"] for alert in incidents(box, writer)] == ["gone"]


def test_a_tap_says_when_nothing_counts_its_steps(writer, capfd):
    for _ in range(120):
        summaryd.tap(tf.ones(2), "stuck", stats=True)
    assert capfd.readouterr().err.count("has logged only step 0") == 1


def test_the_layers_of_a_module_have_their_weights_checked(box, writer):
    module = tf.Module()
    module.dense = keras.layers.Dense(2, name="dense")
    with summaryd.watch(module) as watch:
        module.dense(ONES, training=True)
        module.dense.kernel.assign(np.full((2, 2), np.nan))
        watch.step()
    assert [alert["first"]["name"] for alert in incidents(box, writer)] == ["dense/kernel"]


def test_under_a_strategy_only_alerts_are_taken(box):
    box.run("""
import keras, pytest, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
with strategy.scope():
    model, optimizer = keras.layers.Dense(1), keras.optimizers.SGD()
with summaryd.SummaryWriter("runs/a"):
    with pytest.raises(ValueError, match="under tf.distribute"):
        summaryd.watch(model, optimizer, on_nonfinite="skip")
    with summaryd.watch(model, optimizer) as watch:
        watch.step(strategy.run(lambda: tf.constant(nan)))
""")
    assert [alert["first"]["name"] for alert in box.alerts("runs")] == ["loss"]


def test_fit_under_a_strategy_places_a_fault(box):
    box.run("""
import keras, numpy as np, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    grow = keras.layers.Lambda(keras.ops.exp, name="grow")
    model = keras.Sequential([keras.Input((2,)), grow, keras.layers.Dense(1)])
    model.compile("adam", "mse")
x = np.ones((16, 2), np.float32)
x[11] = 1000  # On the second replica.
callback = summaryd.keras.Callback("runs/a")
model.fit(x, np.ones(16), 4, shuffle=False, verbose=0, callbacks=[callback])
""")
    assert [(one["step"], one["first"]["name"]) for one in box.alerts("runs")] == [(2, "grow")]
