"""Policy gradients: long rollouts with and without gradients, a target network and many updates."""

import copy

import _marks
import torch
from torch import nn
from torch.distributions import Categorical


def roll_out(policy, length):
    """Moves eight points along a line. The reward is for staying near 0."""
    position, steps = torch.randn(8, 1), []
    for _ in range(length):
        choice = Categorical(logits=policy(position))
        action = choice.sample()
        after = position + (action[:, None] - 1) * 0.1
        steps.append((position, action, choice.log_prob(action), -after.abs()[:, 0]))
        position = after
    return [torch.cat(column) for column in zip(*steps, strict=True)]


def reinforce(policy, optimizer):
    _, _, log_chances, rewards = roll_out(policy, 50)
    optimizer.zero_grad()
    (-log_chances * (rewards - rewards.mean())).mean().backward()
    optimizer.step()


def clipped_updates(policy, target, optimizer):
    with torch.no_grad():
        positions, actions, old, rewards = roll_out(target, 80)
    for rows in torch.randperm(len(actions)).chunk(10):
        ratio = (
            Categorical(logits=policy(positions[rows])).log_prob(actions[rows]) - old[rows]
        ).exp()
        advantage = rewards[rows] - rewards.mean()
        optimizer.zero_grad()
        (-torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)).mean().backward()
        optimizer.step()
    with torch.no_grad():
        for slow, fast in zip(target.parameters(), policy.parameters(), strict=True):
            slow.lerp_(fast, 0.5)


def main():
    policy = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 3))
    optimizer = torch.optim.Adam(policy.parameters(), 0.01)
    for _ in range(3):
        reinforce(policy, optimizer)
    _marks.phase("reinforced")
    target = copy.deepcopy(policy)
    for _ in range(3):
        clipped_updates(policy, target, optimizer)
    _marks.result("weights", [policy.state_dict(), target.state_dict()])
    _marks.phase("clipped")
    with torch.no_grad():
        _marks.result("rewards", roll_out(policy, 100)[-1])
    _marks.phase("played")


torch.manual_seed(0)
main()
_marks.phase("dropped")
