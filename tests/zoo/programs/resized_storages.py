"""Weights, gradients, state and the batch are freed in place and brought back, as in offloading."""

import _marks
import torch
from torch import nn


def offload(tensors):
    copies = [tensor.detach().clone() for tensor in tensors]
    for tensor in tensors:
        tensor.untyped_storage().resize_(0)
    return copies


def restore(tensors, copies):
    for tensor, copy in zip(tensors, copies, strict=True):
        tensor.untyped_storage().resize_(copy.nbytes)
        tensor.data.copy_(copy)


def step(model, optimizer, batch, rows):
    batch.resize_(rows, 4).normal_()
    optimizer.zero_grad(set_to_none=False)
    model(batch).square().mean().backward()
    optimizer.step()


def main():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    optimizer, batch = torch.optim.Adam(model.parameters(), 0.01), torch.empty(0)
    for rows in range(4, 12):
        step(model, optimizer, batch, rows)
        tensors = [*model.parameters(), *model.buffers(), batch]
        tensors += [weight.grad for weight in model.parameters()]
        tensors += [state["exp_avg"] for state in optimizer.state.values()]
        copies = offload(tensors)
        if rows == 8:
            _marks.phase("offloaded")
        restore(tensors, copies)
    _marks.result("weights", model.state_dict())
    _marks.phase("restored")


torch.manual_seed(0)
main()
_marks.phase("dropped")
