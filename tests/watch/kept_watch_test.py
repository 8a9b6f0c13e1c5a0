"""A watch and a tap that are kept across folds, and the line that a watch quotes."""

import math

import torch
from torch import nn

import summaryd
from support.training import incidents, sgd


def test_a_watch_that_is_kept_tells_of_each_fold(box, writer):
    model = nn.Linear(4, 1)
    optimizer = sgd(model)
    with summaryd.watch(model, optimizer) as watch:
        for bad in [12, 6]:
            model.reset_parameters()
            for step in range(bad + 3):
                optimizer.zero_grad()
                loss = model(torch.full((2, 4), math.nan if step == bad else 1.0)).mean()
                loss.backward()
                optimizer.step()
                writer.add_scalar("loss", loss, step)
                watch.step(loss)
    found = [(x["step"], x["first"]["phase"], x["state"]) for x in incidents(box, writer)]
    assert found == [(12, "input", "resolved"), (6, "input", "firing")]


def test_a_tap_tells_of_each_fold(box, writer):
    for bad in [12, 1]:
        for step in range(bad + 3):
            summaryd.tap(torch.full((2,), math.nan if step >= bad else 1.0), "hidden", step=step)
    assert [incident["step"] for incident in incidents(box, writer)] == [12, 1]


def test_the_quoted_line_keeps_no_secret(box, writer):
    def fetch(x, *words, token):
        return x

    class Model(nn.Linear):
        def forward(self, x):
            return torch.log(-fetch(super().forward(x), "hunter2", token="hunter").abs())

    model = Model(4, 1)
    with summaryd.watch(model, ops=True) as watch:
        watch.step(model(torch.ones(2, 4)).mean())
    (incident,) = incidents(box, writer)
    assert '(x), "***", token="***").abs())' in box.cli("explain", incident["id"]).stdout
