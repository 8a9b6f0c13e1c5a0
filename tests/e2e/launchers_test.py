"""Under each launcher, one NaN is one incident. The tasks of a sweep stay apart."""

import json

import pytest

from support.sandbox import SUMMARYD, UNSHARE

# Lightning listens on every interface, so it gets a network of its own.
ALONE = (*UNSHARE, "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-")
MEETING = {"MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
CLUSTER = {"chief": ["node0:1"], "worker": ["node1:1"]}
SLURM = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2"}


def tf_config(rank):
    task = {"type": list(CLUSTER)[rank], "index": 0}
    return {"TF_CONFIG": json.dumps({"cluster": CLUSTER, "task": task})}


# The variables of each of two ranks, and the number that the second one gets.
LAUNCHERS = {
    "elastic": (lambda n: {**MEETING, "RANK": n, "TORCHELASTIC_RESTART_COUNT": n}, 1),
    "lightning": (lambda n: {**MEETING, "NODE_RANK": 0, "LOCAL_RANK": n, "WORLD_SIZE": 2}, 1),
    "lightning on two nodes": (lambda n: {**MEETING, "NODE_RANK": n}, 100),
    "horovod": (
        lambda n: {"HOROVOD_RANK": n, "HOROVOD_SIZE": 2, "HOROVOD_GLOO_RENDEZVOUS_PORT": 9},
        1,
    ),
    "tensorflow": (tf_config, 1),
    "kubernetes": (lambda n: {**MEETING, "JOB_COMPLETION_INDEX": n}, 1),
}
SWEEPS = {
    "slurm": lambda n: {**SLURM, "SLURM_PROCID": n},
    "kubernetes": lambda n: {"JOB_COMPLETION_INDEX": n},
    "one for each device": lambda n: {"LOCAL_RANK": n},
    "a broken TF_CONFIG": lambda n: {"TF_CONFIG": '{"cluster": 3, "task": {"index": "x"}'},
}


def diverge(box, variables, setup=""):
    """Each task has a spool and a parent of its own, as on separate hosts."""
    box.serve()
    tasks = []
    for n in range(2):
        env = {name: str(value) for name, value in variables(n).items()}
        code = f"""
            {setup}
            w = summaryd.SummaryWriter("run")
            w.add_scalar("loss", 1, 0)
            w.add_scalar("loss", nan, 1)
            print(w.flush(60), flush=True)
            sys.stdin.readline()
        """
        env["SUMMARYD_SPOOL"] = str(box.path / f"spool{n}")
        tasks.append(box.start(code, env, launcher=("sh", "-c", '"$@"; exit', "-")))
    assert [task.read_line().strip() for task in tasks] == ["True", "True"]
    for task in tasks:
        task.process.stdin.write("\n")
        task.process.stdin.flush()
    for task in tasks:
        task.finish()
    return [sorted(alert["ranks"]) for alert in box.alerts(box.logdir)]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ranks_are_joined(box, launcher):
    variables, second = LAUNCHERS[launcher]
    assert diverge(box, variables) == [[0, second]]


@pytest.mark.parametrize("sweep", SWEEPS)
def test_a_sweep_is_not_taken_for_ranks(box, sweep):
    assert diverge(box, SWEEPS[sweep]) == [[0], [0]]


@pytest.mark.parametrize("variables", [SLURM, {}])
def test_jax_gives_the_rank_once_it_has_met_its_peers(box, variables):
    meet = f"import jax; jax.distributed.initialize('{box.host}:7100', 2, int(os.environ['N']))"
    assert diverge(box, lambda n: {**variables, "N": n}, meet) == [[0, 1]]


@pytest.mark.parametrize(
    ("variables", "job"),
    [
        ({"SLURM_JOB_ID": "7"}, "7"),
        ({"SLURM_JOB_ID": "127", "SLURM_ARRAY_JOB_ID": "123", "SLURM_ARRAY_TASK_ID": "4"}, "123_4"),
        ({"PBS_JOBID": "7[2].head"}, "7[2].head"),
        ({"LSB_JOBID": "7", "LSB_JOBINDEX": "0"}, "7"),
        ({"LSB_JOBID": "7", "LSB_JOBINDEX": "2"}, "7[2]"),
        ({"JOB_ID": "7", "SGE_TASK_ID": "undefined"}, "7"),
        ({"JOB_ID": "7", "SGE_TASK_ID": "2"}, "7.2"),
        ({"JOB_ID": "7"}, None),
    ],
)
def test_an_incident_has_the_schedulers_job_id(box, variables, job):
    box.run("summaryd.SummaryWriter('run').add_scalar('loss', nan, 1)", env=variables)
    box.run("sys.exit(1)", expect=1, env=variables, launcher=(SUMMARYD, "run", "--"))
    assert [alert["job"] for alert in box.alerts()] == [job, job]


def test_a_plain_writer_from_before_lightnings_launch_joins_the_ranks_that_it_starts(box):
    box.run(
        """
        import lightning, torch
        writer = summaryd.SummaryWriter("run")

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def training_step(self, batch):
                writer.add_scalar("loss", nan if self.global_step else 1, self.global_step)
                assert writer.flush(60)
                return self.layer(batch).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_steps=3, barebones=True
        )
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(6, 1)))
    """,
        env={"GLOO_SOCKET_IFNAME": "lo"},
        launcher=ALONE,
    )
    assert [sorted(alert["ranks"]) for alert in box.alerts()] == [[0, 1]]
