"""Under "skip", a bad update is stopped, whatever the optimizer and whatever the job replaces."""

import copy
import functools
import math

import pytest
import torch
from torch import nn

import summaryd
from summaryd._backends.torch import adoption, calls
from summaryd._process import guard
from support.training import (
    BAD,
    STEPS,
    cause,
    data,
    net,
    one_step,
    sgd,
    squared,
)


class Counting(torch.optim.Optimizer):
    """Like many optimizers of other libraries, it needs each gradient and counts its own steps."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.01, "steps": 0})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            group["steps"] += 1
            for weight in group["params"]:
                weight.mul_(0.99).sub_(weight.grad * group["lr"] / group["steps"])
        return loss


class Decaying(torch.optim.Adam):
    def step(self, closure=None):
        self.param_groups[0]["lr"] *= 0.9
        return super().step(closure)


class LookingAround(Counting):
    """As SAM does, it moves the weights before it runs its closure."""

    @torch.no_grad()
    def step(self, closure):
        for weight in self.param_groups[0]["params"]:
            weight += 0.01
        return Counting.step.__wrapped__(self, closure)


OPTIMIZERS = {
    "moving": lambda weights: (Counting([torch.zeros(1)]), LookingAround(weights))[1],
    "Adam": torch.optim.Adam,
    "momentum": lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9),
    "own": Counting,
    "subclass": lambda weights: (torch.optim.Adam([torch.zeros(1)]), Decaying(weights))[1],
    "L-BFGS": lambda weights: torch.optim.LBFGS(weights, 0.1, max_iter=3),
}


@pytest.mark.parametrize(
    ("kind", "uses_closure"),
    [
        (kind, x)
        for kind in OPTIMIZERS
        for x in (False, True)
        if x or kind not in ("L-BFGS", "moving")
    ],
)
def test_a_skipped_batch_leaves_weights_and_state_as_they_were(writer, kind, uses_closure):
    results = []
    for batches in (data(math.nan), torch.cat([data()[:BAD], data()[BAD + 1 :]])):
        model = net()
        optimizer = OPTIMIZERS[kind](model.parameters())
        torch.optim.lr_scheduler.ConstantLR(optimizer, 1)  # It keeps its own reference to step().
        with summaryd.watch(model, optimizer, on_nonfinite="skip") as watch:
            for x in batches:

                def closure(x=x, model=model):
                    model.zero_grad()
                    (loss := squared(model(x))).backward()
                    return loss

                optimizer.step(closure) if uses_closure else (closure(), optimizer.step())
                watch.step()
        state = optimizer.state_dict()
        groups = [
            {k: v for k, v in g.items() if k in ("lr", "steps")} for g in state["param_groups"]
        ]
        results.append((model.state_dict(), state["state"], groups))
        assert watch.skipped == (len(batches) == STEPS)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_skip_never_puts_back_statistics_from_before_a_load(writer):
    model = net(norm=nn.BatchNorm1d(4))
    optimizer, loaded = sgd(model), copy.deepcopy(model.state_dict())
    with summaryd.watch(model, optimizer, on_nonfinite="skip") as watch:
        for step, x in enumerate(data(math.nan)[: BAD + 1]):
            if step == BAD:
                model.load_state_dict(loaded)
            watch.step(one_step(model, optimizer, x))
    assert model.norm.running_mean.equal(loaded["norm.running_mean"])


@pytest.mark.parametrize("change", ["optimizer", "parameter", "layer"])
def test_what_the_job_replaces_stays_guarded(box, writer, change):
    model = net()
    watch = summaryd.watch(model, sgd(model), on_nonfinite="skip")
    for x in data(math.nan):
        if change == "parameter":
            model.fc.weight = nn.Parameter(model.fc.weight.detach().clone())
        elif change == "layer":
            model.fc, model.head = copy.deepcopy(model.fc), copy.deepcopy(model.head)
        watch.step(one_step(model, sgd(model), x))
    assert all(x.isfinite().all() for x in model.parameters()) and watch.skipped == 1
    assert cause(box, writer) == ("critical", BAD, "input", "input")


def test_a_skip_leaves_the_gradients_in_place_as_zeros(writer):
    model = net()
    flat = torch.zeros(sum(x.numel() for x in model.parameters()))
    parts = flat.split([x.numel() for x in model.parameters()])
    for weight, part in zip(model.parameters(), parts, strict=True):
        weight.grad = part.view_as(weight)
    watch = summaryd.watch(model, optimizer := sgd(model), on_nonfinite="skip")
    for step, x in enumerate(data(math.nan)):
        flat.zero_(), squared(model(x)).backward(), optimizer.step(), watch.step()
        assert torch.equal(flat, torch.cat([x.grad.flatten() for x in model.parameters()]))
        assert flat.any() == (step != BAD)


class Lookahead(torch.optim.Optimizer):
    """As it is usually written, with no call of its base's `__init__`."""

    def __init__(self, base):
        self.base, self.param_groups, self.state = base, base.param_groups, {}

    def zero_grad(self):
        self.base.zero_grad()

    def step(self):
        self.base.step()


@pytest.mark.parametrize("kind", ["wrapped", "made again"])
def test_an_optimizer_without_hooks_is_guarded(writer, kind):
    model = net()
    optimizer = Lookahead(sgd(model)) if kind == "wrapped" else sgd(model)
    watch = summaryd.watch(model, optimizer, on_nonfinite="skip")
    for x in data(math.nan):
        if kind == "made again":
            optimizer.__init__(model.parameters(), lr=0.01)
        watch.step(one_step(model, optimizer, x))
    assert watch.skipped == 1 and all(x.isfinite().all() for x in model.parameters())


class Shifting(torch.optim.Optimizer):
    """From the bad step on, it runs its closure at other weights, as SAM does."""

    def __init__(self, weights):
        super().__init__(weights, {})
        self.steps = 0

    def step(self, closure):
        weights, scale = self.param_groups[0]["params"], 2 if self.steps >= BAD else 1
        self.steps += 1
        for x in weights:
            x.data.mul_(scale)
        closure()
        for x in weights:
            x.data.div_(scale).sub_(0 if x.grad is None else 0.01 * x.grad)


def test_weights_that_were_moved_for_a_closure_are_moved_back(writer):
    model = net()
    watch = summaryd.watch(model, optimizer := Shifting(model.parameters()), on_nonfinite="skip")
    for x in data(math.nan)[: BAD + 1]:
        before = copy.deepcopy(model.state_dict())
        optimizer.zero_grad(), optimizer.step(lambda x=x: squared(model(x)).backward())
        watch.step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


class FromLoss(torch.optim.Optimizer):
    def step(self, loss):
        weights = self.param_groups[0]["params"]
        for x, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            x.data -= 0.01 * gradient
        return loss, 0.01


def test_an_optimizer_that_takes_the_loss_and_returns_a_pair_is_stopped(writer):
    model = net()
    watch = summaryd.watch(
        model, optimizer := FromLoss(model.parameters(), {}), on_nonfinite="skip"
    )
    for x in data(math.nan):
        _, rate = optimizer.step(squared(model(x)))
        watch.step()
    assert (watch.skipped, rate) == (1, 0.01) and model.fc.weight.isfinite().all()


def test_an_error_in_a_later_hook_does_not_drop_the_next_update(writer):
    model = net()
    watch = summaryd.watch(
        model, optimizer := FromLoss(model.parameters(), {}), on_nonfinite="skip"
    )
    with optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        optimizer.step(squared(model(data(math.nan)[BAD])))
    watch.step()
    before = model.fc.weight.clone()
    optimizer.step(squared(model(data()[0])))
    assert not torch.equal(before, model.fc.weight)


@pytest.mark.parametrize("kind", ["steps second", "has a closure", "gains a group"])
def test_an_optimizer_of_a_new_head_is_guarded(writer, kind):
    model, stray = net(), torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.01)
    watch = summaryd.watch(model, body := sgd(model.fc), on_nonfinite="skip")
    watch.step(one_step(model, body, data()[0])), stray.step()
    model.head = nn.Linear(4, 1)
    stray.add_param_group({"params": list(model.head.parameters())})
    head = stray if kind == "gains a group" else sgd(model.head)
    run = functools.partial(one_step, model, body, data(math.nan)[BAD])
    head.step(run) if kind == "has a closure" else (run(), head.step())
    assert model.head.weight.isfinite().all()


def test_a_failure_that_all_watches_shared_does_not_disarm_a_later_one(box, writer, monkeypatch):
    monkeypatch.setattr(adoption.adopter.guard, "off", {guard.EVERYTHING})
    monkeypatch.setattr(calls._router.guard, "off", {guard.EVERYTHING})
    model = net()
    watch = summaryd.watch(model, sgd(model), on_nonfinite="skip")
    watch.step(one_step(model, sgd(model), data(math.nan)[BAD]))
    assert watch.skipped == 1 and cause(box, writer) == ("critical", 0, "input", "input")
