"""Which output is the value that a step differentiates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import summaryd
from summaryd._backends.jax import losses
from summaryd._backends.jax.script import Script
from summaryd._watch.options import Options
from summaryd._writer import port
from support.training import incidents

W, X = np.ones(3, np.float32), np.ones((2, 4, 3), np.float32)


def mean_where(values, mask):
    return (values * mask).sum() / mask.sum()


def loss_of(w, x, mean=mean_where):
    errors = jnp.square(x @ w)
    term = mean(errors, errors > 0)
    metrics = {"accuracy": (errors < 1).mean(), "rare": mean(errors, errors > 99), "all": errors}
    return term + jnp.square(w).sum(), metrics | {"term": term}


def step(w, x, loss_of=loss_of):
    (total, metrics), _ = jax.value_and_grad(loss_of, has_aux=True)(w, x)
    return metrics | {"total": total, "perplexity": jnp.exp(total), "share": x.sum() / x.max()}


def accumulated(w, x):
    def add(sums, x):
        return jax.tree.map(jnp.add, sums, step(w, x)), None

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, w, x[0]))
    return jax.tree.map(lambda total: total / len(x), jax.lax.scan(add, zeros, x)[0])


STEPS = {
    "plain": step,
    "jitted loss": lambda w, x: step(w, x, jax.jit(loss_of)),
    "jitted helper": lambda w, x: step(w, x, lambda w, x: loss_of(w, x, jax.jit(mean_where))),
    "remat": lambda w, x: step(w, x, jax.checkpoint(loss_of)),
    "vmap": jax.vmap(step, (None, 0)),
    "scan": lambda w, x: jax.tree.map(jnp.mean, jax.lax.map(lambda x: step(w, x), x)),
    "cond": lambda w, x: jax.lax.cond(x.sum() > 0, step, step, w, x),
    "accumulated": accumulated,
}


@pytest.mark.parametrize("name", STEPS)
def test_the_total_and_its_term_but_no_metric(name):
    jaxpr, shapes = jax.make_jaxpr(jax.jit(STEPS[name]), return_shape=True)(W, X)
    assert [sorted(shapes)[i] for i in losses.among_outputs(jaxpr)] == ["total", "term"]


def test_a_loss_that_is_computed_again_beside_its_gradient():
    def train(w, x):
        return x.mean(), loss_of(w, x)[0], w - jax.grad(lambda w: loss_of(w, x)[0])(w)

    assert losses.among_outputs(jax.make_jaxpr(train)(W, X)) == [1]


def as_found(jitted, writer):
    """As `run --watch` calls it."""
    script = Script(Options(), lambda _: writer, lambda: None, port.guard_for())
    return lambda *args: script.runner_for(jitted, args, {})(jitted, args, {})


@pytest.mark.parametrize(
    ("returned", "is_by_hand", "is_damage"),
    [
        (lambda total, nan: {"acc": nan}, False, False),
        (lambda total, nan: {"loss": total, "rare_loss": nan}, False, False),
        (lambda total, nan: (nan, total), False, False),
        (lambda total, nan: (nan, total), True, False),
        (lambda total, nan: {"loss": total, "rare_loss": nan}, True, True),
        (lambda total, nan: nan, True, True),
    ],
)
def test_a_metric_does_no_damage(box, writer, returned, is_by_hand, is_damage):
    @jax.jit
    def train(w, x):
        (total, metrics), slope = jax.value_and_grad(loss_of, has_aux=True)(w, x)
        return w - 0.1 * slope, returned(total, metrics["rare"])

    watched = summaryd.jax.watch(train) if is_by_hand else as_found(train, writer)
    watched(W, X)
    assert [x["severity"] for x in incidents(box, writer)] == [["warning", "critical"][is_damage]]


def test_a_bad_loss_is_damage_though_its_gradient_is_finite(box, writer):
    @jax.jit
    def train(w, x):
        total, slope = jax.value_and_grad(lambda w: w.sum() + jnp.log(-x).sum())(w)
        return w - 0.1 * slope, x.mean(), total

    watched = as_found(train, writer)
    watched(W, X)
    assert [(x["severity"], x["first"]["op"]) for x in incidents(box, writer)] == [
        ("critical", "log")
    ]
