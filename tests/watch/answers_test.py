"""What an incident says beside its op and its line, and what it must not say."""

import torch
from torch import nn

import summaryd
from support import events
from support.training import BAD, data, incidents, net, train


def test_a_module_that_counts_is_not_blamed_for_what_only_its_replay_does(box, writer):
    class Annealed(nn.Linear):
        left = BAD + 1

        def forward(self, x):
            self.left -= 1
            return super().forward(x) / (self.left + 1)

    offsets = iter([1] * BAD + [-1])
    train(Annealed(4, 1), data()[: BAD + 1], lambda y: (y * 0 + next(offsets)).log().mean())
    (incident,) = incidents(box, writer)
    assert incident["step"] == BAD and incident["first"].get("op") in (None, "log")


def test_models_in_turn_keep_their_own_curves(box, writer):
    for _ in range(2):
        train(net(), data(), log_every=4)
    assert writer.flush(30)
    for tag in ("watch/loss", "watch/loss#2", "watch/weight_norm", "watch/weight_norm#2"):
        steps = events.steps(writer.log_dir, tag)
        assert steps and steps == sorted(set(steps))


def test_each_update_of_a_step_counts_its_own_micro_batches(box, writer):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with summaryd.watch(model, optimizer) as watch:
        for gain in (1, 1, 0):
            (model(data()[0]) * gain).square().sqrt().mean().backward()
            optimizer.step()
        watch.step()
    (incident,) = incidents(box, writer)
    assert (incident["first"]["op"], incident["first"]["batch"]) == ("sqrt", 0)


def test_a_weight_has_its_own_counts_and_not_those_of_its_optimizers_op(box, writer):
    class Lars(torch.optim.Optimizer):
        def step(self):
            for x in self.param_groups[0]["params"]:
                x.data -= x.grad * (x.data.norm() / x.grad.norm())

    model = nn.Linear(4, 1, bias=False)
    with summaryd.watch(model, optimizer := Lars(model.parameters(), {})) as watch:
        model(torch.zeros(4)).sum().backward()
        optimizer.step()
        watch.step()
    (first,) = (one["first"] for one in incidents(box, writer))
    assert (first["op"], first["name"], first["nan"], first["size"]) == ("div", "weight", 4, 4)


def test_what_grows_from_a_rounding_error_has_not_diverged(box, writer):
    model = nn.Linear(4, 1, bias=False)
    nn.init.constant_(model.weight, 1e-9)
    with summaryd.watch(model, optimizer := torch.optim.SGD(model.parameters(), 1e-3)) as watch:
        for step in range(13):
            loss = -model(torch.ones(4) / (step < 12)).sum()
            loss.backward()
            optimizer.step()
            watch.step(loss)
    (incident,) = incidents(box, writer)
    assert "Training diverged" not in box.cli("explain", incident["id"], "--logdir", ".").stdout
