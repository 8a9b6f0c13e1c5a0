"""A GAN with spectral norm and a gradient penalty. The critic steps three times as often."""

import _marks
import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm


def penalty(critic, real, fake):
    between = torch.lerp(real, fake, torch.rand(len(real), 1)).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def train(generator, critic):
    for_generator = torch.optim.Adam(generator.parameters(), 1e-3, betas=(0.5, 0.9))
    for_critic = torch.optim.Adam(critic.parameters(), 1e-3, betas=(0.5, 0.9))
    for _ in range(15):
        for _ in range(3):
            real, fake = torch.randn(32, 2) * 0.3 + 2, generator(torch.randn(32, 4)).detach()
            for_critic.zero_grad()
            loss = critic(fake).mean() - critic(real).mean() + penalty(critic, real, fake)
            loss.backward()
            for_critic.step()
        critic.requires_grad_(False)
        for_generator.zero_grad()
        (-critic(generator(torch.randn(32, 4))).mean()).backward()
        for_generator.step()
        critic.requires_grad_(True)


def main():
    generator = nn.Sequential(
        nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Linear(16, 2)
    )
    critic = nn.Sequential(spectral_norm(nn.Linear(2, 16)), nn.LeakyReLU(0.2), nn.Linear(16, 1))
    train(generator, critic)
    _marks.result("critic", critic.state_dict())
    _marks.phase("trained")
    del critic
    with torch.inference_mode():
        _marks.result("samples", generator.eval()(torch.randn(64, 4)))
    _marks.phase("sampled without the critic")


torch.manual_seed(0)
main()
_marks.phase("dropped")
