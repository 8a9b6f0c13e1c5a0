"""Builds the jobs of the table with Flax linen and optax."""

import functools
import sys

import flax.linen as nn
import jax
import jax.numpy as ops
import numpy as np
import optax
from flax.training import dynamic_scale, train_state

from support.jobs import FAULTY, HEALTHY

softmax = jax.nn.softmax
LOSSES = {
    "mse": lambda y, z: (z - y) ** 2,
    "sparse_categorical_crossentropy": lambda y, p: -ops.log(p[ops.arange(len(y)), y]),
}


class Block(nn.Module):
    parts: tuple

    @nn.compact
    def __call__(self, x):
        for make in self.parts:
            x = make()(x)
        return x


class Apply(nn.Module):
    function: object

    def __call__(self, x):
        return self.function(x)


class Bias(nn.Module):
    make: object

    @nn.compact
    def __call__(self, x):
        return x + self.variable("masks", "mask", self.make).value


def dense(name, units, fill=None, half=False):
    kernel = {} if fill is None else {"kernel_init": nn.initializers.constant(fill)}
    return functools.partial(
        nn.Dense, units, dtype=ops.float16 if half else None, name=name, **kernel
    )


def layer(name, function):
    return functools.partial(Apply, function, name=name)


def block(name, *parts):
    return functools.partial(Block, parts, name=name)


def chain(*first, outputs=1, half=False):
    end = dense("fc", 16, half=half), layer("act", nn.relu), dense("head", outputs, half=half)
    return block(None, *first, *end)


def norm(name):
    return functools.partial(nn.BatchNorm, use_running_average=False, name=name)


def bias(mask):
    return functools.partial(Bias, lambda: ops.asarray(mask))


class State(train_state.TrainState):
    others: object
    scaler: object


def build(name):
    """Returns the state, the step before it is jitted, and the batches."""
    np.random.seed(0)
    job = (FAULTY[name].make if name in FAULTY else HEALTHY[name])(sys.modules[__name__])
    model, loss_of = job.model(), LOSSES.get(job.loss, job.loss)
    others = model.init(jax.random.key(0), job.x[0])
    state = State.create(
        apply_fn=model.apply,
        params=others.pop("params"),
        tx=optax.adam(1e-3) if job.optimizer == "adam" else optax.sgd(0.01),
        others=others,
        scaler=dynamic_scale.DynamicScale(scale=2.0**20) if job.optimizer == "scaled" else None,
    )

    def train_step(state, x, y):
        def loss(params):
            z, changed = model.apply({"params": params, **state.others}, x, mutable=["batch_stats"])
            return loss_of(y, z.astype(ops.float32)).mean(), state.others | changed

        if state.scaler is None:
            (value, others), grads = jax.value_and_grad(loss, has_aux=True)(state.params)
            return state.apply_gradients(grads=grads, others=others), {"loss": value}
        scaler, finite, (value, _), grads = state.scaler.value_and_grad(loss, has_aux=True)(
            state.params
        )
        kept = jax.tree.map(
            functools.partial(ops.where, finite), state.apply_gradients(grads=grads), state
        )
        return kept.replace(scaler=scaler), {"loss": value, "norm": optax.global_norm(grads)}

    return state, train_step, list(zip(job.x, job.targets(), strict=True))


def train(state, step, batches):
    for x, y in batches:
        state, _ = step(state, x, y)
    return state
