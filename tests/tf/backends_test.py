"""The callback on each of Keras's backends. A process can have only one."""

import json
from pathlib import Path

import pytest

from support.jobs import BAD, FAULTY, HEALTHY, STEPS

START = f"""
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
import json, numpy as np
from support import jobs, keras_jobs
from support.keras_jobs import build, keras
Callback = summaryd.keras.Callback
# On PyTorch, Keras 3.4 refuses steps_per_execution, and elsewhere it drops an epoch's last steps.
SEVERAL = 1 if keras.__version__.startswith("3.4.") else 4
"""
TABLE = """
for name in (*jobs.FAULTY, *jobs.HEALTHY):
    job = build(name)
    job.fit([Callback(f"runs/{name}")])
    if name in jobs.HEALTHY:
        (plain := build(name)).fit([])
        for ours, theirs in zip(job.model.get_weights(), plain.model.get_weights()):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6)
"""
GUARDS = """
found = {}
for mode, each, name in [("skip", 1, "inf_target"), ("skip", SEVERAL, "nan_input_row"),
                         ("raise", SEVERAL, "nan_input_row"), ("skip", 1, "batchnorm_poisoned"),
                         ("raise", 1, "adam_state_overflow")]:
    job = build(name)
    if name != "adam_state_overflow":
        job = job._replace(model=keras_jobs.chain(keras_jobs.norm("norm")))
    try:
        callback = Callback(f"runs/{mode}-{name}", on_nonfinite=mode)
        losses = job.fit([callback], steps_per_execution=each).history["loss"]
    except summaryd.NonFiniteError as error:
        losses = [0 if f"at step {jobs.BAD}" in str(error) else np.nan]
    values = [*losses, *(x.numpy() for x in (*job.model.weights, *job.model.optimizer.variables))]
    assert all(np.isfinite(x).all() for x in values), (mode, name)
    assert "train_step" not in vars(job.model)
    found[f"{mode}-{name}"] = int(job.model.optimizer.iterations.numpy())
print(json.dumps(found))
"""
VALIDATION_AND_TAPS = """
norm = keras_jobs.norm("bn")
model = keras.Sequential([keras.Input((4,)), norm, keras.layers.Dense(1)])
model.compile("sgd", "mse")
norm.moving_variance.assign([-2.0, 1, 1, 1])
x, y = np.random.rand(8, 4), np.ones(8)
model.fit(x, y, 4, verbose=0, validation_data=(x, y), callbacks=[Callback("runs/fit")])
model.evaluate(x, y, 4, verbose=0, callbacks=[Callback("runs/evaluate")])

def tapped(x):
    return summaryd.tap(keras.ops.log(x), "logarithm")
for replay in (True, False):
    model = keras_jobs.chain(keras.Input((4,)), keras.layers.Lambda(tapped, (4,), name="features"))
    job = keras_jobs.Job(model, jobs.with_row(-1, abs(jobs.normal(4)) + 1))
    job.fit([Callback(f"runs/tap-{replay}", replay=replay)])
with summaryd.capture(model) as activations:
    model.predict(x, verbose=0)
print(list(activations))
"""


@pytest.fixture(params=["tensorflow", "jax", "torch"])
def run(request, box):
    def run(code):
        child = box.run(START + code, env={"KERAS_BACKEND": request.param})
        found = box.alerts("runs", "--severity", "warning")
        by_run = {one["run"].removeprefix("runs/"): one for one in found}
        assert len(by_run) == len(found)
        return child.stdout, by_run

    return run


@pytest.mark.parametrize("run", ["jax", "torch"], indirect=True)
def test_the_table(run):
    """callback_test.py runs it on TensorFlow."""
    _, found = run(TABLE)
    assert found.keys().isdisjoint(HEALTHY)
    assert {name: FAULTY[name].misses(found[name]) for name in FAULTY} == {x: {} for x in FAULTY}


def test_skip_and_raise_leave_weights_statistics_and_metrics_clean(run):
    printed, found = run(GUARDS)
    for name, updates in json.loads(printed).items():
        mode, job = name.split("-")
        assert updates == (BAD if mode == "raise" else STEPS - 1), name
        assert FAULTY[job].misses(found[name]) == {}, name
        assert found[name].get("skipped", 0) == (mode == "skip"), name


def test_validation_names_the_layer_and_a_tap_keeps_its_place(run):
    printed, found = run(VALIDATION_AND_TAPS)
    firsts = {name: one["first"] for name, one in found.items()}
    assert {name: first["name"] for name, first in firsts.items()} == {
        "fit": "bn",
        "evaluate": "bn",
        "tap-True": "features",
        "tap-False": "logarithm",
    }
    assert firsts["fit"]["op"] and found["fit"]["step"] == 2
    assert printed == "['features', 'fc', 'head']\n"
