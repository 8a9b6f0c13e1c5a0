import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import summaryd
from support import events
from support.training import cause, incidents


def printed(capfd):
    jax.effects_barrier()
    return re.findall(r"summaryd: '(.*)' at step \d+: (.*)", capfd.readouterr().err)


def two_taps(x):
    summaryd.tap(x.astype(int), "unused", print=True)
    return summaryd.tap(summaryd.tap(x, "a", print=True) * 2, "b", print=True) * 3


def scanned(x):
    return jax.lax.scan(lambda carry, _: (two_taps(carry), None), x, length=2)[0]


ONCE = [("unused", "1"), ("a", "1.0"), ("b", "2.0")]
TWICE = [*ONCE, ("unused", "6"), ("a", "6.0"), ("b", "12.0")]


@pytest.mark.parametrize(
    ("function", "result", "expected"),
    [
        (jax.jit(two_taps), 6, ONCE),
        (jax.grad(two_taps), 6, [*ONCE, ("b/grad", "3.0"), ("a/grad", "6.0")]),
        (jax.jit(jax.grad(two_taps)), 6, [*ONCE, ("b/grad", "3.0"), ("a/grad", "6.0")]),
        (jax.jit(jax.jacfwd(two_taps)), 6, ONCE),
        (jax.jit(scanned), 36, TWICE),
        (
            jax.jit(jax.grad(scanned)),
            36,
            [*TWICE, ("b/grad", "3.0"), ("a/grad", "6.0"), ("b/grad", "18.0"), ("a/grad", "36.0")],
        ),
    ],
)
def test_taps_come_in_order(writer, capfd, function, result, expected):
    assert function(jnp.float32(1)) == result
    assert printed(capfd) == expected


def test_vmap_and_checkpoint_with_a_traced_step(box, writer):
    def root(x, step):
        return jnp.sqrt(summaryd.tap(x, "x", step=step))

    slopes = jax.jit(jax.vmap(jax.grad(jax.checkpoint(root)), (0, None)))
    np.testing.assert_array_equal(slopes(jnp.array([4.0, 1.0]), 6), [0.25, 0.5])
    assert incidents(box, writer) == []
    slopes(jnp.array([4.0, 0.0]), 7)
    assert cause(box, writer) == ("critical", 7, "summary", "x/grad")


def test_a_mask_is_harmless_and_values_can_be_logged(box, writer):
    mask = jnp.array([[0, -jnp.inf], [2, 4]], jnp.bfloat16)
    jax.jit(lambda x: summaryd.tap(x, "mask", step=2, stats=True, histogram=True, image=True))(mask)
    assert incidents(box, writer) == []
    assert events.scalars(writer.log_dir, "mask/mean") == [(2, 2)]
    assert events.steps(writer.log_dir, "mask") == events.steps(writer.log_dir, "mask/image") == [2]


class State(NamedTuple):
    layers: list
    count: int


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function])
def test_check_names_the_leaf_by_its_path(box, writer, wrap):
    check = wrap(lambda tree, step: summaryd.jax.check(tree, "state", step=step))
    for step, value in enumerate([1, -np.inf]):
        layers = [
            {"kernel": jnp.ones(2), "key": jax.random.key(0)},
            {"kernel": jnp.array([1.0, value]), "none": None},
        ]
        assert check(State(layers, 3), step).count == 3
    assert cause(box, writer) == ("critical", 1, "summary", "state/layers/1/kernel")
    assert incidents(box, writer)[0]["first"]["neg_inf"] == 1


def test_check_claims_no_order_among_its_leaves(box, writer):
    jax.jit(lambda x: summaryd.jax.check({"b": x, "a": x}, "grads", step=0))(np.nan)
    (incident,) = incidents(box, writer)
    story = box.cli("explain", incident["id"]).stdout
    assert "in no known order" in story and "went first" not in story
    assert '"grads/a"' in story and '"grads/b"' in story


def test_on_several_devices_the_order_of_tracing_holds(box):
    code = """
        import jax, jax.numpy as jnp
        writer = summaryd.SummaryWriter("run")
        mesh = jax.sharding.Mesh(jax.devices(), "batch")
        spec = jax.sharding.PartitionSpec("batch")
        x = jax.device_put(-jnp.ones(4), jax.sharding.NamedSharding(mesh, spec))
        loss = lambda x: summaryd.tap(summaryd.tap(jnp.sqrt(x), "root") * 2, "double").sum()
        jax.jit(jax.grad(loss))(x)
    """
    box.run(code, env={"XLA_FLAGS": "--xla_force_host_platform_device_count=2"})
    assert [(one["first"]["name"], one["first"]["nan"]) for one in box.alerts()] == [("root", 4)]
