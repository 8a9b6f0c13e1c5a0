import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.util.tensor_util import make_ndarray

import summaryd
from support import events, jobs, keras_jobs
from support.board import LOADERS, Board
from support.jobs import BAD
from support.keras_jobs import FAULTY, HEALTHY, build
from support.training import cause, incidents
from support.waiting import wait_for

MODES = {
    "graph": {"jit_compile": False},
    "xla": {"jit_compile": True},
    "eager": {"run_eagerly": True},
}
# Keras 3.4 gives its summaries of batches and weights other steps and tags. With
# steps_per_execution it drops an epoch's last steps, and on PyTorch it refuses the option.
IS_OLD_KERAS = keras.__version__.startswith("3.4.")


@pytest.mark.parametrize("mode", [*MODES, "ops", "no replay"])
@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_placed(box, writer, name, mode):
    callback = summaryd.keras.Callback(writer, ops=mode == "ops", replay=mode != "no replay")
    build(name).fit([callback], **MODES.get(mode, MODES["xla" if mode == "ops" else "graph"]))
    (incident,) = incidents(box, writer)
    misses = FAULTY[name].misses(incident, with_op=mode != "no replay")
    # The layer's output is finite, so only its ops show that the gradient's NaN is an older one.
    assert misses == (
        {"phase": "backward"} if (name, mode) == ("where_hides_nan", "no replay") else {}
    )
    assert incident["severity"] == "critical" and not tf.config.functions_run_eagerly()


@pytest.mark.parametrize("mode", [*MODES, "ops"])
def test_a_nan_that_a_later_layer_erases_is_a_warning(box, writer, mode):
    parts = (
        keras_jobs.layer("features", lambda x: keras.ops.log(x)),
        keras_jobs.layer("scrub", keras.ops.nan_to_num),
    )
    job = keras_jobs.Job(keras_jobs.chain(*parts), jobs.with_row(-1, abs(jobs.normal(4)) + 1))
    job.fit([summaryd.keras.Callback(writer, ops=mode == "ops")], **MODES.get(mode, {}))
    assert cause(box, writer) == ("warning", BAD, "forward", "features")
    assert incidents(box, writer)[0]["first"].get("op") == ("Log" if mode == "ops" else None)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_raises_nothing_and_trains_to_the_same_result(box, writer, name, mode):
    plain = build(name)
    plain.fit([], **MODES[mode])
    for ops in (False, True) if mode == "eager" else (False,):  # With ops=True, any step is eager.
        watched = build(name)
        watched.fit([summaryd.keras.Callback(writer, ops=ops)], **MODES[mode])
        assert incidents(box, writer) == []
        if name == "loss_scaler_skips":
            assert watched.optimizer.iterations.numpy() < jobs.STEPS
        weights = zip(watched.model.get_weights(), plain.model.get_weights(), strict=True)
        for ours, theirs in weights:
            # XLA fuses differently once a tensor has a second reader.
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * (mode == "xla"))


@pytest.mark.parametrize("mode", MODES)
def test_steps_per_execution_and_a_second_fit(box, writer, mode):
    job = build("sqrt_zero_grad")
    model = job.model
    model.compile(
        "sgd",
        lambda y, z: summaryd.tap(ops_mean(z), "seen", stats=True),
        steps_per_execution=1 if IS_OLD_KERAS else 4,
        **MODES[mode],
    )
    callback = summaryd.keras.Callback(writer)
    for x in (job.x[:3], job.x):
        x = x.reshape(-1, *x.shape[2:])
        model.fit(x, np.ones(len(x)), 8, shuffle=False, verbose=0, callbacks=[callback])
    assert cause(box, writer) == ("critical", 3 + BAD, "backward", "distance")
    assert events.steps(writer.log_dir, "seen/max") == list(range(13))


def ops_mean(z):
    return keras.ops.mean(z, -1)


def test_a_scaler_that_never_recovers_is_an_incident(box, writer):
    root = keras_jobs.layer("root", lambda x: keras.ops.sqrt(abs(x)))
    model = keras.Sequential([keras.layers.Dense(1, use_bias=False), root])
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()), "mse")
    model.fit(
        np.zeros((40, 2)), np.ones(40), 1, verbose=0, callbacks=[summaryd.keras.Callback(writer)]
    )
    assert [(one["reason"], one["first"]["name"]) for one in incidents(box, writer)] == [
        ("scaler", "root")
    ]


def test_a_training_step_of_the_models_own(box, writer):
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.net, self.own_optimizer = keras_jobs.chain(), keras.optimizers.SGD()

        def call(self, x):
            return self.net(x)

        def train_step(self, x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self.net(x) * tf.math.log(x[:, :1]))
            self.own_optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
            return {"own_loss": loss}

    model, x = Own(), np.float32([[1], [2], [-1], [3]])
    model.compile()
    model.fit(
        x, batch_size=1, shuffle=False, verbose=0, callbacks=[summaryd.keras.Callback(writer)]
    )
    assert cause(box, writer) == ("critical", 2, "loss", "loss")
    assert incidents(box, writer)[0]["first"]["op"] == "Log"


@keras.saving.register_keras_serializable()
class Tapped(keras.layers.Layer):
    def call(self, x):
        return summaryd.tap(x, "tapped")


def test_the_model_saves_loads_and_exports_during_and_after(box, writer):
    model, x = keras_jobs.chain(keras.Input((2,)), Tapped()), np.ones((4, 2), np.float32)
    model.compile("adam", "mse")
    during = [
        keras.callbacks.ModelCheckpoint(box.path / "model.keras"),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.export(box.path / "exported")),
    ]
    model.fit(x, np.ones(4), verbose=0, callbacks=[summaryd.keras.Callback(writer), *during])
    np.testing.assert_array_equal(keras.saving.load_model(box.path / "model.keras")(x), model(x))
    exported = tf.saved_model.load(box.path / "exported")
    np.testing.assert_allclose(exported.serve(x), model(x), 1e-6)
    assert b"PyFunc" not in (box.path / "exported/saved_model.pb").read_bytes()


def test_it_logs_what_the_tensorboard_callback_does(box, writer):
    options = {
        "histogram_freq": 1,
        "write_images": True,
        "update_freq": "batch",
        "write_steps_per_second": True,
    }
    model = keras_jobs.chain(keras.Input((3,)))
    model.compile("sgd", "mse", metrics=["mae"])
    callbacks = [
        keras.callbacks.TensorBoard(box.path / "theirs", **options),
        summaryd.keras.Callback(writer, **options),
    ]
    model.fit(np.random.rand(20, 3), np.ones(20), 4, 2, 0, callbacks, validation_split=0.2)

    def logged(folder):
        found = [
            (value.tag, event.step, value)
            for event in events.events(folder)
            for value in event.summary.value
            if not IS_OLD_KERAS or value.tag.startswith(("epoch_", "evaluation_"))
        ]
        exact = ("loss", "mae", "rate", "iterations")
        return sorted(
            (tag, step, float(make_ndarray(v.tensor)) if tag.endswith(exact) else 0)
            for tag, step, v in found
        )

    for subrun in ("train", "validation"):
        assert logged(box.path / "run" / subrun) == logged(box.path / "theirs" / subrun) != []
    for loader in LOADERS:
        board = Board.start(box, box.path / "run", loader)
        wait_for(
            lambda board=board: board.get(
                "plugin/graphs/graph", run="train", tag="keras", conceptual="true"
            )
        )
