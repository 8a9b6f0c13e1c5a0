"""Training loops that place no watch. Each has one fault, at step 3.

It runs those that its arguments name, and prints a digest of what each returns.
"""

import copy
import dataclasses
import functools
import hashlib
import pickle
import sys

import equinox as eqx
import flax
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState

from summaryd import SummaryWriter

BATCHES = np.random.default_rng(0).uniform(1, 2, (5, 8, 4)).astype(np.float32)
BATCHES[3, 2] = 0
W = np.linspace(0.5, 1, 4, dtype=np.float32)


def unit(x):
    print("traced")
    return x / x.sum(-1, keepdims=True)  # guilty


def loss_of(w, x):
    return jnp.square(unit(x * w)).mean()


def descend(w, x):
    loss, slope = jax.value_and_grad(loss_of)(w, x)
    return w - 0.1 * slope, loss


def loop(step, w=W, batches=BATCHES, keeps=False):
    """With `keeps`, a step takes the very array that the last one returned."""
    history = [jnp.array(w)]
    for x in batches:
        history.append(step(history[-1] if keeps else history[-1] + 0, x)[0])
    return history


def donated():
    return loop(functools.partial(jax.jit, donate_argnums=0)(descend))


def jitted_at_each_step():
    def step(w, x):
        return descend(w, x)

    return loop(lambda w, x: jax.jit(step)(w, x))


def built_at_each_step():
    return loop(lambda w, x: jax.jit(functools.partial(descend))(w, x), keeps=True)


def body_built_at_each_step():
    def epoch(w, x):
        return jax.lax.scan(lambda w, x: descend(w, x), w, x[None])

    return loop(epoch, keeps=True)


def second_phase():
    first, second = jax.jit(lambda w, x: descend(w, x)), jax.jit(lambda w, x: descend(w, x))
    steps = iter([first] * 4 + [second])
    return loop(lambda w, x: next(steps)(w, x), keeps=True)


def second_trial():
    history = loop(jax.jit(lambda w, x: descend(w, x)), batches=BATCHES[:2], keeps=True)
    return history + loop(jax.jit(lambda w, x: descend(w, x)), keeps=True)


def method_that_also_evaluates():
    class Trainer:
        @functools.partial(jax.jit, static_argnames=("self", "train"))
        def run(self, w, x, train):
            return descend(w, x) if train else (w, loss_of(w, x))

    trainer = Trainer()
    return loop(lambda w, x: trainer.run(trainer.run(w, x + 1, train=False)[0], x, train=True))


def static_number_of_updates():
    @functools.partial(jax.jit, static_argnums=2)
    def run(w, x, updates):
        return descend(w, x) if updates else (w, loss_of(w, x))

    return loop(lambda w, x: run(run(w, x + 1, 0)[0], x, 1))


def static_config():
    @dataclasses.dataclass(frozen=True)
    class Config:
        trains: bool

    @functools.partial(jax.jit, static_argnames="config")
    def run(w, x, config):
        return descend(w, x) if config.trains else (w, loss_of(w, x))

    return loop(lambda w, x: run(run(w, x, Config(True))[0], x + 1, Config(False)))


def resumed_and_only_state():
    @jax.jit
    def step(state, x):
        return state.apply_gradients(grads={"w": jax.grad(loss_of)(state.params["w"], x)})

    state = TrainState.create(apply_fn=None, params={"w": W}, tx=optax.adam(0.1)).replace(step=100)
    return [(state := step(state, x)).params for x in BATCHES]


def update_outside():
    slope_of, update = jax.jit(jax.grad(loss_of)), jax.jit(lambda w, slope: w - 0.1 * slope)
    return loop(lambda w, x: [update(w, slope_of(w, x))])


def vanishing_slope(w, x):
    """It is 0 at step 3."""
    return jax.grad(lambda w: jnp.square(sum(jax.tree.leaves(w)) * x[2]).sum())(w)


def own_update_is_last():
    step = jax.jit(lambda w, x: vanishing_slope(w, x))
    update = jax.jit(lambda w, slope: w - 0.1 * unit(slope), donate_argnums=0)
    weights = jnp.array(W)
    for x in BATCHES[:4]:
        weights = update(weights, step(weights, x))
    return weights


def own_update_that_rescales():
    step = jax.jit(lambda w, x: vanishing_slope(w, x))
    update = jax.jit(lambda w, slope: (w - 0.1 * slope) * unit(slope).sum())
    return loop(lambda w, x: [update(w, step(w, x))], keeps=True)


def own_update_of_a_state():
    step = jax.jit(lambda state, x: vanishing_slope(state.params, x))
    clip = jax.jit(lambda slopes: jax.tree.map(unit, slopes))
    update = jax.jit(lambda state, slopes: state.apply_gradients(grads=slopes))
    state = TrainState.create(apply_fn=None, params={"a": W, "b": W + 1}, tx=optax.adam(0.1))
    return [(state := update(state, clip(step(state, x)))).params for x in BATCHES]


def own_update_beside_metrics():
    """Its metrics are NaN at nearly every step, and a part of its state is from the start."""
    step = jax.jit(lambda w, x: vanishing_slope(w, x))
    ratios = jax.jit(lambda w, slope: jnp.log(-slope / (w + slope)))
    add_up = jax.jit(lambda total, w, slope: total + jnp.log(-w @ slope))

    @jax.jit
    def update(state, slope):
        new = {"w": state["w"] - 0.1 * unit(slope), "best": state["best"] - slope.sum()}
        return new, jnp.log(-slope.sum())

    state, total, history = {"w": W, "best": np.float32("nan")}, jnp.zeros(()), []
    for x in BATCHES:
        slope = step(state["w"], x)
        total = add_up(total, state["w"], slope)
        history.append(ratios(state["w"], slope))
        state, _ = update(state, slope)
    return history, total, state


def own_update_with_nnx():
    model = nnx.Linear(4, 1, use_bias=False, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param)
    step = nnx.jit(nnx.grad(lambda model, x: jnp.square(model(x[2])).sum()))

    @nnx.jit
    def update(model, optimizer, grads):
        grads = jax.tree.map(lambda x: unit(x.ravel()).reshape(x.shape), grads)
        optimizer.update(*(model, grads)[flax.__version__.startswith("0.10.") :])

    for x in BATCHES:
        update(model, optimizer, step(model, x))
    return nnx.state(model)


def made_by_an_earlier_function():
    prepare, halve = jax.jit(lambda x: {"x": unit(x)}), jax.jit(lambda batch: batch["x"] / 2)
    step = jax.jit(lambda w, x: w - 0.1 * jax.grad(lambda w: jnp.square(x @ w).mean())(w))
    return loop(lambda w, x: [step(w, halve(prepare(x)))])


def made_from_a_reused_buffer():
    prepare, buffer = jax.jit(lambda x: jnp.sqrt(unit(x))), np.empty_like(BATCHES[0])
    step = jax.jit(lambda w, x: w - 0.1 * jax.grad(lambda w: jnp.square(x @ w).mean())(w))

    def prefetch(x):
        buffer[:] = x
        batch = prepare(buffer).block_until_ready()
        buffer[:] = [-1, 1, 1, 1]  # This would fail in the root.
        return batch

    return loop(lambda w, x: [step(w, prefetch(x))])


def grad_of_jit():
    slope_of = jax.grad(jax.jit(lambda w, x: loss_of(w, x)))
    return loop(lambda w, x: [w - 0.1 * slope_of(w, x)])


def two_steps():
    first, second = jax.jit(lambda w, x: descend(w, x + 1)), jax.jit(lambda w, x: descend(w, x))
    return loop(lambda w, x: second(first(w, x)[0], x))


def scan_outside_jit():
    def body(w, x):
        return descend(w, x)

    return loop(lambda w, x: jax.lax.scan(body, init=w, xs=x), batches=BATCHES.reshape(5, 2, 4, 4))


def vmap_of_jit():
    step = jax.vmap(jax.jit(lambda w, x: descend(w, x)), (0, None))
    return loop(step, np.stack([W, W + 1]))


def pmap():
    return loop(jax.pmap(lambda w, x: descend(w, x)), W[None], BATCHES[:, None])


def with_nnx():
    model = nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: unit(model(x)).std())(model)
        optimizer.update(*(model, grads)[flax.__version__.startswith("0.10.") :])
        return loss

    return list(map(nnx.cached_partial(step, model, optimizer), BATCHES))


def with_equinox():
    @eqx.filter_jit(donate="all")
    def step(model, x):
        loss, grads = eqx.filter_value_and_grad(lambda m: unit(jax.vmap(m)(x)).std())(model)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.01 * g, grads)), loss

    model, losses = eqx.nn.Linear(4, 4, use_bias=False, key=jax.random.key(0)), []
    for x in BATCHES:
        model, loss = step(model, jnp.array(x))
        losses.append(loss)
    return losses


def watched_by_hand():
    import summaryd.jax

    inner = jax.jit(lambda w, x: descend(w, x))
    return loop(summaryd.jax.watch(functools.partial(inner)))


def attributes():
    step = jax.jit(descend)
    assert isinstance(step, jax.stages.Wrapped) and step.__wrapped__ is descend
    assert step.__name__ == "descend" and "summaryd" not in repr(step)
    assert copy.deepcopy(step).lower
    for patched in (jax.jit, jax.pmap, jax.vmap, jax.grad, jax.value_and_grad, jax.lax.scan):
        assert pickle.loads(pickle.dumps(patched)) is patched
    exported = jax.export.export(step)(W, BATCHES[0])
    return [step.lower(W, BATCHES[0]).compile()(W, BATCHES[0]), exported.call(W, BATCHES[0])]


for name in sys.argv[1:]:
    with SummaryWriter(name):
        leaves = jax.tree.leaves(globals()[name]())
    digest = hashlib.sha1(b"".join(np.asarray(x).tobytes() for x in leaves)).hexdigest()
    print(name, digest, "is finite:", np.isfinite(leaves[-1]).all())
