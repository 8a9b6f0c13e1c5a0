"""A compiled loop with accumulation that resumes from a checkpoint, and has a bug.

docs/walkthrough.md follows its alert to the fix. Run it twice: the second run resumes.
"""

import os

import torch
from torch import Tensor, nn

import summaryd


class Pool(nn.Module):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return (x * mask).sum(1) / mask.sum(1)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.pool, self.head = nn.Embedding(50, 16), Pool(), nn.Linear(16, 2)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = (tokens != 0).unsqueeze(-1).float()
        logits: Tensor = self.head(self.pool(self.embed(tokens), mask))
        return logits


def micro_batch(step: int, part: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(4 * step + part)
    tokens = torch.randint(1, 50, (8, 6), generator=generator)
    if (step, part) == (27, 2):
        tokens[5] = 0  # An empty document, which is all padding.
    return tokens, tokens[:, 0] % 2


def main() -> None:
    model, start = Model(), 0
    optimizer = torch.optim.AdamW(model.parameters())
    if os.path.exists("checkpoint.pt"):
        weights, state, start = torch.load("checkpoint.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    compiled = torch.compile(model)

    writer = summaryd.SummaryWriter("runs/pool", purge_step=start)
    watch = summaryd.watch(compiled, optimizer, writer=writer)
    for step in range(start, start + 20):
        total = torch.zeros(())
        for part in range(4):
            tokens, labels = micro_batch(step, part)
            loss = nn.functional.cross_entropy(compiled(tokens), labels) / 4
            loss.backward()  # type: ignore[no-untyped-call]
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        writer.add_scalar("loss", total, step)
        watch.step(total)
    if total.isfinite():
        torch.save((model.state_dict(), optimizer.state_dict(), step + 1), "checkpoint.pt")


if __name__ == "__main__":
    main()
