"""`summaryd run --watch` on JAX."""

import re
import sys
from pathlib import Path

from support.sandbox import SUMMARYD, Child

SCRIPTS = Path(__file__).with_name("unmodified_scripts.py")
GUILTY = 1 + next(i for i, x in enumerate(SCRIPTS.read_text().splitlines()) if "# guilty" in x)
FAULTY = """
    donated jitted_at_each_step method_that_also_evaluates resumed_and_only_state update_outside
    made_by_an_earlier_function grad_of_jit two_steps scan_outside_jit vmap_of_jit with_nnx
    made_from_a_reused_buffer static_number_of_updates static_config
    built_at_each_step body_built_at_each_step second_phase second_trial with_equinox
    watched_by_hand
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
