"""`summaryd run --watch` on JAX."""

import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import summaryd
from summaryd._backends.jax.script import Script
from summaryd._watch.options import Options
from summaryd._writer import port
from support import events
from support.sandbox import SUMMARYD, Child
from support.training import incidents

SCRIPTS = Path(__file__).with_name("unmodified_scripts.py")
GUILTY = 1 + next(i for i, x in enumerate(SCRIPTS.read_text().splitlines()) if "# guilty" in x)
FAULTY = """
    donated jitted_at_each_step method_that_also_evaluates resumed_and_only_state update_outside
    made_by_an_earlier_function grad_of_jit two_steps scan_outside_jit vmap_of_jit with_nnx
    made_from_a_reused_buffer static_number_of_updates static_config
    built_at_each_step body_built_at_each_step second_phase second_trial with_equinox
    own_update_is_last own_update_of_a_state own_update_beside_metrics own_update_with_nnx
    own_update_that_rescales watched_by_hand
""".split()  # noqa: SIM905


def run(box, *arguments, flags=()):
    command = [SUMMARYD, "run", "--watch", *flags, "--", sys.executable, SCRIPTS, *arguments]
    return Child(box, command).finish()


def test_it_finds_the_step_and_changes_nothing(box):
    names = ["attributes", *FAULTY]
    alone = Child(box, [sys.executable, SCRIPTS, *names[:-1]])  # The last has a watch of its own.
    watched = run(box, *names)
    assert watched.stdout.splitlines()[:-2] == alone.finish().stdout.splitlines()
    assert watched.stderr.count("summaryd: watching the JAX function") == len(FAULTY) - 1
    found = [
        (x["run"], x["step"], x["first"]["phase"], x["first"]["op"], x["first"]["source"])
        for x in box.alerts()
    ]
    steps = {"resumed_and_only_state": 103}
    phases = {name: "forward" for name in FAULTY if name.startswith("made_")}
    phases |= {name: "update" for name in FAULTY if name.startswith("own_update")}
    assert sorted(found) == [
        (name, steps.get(name, 3), phases.get(name, "loss"), "div", f"{SCRIPTS}:{GUILTY}")
        for name in sorted(FAULTY)
    ]


def test_skip_guards_a_step_or_says_that_it_cannot(box):
    done = run(box, "donated", "update_outside", flags=["--on-nonfinite", "skip"])
    assert re.findall(r"is finite: (\w+)", done.stdout) == ["True", "False"]
    unchecked = [x for x in box.alerts() if x["reason"] == "unchecked"]
    assert [(x["run"], x["step"]) for x in unchecked] == [("update_outside", 0)]
    assert "bad updates are no longer stopped" in unchecked[0]["message"]


def test_an_update_of_its_own_raises_and_is_no_second_step(box, writer):
    options = Options(on_nonfinite="raise", log_every=1)
    script = Script(options, lambda _: writer, lambda: None, port.guard_for())
    step = jax.jit(jax.value_and_grad(lambda w, scale: (scale * w).sum()))
    update = jax.jit(lambda w, slope: w - slope / slope.max())

    def call(jitted, *args):
        return script.runner_for(jitted, args, {})(jitted, args, {})

    w = jnp.full(2, 4.0)
    for _ in range(2):
        w = call(update, w, call(step, w, 1.0)[1])
    _, slope = call(step, w, 0.0)
    with pytest.raises(summaryd.NonFiniteError, match='"w" is not finite at step 2, from div'):
        call(update, w, slope)
    assert [(x["step"], x["first"]["phase"]) for x in incidents(box, writer)] == [(2, "update")]
    assert events.scalars(writer.log_dir, "watch/loss") == [(0, 8), (1, 6), (2, 0)]
