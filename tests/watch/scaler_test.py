"""Under a GradScaler, an overflow is no damage until it never ends."""

import math

import pytest
import torch
from torch import nn

import summaryd
from support.training import cause, data, incidents, length, net, squared, train

NAN = math.nan


def scaled(model, steps, writer, micro_batches=1, log_first=True, **options):
    optimizer = torch.optim.Adam(model.parameters(), **options)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30, growth_factor=64, growth_interval=2)
    watch = summaryd.watch(model, optimizer, scaler=scaler)
    skips = 0
    for step in range(steps):
        optimizer.zero_grad()
        for _ in range(micro_batches):
            with torch.autocast("cpu", torch.float16):
                loss = squared(model(data(0.0, 0)[0]))
            scaler.scale(loss).backward()
            if micro_batches > 1:
                watch.step(loss, step)
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1)
        skips += not norm.isfinite()
        if log_first:
            writer.add_scalar("grad_norm", norm, step)
            assert step != 1 or writer.flush(30)
        scaler.step(optimizer)
        scaler.update()
        watch.step(loss, step)
        if not log_first:
            writer.add_scalar("grad_norm", norm, step + 1)
    return skips


@pytest.mark.parametrize(
    "options", [{}, {"log_first": False}, {"micro_batches": 4}, {"fused": True}]
)
def test_a_scalers_skips_and_what_is_logged_on_them_are_only_recorded(box, writer, options):
    assert scaled(net(), 70, writer, **options) > 30
    assert incidents(box, writer) == []
    assert box.alerts(".", "--tensor", "grad_norm")


@pytest.mark.parametrize(("steps", "expected"), [(29, []), (30, [("scaler", "critical", 0)])])
def test_a_scaler_that_always_skips_is_critical(box, writer, steps, expected):
    assert scaled(net(length=length), steps, writer) == steps
    assert [(i["reason"], i["severity"], i["step"]) for i in incidents(box, writer)] == expected


def test_under_a_scaler_a_nan_of_a_step_that_counted_still_alerts(box, writer):
    model = net()
    train(
        model,
        data(),
        after_backward=lambda: writer.add_scalar("metric", NAN, 3),
        scaler=torch.amp.GradScaler("cpu"),
    )
    assert cause(box, writer) == ("critical", 3, "summary", "metric")
