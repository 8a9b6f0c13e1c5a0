"""The watch is a guest in a Keras or TensorFlow job: it can never be the reason that one fails."""

import gc
import json
import threading
import weakref
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import polymorphic_function

import summaryd
from summaryd._backends.tensorflow import internals, ops, recorder, tap
from summaryd._process import guard
from summaryd._trainers.keras.on_tensorflow import loop
from summaryd._watch import keeping
from summaryd._watch.tap import Call
from support import keras_guest
from support.keras_guest import BAD_X, X, Y, failing, small, values_of
from support.training import incidents

ELSEWHERE = f"""
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
import json
from support import keras_guest
expected = {{}}
for check in keras_guest.CHECKS:
    expected |= check("runs")
"""
ON_TORCH = """
import keras, numpy as np, torch
from support.keras_guest import BAD_X, fit, small

class Own(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1)

    def call(self, x):
        return self.dense(x)

    def train_step(self, data):
        descent.zero_grad()
        loss = (self(data[0]) - data[1]).square().mean()
        loss.backward()
        descent.step()
        return {"loss": loss.detach()}

for mode, updates in ("alert", 3), ("skip", 2):
    (model := Own())(BAD_X)
    descent = torch.optim.Adam(model.parameters())
    model.compile(optimizer=None)
    fit(model, summaryd.keras.Callback(f"runs/own-{mode}", on_nonfinite=mode), x=BAD_X)
    assert [int(state["step"]) for state in descent.state.values()] == [updates] * 2
    expected[f"own-{mode}"] = "nonfinite", "x"
assert all(x.isfinite().all() for state in descent.state.values() for x in state.values())

model = small(optimizer="adam")
fit(model, summaryd.keras.Callback("runs/storage", histogram_freq=1), x=BAD_X)
expected["storage"] = "nonfinite", "x"
tensors = [x.value for x in (*model.weights, *model.optimizer.variables)]
assert all(x.untyped_storage().resizable() for x in tensors)
"""


def reported(box):
    found = box.alerts(".", "--severity", "warning")
    by_run = {
        Path(one["run"]).name: (one["reason"], one["first"] and one["first"]["name"])
        for one in found
    }
    assert len(by_run) == len(found)
    return by_run


@pytest.mark.parametrize("check", keras_guest.CHECKS)
def test_fit_on_tensorflow(box, writer, check):
    assert check(box.path / "runs") == reported(box)


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_fit_on_another_backend(box, backend):
    code = ELSEWHERE + ON_TORCH * (backend == "torch") + "print(json.dumps(expected))"
    printed = box.run(code, env={"KERAS_BACKEND": backend}).stdout.splitlines()[-1]
    assert {run: tuple(x) for run, x in json.loads(printed).items()} == reported(box)


def test_skip_is_refused_with_no_keras_optimizer(writer):
    class Own(keras.Sequential):
        def train_step(self, data):
            return {"loss": tf.reduce_mean(self(data[0]))}

    model = Own([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(optimizer=None)
    with pytest.raises(ValueError, match="needs a Keras optimizer"):
        keras_guest.fit(model, summaryd.keras.Callback(writer, on_nonfinite="skip"))
    keras_guest.assert_unhooked(model)
    keras_guest.fit(model, summaryd.keras.Callback(writer))


def update(model, optimizer, x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(x, training=True) - Y))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss


@pytest.mark.parametrize("traced", [False, True])
def test_a_new_optimizer_in_each_round_is_guarded_and_not_kept(box, writer, traced):
    model, optimizer, gone = small(), keras.optimizers.Adam(), []
    watch = summaryd.watch(model, optimizer, on_nonfinite="skip")
    for _ in range(3):
        step = tf.function(update) if traced else update
        for x in (BAD_X, X, BAD_X):
            watch.step(step(model, optimizer, tf.constant(x)))
        state = values_of([*model.weights, *optimizer.variables])
        assert optimizer.iterations.numpy() == 1 and all(np.isfinite(x).all() for x in state)
        gone += map(weakref.ref, (optimizer, optimizer.variables[-1]))
        optimizer = keras.optimizers.Adam()
    del step
    gc.collect()
    gc.collect()
    assert (watch.skipped, [reference() for reference in gone]) == (6, [None] * 6)


def test_a_bad_loss_that_is_handed_over_late_undoes_the_update(writer):
    model, optimizer = small(), keras.optimizers.SGD()
    before = values_of(model.weights)
    with summaryd.watch(model, optimizer, on_nonfinite="skip") as watch:
        watch.step(update(model, optimizer, X) * np.nan)
    np.testing.assert_equal(values_of([*model.weights, optimizer.iterations]), [*before, 0])


@pytest.mark.parametrize("traced", [False, True])
def test_skip_holds_for_the_step_that_builds_the_model(writer, traced):
    class Net(keras.Layer):
        def __init__(self):
            super().__init__()
            self.norm = keras.layers.BatchNormalization()

        def build(self, shape):
            pass

        def call(self, x, training):
            return self.norm(x, training=training)

    model, optimizer = Net(), keras.optimizers.Adam()
    with summaryd.watch(model, optimizer, on_nonfinite="skip") as watch:
        watch.step((tf.function(update) if traced else update)(model, optimizer, BAD_X))
    assert [x.tolist() for x in model.get_weights()] == [[1] * 4, [0] * 4, [0] * 4, [1] * 4]


def test_skip_leaves_the_weights_that_the_loop_has_loaded(writer):
    model, optimizer = small(), keras.optimizers.SGD()
    loaded = [np.full_like(x, 7) for x in model.get_weights()]
    with summaryd.watch(model, optimizer, on_nonfinite="skip") as watch:
        loss = update(model, optimizer, BAD_X)
        model.set_weights(loaded)
        watch.step(loss)
    np.testing.assert_equal((watch.skipped, model.get_weights()), (1, loaded))


@pytest.mark.parametrize("traced", [False, True])
def test_a_tape_loops_watch_ends_with_its_model(writer, traced):
    gone = []
    for _ in range(2):
        model, optimizer = small(), keras.optimizers.Adam()
        step = tf.function(update) if traced else update
        watch = summaryd.watch(model, optimizer, on_nonfinite="skip")
        assert len(writer._watches) == 1
        watch.step(step(model, optimizer, tf.constant(X)))
        step(model, optimizer, tf.constant(X))  # This step never ends.
        gone += map(weakref.ref, (model, optimizer, model.weights[0], model.weights[0].value))
        del model, optimizer, step
        gc.collect()
    gc.collect()  # The watch has let go of the weights only when it saw the model die.
    assert [reference() for reference in gone] == [None] * 8


def test_many_open_watches_share_one_patch_and_cause_no_warning(writer, monkeypatch):
    warned, models = [], [small() for _ in range(3)]
    # TensorFlow warns twice at most in a process, so this counts the traces that it would.
    detector = polymorphic_function._FrequentTracingDetectorManager
    monkeypatch.setattr(detector, "called_with_tracing", lambda *call: warned.append(call))
    for model in models:
        summaryd.watch(model).step()
    assert warned == []
    assert keras.Layer.__call__.__wrapped__ is keras_guest.LAYER_CALL


@pytest.mark.parametrize("traced", [False, True])
def test_what_is_kept_for_a_replay_is_bounded(box, writer, monkeypatch, traced):
    monkeypatch.setattr(keeping.FOR_TRAINING, "limit", 100)
    model, optimizer = small(keras.layers.Lambda(tf.sqrt)), keras.optimizers.SGD()
    step = tf.function(update) if traced else update
    with summaryd.watch(model, optimizer) as watch:
        loss = step(model, optimizer, batch := tf.constant(-X))
        batch = weakref.ref(batch)
        assert batch() is None
        watch.step(loss)
    assert "too large to keep" in box.cli("explain", incidents(box, writer)[0]["id"]).stdout


def test_an_actor_thread_does_not_take_the_trainers_recording(box, writer):
    model = small(keras.layers.Lambda(tf.sqrt, name="root"))
    optimizer = keras.optimizers.SGD()
    with summaryd.watch(model, optimizer) as watch:
        (actor := threading.Thread(target=model, args=[X], kwargs={"training": True})).start()
        actor.join()
        watch.step(update(model, optimizer, -X))
    assert [one["first"]["op"] for one in incidents(box, writer)] == ["Sqrt"]


LOOP_ENTRIES = [entry for entry in keras_guest.entry_points() if entry[0] is loop._Checker]


@pytest.mark.parametrize(
    ("kind", "name"),
    [*LOOP_ENTRIES, (loop._Checker, "check_state"), (recorder.Recorder, "_add")],
)
def test_a_tape_loop_outlives_a_failure_of_each_entry_point(box, writer, kind, name):
    def outcome(watches):
        dense = keras.layers.Dense(1, kernel_initializer="ones")
        model, optimizer = keras.Sequential([dense]), keras.optimizers.SGD()
        watch = watches and summaryd.watch(model, optimizer, on_nonfinite="skip")
        for step in (update, *[tf.function(update)] * 2):
            loss = step(model, optimizer, tf.constant(X))
            if watch:
                watch.step(loss)
        return model.get_weights()

    with failing(kind, name) as failures:
        np.testing.assert_equal(outcome(watches=True), outcome(watches=False))
    assert len(failures) == 1
    assert [one["reason"] for one in incidents(box, writer)] == ["unchecked"]


def test_a_renamed_variable_of_tensorflows_is_told_and_blames_no_op(box, writer, monkeypatch):
    monkeypatch.setattr(guard, "is_strict", False)
    monkeypatch.setattr(internals, "gradient_code", lambda: tf.GradientTape.gradient.__code__)
    model = small(keras.layers.Dense(4, use_bias=False), keras.layers.Lambda(tf.sqrt, name="root"))
    keras_guest.fit(model, summaryd.keras.Callback(writer), x=0 * X)
    found = {one["reason"]: one for one in incidents(box, writer)}
    assert found.keys() == {"unchecked", "nonfinite"} and "op" not in found["nonfinite"]["first"]


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("broken", [(Call, "report"), (tap, "stats_of")])
def test_a_tap_that_fails_is_turned_off(box, writer, broken, xla):
    @tf.function(jit_compile=xla)
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            square = summaryd.tap(x, "x", writer=writer) ** 2
        return tape.gradient(square, x)

    with failing(*broken):
        assert [slope(tf.constant(3.0)), slope(tf.constant(4.0))] == [6, 8]
        assert {one["reason"] for one in incidents(box, writer)} == {"unchecked"}


def test_a_recording_that_fails_stops(monkeypatch):
    monkeypatch.setattr(guard, "is_strict", False)
    told = []
    with ops.Recording(lambda op: 1 / 0, guard.Guard(lambda *why: told.append(why)), "ops"):
        assert tf.ones(()) + 1 + 1 == 3
    assert [part for part, _ in told] == ["ops"]
