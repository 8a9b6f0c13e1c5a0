"""Two processes train one model with DistributedDataParallel, over Gloo."""

import os

import _marks
import torch
import torch.distributed as dist
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.gate, self.head = nn.Linear(6, 12), nn.Linear(6, 12), nn.Linear(12, 1)

    def forward(self, x):
        gate = nn.functional.silu(self.gate(x))
        hidden = self.hidden(x) * gate
        return self.head(hidden)


def train(rank):
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for x in torch.randn(8, 16, 6):
        target = x.sin().sum(1, keepdim=True)
        error = model(x) - target
        loss = error.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if rank == 0:
        _marks.result("weights", model.state_dict())


def run_rank(rank):
    torch.manual_seed(rank)
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    train(rank)
    if rank == 0:
        _marks.phase("dropped on rank 0")
    dist.barrier()
    dist.destroy_process_group()


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.multiprocessing.start_processes(run_rank, nprocs=2, start_method="fork")
_marks.phase("dropped")
