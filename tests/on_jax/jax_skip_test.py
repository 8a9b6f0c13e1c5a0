"""Under "skip", a bad batch leaves all state as it was, however the step takes and returns it."""

import functools
import random
from typing import Any, NamedTuple

import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, struct
from flax.training.train_state import TrainState
from jax.flatten_util import ravel_pytree

import summaryd
from support.training import incidents

# Every array has this shape, so that only the flow of data can tell them apart.
SHAPE = (2, 2)
GOOD, BAD = np.float32([[1, 2], [-1, 0.5]]), np.full(SHAPE, np.nan, np.float32)


def array(dtype=jnp.float32):
    return jnp.asarray(np.random.normal(size=SHAPE), dtype)


def weights():
    return {"a": array(), "b": array()}


def loss_of(params, x, teacher=None):
    def apply(params):
        return functools.reduce(lambda x, w: jnp.tanh(x @ w), jax.tree.leaves(params), x)

    return jnp.square(apply(params) - (1 if teacher is None else apply(teacher))).mean()


def descended(params, x, teacher=None):
    grads = jax.grad(loss_of)(params, x, teacher)
    return jax.tree.map(lambda w, g: w - 0.1 * g, params, grads)


def as_numbers(tree):
    def read(x):
        is_key = jnp.issubdtype(getattr(x, "dtype", int), jax.dtypes.prng_key)
        return np.array(jax.random.key_data(x) if is_key else x)

    return jax.tree.map(read, eqx.filter(tree, eqx.is_array_like))


def assert_same(actual, expected):
    jax.tree.map(
        functools.partial(np.testing.assert_array_equal, strict=True),
        as_numbers(actual),
        as_numbers(expected),
    )


def skipping(step):
    return summaryd.jax.watch(step, on_nonfinite="skip", replay=False, log_every=0)


def assert_skips(
    step, state, call=lambda step, state, x: step(*state, x), good=2, stack=lambda x: x
):
    """`call` returns the next state. A bad batch comes after `good` others."""
    watched = skipping(step)
    for _ in range(good):
        state = call(watched, state, stack(jnp.array(GOOD)))
    before = as_numbers(state)
    state = call(watched, state, stack(jnp.array(BAD)))
    assert_same(state, before)
    call(watched, state, stack(jnp.array(GOOD)))
    assert watched.skipped == 1


class Pair(NamedTuple):
    first: Any
    second: Any


@struct.dataclass
class Record:
    first: Any
    second: Any


class Holder(eqx.Module):
    first: Any
    second: Any


CONTAINERS = [
    (lambda a, b: (a, b), tuple),
    (lambda a, b: [a, b], tuple),
    (lambda a, b: {"y": a, "x": b}, lambda c: (c["y"], c["x"])),
    *((kind, lambda c: (c.first, c.second)) for kind in (Pair, Record, Holder)),
]
OPTIMIZERS = [
    optax.sgd(0.1),
    optax.sgd(optax.linear_schedule(0.1, 0, 9), 0.9, nesterov=True),
    optax.chain(optax.add_decayed_weights(0.01), optax.sgd(0.1, 0.9)),
    optax.chain(optax.add_decayed_weights(0.01), optax.adam(optax.cosine_decay_schedule(0.1, 9))),
    optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.1, mu_dtype=jnp.bfloat16)),
    optax.MultiSteps(optax.adam(0.1), 3),
    optax.MultiSteps(optax.chain(optax.clip(1), optax.sgd(0.1, 0.9)), 2),
    optax.apply_if_finite(optax.adam(0.1), 9),
    optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.1, 0, 9)),
    optax.chain(optax.lamb(0.1), optax.ema(0.9)),
    optax.adafactor(0.1, min_dim_size_to_factor=2),
    optax.flatten(optax.adam(0.1)),
    optax.rprop(0.1),
    optax.optimistic_gradient_descent(0.1),
    optax.contrib.cocob(0.1),
    optax.chain(optax.apply_every(2), optax.sgd(0.1, 0.9), optax.keep_params_nonnegative()),
]


class Packing:
    """Puts named values into a random nest of containers, and takes them out again."""

    def __init__(self, names, rng):
        self.parts = list(names)
        rng.shuffle(self.parts)
        for _ in range(rng.randrange(len(names) - 1)):
            pair = rng.choice(CONTAINERS), self.parts.pop(), self.parts.pop()
            self.parts.insert(rng.randint(0, len(self.parts)), pair)

    def pack(self, values):
        def one(part):
            return values[part] if isinstance(part, str) else part[0][0](*map(one, part[1:]))

        return tuple(map(one, self.parts))

    def unpack(self, packed, parts=None):
        values = {}
        for part, value in zip(parts or self.parts, packed, strict=True):
            values |= (
                {part: value} if isinstance(part, str) else self.unpack(part[0][1](value), part[1:])
            )
        return values


@pytest.mark.parametrize("seed", range(len(OPTIMIZERS)))
def test_any_signature(writer, seed):
    rng, optimizer = random.Random(seed), OPTIMIZERS[seed % len(OPTIMIZERS)]
    make, decay = rng.choice([array, weights]), rng.choice([0.999, 0.5, 0.1])
    state = {name: make() for name in ("teacher", "student", "other", "target")}
    state |= {"opt": optimizer.init(state["student"]), "mean": array(), "count": jnp.uint32(0)}
    state["key"] = rng.choice([jax.random.key, jax.random.PRNGKey])(0)
    taken = Packing([*state, "x"], rng)
    given = Packing([*(x for x in state if x != "teacher" or seed % 3), "loss"], rng)
    keywords = rng.randint(0, len(taken.parts))

    def step(*args, **kwargs):
        old = taken.unpack([*args, *(kwargs[name] for name in sorted(kwargs))])
        key, drawn = jax.random.split(old["key"])
        x = old["x"] * jax.random.uniform(drawn, SHAPE)
        loss, grads = jax.value_and_grad(loss_of)(old["student"], x, old["teacher"])
        updates, opt = optimizer.update(grads, old["opt"], old["student"])
        student = optax.apply_updates(old["student"], updates)
        new = {"student": student, "opt": opt, "loss": loss, "key": key, "count": old["count"] + 1}
        new["target"] = optax.incremental_update(student, old["target"], 1 - decay)
        new["other"] = descended(old["other"], x, old["target"])
        new["mean"] = 0.9 * old["mean"] + 0.1 * x.T @ x
        return given.pack(old | new)

    watched = skipping(jax.jit(step))
    for x in (GOOD, GOOD, BAD):
        before, values = state, taken.pack(state | {"x": x})
        named = {f"k{i}": value for i, value in enumerate(values[keywords:])}
        state = state | given.unpack(watched(*values[:keywords], **named))
    assert np.isnan(state.pop("loss")) and watched.skipped == 1
    assert (as_numbers(state.pop("key")) != as_numbers(before["key"])).all()
    assert_same(state, {name: before[name] for name in state})


def micro_batches(w, v, x):
    def add(total, x):
        return total + jax.grad(loss_of)(w, x), None

    v = 0.9 * v + jax.lax.scan(add, jnp.zeros(SHAPE), jnp.stack([x, x]))[0] + 0.01 * w
    return w - 0.1 * v, v


def several_updates(a, b, x):
    def update(carry, x):
        return (descended(carry[0], x), descended(carry[1], x, carry[0])), None

    return jax.lax.scan(update, (a, b), jnp.stack([x, x]))[0]


def conditional(w, target, count, x):
    w = jax.lax.cond(count >= 0, lambda: descended(w, x, target), lambda: w)
    return w, optax.periodic_update(w, target, count, 2), count + 1


def master_and_half(master, half, x):
    master = master - 0.1 * jax.grad(loss_of)(half, x).astype(jnp.float32)
    return master, master.astype(half.dtype)


def raveled(params, x):
    flat, unravel = ravel_pytree(params)
    return (unravel(flat - 0.1 * ravel_pytree(jax.grad(loss_of)(params, x))[0]),)


def with_history(state, x):
    w, grad = state["w"], jax.grad(loss_of)(state["w"], x)
    return ({"w": w - 0.1 * (2 * grad - state["grad"]), "grad": grad, "previous": w},)


def normalized(a, b, x):
    return tuple(w / jnp.linalg.norm(w) for w in descended((a, b), x))


def target_of_old_weights(target, w, x):
    return 0.3 * target + 0.7 * w, descended(w, x, target)


def coupled(a, b, x):
    new_a, new_b = descended((a, b), x)
    return 0.9 * new_a + 0.1 * new_b, 0.9 * new_b + 0.1 * new_a


def scheduled(w, target, count, x):
    rate = 0.1 / (1 + count)
    w = (1 - rate * 0.1) * w - rate * jax.grad(loss_of)(w, x, target)
    return w, rate * target + (1 - rate) * w, count + 1


def by_hand(b, w, x):
    error = x @ w + b - 1
    return b - 0.1 * error, w - 0.1 * x.T @ error


def nesterov(w, ahead, x):
    new = descended(ahead, x)
    return new, new + 0.9 * (new - w)


def nesterov_in_a_dict(state, x):
    return (dict(zip(("w", "ahead"), nesterov(**state, x=x), strict=True)),)


def half():
    return array(jnp.bfloat16)


STEPS = {
    micro_batches: lambda: (array(), array()),
    several_updates: lambda: (array(), array()),
    conditional: lambda: (array(), array(), 0),
    master_and_half: lambda: (array(), half()),
    raveled: lambda: (weights(),),
    with_history: lambda: ({"w": array(), "grad": array(), "previous": array()},),
    normalized: lambda: (array(), array()),
    target_of_old_weights: lambda: (array(), array()),
    coupled: lambda: (array(), array()),
    scheduled: lambda: (array(), array(), 0),
    by_hand: lambda: (array(), array()),
    nesterov_in_a_dict: lambda: ({"w": array(), "ahead": array()},),
}


@pytest.mark.parametrize("step", STEPS)
def test_each_kind_of_update(writer, step):
    assert_skips(jax.jit(step, donate_argnums=0), STEPS[step]())


@pytest.mark.parametrize("step", [coupled, normalized, several_updates])
def test_a_pair_that_is_returned_in_swapped_order(writer, step):
    swapped = jax.jit(lambda pair, x: {"pair": step(*pair, x)[::-1]})
    assert_skips(swapped, (array(), array()), lambda f, pair, x: f(pair, x)["pair"][::-1])


def test_weights_in_half_precision(writer):
    def step(teacher, w, x):
        return descended(w.astype(jnp.float32), x, teacher).astype(w.dtype)

    teacher = half()
    assert_skips(jax.jit(step), half(), lambda f, w, x: f(teacher, w, x))


def test_outputs_that_are_no_state_stay_as_the_step_gave_them(box, writer):
    @jax.jit
    def step(teacher, w, weight, x, y):
        def loss(w):
            return weight * jnp.square(x + x @ w - y).mean(), (x + x @ w, y - x @ w)

        (value, extra), grad = jax.value_and_grad(loss, has_aux=True)(w)
        return w - 0.1 * grad, (value, grad, *extra, x / 255)

    w = array()
    new, others = summaryd.jax.watch(step, on_nonfinite="skip")(array(), w, 0.5, BAD, GOOD)
    assert_same(new, w)
    assert all(np.isnan(x).all() for x in others)
    assert [(x["first"]["name"], x["first"]["phase"]) for x in incidents(box, writer)] == [
        ("x", "input")
    ]


def test_returned_labels_may_be_missing(writer):
    step = jax.jit(lambda w, batch: (descended(w, batch["x"]), batch))
    watched = skipping(step)
    watched(array(), {"x": GOOD, "labels": BAD})
    assert watched.skipped == 0


@pytest.mark.parametrize(
    "jit", [functools.partial(jax.jit, static_argnames="first"), eqx.filter_jit]
)
def test_a_static_argument_chooses_the_model(writer, jit):
    watched = skipping(jit(lambda a, b, x, first: descended(a if first else b, x)))
    a, b = array(), array()
    watched(a, b, GOOD, first=True)
    assert_same(watched(a, b, BAD, first=False), b)
    assert_same(watched(a, b, BAD, first=True), a)


def test_a_train_state_at_its_first_step(writer):
    @jax.jit
    def step(state, x):
        key = jax.random.fold_in(jax.random.key(0), state.step)
        return state.apply_gradients(
            grads=jax.grad(loss_of)(state.params, x + jax.random.normal(key, SHAPE))
        )

    state = TrainState.create(apply_fn=None, params=weights(), tx=optax.adam(0.1))
    assert_same(skipping(step)(state, BAD), state.replace(step=jnp.int32(0)))


def test_a_counter_is_a_key_only_if_it_serves_to_draw_and_nothing_else(writer):
    @jax.jit
    def step(state, x):
        def draw(count):
            return jax.random.normal(jax.random.fold_in(jax.random.key(0), count), SHAPE)

        def loss(w):
            return loss_of(w, x + draw(state["draws"]) + draw(state["step"]))

        w = state["w"] - jax.grad(jax.checkpoint(loss))(state["w"]) / (1 + state["step"])
        return {name: value + 1 for name, value in state.items()} | {"w": w}

    state = {
        "w": array(),
        "draws": jnp.uint32(0),
        "step": jnp.uint32(0),
        "table": jnp.zeros(2, jnp.uint32),
    }
    assert_same(skipping(step)(state, BAD), state | {"draws": jnp.uint32(1)})


def test_a_step_that_is_not_jitted_as_a_whole(writer):
    gradient, calls = jax.jit(jax.grad(loss_of)), []
    apply = jax.jit(lambda w, g: w - 0.1 * g, donate_argnums=0)

    def step(teacher, w, x):
        calls.append(x)
        return apply(w, gradient(w, x, teacher))

    teacher = array()
    assert_skips(step, array(), lambda f, w, x: f(teacher, w, x))
    assert len(calls) == 4


def test_pmap(box):
    code = """
        import jax, jax.numpy as jnp, numpy as np
        def step(teacher, student, key, x):
            loss, g = jax.value_and_grad(lambda w: jnp.square(x @ w - x @ teacher).mean())(student)
            return jax.random.split(key)[0], student - 0.1 * jax.lax.pmean(g, "d"), loss
        ones, keys = jnp.ones((2, 2, 2)), jax.random.split(jax.random.PRNGKey(0))
        with summaryd.SummaryWriter("run"):
            watched = summaryd.jax.watch(jax.pmap(step, "d"), on_nonfinite="skip", replay=False)
            moved, student, _ = watched(ones * 7, ones, keys, ones.at[1].set(jnp.nan))
        assert (np.array(student) == 1).all() and (np.array(moved) != np.array(keys)).all()
    """
    box.run(code, env={"XLA_FLAGS": "--xla_force_host_platform_device_count=2"})


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.fc, self.norm = nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs)
        self.drop = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.drop(self.norm(self.fc(x)))


def nnx_step(nets, optimizer, x):
    target = nets["teacher"](x)
    loss, grads = nnx.value_and_grad(lambda net: jnp.square(net(x) - target).mean())(
        nets["student"]
    )
    optimizer.update(*(nets["student"], grads)[flax.__version__.startswith("0.10.") :])
    return loss


def split_step(nets, optimizer, x, jit=jax.jit):
    """The way of Flax's guide to performance, in which the step takes and returns a pytree."""
    graph, state = nnx.split((nets, optimizer))

    def step(state, x):
        nodes = nnx.merge(graph, state)
        return nnx_step(*nodes, x), nnx.state(nodes)

    watched = skipping(jit(step))
    nnx.update((nets, optimizer), watched(state, x)[1])


def untraceable_step(*args, step=nnx.jit(nnx_step)):  # noqa: B008
    return {"loss": (loss := step(*args)), "shown": float(loss)}


@pytest.mark.parametrize(
    "run",
    [
        lambda *args: skipping(nnx.jit(nnx_step))(*args),
        split_step,
        functools.partial(split_step, jit=eqx.filter_jit),
        lambda *args: skipping(untraceable_step)(*args),
    ],
)
def test_nnx_counts_move_on(writer, run):
    nets = {"teacher": Net(0), "student": Net(1)}
    nodes = nets, nnx.Optimizer(nets["student"], optax.adam(0.1), wrt=nnx.Param)
    before = as_numbers(nnx.state(nodes, nnx.Not(nnx.RngCount)))
    counts = sum(jax.tree.leaves(nnx.state(nodes, nnx.RngCount)))
    run(*nodes, BAD)
    assert_same(nnx.state(nodes, nnx.Not(nnx.RngCount)), before)
    assert sum(jax.tree.leaves(nnx.state(nodes, nnx.RngCount))) == counts + 2


def test_an_nnx_layer_that_is_replaced_is_guarded(writer):
    nets = {"teacher": Net(0), "student": Net(1)}
    optimizer = nnx.Optimizer(nets["student"], optax.sgd(0.1), wrt=nnx.Param)
    watched = skipping(nnx.jit(nnx_step))
    watched(nets, optimizer, GOOD)
    nets["student"].fc = nnx.Linear(2, 2, rngs=nnx.Rngs(2))
    before = as_numbers(nnx.state(nets, nnx.Param))
    watched(nets, optimizer, BAD)
    assert_same(nnx.state(nets, nnx.Param), before)


def test_equinox_with_a_teacher(writer):
    teacher, student = (eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(seed)) for seed in (0, 1))

    @eqx.filter_jit
    def step(teacher, student, x):
        grads = eqx.filter_grad(
            lambda net: jnp.square(jax.vmap(net)(x) - jax.vmap(teacher)(x)).mean()
        )(student)
        return eqx.apply_updates(student, jax.tree.map(jnp.negative, grads))

    assert_skips(step, student, lambda f, student, x: f(teacher, student, x))


AMBIGUOUS = {
    "two values that are made of one argument": lambda a, b, x: nesterov(a, b, x),
    "an even blend": lambda a, b, x: (descended(a, x) + b) / 2,
    "a pull to the other": lambda a, b, x: 0.1 * descended(a, x) + 0.9 * b,
    "weights that are made of other state": lambda a, b, x: b - 0.1 * jax.grad(loss_of)(a, x),
    "a copy that may replace the other": lambda a, b, x: (descended(a, x, b),) * 2,
    "the old weights, which may replace the other": lambda a, b, x: (descended(a, x, b), a),
}
UNPAIRED = {
    "a projection": lambda a, b, x: (descended(a, x), jnp.linalg.qr(descended(b, x))[0]),
    "an update to apply later": lambda a, b, x: (descended(a, x), -0.1 * jax.grad(loss_of)(b, x)),
    "an update with weight decay": lambda a, b, x: (
        descended(a, x),
        -jax.random.uniform(jax.random.key(0)) * (jax.grad(loss_of)(b, x) + 0.1 * b),
    ),
    "two models in one array": lambda a, b, x: jnp.stack(descended((a, b), x)),
    "the last gradient": lambda a, b, x: (descended(a, x) - 0.1 * b, jax.grad(loss_of)(a, x)),
}


@pytest.mark.parametrize("mode", ["skip", "raise"])
@pytest.mark.parametrize("name", AMBIGUOUS)
def test_it_refuses_what_is_ambiguous(writer, name, mode):
    step = jax.jit(AMBIGUOUS[name])
    with pytest.raises(ValueError, match=r'which argument "output.*" replaces: "a" or "b"'):
        summaryd.jax.watch(step, on_nonfinite=mode)(array(), array(), GOOD)
    summaryd.jax.watch(step)(array(), array(), GOOD)


def test_returning_the_other_argument_settles_it(writer):
    step = jax.jit(lambda a, b, x: (0.1 * descended(a, x) + 0.9 * b, b))
    assert_skips(step, (array(), array()))


@pytest.mark.parametrize("name", UNPAIRED)
def test_it_refuses_to_let_a_trained_output_through(writer, name):
    with pytest.raises(ValueError, match=r'does not plainly replace .*"b"'):
        skipping(jax.jit(UNPAIRED[name]))(array(), array(), GOOD)


def clipped(w, last, x):
    loss, grad = jax.value_and_grad(loss_of)(w, x)
    norm = jnp.linalg.norm(grad)
    return w - 0.1 * grad * jnp.minimum(1, last / norm), norm, loss


def recurrent(w, hidden, x):
    def loss(w):
        new = jnp.tanh(x + hidden @ w)
        return jnp.square(new).mean(), new

    (value, new), grad = jax.value_and_grad(loss, has_aux=True)(w)
    return w - 0.1 * grad, new, value


def with_last_loss(w, last, x):
    loss, grad = jax.value_and_grad(loss_of)(w, x)
    return w - jnp.where(loss < last, 0.1, 0.01) * grad, loss


def with_last_token(w, token, x):
    return descended(w, x + token), 1 + jnp.argmin(x @ w + jnp.array([[9, 9], [9, 0]]))


def with_a_copy_for_evaluation(w, last, x):
    new = descended(w, x + last.mean())
    return new, 0.99 * new


CARRIED = {
    with_a_copy_for_evaluation: array,
    clipped: lambda: 1.0,
    recurrent: array,
    with_last_loss: lambda: jnp.float32(9),
    with_last_token: lambda: jnp.int32(0),
}


def first_two(step, state, x):
    return step(*state, x)[:2]


@pytest.mark.parametrize("jit", [jax.jit, functools.partial(eqx.filter_jit, donate="all")])
@pytest.mark.parametrize("step", CARRIED)
def test_an_output_that_the_job_passes_back_is_state(writer, step, jit):
    assert_skips(jit(step), (array(), CARRIED[step]()), first_two, good=1)


def test_carried_state_of_models_that_take_turns(writer):
    watched = skipping(jax.jit(recurrent))
    states = [watched(array(), array(), GOOD)[:2] for _ in range(3)]
    assert_same([watched(*state, BAD)[:2] for state in states], states)


def test_carried_state_is_guarded_just_after_a_reset(writer):
    watched, state = skipping(jax.jit(recurrent)), (array(), array())
    for _ in range(12):
        state = first_two(watched, state, GOOD)
    state = state[0], jnp.zeros(SHAPE)
    assert_same(first_two(watched, state, BAD), state)


def test_a_norm_that_is_not_passed_back_is_a_metric(writer):
    watched = skipping(jax.jit(clipped))
    w = watched(array(), jnp.float32(1), GOOD)[0]
    assert np.isnan(watched(w, jnp.float32(1), BAD)[1])


def test_a_bad_value_that_is_carried_before_any_good_one_is_told(box, writer):
    watched, state = skipping(jax.jit(clipped)), (array(), 1.0)
    for x in (BAD, GOOD, GOOD, GOOD):
        state = first_two(watched, state, x)
    assert watched.skipped == 2 and np.isfinite(state[1])
    writer.flush()
    assert 'came back as "last"' in str(incidents(box, writer))


def test_a_carried_key_moves_on(writer):
    @jax.jit
    def step(w, key, x):
        key, drawn = jax.random.split(key)
        return descended(w, x + jax.random.normal(drawn, SHAPE)), key

    for make in (jax.random.key, jax.random.PRNGKey):
        watched = skipping(step)
        w, key = watched(array(), make(0), GOOD)
        assert (as_numbers(watched(w, key, BAD)[1]) != as_numbers(key)).all()


def test_it_refuses_a_step_that_swaps_its_arguments(writer):
    watched = skipping(jax.jit(lambda a, b, x: (b, descended(a, x, b))))
    state = watched(array(), array(), GOOD)
    with pytest.raises(ValueError, match='made from "a", but came back as "b"'):
        watched(*state, GOOD)


@pytest.mark.parametrize("returns_both", [False, True])
def test_the_job_may_swap_its_models(writer, returns_both):
    def in_turn(step, state, x):
        a, b = (*step(*state, x), state[1])[:2]
        return a, step(b, a, GOOD * 0)[0]

    step = jax.jit(lambda a, b, x: (descended(a, x, b), b)[: 1 + returns_both])
    assert_skips(step, (array(), array()), in_turn)


def test_it_refuses_a_step_that_cannot_be_traced(writer):
    with pytest.raises(ValueError, match="must trace the step"):
        skipping(lambda w, x: (descended(w, x), float(x.sum())))(array(), GOOD)


def test_raise_counts_no_skip(writer):
    watched = summaryd.jax.watch(jax.jit(descended), on_nonfinite="raise")
    with pytest.raises(summaryd.NonFiniteError):
        watched(array(), BAD)
    assert watched.skipped == 0
