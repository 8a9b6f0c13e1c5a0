"""The name, the phase and the line of a cause, in loops, rollouts and custom derivatives."""

import linecache
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import summaryd
from support.training import incidents

ONES = np.ones(3, np.float32)


def first_after(box, writer, step, *args):
    summaryd.jax.watch(jax.jit(step))(*args)
    (incident,) = incidents(box, writer)
    assert incident["severity"] == "critical"
    return incident["first"]


def place_of(first):
    """The line is given by the comment at its end."""
    path, _, line = first["source"].rpartition(":")
    mark = linecache.getline(path, int(line)).rpartition("# ")[2].strip()
    return first["name"], first["phase"], first.get("op"), mark


def descend(params, x, rate=0.01):
    loss, grads = jax.value_and_grad(lambda p: ((p["w"] + p["b"]).sum() * x).mean() ** 2)(params)
    return jax.tree.map(lambda w, g: w - rate * g, params, grads), loss


def start():
    return {"b": jnp.zeros(2), "w": jnp.ones(2)}


def simulate(state):
    return state + 0.3 + 0.01 * jnp.arccos(state)  # simulator


def run_with_rollout():
    def iteration(carry, _):
        params, state = carry
        params, loss = descend(params, state := simulate(state))
        return (params, state), loss

    return jax.lax.scan(iteration, (start(), jnp.zeros(5)), None, 8)


def run_that_acts_after_its_update():
    def iteration(carry, _):
        params, loss = descend(*carry)
        return (params, simulate(carry[1] + 1e-3 * params["w"].sum())), loss

    return jax.lax.scan(iteration, (start(), jnp.zeros(5)), None, 8)


def run_that_returns_only_losses():
    return run_with_rollout()[1]


def run_with_a_harmless_nan_first():
    def iteration(carry, _):
        params, state, best = carry
        params, loss = descend(params, state := simulate(state))
        return (params, state, best + jnp.log(-1 - loss)), loss

    return jax.lax.scan(iteration, (start(), jnp.zeros(5), 0.0), None, 8)


def unrolled_run():
    params, state = start(), jnp.zeros(5)
    for _ in range(6):
        params, loss = descend(params, state := simulate(state))
    return params, loss


@pytest.mark.parametrize(
    "run",
    [
        run_with_rollout,
        run_that_acts_after_its_update,
        run_that_returns_only_losses,
        run_with_a_harmless_nan_first,
        unrolled_run,
    ],
)
def test_a_rollout_is_no_update(box, writer, run):
    assert place_of(first_after(box, writer, run)) == ("simulate", "forward", "acos", "simulator")


def test_the_message_and_the_stack_name_the_iteration_of_each_loop(box, writer):
    def epoch(params, rows):
        return jax.lax.scan(lambda params, x: descend(params, jnp.log(x)), params, rows)

    rows = np.ones((4, 5, 3), np.float32)
    rows[2, 3] = -1
    first = first_after(box, writer, lambda rows: jax.lax.scan(epoch, start(), rows), rows)
    assert re.findall(r"in (\S+), iteration (\d) of its scan", " ".join(first["stack"])) == [
        ("<lambda>", "2"),
        ("epoch", "3"),
    ]
    line = epoch.__code__.co_firstlineno
    assert incidents(box, writer)[0]["message"].endswith(
        f"the least -1, in iteration 3 of the scan at jax_causes_test.py:{line + 1}, "
        f"in iteration 2 of the scan at jax_causes_test.py:{line + 5}"
    )


@pytest.mark.parametrize("convert", [np.array, jnp.array])
def test_only_an_array_of_numpy_is_surely_data(box, writer, convert):
    x = np.ones((8, 3), np.float32)
    x[5, 1] = np.nan

    def step(params, batch):
        return descend(params, batch["x"] * 2)  # reader

    first = first_after(box, writer, step, start(), {"x": convert(x)})
    assert place_of(first) == ("batch/x", "input", None, "reader")
    assert (first.get("is_data", False), first["sample"]) == (convert is np.array, 5)


def test_a_python_number_goes_by_its_argument(box, writer):
    first = first_after(box, writer, descend, start(), ONES, float("nan"))
    assert (first["name"], first["phase"]) == ("rate", "input")


def test_a_gradient_of_integers_is_no_trouble(box, writer):
    slope_of = jax.grad(lambda w, n: jnp.log(w * n).sum(), (0, 1), allow_int=True)  # log
    slope, _ = summaryd.jax.watch(jax.jit(slope_of))(ONES, np.ones(3, np.int32))
    assert slope.tolist() == [1, 1, 1] and incidents(box, writer) == []
    first = first_after(box, writer, slope_of, ONES, np.zeros(3, np.int32))
    assert place_of(first)[2:] == ("log", "log")


def test_a_job_that_forbids_transfers_gets_its_replay(box, writer):
    params, x = start(), jnp.full(3, -1.0)
    with jax.transfer_guard("disallow"):
        first = first_after(box, writer, lambda params, x: descend(params, jnp.log(x)), params, x)
    assert first["op"] == "log"


def test_an_update_in_a_long_loop_goes_by_the_weight_that_it_wrote(box, writer):
    def iteration(params, index):
        params, loss = descend(params, ONES)
        return params | {"w": params["w"] + 0 * jnp.sqrt(params["w"] - 9 * (index == 2))}, loss  # w

    def step(params):
        return jax.lax.scan(iteration, params, jnp.arange(50_000))

    first = first_after(box, writer, step, start())
    assert place_of(first) == ("params/w", "update", "sqrt", "w")


def test_a_schedule_is_part_of_the_update(box, writer):
    def step(params, count):
        rate = jnp.sqrt(1 - count / 10)  # schedule
        return descend(params, ONES, rate)

    assert place_of(first_after(box, writer, step, start(), 11))[1:] == (
        "update",
        "sqrt",
        "schedule",
    )


@jax.custom_vjp
def bad_backward(x):
    return jnp.exp(x)


def backward(x, gradient):
    scale = jnp.log(x - 2)  # rule
    return (gradient * scale,)


bad_backward.defvjp(lambda x: (bad_backward(x), x), backward)


@jax.custom_jvp
def bad_slope(x):
    return jnp.exp(x)


@bad_slope.defjvp
def slope(primals, tangents):
    scale = jnp.log(primals[0] - 2)  # rule
    return bad_slope(*primals), tangents[0] * scale


@jax.custom_gradient
def bad_gradient(x):
    return jnp.exp(x), lambda gradient: gradient * jnp.log(x - 2)  # rule


@jax.custom_vjp
def bad_forward(x):
    return jnp.log(x - 2)  # rule


bad_forward.defvjp(lambda x: (bad_forward(x), None), lambda _, gradient: (gradient,))


def in_scan(function):
    return lambda x: jax.lax.map(function, x)


@pytest.mark.parametrize(
    ("function", "phase"),
    [
        (bad_backward, "backward"),
        (jax.jit(bad_backward), "backward"),
        (bad_slope, "backward"),
        (in_scan(bad_slope), "backward"),
        (bad_gradient, "backward"),
        (jax.jit(bad_forward), "loss"),
    ],
)
def test_the_op_inside_a_custom_derivative(box, writer, function, phase):
    def step(w):
        loss, gradient = jax.value_and_grad(lambda w: function(jnp.sqrt(w)).sum())(w)
        return w - gradient, loss

    first = first_after(box, writer, step, ONES)
    assert place_of(first)[1:] == (phase, "log", "rule")
    assert first["facts"].startswith("log of ") and "below 0" in first["facts"]


@pytest.mark.parametrize(
    ("last", "total", "phase", "facts"),
    [
        (jnp.sqrt, 0, "backward", "the slope of sqrt is infinite"),
        (jnp.sqrt, -1, "loss", "sqrt of 1 value below 0"),
        (jnp.exp, 100, "loss", "exp of"),
    ],
)
def test_the_last_op_of_a_loss_that_is_not_returned(box, writer, last, total, phase, facts):
    slope_of = jax.grad(lambda w: last(w.sum() - 3 + total))
    first = first_after(box, writer, lambda w: w - slope_of(w), ONES)
    assert (first["op"], first["phase"]) == (last.__name__, phase)
    assert first["facts"].startswith(facts)


def test_of_two_ops_on_a_line_the_one_with_the_bad_slope(box, writer):
    slope_of = jax.grad(lambda w: jnp.exp(jnp.sqrt(w - 1)).sum())
    assert first_after(box, writer, lambda w: w - slope_of(w), ONES)["op"] == "sqrt"


@pytest.mark.parametrize("step", [descend, jax.grad(lambda params, x: descend(params, x)[1])])
def test_a_weight_that_went_bad_between_steps_is_not_told_as_loaded(box, writer, step):
    watched = summaryd.jax.watch(jax.jit(step))
    for value in (1, np.nan):
        watched(start() | {"w": jnp.full(2, value, jnp.float32)}, ONES)
    (incident,) = incidents(box, writer)
    assert 'weight "params/w"' in incident["message"] and "loaded" not in incident["message"]
    assert (incident["step"], incident["answer"]) == (1, "not_seen")
    assert "between steps" in box.cli("explain", incident["id"]).stdout
