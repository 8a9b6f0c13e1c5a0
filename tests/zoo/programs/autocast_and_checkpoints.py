"""Micro-batches under autocast and a scaler, with checkpointed blocks and a custom Function."""

import _marks
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return (x * 16).round() / 16

    @staticmethod
    def backward(context, gradient):
        return gradient


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 16)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU(), nn.Dropout(0.1))
            for _ in range(2)
        )
        self.head = nn.Linear(16, 20, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block, is_reentrant in zip(self.blocks, (True, False), strict=True):
            x = x + checkpoint(block, x, use_reentrant=is_reentrant)
        return self.head(RoundThrough.apply(x))


def train(model, average):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
    scaler = torch.amp.GradScaler("cpu", growth_interval=4)
    for _ in range(12):
        for tokens in torch.randint(20, (3, 8)):
            with torch.autocast("cpu", torch.bfloat16):
                loss = nn.functional.cross_entropy(model(tokens), tokens.roll(1)) / 3
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        schedule.step()
        average.update_parameters(model)
    _marks.result("scale", scaler.get_scale())


def main():
    model = Model()
    average = torch.optim.swa_utils.AveragedModel(model)
    train(model, average)
    _marks.phase("trained")
    torch.save(model, "model.pt")
    _marks.result("weights", torch.load("model.pt", weights_only=False).state_dict())
    _marks.result("average", average.state_dict())
    _marks.result("generator", torch.get_rng_state())


torch.manual_seed(0)
main()
_marks.phase("dropped")
