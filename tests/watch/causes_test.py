"""Each kind of fault is put down to its origin, and each kind of look-alike raises nothing."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import summaryd
from support.faults import FAULTS, HEALTHY, INF, NAN
from support.training import (
    BAD,
    STEPS,
    Apply,
    cause,
    data,
    incidents,
    length,
    net,
    sgd,
    squared,
    train,
)


@pytest.mark.parametrize("ops", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_put_down_to_its_origin(box, writer, fault, ops):
    make, phase, name, op = FAULTS[fault]
    train(**make(), ops=ops)
    assert cause(box, writer) == ("critical", BAD, phase, name)
    first = incidents(box, writer)[0]["first"]
    assert first["made"] and first.get("op") == op
    assert ops or incidents(box, writer)[0]["replay"] == "reproduced"


@pytest.mark.parametrize(
    ("fault", "code"), [("slope", ".sqrt()"), ("between modules", "x / x.abs()")]
)
@pytest.mark.parametrize("ops", [False, True])
def test_the_users_line_is_named_in_both_passes(box, writer, fault, code, ops):
    train(**FAULTS[fault][0](), ops=ops)
    path, line = incidents(box, writer)[0]["first"]["source"].split(":")
    assert code in Path(path).read_text().splitlines()[int(line) - 1]


def test_a_bad_slope_in_the_loss_is_the_losss(box, writer):
    model = net()
    nn.init.zeros_(model.head.bias)
    model.head.bias.requires_grad_(False)
    train(model, data(0.0), lambda y: y.square().sqrt().mean())
    assert cause(box, writer) == ("critical", BAD, "backward", "loss")


@pytest.mark.parametrize("how", ["ops", "inputs"])
def test_a_bad_target_is_an_input(box, writer, how):
    model, targets = net(), data(INF)[..., :1]
    with summaryd.watch(model, ops=how == "ops") as watch:
        for x, y in zip(data(), targets, strict=True):
            if how == "inputs":
                watch.inputs({"y": y})
            watch.step(F.mse_loss(model(x), y))
    assert cause(box, writer) == ("critical", BAD, "input", "target" if how == "ops" else "batch.y")


@pytest.mark.parametrize("ops", [False, True])
def test_a_nan_that_is_scrubbed_is_a_warning(box, writer, ops):
    scrub = Apply(lambda x: x.nan_to_num())
    model = nn.Sequential(Apply(torch.log), scrub, net())
    train(model, data(-1.0), ops=ops)
    assert cause(box, writer) == ("warning", BAD, "forward", "0")


class Labelled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, batch):
        x, y = batch
        return (self.inner(x) - y.nan_to_num()) * ~y.isnan()


class Masked(nn.Module):
    """Its mask is a buffer that is filled at the first call."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.zeros(4))
        self.softmax = nn.Softmax(-1)

    def forward(self, x):
        self.mask[3] = -INF
        return self.softmax(x + self.mask)


@pytest.mark.parametrize("ops", [False, True])
@pytest.mark.parametrize("at", [0, BAD])
@pytest.mark.parametrize("faulty", [False, True])
def test_masks_and_missing_labels_raise_nothing_and_take_no_blame(box, writer, ops, at, faulty):
    inner = net(unit=lambda x: x / x.sum(-1, keepdim=True))
    model = Labelled(nn.Sequential(Masked(), Apply(lambda x: x * (x[:, :1] != x[:, 1:2])), inner))
    batches = zip(data(0.0 if faulty else None, at), data(NAN, at)[..., :1], strict=True)
    train(model, list(batches), ops=ops)
    assert [
        (i["step"], i["first"]["phase"], i["first"]["name"]) for i in incidents(box, writer)
    ] == [(at, "forward", "inner.2.unit")] * faulty
    # Where the masks first show in the step that does damage, they open no incident beside it.
    assert ("info" in {alert["severity"] for alert in box.alerts()}) == (not faulty or at > 0)


@pytest.mark.parametrize("ops", [False, True])
@pytest.mark.parametrize("healthy", HEALTHY)
def test_a_look_alike_raises_nothing(box, writer, healthy, ops):
    assert torch.stack(train(HEALTHY[healthy](), data(), ops=ops)).isfinite().all()
    assert incidents(box, writer) == []


def test_clipping_does_not_spread_the_blame(box, writer):
    model = net(length=length)
    train(model, data(0.0), after_backward=lambda: nn.utils.clip_grad_norm_(model.parameters(), 1))
    assert cause(box, writer) == ("critical", BAD, "backward", "length")


@pytest.mark.parametrize("how", ["list", "loss", "step"])
def test_each_micro_batch_is_checked(box, writer, how):
    model = net()
    optimizer = sgd(model)
    watch = summaryd.watch(model, optimizer)
    for step, batch in enumerate(data()):
        losses = []
        for part, x in enumerate(batch.chunk(3)):
            loss = squared(model(x)) + (NAN if (step, part) == (BAD, 0) else 0)
            (watch.loss(loss) if how == "loss" else loss).backward()
            losses.append(loss)
            if how == "step":
                watch.step(loss, step)
        optimizer.step()
        watch.step(losses if how == "list" else None, step)
    assert cause(box, writer) == ("critical", BAD, "input", "a number")


def test_a_job_that_crashes_in_mid_step_has_its_cause(box):
    box.run(
        """
        import torch
        model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.LayerNorm(2, eps=0))
        watch = summaryd.watch(model)
        assert model(torch.ones(2)).isfinite().all()
        """,
        expect=1,
    )
    (alert,) = box.alerts()
    assert (alert["severity"], alert["first"]["name"], alert["exit"]["type"]) == (
        "critical",
        "1",
        "AssertionError",
    )


def test_a_missing_label_is_not_blamed_for_a_slope(box, writer):
    model, targets = net(length=length), data(NAN)[..., :1]
    with summaryd.watch(model) as watch:
        for x, y in zip(data(0.0), targets, strict=True):
            known = ~watch.inputs(y).isnan()
            loss = F.mse_loss(model(x)[known], y[known])
            loss.backward()
            watch.step(loss)
    assert cause(box, writer) == ("critical", BAD, "backward", "length")


def test_an_infinite_weight_that_was_loaded_is_the_cause(box, writer):
    model = net()
    model.head.weight.data[0, 0] = INF
    train(model, data())
    assert cause(box, writer) == ("critical", 0, "input", "head.weight")


def test_a_gradient_that_is_spoiled_through_data_is_the_cause(box, writer):
    model, divisors = net(), iter(range(-BAD, STEPS))
    train(model, data(), after_backward=lambda: model.fc.weight.grad.data.div_(next(divisors)))
    assert cause(box, writer) == ("critical", BAD, "backward", "fc.weight")


@pytest.mark.parametrize("ops", [False, True])
def test_an_observer_that_is_reset_raises_nothing(box, writer, ops):
    model = net(observer=torch.ao.quantization.MinMaxObserver())
    model(data()[0])
    train(model, data(), after_backward=model.observer.reset_min_max_vals, ops=ops)
    assert incidents(box, writer) == []
