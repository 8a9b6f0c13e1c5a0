"""Which folder a writer gets."""

import shutil

import pytest

from support import events
from support.webhook import assert_told_with_its_end


def log_once(box, arguments, step=0, **options):
    return box.run(f"summaryd.SummaryWriter({arguments}).add_scalar('loss', 1, {step})", **options)


def runs(logdir):
    folders = {path.parent for path in logdir.rglob("*tfevents*")}
    return {str(folder.relative_to(logdir)): events.steps(folder) for folder in folders}


@pytest.mark.parametrize(
    ("arguments", "env", "expected"),
    [
        ("'runs/exp1/'", {}, "runs/exp1"),
        ("'/elsewhere/deep/runs/exp1'", {}, "runs/exp1"),
        ("'a', run='llm/big'", {"SUMMARYD_RUN": "ignored"}, "llm/big"),
        ("'a'", {"SUMMARYD_RUN": "named"}, "named"),
        ("'a', rank=2", {"RANK": "5"}, "a/rank_2"),
        ("'a'", {"RANK": "0"}, "a"),
        ("'a'", {"SLURM_PROCID": "3", "SLURM_NTASKS": "4", "MASTER_ADDR": "localhost"}, "a/rank_3"),
        ("'a'", {"SLURM_PROCID": "3", "SLURM_NTASKS": "4", "PMI_RANK": "3", "PMI_SIZE": "4"}, "a"),
        ("'a'", {"SLURM_PROCID": "0", "SLURM_NTASKS": "1", "SLURM_ARRAY_TASK_ID": "7"}, "a"),
        ("'a'", {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, "a/rank_1"),
    ],
)
def test_the_name_and_the_rank_give_the_folder(box, arguments, env, expected):
    box.serve()
    log_once(box, arguments, env=env)
    assert runs(box.logdir) == {expected: [0]}


def test_a_resume_starts_a_later_file_in_the_same_folder(box, folder):
    for step in range(3):
        log_once(box, "'run'", step)
    assert (runs(folder), len(events.event_files(folder))) == ({".": [0, 1, 2]}, 3)
    starts = [event.step for event in events.events(folder) if event.HasField("session_log")]
    assert starts == [0]


def test_a_taken_name_gets_a_stable_suffix_unless_it_is_explicit(box):
    daemon = box.serve()
    assert log_once(box, "'/first/runs/exp'", 0).stderr == ""
    (warning,) = log_once(box, "'/second/runs/exp'", 1).stderr.splitlines()
    daemon.kill()
    box.serve()
    log_once(box, "'/second/runs/exp'", 2)
    assert log_once(box, "'/second/runs/exp', run='runs/exp'", 3).stderr == ""

    found = runs(box.logdir)
    assert found.pop("runs/exp") == [0, 3]
    ((suffixed, steps),) = found.items()
    assert steps == [1, 2] and suffixed.startswith("runs/exp_") and suffixed in warning


def test_two_live_jobs_with_one_explicit_name_share_a_file(box):
    box.serve()
    jobs = [box.trainer(f"'{log_dir}', run='run'") for log_dir in "ab"]
    for step in range(6):
        assert jobs[step % 2].do(f"w.add_scalar('loss', 1, {step}) or w.flush(30)")
    jobs[0].do("w.add_scalar('loss', 1, 6)")
    jobs[0].finish()
    assert (runs(box.logdir), len(events.event_files(box.logdir / "run"))) == (
        {"run": list(range(7))},
        1,
    )


def test_a_folder_that_another_daemon_holds_gives_a_sub_run_for_good(box):
    holder = box.trainer()
    assert holder.do("w.add_scalar('loss', 1, 0) or w.flush(30)")
    second = box.trainer()
    assert second.do("w.add_scalar('loss', nan, 10) or w.flush(30)")
    holder.finish()
    box.kill_helpers()
    second.do("w.add_scalar('loss', 1, 11)")
    second.finish()

    found = runs(box.path / "run")
    assert found.pop(".") == [0]
    ((name, steps),) = found.items()
    assert name.startswith("job_") and steps == [10, 11]
    assert "another daemon is writing" in second.stderr and len(box.alerts()) == 1


def test_a_late_backlog_goes_to_a_sub_run_and_nothing_is_doubled(box):
    daemon = box.serve()
    first = box.trainer()
    assert first.do("[w.add_scalar('loss', 1, step) for step in range(3)] and w.flush(30)")
    daemon.kill()
    first.do("[w.add_scalar('loss', 1, step) for step in range(3, 6)] and None")
    first.kill()
    box.kill_helpers()
    shutil.move(box.spool, box.path / "other-host")

    box.serve()
    log_once(box, "'run'", 100)
    box.env["SUMMARYD_SPOOL"] = str(box.path / "other-host")
    box.cli("sync")
    found = runs(box.logdir / "run")
    assert found.pop(".") == [0, 1, 2, 100]
    ((name, steps),) = found.items()
    assert name.startswith("late_") and steps == [3, 4, 5]


def test_one_name_for_a_train_and_a_val_writer_gets_a_warning(box):
    box.serve()
    code = "writers = [summaryd.SummaryWriter(name) for name in ('train', 'val')]"
    assert box.run(code).stderr == ""
    assert 'both have the name "job"' in box.run(code, env={"SUMMARYD_RUN": "job"}).stderr


def test_with_an_address_log_dir_is_made_when_the_script_asks_for_it(box):
    box.serve()
    trainer = box.trainer()
    assert not (box.path / "run").exists()
    trainer.do("open(w.log_dir + '/config.json', 'w').close()")
    assert (box.path / "run/config.json").exists()


def test_sub_runs_have_folders_of_their_own_and_share_the_runs_incident(box, folder, webhook):
    trainer = box.trainer()
    trainer.do("""
        for step in range(3):
            val, test = (nan, inf) if step else (1.0, 1)
            w.add_scalars("loss", {"train": 1.0, "val": val, "test": test}, step)
        w.add_hparams({"lr": 0.1}, {"acc": 0.5}, run_name="trial")
    """)
    assert trainer.do("w.flush(30)")
    assert events.steps(folder / "loss_train") == events.steps(folder / "loss_val") == [0, 1, 2]
    assert events.scalars(folder / "trial", "acc") == [(0, 0.5)]
    trainer.kill()
    box.wait_until_delivered()
    (alert,) = box.alerts()
    assert (alert["run"], alert["first"]["subrun"], alert["followed_count"]) == (
        "run",
        "loss_val",
        1,
    )
    assert_told_with_its_end(webhook, alert)


def test_embeddings_stay_on_the_trainers_host_and_say_so_once(box):
    box.serve()
    trainer = box.run("""
        w = summaryd.SummaryWriter("run")
        for step in range(2):
            w.add_embedding([[1, 2]], global_step=step)
    """)
    assert trainer.stderr.count("do not reach the daemon") == 1
    assert (box.path / "run/00001/default/tensors.tsv").read_text() == "1.0\t2.0\n"


def test_a_script_that_logs_now_and_then_beside_a_trainer_makes_one_curve(box):
    trainer = box.trainer()
    assert trainer.do("w.add_scalar('loss', 1, 0) or w.flush(60)")
    for step in range(4):
        if step == 3:
            trainer.finish()
        box.run(f"summaryd.SummaryWriter('run').add_scalar('val', 1, {step})")
    box.run("summaryd.SummaryWriter('run').add_scalar('loss', 1, 1)")
    (beside,) = box.path.glob("run/job_*")
    assert events.steps(beside, "val") == [0, 1, 2, 3]
    assert events.steps(box.path / "run") == [0, 1]


def test_a_live_run_goes_on_in_its_renamed_folder(box, folder):
    trainer = box.trainer()
    trainer.log(range(10))
    assert trainer.do("w.flush(60)")
    renamed = folder.rename(folder.with_name("renamed"))
    trainer.log(range(10, 20))
    trainer.do("w.add_scalars('acc', {'top1': nan}, 19)")
    assert trainer.do("w.flush(60)")
    box.kill_helpers()
    trainer.log(range(20, 30))
    assert trainer.do("w.flush(60)")
    assert not folder.exists()

    box.run("summaryd.SummaryWriter('run').add_scalar('loss', 1, 0)")
    assert "deleted" not in trainer.finish().stderr
    assert (events.steps(renamed), events.steps(folder)) == (list(range(30)), [0])
    assert events.steps(renamed / "acc_top1", "acc") == [19]
    assert [alert["step"] for alert in box.alerts(renamed)] == [19]


@pytest.mark.parametrize(
    ("log_dir", "expected"),
    [
        ("'~/tb'", "home/tb"),
        ("Path('~/tb')", "home/tb"),
        ("Path('a b').absolute().as_uri()", "a b"),
        ("Path('file://' + os.getcwd() + '/tb')", "tb"),
        ("'file://tb'", "tb"),
        ("'~nobody-has-this-name'", "~nobody-has-this-name"),
    ],
)
def test_a_log_dir_may_start_with_a_tilde_or_be_a_file_url(box, log_dir, expected):
    code = f"from pathlib import Path\nw = summaryd.SummaryWriter({log_dir})\n"
    code += "w.add_scalar('loss', 1, 0)\nprint(os.path.abspath(w.log_dir))"
    trainer = box.run(code, env={"HOME": str(box.path / "home")})
    assert trainer.stdout.strip() == str(box.path / expected)
    assert events.steps(box.path / expected) == [0]


def test_a_path_of_a_url_is_refused_as_its_string_is(box):
    trainer = box.run("import pathlib\nsummaryd.SummaryWriter(pathlib.Path('s3://b/x'))", expect=1)
    assert 'log_dir "s3://b/x" is not a path on this machine' in trainer.stderr
