"""What the Numerics tab is told of each run."""

import json
import shutil

import pytest

from support import events
from support.sandbox import SUMMARYD, Child

DIVERGE = "summaryd.SummaryWriter({}).add_scalar('loss', nan, 3)"


def overview(box, logdir):
    view = Child(box, [SUMMARYD, "view", logdir])
    print(json.dumps({"what": "overview"}), file=view.process.stdin)
    runs = json.loads(view.finish().stdout)["runs"]
    return {run["name"]: (run["checked"], [one["id"] for one in run["incidents"]]) for run in runs}


def test_a_copy_without_the_hidden_files_keeps_its_incidents(box):
    box.run(
        DIVERGE.format("'runs/bad'") + "\nsummaryd.SummaryWriter('runs/good').add_scalar('a', 1, 0)"
    )
    shutil.copytree(box.path / "runs", box.path / "copy", ignore=shutil.ignore_patterns(".*"))
    (alert,) = box.alerts("runs")
    assert overview(box, "copy") == {"bad": (True, [alert["id"]]), "good": (True, [])}


def test_a_ranks_folder_alone_keeps_its_incident(box):
    box.run(DIVERGE.format("'run', rank=1"))
    assert overview(box, "run/rank_1") == {".": (True, [box.alerts()[0]["id"]])}


@pytest.mark.parametrize("name", ["job_12345678", "late_fusion_v2"])
def test_a_runs_name_does_not_make_it_a_stand_in(box, name):
    box.run(DIVERGE.format(f"'runs/{name}'"))
    assert overview(box, "runs") == {name: (True, [box.alerts()[0]["id"]])}


def test_a_stand_in_belongs_to_its_run_under_any_name(box):
    assert box.trainer("'runs/a'").do("w.flush(60)")
    box.run(DIVERGE.format("'runs/a'"))
    next(box.path.glob("runs/a/job_*")).rename(box.path / "runs/a/evaluation")
    assert overview(box, "runs") == {"a": (True, [box.alerts()[0]["id"]])}


def test_a_run_that_also_has_another_writers_values_is_not_checked(box):
    events.append(box.path / "run/events.out.tfevents.1", events.scalar_frames([float("nan")]))
    box.run("summaryd.SummaryWriter('run').add_scalar('loss', 1, 1)")
    assert overview(box, "run") == {".": (False, [])}
