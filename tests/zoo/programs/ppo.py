"""PPO: rollouts and advantages are made with no gradient, and used for several updates."""

import _marks
import torch
from torch import nn


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.mean, self.value = nn.Linear(2, 16), nn.Linear(16, 2), nn.Linear(16, 1)
        self.log_spread = nn.Parameter(torch.zeros(2))

    def forward(self, position):
        hidden = self.body(position).tanh()
        spread = self.log_spread.exp()
        policy = torch.distributions.Normal(self.mean(hidden), spread, validate_args=False)
        return policy, self.value(hidden)[..., 0]


@torch.no_grad()
def roll_out(agent):
    position, rows = torch.randn(4, 2), []
    for _ in range(6):
        policy, value = agent(position)
        action = policy.sample()
        after = position + 0.1 * action
        reward = -after.norm(dim=1)
        rows.append((position, action, policy.log_prob(action).sum(-1), value, reward))
        position = after
    positions, actions, old, values, rewards = map(torch.stack, zip(*rows, strict=True))
    advantages, running, following = torch.zeros_like(rewards), 0, agent(position)[1]
    for time in reversed(range(len(rewards))):
        surprise = rewards[time] + 0.99 * following - values[time]
        running = surprise + 0.94 * running
        advantages[time] = running
        following = values[time]
    returns = advantages + values
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    return [x.flatten(0, 1) for x in (positions, actions, old, advantages, returns)]


def loss_of(agent, positions, actions, old, advantages, returns):
    policy, values = agent(positions)
    ratio = (policy.log_prob(actions).sum(-1) - old).exp()
    gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
    return 0.5 * (values - returns).square().mean() - gain - 0.01 * policy.entropy().mean()


def main():
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), 0.003)
    for _ in range(4):
        columns = roll_out(agent)
        for rows in torch.randperm(24).chunk(3):
            optimizer.zero_grad()
            loss_of(agent, *(column[rows] for column in columns)).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
    _marks.result("weights", agent.state_dict())
    _marks.phase("trained")


torch.manual_seed(0)
main()
_marks.phase("dropped")
