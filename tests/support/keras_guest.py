"""Checks that a Keras job goes under the callback as it does alone, on whichever backend is in use.

Each check takes a folder for its runs, asserts what it can see, and returns the incidents that it
expects there: for each run, the reason and the name of the first tensor.
"""

import contextlib
import gc
import importlib
import inspect
import pickle
import pkgutil
import random
import threading
import weakref
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers

import summaryd
from summaryd._process import guard
from summaryd._trainers import keras as adapter

BACKEND = keras.backend.backend()
X = np.linspace(1, 2, 48, dtype="f").reshape(12, 4)
Y = X[:, :1]
BAD_X = np.where(np.arange(12)[:, None] == 5, np.nan, X).astype("f")  # In the second of 3 batches.
LAYER_CALL = keras.Layer.__call__


def small(*first, optimizer="sgd", **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), *first, layers.Dense(1, name="head")])
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, *callbacks, x=X, **options):
    return model.fit(x, Y, 4, shuffle=False, verbose=0, callbacks=list(callbacks), **options)


def values_of(variables):
    return [np.array(ops.convert_to_numpy(x)) for x in variables]


def assert_unhooked(model):
    assert keras.Layer.__call__ is LAYER_CALL and "apply" not in vars(keras.Optimizer)
    assert vars(model).keys().isdisjoint(["train_step", "test_step", "compute_loss"])
    assert not hasattr(model.train_function, "_summaryd_layer")


def an_interrupted_fit_ends_the_watch(runs):
    writer = summaryd.SummaryWriter(f"{runs}/interrupted")
    hooks = ["on_train_begin", "on_train_batch_begin", "on_test_batch_end", "on_epoch_end"]
    for hook, error in zip(hooks, [LookupError, KeyboardInterrupt] * 2, strict=True):
        model, interrupt = small(run_eagerly=BACKEND != "jax"), keras.callbacks.Callback()
        setattr(interrupt, hook, mock.Mock(side_effect=error("pruned")))
        with pytest.raises(error, match="pruned") as kept:  # Its traceback keeps fit's frame alive.
            fit(model, summaryd.keras.Callback(writer), interrupt, validation_data=(X, Y))
        assert kept.value.__context__ is None and writer._watches == []
        assert_unhooked(model)
    model.compile("adam", "mae")
    assert model.evaluate(X, Y, verbose=0) > 0
    fit(pickle.loads(pickle.dumps(model)))
    writer.close()
    return {}


def a_model_that_is_compiled_during_fit_stays_guarded(runs):
    def remake(epoch, logs):
        model.make_train_function(force=True)

    model, remakes = small(), keras.callbacks.LambdaCallback(on_epoch_begin=remake)
    fit(model, summaryd.keras.Callback(f"{runs}/remade", on_nonfinite="skip"), remakes, x=BAD_X)
    assert values_of([model.optimizer.iterations]) == [2]
    assert_unhooked(model)
    return {"remade": ("nonfinite", "x")}


class Tally(keras.Layer):
    """Its weight has the type of a seed."""

    def build(self, shape):
        kind = "int32" if BACKEND == "torch" else "uint32"  # PyTorch cannot add the latter.
        self.calls = self.add_weight((2,), "zeros", kind, trainable=False)

    def call(self, x):
        self.calls.assign(self.calls + ops.ones(2, self.calls.dtype))
        return x


OPTIMIZERS = {
    "ema": lambda: optimizers.Adam(use_ema=True, ema_overwrite_frequency=2),
    "accumulating": lambda: optimizers.SGD(momentum=0.9, gradient_accumulation_steps=2),
    "scaled": lambda: optimizers.LossScaleOptimizer(optimizers.RMSprop(), 8.0, 2),
}


def a_skipped_batch_changes_only_the_seeds(runs):
    for name, make in OPTIMIZERS.items():
        dropout, seen = layers.Dropout(0.5, seed=1), []
        model = small(Tally(), layers.BatchNormalization(), dropout, optimizer=make())

        class Look(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None, dropout=dropout, seen=seen):
                state = [*self.model.weights, *self.model.optimizer.variables]
                seen.append(values_of([dropout.seed_generator.state, *state]))

        fit(model, summaryd.keras.Callback(f"{runs}/{name}", on_nonfinite="skip"), Look(), x=BAD_X)
        np.testing.assert_equal(seen[1][1:], seen[0][1:], name)
        assert [state[0][1] - seen[0][0][1] for state in seen] == [0, 1, 2], name
        assert [state[1][0] for state in seen] == [1, 1, 2], name
    return dict.fromkeys(OPTIMIZERS, ("nonfinite", "x"))


class Notes:
    def __init__(self):
        self.shapes = []


class Busy(keras.Layer):
    """Its call changes all that it can reach."""

    def __init__(self):
        super().__init__(name="busy")
        self.calls, self.history, self.by_call, self.notes = 0, [], {}, Notes()
        self.total, self.generator = np.zeros(1), np.random.default_rng(0)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        print("called")
        self.calls += 1
        self.history.append(self.calls)
        self.by_call[f"call {self.calls}"] = self.generator.random()
        self.notes.shapes.append(len(x.shape))
        self.total += random.random() + np.random.random()
        if BACKEND != "jax":  # Traced code cannot use the global generator.
            keras.random.normal((1,))
        draw_with_the_framework()
        return ops.sqrt(x)


def draw_with_the_framework():
    if BACKEND == "tensorflow":
        tf = importlib.import_module("tensorflow")
        return [tf.random.normal(()), tf.random.get_global_generator().normal(())]
    return [importlib.import_module("torch").rand(())] if BACKEND == "torch" else []


def a_replay_leaves_the_job_as_it_was(runs):
    def outcome(*callbacks):
        if BACKEND == "tensorflow":
            importlib.import_module("tensorflow").random.get_global_generator().reset_from_seed(0)
        keras.utils.clear_session()  # In 3.4, a new seed does not reset the global generator.
        keras.utils.set_random_seed(0)
        busy = Busy()
        model = small(busy, layers.Dropout(0.5), optimizer="adam", run_eagerly=BACKEND != "jax")
        with mock.patch("sys.stdout") as stdout:
            fit(model, *callbacks, x=np.nan_to_num(BAD_X, nan=-1))
        draws = [random.random(), np.random.random(), *draw_with_the_framework()]
        draws += [] if BACKEND == "jax" else [keras.random.normal((1,))]
        gradients = [x.value.grad for x in model.weights] if BACKEND == "torch" else []
        state = values_of([*model.variables, *model.optimizer.variables, *draws, *gradients])
        own = busy.calls, list(busy.history), dict(busy.by_call), busy.notes.shapes, busy.total
        return state, own, stdout.write.call_count

    np.testing.assert_equal(outcome(summaryd.keras.Callback(f"{runs}/busy")), outcome())
    return {"busy": ("nonfinite", "busy")}


def other_threads_use_the_model_during_a_replay(runs):
    seen = []

    def use():
        used = model.layers[0] if BACKEND == "jax" else model  # There, `fit` takes the weights.
        seen.append((used(X[:2], training=True).shape[0], summaryd._native.is_replaying()))
        if BACKEND == "tensorflow":
            tf = importlib.import_module("tensorflow")
            seen.append(bool(tf.function(tf.executing_eagerly)()))

    def root(x):
        if summaryd._native.is_replaying():
            (thread := threading.Thread(target=use)).start()
            thread.join()
        return ops.sqrt(x)

    model = small(layers.Lambda(root, (4,), name="root"))
    fit(model, summaryd.keras.Callback(f"{runs}/threads"), x=np.nan_to_num(BAD_X, nan=-1))
    assert seen == [(2, False), *[False] * (BACKEND == "tensorflow")]
    return {"threads": ("nonfinite", "root")}


def a_sweep_keeps_no_model_and_no_watch(runs):
    writer, alive = summaryd.SummaryWriter(f"{runs}/sweep"), []

    def note(epoch, logs):
        alive.append(weakref.ref(writer._watches[0]))

    for validation in ((X, Y), None):
        model = small(layers.Dense(2))
        noting = keras.callbacks.LambdaCallback(on_epoch_end=note)
        fit(model, summaryd.keras.Callback(writer), noting, validation_data=validation)
        alive += map(weakref.ref, (model, model.optimizer, model.weights[0])) if validation else ()
    gc.collect()
    gc.collect()  # JAX's and TensorFlow's caches let go of a trace once its function has died.
    # The last model is still alive, and does not keep its watch alive.
    assert [reference() for reference in alive] == [None] * 5 and model.test_function is None
    writer.close()
    return {}


def entry_points():
    """Each method of the Keras adapter and its backend that is marked as a way into the watch."""
    names = [x.name for x in pkgutil.walk_packages(adapter.__path__, f"{adapter.__name__}.")]
    names += ["summaryd._backends.tensorflow.checker"] * (BACKEND == "tensorflow")
    for name in names:
        if ".on_" not in name or f".on_{BACKEND}" in name:
            for _, kind in inspect.getmembers(importlib.import_module(name), inspect.isclass):
                for key, method in vars(kind).items() if kind.__module__ == name else ():
                    if hasattr(method, "guarded_part"):
                        yield kind, key


@contextlib.contextmanager
def failing(kind, name):
    """Yields a list that gets an item at each failure."""
    failures = []

    def fail(self, *args, **kwargs):
        failures.append(name)
        raise ZeroDivisionError(name)

    part = getattr(vars(kind)[name], "guarded_part", None)
    broken = fail if part is None else guard.guarded(part)(fail)
    with mock.patch.object(kind, name, broken), mock.patch.object(guard, "is_strict", False):
        yield failures


def the_job_outlives_a_failure_of_each_entry_point(runs):
    def outcome(*callbacks):
        keras.utils.set_random_seed(0)
        model = small(layers.Dense(2), jit_compile=False if BACKEND == "tensorflow" else "auto")
        history = fit(model, *callbacks, validation_data=(X, Y)).history
        assert_unhooked(model)
        return history, values_of(model.weights)

    alone, expected = outcome(), {}
    inside = [("variables", "Trained", "check_at_start"), ("snapshot", "Variables", "_keep")]
    inside = [
        (getattr(importlib.import_module(f"{adapter.__name__}.{module}"), kind), name)
        for module, kind, name in inside
    ]
    for kind, name in [*entry_points(), *inside]:
        # These are the same on every backend, and are slow to try on each.
        if BACKEND != "torch" and kind.__name__ in ("Logs", "WatchCallback"):
            continue
        if kind.__module__.endswith(".loop"):
            continue
        run = f"{kind.__name__}.{name}"
        with summaryd.SummaryWriter(f"{runs}/{run}") as writer, failing(kind, name) as failures:
            watched = outcome(summaryd.keras.Callback(writer, on_nonfinite="skip"))
        np.testing.assert_equal(watched, alone, run)
        assert len(failures) <= 1, run
        if failures:
            expected[run] = "unchecked", None
    assert len(expected) >= 4
    return expected


CHECKS = [
    an_interrupted_fit_ends_the_watch,
    a_model_that_is_compiled_during_fit_stays_guarded,
    a_skipped_batch_changes_only_the_seeds,
    a_replay_leaves_the_job_as_it_was,
    other_threads_use_the_model_during_a_replay,
    a_sweep_keeps_no_model_and_no_watch,
    the_job_outlives_a_failure_of_each_entry_point,
]
