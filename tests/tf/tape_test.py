"""`watch`, `tap` and `capture` outside `fit`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import summaryd
from support import events
from support.jobs import BAD
from support.keras_jobs import FAULTY, Vae, build, chain
from support.training import cause, incidents

MODES = {"eager": lambda f: f, "graph": tf.function, "xla": tf.function(jit_compile=True)}


def train(name, mode, **options):
    job = build(name)
    model, loss_of = job.model, keras.losses.get(job.loss)
    optimizer = keras.optimizers.get(job.optimizer)
    with summaryd.watch(model, optimizer, **options) as watch:

        @MODES[mode]
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(
                    loss_of(watch.inputs(y), tf.cast(model(x, training=True), tf.float32))
                )
                scaled = optimizer.scale_loss(loss)
            weights = model.trainable_weights
            optimizer.apply_gradients(zip(tape.gradient(scaled, weights), weights, strict=True))
            return loss

        for x, y in zip(job.x, job.targets(), strict=True):
            watch.step(step(tf.constant(x), tf.constant(y)))
    return model


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "name", ["sqrt_zero_grad", "subclassed", "log_zero_loss", "adam_state_overflow"]
)
def test_a_tape_loop_places_a_fault(box, writer, name, mode):
    train(name, mode)
    assert [FAULTY[name].misses(one) for one in incidents(box, writer)] == [{}]
    assert events.steps(writer.log_dir, "watch/weight_norm") == [0]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["loss_scaler_skips", "padded_sequences", "nan_as_missing_target"])
def test_a_healthy_tape_loop(box, writer, name, mode):
    train(name, mode)
    assert incidents(box, writer) == []


def test_ops_and_skip_in_a_tape_loop(box, writer):
    model = train("sqrt_zero_grad", "xla", ops=True, on_nonfinite="skip")
    assert incidents(box, writer)[0]["first"]["op"] == "Sqrt"
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


@pytest.mark.parametrize("mode", MODES)
def test_skip_in_a_tape_loop_puts_back_a_batch_norms_statistics(box, writer, mode):
    model = train("batchnorm_poisoned", mode, on_nonfinite="skip")
    assert [one["skipped"] for one in incidents(box, writer)] == [1]
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


@pytest.mark.parametrize("draws", [False, True])
def test_a_replay_leaves_no_trace_and_takes_no_batch(box, writer, draws):
    model, optimizer, count = chain(keras.Input((1,))), keras.optimizers.SGD(), tf.Variable(0)
    batches = iter(tf.data.Dataset.from_tensor_slices(np.float32([[[1]], [[-1]], [[2]]])))
    watch = summaryd.watch(model, optimizer)

    @tf.function
    def step(x):
        count.assign_add(1)
        with tf.GradientTape() as tape:
            x = next(x) if draws else x
            loss = tf.reduce_sum(model(x, training=True) * tf.sqrt(x))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    for _ in range(3):
        watch.step(step(batches if draws else next(batches)))
    (incident,) = incidents(box, writer)
    assert (count.numpy(), optimizer.iterations.numpy(), incident["step"]) == (3, 3, 1)
    assert incident["first"].get("op") == (None if draws else "Sqrt")
    assert ("from an iterator" in box.cli("explain", incident["id"]).stdout) == draws


def test_a_watch_says_what_it_cannot_do(box, writer, capfd):
    model = chain()
    traced = tf.function(lambda x: model(x, training=True))
    traced(tf.ones((1, 2)))
    watch = summaryd.watch(model)
    watch.step(traced(tf.ones((1, 2))))
    assert "traced before the watch" in capfd.readouterr().err
    with pytest.raises(TypeError, match=r"outside the tf\.function"):
        tf.function(lambda: watch.step(1.0))()
    with pytest.raises(TypeError, match="symbolic KerasTensor"):
        summaryd.tap(keras.Input((1,)), "x")
    with pytest.raises(TypeError, match='"words": cannot read string'):
        summaryd.tap(tf.constant("a"), "words")


@pytest.mark.parametrize("mode", MODES)
def test_a_tap_sees_gradients_loops_and_odd_tensors(box, writer, mode):
    @MODES[mode]
    def slope(x, step):
        summaryd.tap(tf.cast(x, tf.int32), "whole", step=step, stats=True)
        summaryd.tap(tf.complex(x, x), "complex", step=step)
        summaryd.tap(
            tf.cast(tf.fill((2, 3, 4, 1), x[0]), tf.bfloat16), "pixels", step=step, image=True
        )
        with tf.GradientTape() as tape:
            tape.watch(x)
            root = tf.sqrt(summaryd.tap(x, "x", step=step))
        for _ in tf.range(2):
            summaryd.tap(x[:0], "empty", step=step)
        return tape.gradient(root, x)

    for step, x in enumerate([4.0, 0.0]):
        assert slope(tf.constant([x]), tf.constant(step)) == (0.25, np.inf)[step]
        assert writer.flush(30)
    assert cause(box, writer) == ("critical", 1, "summary", "x/grad")
    assert events.scalars(writer.log_dir, "whole/max") == [(0, 4), (1, 0)]
    image = events.values(writer.log_dir, "pixels/image")[0][1].image
    assert (image.height, image.width) == (3, 8)


def test_a_tap_under_xla_with_no_reader_warns_and_still_alerts_at_exit(box):
    child = box.run("""
        import tensorflow as tf
        writer = summaryd.SummaryWriter("run")
        root = tf.function(lambda x: summaryd.tap(tf.sqrt(x), "root"), jit_compile=True)
        for x in (1.0, -1.0, 1.0):
            root(tf.constant(x))
    """)
    assert child.stderr.count("the tap 'root' may be compiled by XLA") == 1
    assert [incident["first"]["name"] for incident in box.alerts()] == ["root"]


def test_capture_sees_nested_shared_and_subclassed_layers_of_a_traced_model(box, writer):
    inputs, shared = keras.Input((4,)), keras.layers.Dense(4, name="shared")
    vae = Vae()
    vae.name = "vae"
    model = keras.Model(inputs, vae(shared(shared(inputs))))
    x = np.ones((2, 4), np.float32)
    expected = model.predict(x, verbose=0)
    with summaryd.capture(model) as activations:
        model.predict(x, verbose=0)
    assert list(activations) == [
        "shared",
        "shared#2",
        "vae/encoder",
        "vae/sampler",
        "vae/decoder",
        "vae",
    ]
    np.testing.assert_allclose(
        activations["vae"], expected, rtol=0, atol=1e-6
    )  # A graph fuses its ops.
    activations.save(box.path / "saved.npz")
    assert list(np.load(box.path / "saved.npz")) == list(activations)
    activations.log(step=3)
    assert writer.flush(30) and events.steps(writer.log_dir, "activations/shared#2") == [3]

    with summaryd.capture(model, "vae/*", keras.layers.Dense) as activations:
        model(x)
    assert list(activations) == ["vae/encoder", "vae/decoder"]
    with pytest.raises(ValueError, match="begin with shared"):
        summaryd.capture(model, "nothing").__enter__()
    assert keras.Layer.__call__.__code__.co_name != "_call"


def test_a_missing_private_api_is_named_and_the_layer_still_found(box):
    child = box.run(f"""
        sys.path.insert(0, {str(events.__file__).rpartition("/support")[0]!r})
        from support.keras_jobs import build
        from tensorflow.python.framework import op_callbacks
        del op_callbacks.add_op_callback
        build("sqrt_zero_grad").fit([summaryd.keras.Callback("run", ops=True)])
    """)
    assert "has no framework.op_callbacks.add_op_callback" in child.stderr
    assert [(one["step"], one["first"]["name"]) for one in box.alerts()] == [(BAD, "distance")]
