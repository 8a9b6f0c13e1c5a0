"""Real jobs on torch.distributed, in which a NaN is born on rank 1."""

import importlib.metadata
import json
import sys

import pytest

from support import events
from support.gloo import LEAVING
from support.sandbox import SUMMARYD, Child

JOB = """
import collections, json, os, sys, torch, summaryd
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
rank = dist.get_rank()

class Root(nn.Module):
    def forward(self, x):
        return (x.square() * self.gain + self.shift).sqrt()

def train(wrap, fault, mode):
    torch.manual_seed(0)
    root = Root()
    parts = collections.OrderedDict(fc=nn.Linear(4, 8), root=root, head=nn.Linear(8, 2))
    model = nn.Sequential(parts)
    if wrap == "ddp":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=mode == "skip")
    elif wrap == "fsdp":
        from torch.distributed.fsdp import fully_shard
        mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
        for part in (model.fc, model.head, model):
            fully_shard(part, mesh=mesh)
    else:
        from torch.distributed.fsdp import FullyShardedDataParallel
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    optimizer = torch.optim.Adam(model.parameters())
    reduces, all_reduce = [], dist.all_reduce
    dist.all_reduce = lambda *a, **k: (reduces.append(1), all_reduce(*a, **k))[1]
    outcome = "finished"
    with summaryd.SummaryWriter(f"runs/{wrap}-{fault}-{mode}") as writer:
        watch = mode != "unwatched" and summaryd.watch(model, optimizer, on_nonfinite=mode)
        for step in range(7):
            bad = step == 3 and rank == 1
            faults = {"forward": (0, -1), "backward": (0, 0)}
            root.gain, root.shift = faults.get(bad and fault, (1, 1))
            optimizer.zero_grad()
            loss = model(torch.randn(4, 4)).square().mean()
            loss.backward()
            if not watch:
                writer.add_scalar("norm", nn.utils.clip_grad_norm_(model.parameters(), 1), step)
                writer.add_scalar("loss", loss, step)
            try:
                optimizer.step()
                watch and watch.step(loss * float("nan") if bad and fault == "late" else loss)
            except summaryd.NonFiniteError as error:
                outcome = f"raised at {step}: {error}"
                break
    dist.all_reduce = all_reduce
    finite = all(getattr(p, "_local_tensor", p).isfinite().all() for p in model.parameters())
    with open(f"{wrap}-{fault}-{mode}.{rank}", "w") as file:
        json.dump([outcome, finite, len(reduces)], file)
    dist.barrier()

for case in sys.argv[1:]:
    train(*case.split("-"))
leave_group()
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def outcomes(box, case, ranks=2):
    return [json.loads((box.path / f"{case}.{rank}").read_text()) for rank in range(ranks)]


@pytest.mark.parametrize("wrap", ["ddp", "fsdp", "fsdp1"])
def test_one_host_with_no_server(box, network, wrap):
    if wrap == "fsdp" and importlib.metadata.version("torch").startswith("2.5."):
        pytest.skip("fully_shard needs CUDA in PyTorch 2.5")
    faults = [
        f"{fault}-{mode}"
        for fault in ("forward", "backward")
        for mode in ("alert", "skip", "raise")
    ]
    cases = [f"{wrap}-{case}" for case in (*faults, "none-skip", "late-raise")]
    cases += ["ddp-forward-unwatched"] * (wrap == "ddp")
    (box.path / "job.py").write_text(LEAVING + JOB)
    job = network.node.start(
        *TORCHRUN, "--standalone", "--nproc-per-node=2", "job.py", *cases
    ).finish()
    assert "warning" not in job.stderr.replace("warnings.warn", "")

    for case in cases:
        _, fault, mode = case.split("-")
        found = [
            (
                a["step"],
                a["first"]["rank"],
                a["first"]["phase"],
                a["first"]["name"].rpartition(".")[2],
            )
            for a in box.alerts(f"runs/{case}")
        ]
        # Only a replay can tell that the NaN in the loss was written as a number.
        late = ("input", "a number") if wrap == "ddp" else ("loss", "loss")
        place = late if fault == "late" else (fault, "root")
        place = ("summary", "loss") if mode == "unwatched" else place
        assert found == ([] if fault == "none" else [(3, 1, *place)]), case
        if fault in ("forward", "backward") and mode != "unwatched":
            (alert,) = box.alerts(f"runs/{case}")
            assert alert["replay"] == ("reproduced" if wrap == "ddp" else "unavailable"), case
            assert wrap != "ddp" or alert["first"]["op"] == "sqrt", case
        for outcome, finite, reduces in outcomes(box, case):
            step = 3 + (fault == "late")
            assert outcome.startswith(f"raised at {step}" if mode == "raise" else "finished"), case
            assert finite == (mode in ("skip", "raise")), case
            assert reduces == {"skip": 7, "raise": step + 1}.get(mode, 0), case
    assert "on rank 1" in outcomes(box, f"{wrap}-forward-raise")[0][0]
    assert events.steps(box.path / f"runs/{wrap}-none-skip/rank_1", "watch/weight_norm") == [0]


UNEVEN = """
import torch, summaryd
import torch.distributed as dist

def main(rank):
    dist.init_process_group("gloo", "file://" + __file__ + ".store", rank=rank, world_size=2)
    alone = dist.new_group([0])
    inner = torch.nn.Linear(2, 1)
    model = torch.nn.parallel.DistributedDataParallel(inner)
    optimizer = torch.optim.SGD(model.parameters())
    with summaryd.SummaryWriter("runs/unranked"):
        summaryd.watch(torch.nn.Linear(1, 1)).close()
    with summaryd.SummaryWriter("runs/a", rank=rank):
        if rank == 0:
            summaryd.watch(inner, optimizer, on_nonfinite="skip", group=alone).close()
        try:
            with summaryd.watch(inner, optimizer, on_nonfinite="raise") as watch:
                model(torch.ones(2)).sum().backward()
                optimizer.step()
                watch.step(float("nan") if rank else 1.0)
        except summaryd.NonFiniteError:
            print("raised on", rank)
        with summaryd.watch(inner, optimizer, on_nonfinite="skip") as watch, model.join():
            for _ in range(3 + 2 * rank):
                model(torch.ones(2)).sum().backward()
                optimizer.step()
                watch.step()
    leave_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
"""


def test_spawned_ranks_with_groups_a_last_bad_step_and_uneven_data(box, network):
    (box.path / "job.py").write_text(LEAVING + UNEVEN)
    job = network.node.start(sys.executable, box.path / "job.py").finish()
    assert job.stdout == "raised on 1\n"
    assert "rank 1 takes itself for rank 0" in job.stderr and "under join()" in job.stderr
    assert "not every rank" not in job.stderr
    assert [alert["first"]["rank"] for alert in box.alerts("runs/a")] == [1]


def test_two_hosts_over_tls_with_a_wrong_clock(box, network):
    env = box.token("--address", "desk") | {"GLOO_SOCKET_IFNAME": "wire"}
    flags = ("--listen", "0.0.0.0:7006")
    network.desk.start(SUMMARYD, "serve", "--logdir", "logs", *flags).read_line()
    (box.path / "job.py").write_text(LEAVING + JOB)
    cases = ("ddp-backward-alert", "ddp-forward-raise")
    launch = (*TORCHRUN, "--nnodes=2", "--nproc-per-node=1", "--master-addr=desk")
    ahead = ("--no-python", "faketime", "--exclude-monotonic", "-f", "+2h", sys.executable)
    jobs = [
        network.desk.start(*launch, "--node-rank=0", "job.py", *cases, env=env),
        network.node.start(*launch, "--node-rank=1", *ahead, "job.py", *cases, env=env),
    ]
    for job in jobs:
        job.finish()
    assert len(network.posts()) == 2
    for alert in (*box.alerts("logs"), *network.posts()):
        assert (alert["step"], alert["first"]["rank"], alert["host"]) == (3, 1, "node")
        assert 'rank 1 of host "node"' in alert["message"]
    assert [alert["ranks"] for alert in box.alerts("logs")] == [[0, 1], [0, 1]]


def test_a_watch_on_one_rank_alone_does_not_hang(box, network):
    (box.path / "job.py").write_text(f"""{LEAVING}
import datetime, torch, summaryd, summaryd._backends.torch.ranks
summaryd._backends.torch.ranks._MEETING = datetime.timedelta(seconds=1)
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters())
if torch.distributed.get_rank() == 0:
    watch = summaryd.watch(model, optimizer, on_nonfinite="raise")
for _ in range(3):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
leave_group()
""")
    job = Child(
        box, [*network.node.enter, *TORCHRUN, "--standalone", "--nproc-per-node=2", "job.py"]
    )
    assert job.finish().stderr.count("not every rank has this watch") == 1


@pytest.mark.parametrize(("given", "warnings"), [("None", 1), ("rank", 0)])
def test_a_spawned_rank_is_told_to_name_itself(box, network, given, warnings):
    (box.path / "job.py").write_text(f"""{LEAVING}
import os, torch, summaryd

def work(rank):
    store = "file://" + os.path.abspath("store")
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    with summaryd.SummaryWriter("runs/a", rank={given}):
        summaryd.watch(torch.nn.Linear(2, 2))
    leave_group()

if __name__ == "__main__":
    os.environ["SLURM_PROCID"] = "0"  # That of the one task, which both ranks inherit.
    torch.multiprocessing.spawn(work, nprocs=2)
""")
    job = Child(box, [*network.node.enter, sys.executable, "job.py"])
    assert job.finish().stderr.count("rank 1 takes itself for rank 0") == warnings
