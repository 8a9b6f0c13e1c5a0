"""Batches that PyTorch takes as they are, and that a walk through nested values may trip on."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import _marks
import torch
from torch import nn

calls = collections.Counter()  # Only this program may build its batches.


class Sized(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor

    def __len__(self):
        return self.x.shape[0]


@dataclasses.dataclass(frozen=True)
class Scaled:
    x: torch.Tensor
    factor: dataclasses.InitVar[float]

    def __post_init__(self, factor):
        calls["Scaled"] += 1
        self.x.mul_(factor)


class Slotted:
    __slots__ = ("unset", "x")

    def __init__(self, x):
        calls["Slotted"] += 1
        self.x = x


class Fields(dict):
    __getattr__ = dict.__getitem__  # A missing attribute is a KeyError.

    def __init__(self, x, source):
        calls["Fields"] += 1
        super().__init__(x=x, source=source)


class Columns(Mapping):
    def __init__(self, x):
        calls["Columns"] += 1
        self.x = x

    def __getitem__(self, name):
        return self.x[:, name]

    def __iter__(self):
        return iter(range(self.x.shape[1]))

    def __len__(self):
        return self.x.shape[1]


def cycle(x):
    tree = {"x": x, "children": []}
    tree["children"] += [{"x": row, "parent": tree} for row in x]
    return tree


def chain(x):
    node = {"x": x}
    for _ in range(1500):
        node = {"x": x, "next": node}
    return node


def shared_branches(x):
    node = [x]
    for _ in range(16):
        node = [node, node]
    return {"x": x, "tree": node}


BATCHES = {
    "named tuple": lambda x: Sized(x, x),
    "dataclass": lambda x: Scaled(x, 0.5),
    "slots": Slotted,
    "dict with attributes": lambda x: Fields(x, "memory"),
    "mapping": Columns,
    "generator": lambda x: {"x": x, "rows": (row for row in x)},
    "cycle": cycle,
    "chain": chain,
    "shared branches": shared_branches,
    "token lists": lambda x: {"x": x, "ids": [[1] * 512 for _ in range(256)]},
    "vocabulary": lambda x: {"x": x, "words": {f"w{i}": i for i in range(20000)}},
}


class Model(nn.Linear):
    def forward(self, batch):
        if not isinstance(batch, dict):
            return super().forward(batch.x)
        return super().forward(batch["x"] + sum(batch.get("rows", ())))


def train(model, optimizer, make_batch):
    for _ in range(3):
        optimizer.zero_grad()
        model(make_batch(torch.randn(8, 4))).square().mean().backward()
        optimizer.step()


def main():
    model = Model(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for name, make_batch in BATCHES.items():
        train(model, optimizer, make_batch)
        _marks.result(name, model.state_dict())
    _marks.result("constructor calls", calls)
    _marks.phase("trained")


torch.manual_seed(0)
main()
_marks.phase("dropped")
