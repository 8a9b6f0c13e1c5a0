"""A long validation over DataLoader workers, whose every tensor takes one of few descriptors."""

import resource
import threading

import _marks
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Model(nn.Linear):
    def forward(self, x, mask, offsets, labels):
        return (super().forward(x * mask + offsets) - labels).square().mean()


def batches(data, size):
    yield from DataLoader(data, size, num_workers=1, timeout=30)
    for thread in threading.enumerate():  # The loader's queues close their pipes in a thread.
        if thread.name == "QueueFeederThread":
            thread.join()


def train(model, optimizer, data):
    for batch in batches(data, 40):
        optimizer.zero_grad()
        model(*batch).backward()
        optimizer.step()


@torch.no_grad()
def validate(model, data):
    return sum(model(*batch).item() for batch in batches(data, 2))


def main():
    data = TensorDataset(*torch.randn(4, 200, 4))
    model = Model(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    train(model, optimizer, data)
    _marks.phase("trained")
    _marks.result("loss in training mode", validate(model, data))
    _marks.phase("validated in training mode")
    _marks.result("loss", validate(model.eval(), data))
    _marks.phase("validated")


resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
torch.manual_seed(0)
main()
_marks.phase("dropped")
