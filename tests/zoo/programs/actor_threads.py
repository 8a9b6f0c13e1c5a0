"""Actor threads call a policy that masks actions with -Inf, while the main thread trains it."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import _marks
import torch
from torch import nn

ROUNDS = 40


class MaskActions(nn.Module):
    def forward(self, logits):
        return logits.masked_fill(torch.arange(8) > 5, -float("inf"))


def act(policy, turn, seed):
    generator, actions = torch.Generator().manual_seed(seed), []
    for _ in range(ROUNDS):
        turn.wait()
        with torch.no_grad():
            for _ in range(4):
                chances = policy(torch.randn(1, 4, generator=generator))
                actions.append(torch.multinomial(chances, 1, generator=generator).item())
        turn.wait()
    return actions


def learn(policy, turn):
    """Forward and backward passes overlap with the actors. The update waits for them."""
    optimizer, losses = torch.optim.RMSprop(policy.parameters(), 0.01), []
    for _ in range(ROUNDS):
        turn.wait()
        optimizer.zero_grad()
        loss = -policy(torch.randn(16, 4))[:, 0].mean()
        loss.backward()
        turn.wait()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main():
    policy = nn.Sequential(
        nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 8), MaskActions(), nn.Softmax(-1)
    )
    turn = threading.Barrier(3, timeout=60)
    with ThreadPoolExecutor(2) as pool:
        actors = [pool.submit(act, policy, turn, seed) for seed in (1, 2)]
        _marks.result("losses", learn(policy, turn))
        _marks.result("actions", [actor.result() for actor in actors])
    _marks.result("weights", policy.state_dict())
    _marks.phase("trained")


sys.setswitchinterval(1e-5)
torch.manual_seed(0)
main()
_marks.phase("dropped")
