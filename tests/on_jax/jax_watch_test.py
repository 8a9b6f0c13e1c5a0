import functools
import linecache

import equinox as eqx
import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import summaryd
from support import events
from support.flax_jobs import build, train
from support.jobs import BAD, FAULTY, HEALTHY, STEPS, normal, with_row
from support.training import incidents


def first_of(box, writer, *keys):
    (incident,) = incidents(box, writer)
    assert incident["step"] == BAD
    return tuple(incident["first"].get(key) for key in keys)


def code_at(source):
    path, _, line = source.rpartition(":")
    return linecache.getline(path, int(line))


def is_finite(tree):
    floats = (x for x in jax.tree.leaves(tree) if eqx.is_inexact_array(x))
    return all(np.isfinite(x).all() for x in floats)


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_placed(box, writer, name):
    state, step, batches = build(name)
    train(state, summaryd.jax.watch(jax.jit(step)), batches)
    assert [FAULTY[name].misses(one) for one in incidents(box, writer)] == [{}]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_gives_nothing_and_the_same_results(box, writer, name):
    state, step, batches = build(name)
    plain = train(state, jax.jit(step), batches)
    jax.tree.map(
        np.testing.assert_array_equal,
        train(state, summaryd.jax.watch(jax.jit(step)), batches),
        plain,
    )
    assert incidents(box, writer) == []
    assert events.steps(writer.log_dir, "watch/weight_norm") == [0]


@jax.custom_jvp
def with_jvp(x):
    return jnp.log(x)


@jax.custom_vjp
def with_vjp(x):
    return jnp.log(x)


with_jvp.defjvp(lambda x, t: (with_jvp(*x), t[0] / x[0]))
with_vjp.defvjp(lambda x: (with_vjp(x), x), lambda x, g: (g / x,))


def while_loop(x):
    def body(carry):
        return carry[0] + 1, carry[1] + jnp.log(jax.lax.stop_gradient(x)[carry[0]])

    return x + jax.lax.while_loop(lambda carry: carry[0] < len(x), body, (0, jnp.zeros(4)))[1]


def discarded(x):
    hidden = jnp.where(x > 99, jnp.sqrt(-jnp.abs(jax.lax.stop_gradient(x))), x)
    return jax.nn.softmax(jnp.where(jnp.arange(4) == 3, -jnp.inf, hidden)) + jnp.log(x)


INSIDE = {
    "jit": jax.jit(lambda x: jnp.log(x)),
    "scan": lambda x: jax.lax.scan(lambda total, row: (total + jnp.log(row),) * 2, x[0], x)[1],
    "while": while_loop,
    "cond": lambda x: jax.lax.cond(x.min() < 0, lambda x: jnp.log(x), jnp.sqrt, x),
    "remat": jax.checkpoint(lambda x: jnp.log(x)),
    "vmap": jax.vmap(lambda x: jnp.log(x)),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "beside a discarded NaN and a mask": discarded,
}


def descend(function, **options):
    @summaryd.jax.watch
    @functools.partial(jax.jit, static_argnames="rate", **options)
    def step(w, x, rate):
        loss, slope = jax.value_and_grad(lambda w: function(x * w).mean())(w)
        return w - rate * slope, loss

    w = jnp.ones(4)
    for x in with_row(-1, abs(normal(4)) + 1):
        w, _ = step(w, x, rate=1e-3)


@pytest.mark.parametrize("kind", INSIDE)
def test_it_sees_inside(box, writer, kind):
    descend(INSIDE[kind])
    op, facts, source = first_of(box, writer, "op", "facts", "source")
    assert (
        op == "log"
        and facts.startswith("log of 4 values below 0")
        and "jnp.log(" in code_at(source)
    )


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, lambda f: lambda x: jax.lax.map(f, x)])
def test_an_infinite_slope_is_put_down_to_its_op(box, writer, wrap):
    descend(wrap(lambda x: jnp.linalg.norm(x + abs(x), axis=-1)))
    phase, op, source = first_of(box, writer, "phase", "op", "source")
    assert (phase, op) == ("backward", "sqrt") and "jnp.linalg.norm" in code_at(source)


def test_a_label_out_of_range(box, writer):
    descend(lambda x: jnp.take_along_axis(x, jnp.where(x < 0, 7, 0), -1))
    assert first_of(box, writer, "facts") == ("an index is out of range, so gather filled in NaN",)


@pytest.mark.parametrize(("evidence_mb", "mode"), [(64, "alert"), (0, "alert"), (0, "skip")])
def test_donated_arguments(box, writer, evidence_mb, mode):
    state, step, batches = build("zero_std")
    jitted = jax.jit(step, donate_argnums=0)
    watched = summaryd.jax.watch(jitted, evidence_mb=evidence_mb, on_nonfinite=mode)
    last = train(state, watched, batches)
    is_donated = (evidence_mb, mode) == (0, "alert")
    assert state.params["fc"]["kernel"].is_deleted() == is_donated
    assert first_of(box, writer, "op") == (None if is_donated else "div",)
    story = box.cli("explain", incidents(box, writer)[0]["id"]).stdout
    assert ("donates its arguments" in story) == is_donated and "state/params/fc/kernel" in story
    assert (is_finite(last), watched.skipped) == (mode == "skip", mode == "skip")


def test_raise_evidence_and_a_resumed_count(box, writer):
    state, step, batches = build("acos_out_of_range")
    watched = summaryd.jax.watch(jax.jit(step), on_nonfinite="raise", log_every=2)
    with pytest.raises(summaryd.NonFiniteError, match=f'"angle" is not finite at step {100 + BAD}'):
        train(state.replace(step=jnp.int32(100)), watched, batches)
    saved = np.load(incidents(box, writer)[0]["evidence"])
    np.testing.assert_array_equal(saved["x"], batches[BAD][0])
    assert np.isfinite(saved["weights/state/params/fc/kernel"]).all()
    assert events.steps(writer.log_dir, "watch.weights/state/params/fc/kernel") == [100, 102, 104]


def test_gradients_are_not_taken_for_the_weights_that_they_resemble(box, writer):
    slopes = jax.jit(jax.grad(lambda w, x: jnp.sqrt(w["a"] * x).sum()))
    watched = summaryd.jax.watch(slopes)
    for x in with_row(0, abs(normal(4)) + 1):
        watched({"a": jnp.ones(4)}, x)
    assert first_of(box, writer, "phase", "op") == ("backward", "sqrt")
    with pytest.raises(ValueError, match="returns its state"):
        summaryd.jax.watch(slopes, on_nonfinite="skip")({"a": jnp.ones(4)}, 1.0)


def test_a_tap_is_not_repeated_by_the_replay(box, writer, capfd):
    descend(lambda x: summaryd.tap(jnp.log(x), "tapped", stats=True))
    assert first_of(box, writer, "op") == ("log",)
    assert events.steps(writer.log_dir, "tapped/max") == list(range(STEPS))


class Unit(nnx.Module):
    def __call__(self, x):
        return x / x.sum(-1, keepdims=True)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.first = Unit()
        self.body = nnx.Sequential(nnx.Linear(4, 4, use_bias=False, rngs=rngs), Unit())
        self.norm, self.drop = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.drop(self.norm(self.body(x))) + self.first(x + 9)


@pytest.mark.parametrize("donates", [(), (0, 1)])
@pytest.mark.parametrize("mode", ["alert", "skip"])
def test_nnx(box, writer, mode, donates):
    model = Net(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

    @functools.partial(summaryd.jax.watch, on_nonfinite=mode)
    @nnx.jit(donate_argnums=donates)
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: jnp.square(model(x)).mean())(model)
        optimizer.update(*(model, grads)[flax.__version__.startswith("0.10.") :])
        return loss

    for x in with_row(0, normal(4)):
        step(model, optimizer, x)
    assert first_of(box, writer, "name", "op") == ("body/layers/1", "div")
    assert events.steps(writer.log_dir, "watch.weights/model/body/layers/0/kernel") == [0]
    assert is_finite(nnx.state((model, optimizer))) == (mode == "skip")
    assert optimizer.opt_state[0].count[...] == STEPS - (mode == "skip")


@pytest.mark.parametrize("donate", ["none", "all"])
def test_equinox(box, writer, donate):
    linear = eqx.nn.Linear(4, 4, use_bias=False, key=jax.random.key(0))
    model = eqx.nn.Sequential([linear, eqx.nn.Lambda(lambda x: x / x.sum())])
    optimizer = optax.adam(1e-3)
    state = optimizer.init(eqx.filter(model, eqx.is_array))

    @functools.partial(summaryd.jax.watch, on_nonfinite="skip")
    @eqx.filter_jit(donate=donate)
    def step(model, opt_state, x):
        loss, grads = eqx.filter_value_and_grad(lambda model: jax.vmap(model)(x).std())(model)
        updates, opt_state = optimizer.update(grads, opt_state)
        return loss, eqx.apply_updates(model, updates), opt_state

    for x in with_row(0, normal(4)):
        _, model, state = step(model, state, jnp.array(x))
    assert first_of(box, writer, "name", "op") == ("layers/1", "div") and is_finite((model, state))


def test_arrays_sharded_over_several_devices(box):
    code = f"""
        sys.path.insert(0, {events.__file__.rpartition("/support")[0]!r})
        import jax
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        from support.flax_jobs import build, train
        mesh = Mesh(jax.devices(), "d")
        state, step, batches = build("zero_std")
        columns = lambda x: PartitionSpec(*(None, "d") * (getattr(x, "shape", 0) == (4, 16)))
        layout = jax.tree.map(lambda x: NamedSharding(mesh, columns(x)), state)
        rows = NamedSharding(mesh, PartitionSpec("d"))
        step = jax.jit(step, in_shardings=(layout, rows, rows),
                       out_shardings=(layout, None), donate_argnums=0)
        with summaryd.SummaryWriter("run"):
            state = train(state, summaryd.jax.watch(step), batches)
        assert state.params["fc"]["kernel"].sharding == layout.params["fc"]["kernel"]
    """
    box.run(code, env={"XLA_FLAGS": "--xla_force_host_platform_device_count=4"})
    assert [FAULTY["zero_std"].misses(one) for one in box.alerts()] == [{}]


def test_it_sees_inside_pmap_and_shard_map(box):
    code = """
        import jax, jax.numpy as jnp
        from jax.sharding import Mesh, PartitionSpec as P
        def loss_of(w, x):
            return jax.lax.pmean(jnp.sqrt(x @ w).mean(), "d")
        def step(w, x, loss_of=loss_of):
            loss, gradient = jax.value_and_grad(loss_of)(w, x)
            return w - 0.01 * gradient, loss
        def sharded(function):
            mesh = Mesh(jax.devices(), "d")
            return jax.shard_map(function, mesh=mesh, in_specs=(P(), P("d")), out_specs=P())
        for name, step, replicas, row in [
            ("pmap", jax.pmap(step, "d"), (2,), -1),
            ("whole", jax.jit(sharded(step)), (), -1),
            ("loss", jax.jit(lambda w, x, step=step: step(w, x, sharded(loss_of))), (), 0),
        ]:
            with summaryd.SummaryWriter(name):
                watched, w = summaryd.jax.watch(step), jnp.ones((*replicas, 4))
                for value in (1, 1, row):
                    w, _ = watched(w, jnp.ones((*replicas, 8, 4)).at[..., 7, :].set(value))
    """
    box.run(code, env={"XLA_FLAGS": "--xla_force_host_platform_device_count=2"})
    found = {
        x["run"]: (x["severity"], x["step"], x["first"]["phase"], x["first"].get("op"))
        for x in box.alerts()
    }
    assert found == {
        # JAX 0.6 has a pmap of its own, where later releases use shard_map.
        "pmap": ("critical", 2, "loss", None if jax.__version_info__ < (0, 7) else "sqrt"),
        "whole": ("critical", 2, "loss", "sqrt"),
        "loss": ("critical", 2, "backward", "sqrt"),
    }


@pytest.mark.skipif(not hasattr(jax, "new_ref"), reason="this JAX has no Ref")
def test_a_step_that_writes_a_ref_does_not_run_twice(box, writer):
    @summaryd.jax.watch
    @jax.jit
    def step(count, x):
        count[...] += 1
        return jnp.log(x).sum()

    count = jax.new_ref(jnp.zeros(()))
    for index in range(STEPS):
        step(count, jnp.full(2, -1.0 if index == BAD else 1.0))
    assert count[...] == STEPS
    assert [(x["step"], x["replay"]) for x in incidents(box, writer)] == [(BAD, "unavailable")]


def test_each_watch_points_to_the_other(writer):
    with pytest.raises(TypeError, match=r"summaryd\.jax\.watch\(train_step\)"):
        summaryd.watch(nn.Dense(1))
    with pytest.raises(TypeError, match="training step's function, not a Dense"):
        summaryd.jax.watch(nn.Dense(1))


def test_capture():
    state, _, batches = build("zero_std")
    model, x = state.apply_fn.__self__, batches[0][0]
    apply = jax.jit(model.apply)
    expected = apply({"params": state.params}, x)
    with summaryd.capture(model) as activations:
        apply({"params": state.params}, x)
    assert list(activations) == ["block/standardize", "block", "fc", "act", "head"]
    np.testing.assert_allclose(activations["head"], expected, atol=1e-6)
    with summaryd.capture(net := Net(nnx.Rngs(0)), types=Unit) as activations:
        nnx.grad(lambda net: net(x).sum())(net)
    assert list(activations.tensors()) == ["body/layers/1", "first"]
    with pytest.raises(ValueError, match="begin with body"), summaryd.capture(net, "nothing"):
        net(x)
