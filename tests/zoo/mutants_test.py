"""A few planted faults under a real watch, and that the score tells each kind of wrong answer."""

import itertools
import types

import pytest

from zoo import catalog
from zoo.mutants import campaign, choosing, scoring

IN_PROGRAM = choosing.Mutant("programs/gan.py", 12, "forward", update=3, rank=0)
IN_LIBRARY = choosing.Mutant("timm/loss.py", 7, "forward", update=3, rank=0)
LIBRARY_LINE = "/env/site-packages/timm/loss.py:7 in forward"
SUBCLASS_LINE = "/env/site-packages/fastai/torch_core.py:385 in __torch_function__"


def incident(step=3, severity="critical", explained="", **first):
    first = {"op": "div", "source": "/zoo/programs/gan.py:12", "rank": 0, **first}
    return {
        "step": step,
        "severity": severity,
        "reason": "nonfinite",
        "opened_at": "",
        "explained": explained,
        "first": first,
    }


@pytest.mark.parametrize(
    ("mutant", "incidents", "verdict"),
    [
        (IN_PROGRAM, [incident()], "right"),
        (IN_PROGRAM, [incident(2, "warning"), incident()], "right"),
        (IN_PROGRAM, [incident(severity="info")], "no alert"),
        (IN_PROGRAM, [incident(op=None)], "no answer"),
        (IN_PROGRAM, [incident(source=None)], "no answer"),
        (IN_PROGRAM, [incident(op="log")], "wrong op"),
        (IN_PROGRAM, [incident(4)], "wrong step"),
        (IN_PROGRAM, [incident(rank=1)], "wrong rank"),
        (IN_PROGRAM, [incident(source="/zoo/programs/gan.py:120")], "wrong line"),
        (IN_PROGRAM, [incident(), incident(4, source="/zoo/programs/gan.py:9")], "wrong line"),
        (IN_PROGRAM, [incident(explained="The data\n  is bad: find it")], "false bad data"),
        (IN_LIBRARY, [incident()], "no answer"),
        (IN_LIBRARY, [incident(stack=["gan.py:12", LIBRARY_LINE])], "right"),
        (IN_LIBRARY, [incident(stack=[LIBRARY_LINE, SUBCLASS_LINE])], "right"),
        (IN_LIBRARY, [incident(stack=[LIBRARY_LINE, "timm/mlp.py:7"])], "wrong line"),
    ],
)
def test_the_verdict_on_a_watch(mutant, incidents, verdict):
    assert scoring.of_watch(mutant, 3, incidents) == verdict


@pytest.mark.parametrize(
    ("misses", "least", "passes"),
    [
        (["no answer"] * 3, 100, True),
        (["no answer"] * 4, 100, False),
        ([], 101, False),
        *(([verdict], 100, False) for verdict in scoring.FALSE_ANSWERS),
    ],
)
def test_the_goal_for_100_mutants(misses, least, passes, capsys):
    run = types.SimpleNamespace(incidents=[])
    outcomes = [
        campaign.Outcome("gan:5", False, IN_PROGRAM, 3, run, verdict, "right")
        for verdict in misses + ["right"] * (100 - len(misses))
    ]
    assert campaign.report(outcomes, 7, least) == passes
    assert capsys.readouterr().out.count("./dev zoo --seed 7 --mutant gan:5") == len(misses)


def test_the_watch_names_the_first_mutants_of_a_few_programs(tmp_path):
    names = ["two_ranks", "ppo", "custom_functions", "bare_tensors"]
    bench = campaign.Bench(seed=0, cache=tmp_path)
    try:
        outcomes = [
            outcome
            for name in names
            for outcome in itertools.islice(bench.outcomes(catalog.PROGRAMS[name]), 2)
        ]
    finally:
        bench.close()
    assert len(outcomes) == 2 * len(names)
    assert [str(one) for one in outcomes if one.watch != scoring.RIGHT] == []
    # Each run is forked from one process, and must still have only its own incident.
    for one in outcomes:
        assert sum(x["severity"] == "critical" for x in one.run.incidents) == 1, one
