"""A compiled model is trained, and then evaluated. Its count of compilations is a result."""

import _marks
import torch
from torch import nn


def train(model):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01), []
    for x in torch.randn(10, 16, 8):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), x[:, :3].argmax(1))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main():
    model = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Dropout(0.1), nn.Linear(16, 3))
    compiled = torch.compile(model, backend="aot_eager")
    _marks.result("losses", train(compiled))
    _marks.phase("trained")
    compiled.eval()
    with torch.no_grad():
        _marks.result("logits", compiled(torch.randn(16, 8)))
    _marks.result("weights", model.state_dict())
    _marks.result("graphs", torch._dynamo.utils.counters["stats"]["unique_graphs"])


torch.manual_seed(0)
main()
_marks.phase("dropped")
