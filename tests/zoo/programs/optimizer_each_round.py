"""Federated averaging: each client trains a copy of the model with a new optimizer."""

import copy

import _marks
import torch
from torch import nn


def train(model, shift):
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.5)
    for x in torch.randn(3, 8, 4) + shift:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x[:, :1]).backward()
        optimizer.step()
    return model.state_dict()


def average_clients(server):
    states = [train(copy.deepcopy(server), client / 10) for client in range(5)]
    server.load_state_dict({name: sum(one[name] for one in states) / 5 for name in states[0]})


def main():
    server = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
    for _ in range(10):
        average_clients(server)
    _marks.result("averaged", server.state_dict())
    _marks.phase("averaged")
    for _ in range(20):
        train(server, 0)
    _marks.result("tuned", server.state_dict())
    _marks.phase("tuned with restarts")


torch.manual_seed(0)
main()
_marks.phase("dropped")
