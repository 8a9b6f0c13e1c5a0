"""Logdirs for the Numerics tab: one like a user's, and one at the sizes that it has to bear."""

SWEEP = """
import collections, torch
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(self.up(x).relu())

class Variance(nn.Module):
    def forward(self, x):
        return x + 0.01 * (x / 1e3).exp()

def train(run, steps, blow_up=None, **options):
    torch.manual_seed(0)
    blocks = nn.Sequential(*(Block() for _ in range(4)))
    parts = dict(embed=nn.Linear(8, 16), blocks=blocks, variance=Variance(), head=nn.Linear(16, 1))
    model = nn.Sequential(collections.OrderedDict(parts))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with summaryd.SummaryWriter(f"runs/{run}") as writer:
        watch = summaryd.watch(model, optimizer, **options)
        for step in range(steps):
            if blow_up and step > blow_up:
                optimizer.param_groups[0]["lr"] = 0
                for layer in (blocks[1].up, blocks[1].down):
                    layer.weight.data *= 1.22
            x = torch.randn(32, 8)
            optimizer.zero_grad()
            loss = nn.functional.smooth_l1_loss(model(x), x.sum(-1, keepdim=True))
            loss.backward()
            optimizer.step()
            watch.step(loss)
            writer.add_scalar("loss", loss, step)

train("baseline", 200)
train("wide", 120)
train("no-norm", 440, blow_up=380, ops=True, evidence_mb=0)
"""

LARGE = """
import torch
with summaryd.SummaryWriter("runs/deep") as writer:
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(500)))
    watch = summaryd.watch(model, log_every=0)
    for step in range(150):
        if step == 140:
            model[400].bias.data += inf
        watch.step(model(torch.ones(2)).sum())
for run in range(99):
    with summaryd.SummaryWriter(f"runs/sweep/{run}") as writer:
        for number in range(10 + 10 * (run == 0) - (run == 1)):
            for step in (0, 500, 501):
                writer.add_scalar(f"loss{number}", nan if step == 501 else 1, 1000 * number + step)
"""
