"""A bad step is run again: what that finds in each kind of loop, and that it leaves no trace."""

import collections
import math
import random

import numpy as np
import pytest
import torch
from torch import nn

import summaryd
from support.training import BAD, STEPS, data, incidents, length, net, sgd, squared, train


def unit(x):
    return x / x.sum(-1, keepdim=True)


def found(box, writer):
    (incident,) = incidents(box, writer)
    first = incident["first"]
    return incident["step"], first["name"], first.get("op"), incident["replay"]


CALLS = collections.Counter()  # A global, which a replay's copies share with the job.


class Stateful(nn.Module):
    """Changes all that a forward pass can, and counts its calls under `key`."""

    def __init__(self, key):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
        self.generator, self.count, self.key = torch.Generator().manual_seed(0), 0, key
        CALLS[key] = 0

    def forward(self, x):
        CALLS[self.key] += 1
        self.count += 1
        self.total += torch.rand(4, generator=self.generator) + random.random() + np.random.rand()
        return x * torch.rand_like(x)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_replay_runs_once_and_leaves_no_trace(box, writer, autocast):
    results = []
    for watched in (False, True):
        random.seed(0), np.random.seed(0)
        state = Stateful(watched)
        model = net(length=length, drop=nn.Dropout(), state=state, norm=nn.BatchNorm1d(4))
        with torch.autocast("cpu", enabled=autocast):
            losses = train(model, data(0.0)[: BAD + 1], watched=watched)
        gradients = [weight.grad for weight in model.parameters()]
        draws = (
            torch.rand(1, generator=state.generator),
            torch.rand(1),
            random.random(),
            np.random.rand(),
        )
        results.append((losses, model.state_dict(), gradients, draws, state.count))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    assert CALLS[True] == CALLS[False] + 1
    assert found(box, writer) == (BAD, "length", "sqrt", "reproduced")


@pytest.mark.parametrize(("replay", "extra"), [(True, 1), (False, 0)])
def test_lasting_damage_is_replayed_once_or_never(box, writer, replay, extra):
    train(net(state=Stateful("lasting"), unit=unit), data(0.0), replay=replay)
    assert CALLS["lasting"] == STEPS + extra
    assert found(box, writer)[1:3] == ("unit", "div" if replay else None)


def test_dropout_draws_the_same_mask_again(box, writer):
    model = net(drop=nn.Dropout(0.4), unit=unit)
    losses = train(model, data().repeat(5, 1, 1))
    first_bad = [loss.isnan().item() for loss in losses].index(True)
    assert found(box, writer) == (first_bad, "unit", "div", "reproduced")


def test_the_micro_batch_and_the_facts_of_a_loss_outside_the_model(box, writer):
    model = net()
    optimizer = sgd(model)
    watch = summaryd.watch(model, optimizer)
    for batch in data(-1.0):
        for x in batch.chunk(3):
            loss = (model(x).sigmoid() * x).log().mean()
            loss.backward()
            watch.loss(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        watch.step()
    assert found(box, writer) == (BAD, "loss", "log", "reproduced")
    first = incidents(box, writer)[0]["first"]
    assert first["batch"] == 1 and first["facts"].startswith("log of 4 values below 0")


def test_layers_that_are_seldom_checked_lose_no_cause(box, writer):
    train(net(unit=unit), data(0.0), layers_every=20)
    assert found(box, writer) == (BAD, "unit", "div", "reproduced")


def test_a_value_that_does_not_come_back_is_told_as_that(box, writer):
    factors = iter([1] * BAD + [math.nan] + [1] * STEPS)
    train(net(flaky=lambda x: x * next(factors)), data())
    assert found(box, writer) == (BAD, "flaky", None, "not_reproduced")


def test_a_gradient_that_does_not_come_back_is_not_put_down_to_a_hook_alone(box, writer):
    factors = iter([1] * BAD + [math.nan] + [1] * STEPS)

    class Flaky(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: gradient * next(factors))

    train(net(flaky=Flaky.apply), data())
    assert found(box, writer)[2:] == (None, "not_reproduced")
    told = box.cli("explain", "--logdir", writer.log_dir).stdout
    assert "or something that it reads has changed" in told


def test_an_error_in_a_replay_never_reaches_the_job(box, writer):
    once_each = iter(range(BAD + 1))
    train(net(count=lambda x: x + 0 * next(once_each), unit=unit), data(0.0)[: BAD + 1])
    assert found(box, writer) == (BAD, "unit", None, "unavailable")
    assert "StopIteration" in box.cli("explain", incidents(box, writer)[0]["id"]).stdout


def test_a_closure_whose_loss_is_never_returned(box, writer):
    model = net(unit=torch.exp)
    model.fc, model.head = nn.Identity(), nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.head.weight, 3)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=10)

    def closure():
        optimizer.zero_grad()
        y = model(torch.zeros(1))
        loss = (2 * y - y.log()).sum()
        loss.backward()
        return loss

    with summaryd.watch(model, optimizer) as watch:
        watch.step(optimizer.step(closure))
    assert found(box, writer) == (0, "loss", "log", "reproduced")
    assert len(box.alerts()) == 1


def test_the_generator_of_a_gan(box, writer):
    model = nn.ModuleDict({"maker": net(length=length), "judge": nn.Linear(1, 1)})
    makers, judges = (sgd(part) for part in model.values())
    with summaryd.watch(model, [makers, judges]) as watch:
        for x in data(0.0):
            fake = model.maker(x)
            for optimizer, given in ((judges, fake.detach()), (makers, fake)):
                optimizer.zero_grad()
                loss = squared(model.judge(given))
                loss.backward()
                optimizer.step()
            watch.step(loss)
    assert found(box, writer) == (BAD, "maker.length", "sqrt", "reproduced")


def test_a_batch_with_no_labels_is_not_told_to_add_eps(box, writer):
    counts = iter([6] * BAD + [0] * STEPS)
    train(net(), data(), lambda y: y[: (count := next(counts))].square().sum() / count)
    assert found(box, writer) == (BAD, "loss", "div", "reproduced")
    story = box.cli("explain", incidents(box, writer)[0]["id"]).stdout
    assert "no labels" in story and "Add eps" not in story


@pytest.mark.parametrize(
    ("loss", "error"),
    [
        ("torch.nn.BCELoss()(y.sigmoid(), torch.ones(1))", "RuntimeError"),
        ("torch.distributions.Normal(y, 1).log_prob(torch.ones(1)).sum()", "ValueError"),
    ],
)
def test_a_crash_on_the_nan_names_its_cause_and_the_users_frame(box, loss, error):
    box.run(
        f"""
        import torch
        model = torch.nn.Linear(1, 1)
        watch = summaryd.watch(model, torch.optim.SGD(model.parameters()))
        y = (model(torch.ones(1)) - 9).sqrt()
        {loss}
        """,
        expect=1,
    )
    (alert,) = box.alerts()
    assert (alert["severity"], alert["first"]["op"], alert["exit"]["type"]) == (
        "critical",
        "sqrt",
        error,
    )
    assert "torch" not in alert["exit"]["source"].replace(str(box.path), "")


def test_a_scaler_is_found_and_the_average_over_its_skips_is_no_alert(box, writer):
    model, scaler = net(), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    optimizer = sgd(model)
    watch, norms = summaryd.watch(model, optimizer), []
    for step, x in enumerate(data()):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = squared(model(x))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1))
        scaler.step(optimizer)
        scaler.update()
        if step == STEPS - 1:
            writer.add_scalar("grad_norm", sum(norms) / STEPS, step)
        watch.step(loss)
    assert not norms[0].isfinite() and norms[-1].isfinite()
    assert incidents(box, writer) == []


def test_a_second_watch_replaces_the_first(box, writer):
    model = net(unit=unit)
    optimizer = sgd(model)
    summaryd.watch(model, optimizer, on_nonfinite="raise")
    train(model, data(0.0), optimizer=optimizer, on_nonfinite="skip")
    assert found(box, writer) == (BAD, "unit", "div", "reproduced")


@pytest.mark.parametrize(("stride", "expected"), [(1, 5000 + BAD), (32, BAD)])
def test_the_writers_numbers_are_taken_if_they_advance_with_the_steps(
    box, writer, stride, expected
):
    steps = iter(range(5000, 6000, stride))
    train(net(), data(math.nan), after_backward=lambda: writer.add_scalar("lr", 1, next(steps)))
    assert found(box, writer)[0] == expected


@pytest.mark.parametrize(("bad_steps", "stops"), [(1, False), (5, True)])
def test_the_recipe_that_lets_a_single_bad_batch_pass(box, bad_steps, stops):
    box.configure(rules=[{"tensors": "*loss", "in_a_row": 5, "stop": True}])
    box.run(
        f"""
        import torch
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        writer = summaryd.SummaryWriter("run")
        watch = summaryd.watch(model, optimizer, on_nonfinite="skip")
        for step in range(10):
            loss = model(torch.tensor([nan if 2 <= step < 2 + {bad_steps} else 1.0])).sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            watch.step(loss)
            writer.flush(30)
        """,
        expect=int(stops),
    )
    assert [a["step"] for a in box.alerts(".", "--severity", "warning")] == [2] * stops


def test_a_compiled_loss_does_not_hide_the_op_in_the_model(box, writer):
    torch._dynamo.reset()
    train(net(unit=unit), data(0.0), loss_of=torch.compile(squared, backend="aot_eager"))
    assert found(box, writer) == (BAD, "unit", "div", "reproduced")
