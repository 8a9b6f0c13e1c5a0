"""The watch is a guest in a JAX job: it fails alone, keeps nothing, and leaves no mark."""

import collections
import functools
import gc
import threading
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, struct

import summaryd
from summaryd._backends.jax import calls, checker, flow, plans, replay, snapshot, sums, tap
from summaryd._process import guard
from summaryd._watch import watch
from support import events
from support.training import incidents

GOOD, BAD = np.ones(2, np.float32), -np.ones(2, np.float32)
HISTORY = []


def descend(w, x):
    loss, slope = jax.value_and_grad(lambda w: jnp.log(w * x).sum())(w)
    return w + 0.25 * slope, loss


def fail(*args, **kwargs):
    raise RuntimeError("a fault of ours")


@pytest.fixture
def lenient(monkeypatch):
    monkeypatch.setattr(guard, "is_strict", False)


def unchecked(box, writer):
    return [x["message"] for x in incidents(box, writer) if x["reason"] == "unchecked"]


FAULTS = [
    (calls.Function, "__init__", guard.EVERYTHING),
    (calls.Call, "__init__", guard.EVERYTHING),
    (calls.Call, "keep_arguments", guard.EVERYTHING),
    (calls.Call, "take_result", guard.EVERYTHING),
    (checker, "bad_among", guard.EVERYTHING),
    (sums, "sums_of", guard.EVERYTHING),
    (plans.Plan, "__init__", guard.EVERYTHING),
    (jax, "make_jaxpr", plans.ROLES),
    (flow.Flows, "__init__", plans.ROLES),
    (checker.Checker, "count_histograms", "histograms"),
    (snapshot.Snapshot, "old_weights", "no longer saved"),
]


def train_and_count(evidence_mb=0, batches=(GOOD, BAD, GOOD), **options):
    runs = []

    def step(w, x):
        jax.debug.callback(lambda: runs.append(1))
        return descend(w, x)

    jitted = jax.jit(step, donate_argnums=0)
    watched, w = summaryd.jax.watch(jitted, evidence_mb=evidence_mb, **options), jnp.ones(2)
    for x in batches:
        w, _ = watched(w, x)
    jax.effects_barrier()
    assert len(runs) == len(batches)
    np.testing.assert_array_equal(
        w, functools.reduce(lambda w, x: jitted(w, x)[0], batches, jnp.ones(2))
    )


@pytest.mark.parametrize(("owner", "name", "lost"), FAULTS)
def test_a_fault_of_ours_stays_inside(box, writer, lenient, monkeypatch, owner, name, lost):
    monkeypatch.setattr(owner, name, fail)
    train_and_count()
    (message,) = unchecked(box, writer)
    assert lost in message and "a fault of ours" in message


def test_our_jit_fails_to_compile(box, writer, lenient, monkeypatch):
    unknown = jax.extend.core.Primitive("unknown")
    unknown.def_abstract_eval(lambda x: x)
    monkeypatch.setattr(sums, "with_sums", lambda result: (result, unknown.bind(result[1])))
    train_and_count()
    assert len(unchecked(box, writer)) == 1


@pytest.mark.parametrize(
    ("owner", "name"), [(flow.Flows, "__init__"), (snapshot.Snapshot, "put_back")]
)
def test_skip_says_when_it_stops_guarding(box, writer, lenient, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, fail)
    train_and_count(on_nonfinite="skip")
    (message,) = unchecked(box, writer)
    assert "no longer stopped" in message


def test_a_replay_that_fails_says_so(box, writer, monkeypatch):
    monkeypatch.setattr(replay, "find_origin", fail)
    train_and_count(evidence_mb=1)
    assert [x["replay"] for x in incidents(box, writer)] == ["unavailable"]


@pytest.mark.parametrize("name", ["to_stats", "_send"])
@pytest.mark.parametrize("look", [summaryd.tap, summaryd.jax.check])
def test_a_tap_fails_alone(box, writer, lenient, monkeypatch, look, name):
    monkeypatch.setattr(tap, name, fail)
    double = jax.jit(lambda x: look(x, "seen", writer=writer) * 2)
    assert [double(1.0), double(2.0)] == [2, 4]
    (message,) = unchecked(box, writer)
    assert 'the tap "seen" no longer' in message


@pytest.mark.parametrize("wrap", [jax.jit, nnx.jit, lambda function: function])
def test_the_jobs_own_error_passes(box, writer, wrap):
    runs, error = [], KeyError("the job's")

    def step(w):
        runs.append(1)
        raise error

    with pytest.raises(KeyError) as raised:
        summaryd.jax.watch(wrap(step))(GOOD)
    assert raised.value is error and len(runs) == 1
    with pytest.raises(TypeError, match="argument"):
        summaryd.jax.watch(wrap(descend))(GOOD)
    assert incidents(box, writer) == []


def test_an_error_at_run_time_is_the_jobs(box, writer):
    runs = []

    def step(w):
        return jax.pure_callback(lambda w: runs.append(1) or fail(), w, w)

    with pytest.raises(Exception, match="a fault of ours"):
        jax.block_until_ready(summaryd.jax.watch(jax.jit(step))(jnp.ones(2)))
    assert len(runs) == 1 and incidents(box, writer) == []


def test_a_warning_keeps_its_line(writer):
    def step(w, x):
        warnings.warn("old", stacklevel=2)
        return descend(w, x)

    with pytest.warns(UserWarning) as caught:
        summaryd.jax.watch(step)(GOOD, GOOD)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_step_that_cannot_be_traced_says_what_it_does_not_know(box, writer):
    def step(w, x):
        w, loss = descend(w, np.abs(x))
        return w, jnp.log(x).sum(), loss, float(loss)

    watched = summaryd.jax.watch(step)
    watched(GOOD, GOOD)
    assert incidents(box, writer) == []
    watched(GOOD, BAD)
    (message,) = unchecked(box, writer)
    assert "cannot be traced" in message
    assert {x["severity"] for x in incidents(box, writer)} == {"warning"}  # It knows of no damage.


def test_gradients_of_a_step_that_is_not_jitted_are_not_taken_for_weights(box, writer):
    watched = summaryd.jax.watch(
        lambda w, x: jax.grad(lambda w: jnp.sqrt(w * x).sum())(w), replay=False
    )
    watched(GOOD, GOOD)
    watched(GOOD, 0 * GOOD)
    assert [(x["first"]["name"], x["first"]["phase"]) for x in incidents(box, writer)] == [
        ("output", "backward")
    ]


def test_a_replay_logs_nothing_and_changes_nothing(box, writer):
    class Trainer:
        calls = 0

    seen, draws = collections.Counter(), np.random.default_rng(0)

    def step(trainer, w, x):
        trainer.calls += 1
        seen[draws.integers(1000)] += 1
        w, loss = descend(w, x)
        HISTORY.append(loss)
        writer.add_scalar("calls", trainer.calls, trainer.calls)
        return w, loss

    HISTORY.clear()
    trainer, watched = Trainer(), summaryd.jax.watch(step)
    for x in (GOOD, BAD, GOOD):
        watched(trainer, GOOD, x)
    assert [x["first"]["op"] for x in incidents(box, writer)] == ["log"]
    assert trainer.calls == len(HISTORY) == 3
    alone = np.random.default_rng(0)
    assert seen == collections.Counter(alone.integers(1000) for _ in range(3))
    assert events.steps(writer.log_dir, "calls") == [1, 2, 3]


def test_a_replay_does_not_repeat_a_tap_inside_shard_map(writer, capfd):
    spec, mesh = jax.sharding.PartitionSpec(), jax.sharding.Mesh(jax.devices(), "d")
    tapped = jax.shard_map(
        lambda x: summaryd.tap(x, "x", print=True) * 1, mesh=mesh, in_specs=spec, out_specs=spec
    )
    summaryd.jax.watch(jax.jit(lambda w, x: descend(w, tapped(x))))(GOOD, BAD)
    jax.effects_barrier()
    assert capfd.readouterr().err.count("'x' at step") == 1


def test_capture_hears_only_its_own_thread():
    net, call = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0))), nnx.Linear.__call__
    with summaryd.capture(net) as activations:
        other = threading.Thread(target=net, args=(GOOD,))
        other.start()
        other.join()
        net(GOOD)
    assert list(activations) == ["layers/0"] and nnx.Linear.__call__ is call


def test_threads_may_share_a_step(writer):
    watched, results = summaryd.jax.watch(jax.jit(descend), on_nonfinite="skip", replay=False), {}

    def run(value):
        results[value] = [float(watched(GOOD * value, BAD)[0][0]) for _ in range(5)]

    threads = [threading.Thread(target=run, args=(value,)) for value in (1, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {value: [value] * 5 for value in (1, 2, 3)}
    assert watched.skipped == watched.next_step == 15


@struct.dataclass
class State:
    w: jax.Array
    owner: object = struct.field(pytree_node=False)


class Owner:
    pass


@pytest.mark.parametrize("mode", ["alert", "skip"])
@pytest.mark.parametrize("x", [GOOD, BAD])
def test_it_keeps_no_argument(writer, mode, x):
    def step(state, x):
        w, loss = descend(state.w, x)
        return state.replace(w=w), loss

    watched, state, x = (
        summaryd.jax.watch(step, on_nonfinite=mode),
        State(jnp.ones(2), Owner()),
        jnp.array(x),
    )
    references = list(map(weakref.ref, (state.w, state.owner, x, watched(state, x)[0].w)))
    del state, x
    jax.clear_caches()
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_it_keeps_no_nnx_object(writer):
    watched = summaryd.jax.watch(nnx.jit(lambda net, x: net(x).sum()))
    net = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    watched(net, GOOD)
    references = list(map(weakref.ref, (net, *jax.tree.leaves(nnx.state(net)))))
    del net
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_sweep_leaves_no_watch_and_no_function_behind(writer):
    functions, jitted = [], jax.jit(descend)
    for index in range(200):
        step = functools.partial(jitted) if index % 50 else jax.jit(lambda w, x: descend(w, x))
        watched = summaryd.jax.watch(step, on_nonfinite="skip", replay=False, log_every=0)
        watched(GOOD, BAD if index % 50 == 0 else GOOD)
        assert (watched.next_step, watched.skipped) == (1, index % 50 == 0)
        assert len(watch.open_watches()) == 1
        functions.append(weakref.ref(step))
    del step, watched
    gc.collect()
    assert not any(function() for function in functions)


@pytest.mark.parametrize(
    "wrap", [functools.partial(jax.jit, static_argnums=2), lambda function: function]
)
def test_its_cost_does_not_follow_plain_arguments(writer, monkeypatch, wrap):
    looks, is_array = [], sums.is_array
    monkeypatch.setattr(sums, "is_array", lambda leaf: looks.append(1) or is_array(leaf))
    watched = summaryd.jax.watch(wrap(lambda w, x, texts: descend(w, x)), on_nonfinite="skip")
    for x in (GOOD, BAD):
        watched(GOOD, x, (tuple(map(str, range(100_000))),))
    assert watched.skipped == 1 and len(looks) < 1000
