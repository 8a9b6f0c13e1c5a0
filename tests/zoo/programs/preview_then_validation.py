"""One call outside no_grad, then a validation that makes a gigabyte of logits, 5 MB at a time."""

import _marks
import torch
from torch import nn

CLASSES = 20000


def loss_of(model):
    return nn.functional.cross_entropy(model(torch.randn(64, 4)), torch.randint(CLASSES, (64,)))


def main():
    model = nn.Linear(4, CLASSES)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    _marks.phase("trained")
    model.eval()
    _marks.result("preview", model(torch.ones(1, 4)).argmax().item())
    with torch.no_grad():
        _marks.result("loss", sum(loss_of(model).item() for _ in range(200)))
    _marks.phase("validated")


torch.manual_seed(0)
main()
_marks.phase("dropped")
