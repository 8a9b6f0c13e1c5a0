"""Tiny training jobs, for the watch."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

import summaryd

BAD = 4  # The step at which a fault strikes.
STEPS = 8


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def net(**middle):
    """Four features in and one out, with those modules or functions between two layers."""
    torch.manual_seed(0)
    layers = {k: v if isinstance(v, nn.Module) else Apply(v) for k, v in middle.items()}
    return nn.Sequential(
        OrderedDict(fc=nn.Linear(4, 4, bias=False), **layers, head=nn.Linear(4, 1))
    )


def data(row=None, at=BAD):
    """Inputs for each step. One row of step `at` is `row`."""
    x = torch.rand(STEPS, 6, 4, generator=torch.Generator().manual_seed(1)) + 0.5
    if row is not None:
        x[at, 2] = row
    return x


def length(x):
    """Finite on a row of zeros, where its gradient is not."""
    return x * (x * x).sum(-1, keepdim=True).sqrt()


def squared(output):
    return F.mse_loss(output.float(), torch.ones_like(output, dtype=torch.float32))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def one_step(model, optimizer, x):
    optimizer.zero_grad()
    (loss := squared(model(x))).backward()
    optimizer.step()
    return loss.detach()


def train(
    model,
    x,
    loss_of=squared,
    optimizer=None,
    after_backward=None,
    watched=True,
    after_step=None,
    **options,
):
    """Returns the losses."""
    optimizer = optimizer or sgd(model)
    watch = watched and summaryd.watch(model, optimizer, **options)
    scaler = options.get("scaler") or torch.amp.GradScaler("cpu", enabled=False)
    losses = []
    for batch in x:
        optimizer.zero_grad()
        loss = loss_of(model(batch))
        scaler.scale(loss).backward()
        if after_backward:
            after_backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach())
        if after_step or watch:
            (after_step or watch.step)(loss)
    if watch:
        watch.close()
    return losses


def incidents(box, writer):
    """Those that notify."""
    assert writer.flush(30)
    return box.alerts(".", "--severity", "warning")


def cause(box, writer):
    """The severity, step, phase and name of the one incident."""
    (incident,) = incidents(box, writer)
    return (
        incident["severity"],
        incident["step"],
        incident["first"]["phase"],
        incident["first"]["name"],
    )
