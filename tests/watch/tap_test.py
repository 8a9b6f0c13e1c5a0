"""`tap` and `capture`."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import summaryd
from summaryd._backends.torch import tensors
from summaryd._process import guard
from support import events
from support.training import BAD, cause, data, incidents, net, train


@pytest.mark.parametrize("x", [torch.tensor([1, math.nan]), np.array([math.inf]), math.nan])
def test_a_tap_returns_its_value_and_alerts_at_the_writers_latest_step(box, writer, x):
    writer.add_scalar("loss", 1, 7)
    assert summaryd.tap(x, "unused") is x
    assert cause(box, writer) == ("critical", 7, "summary", "unused")


def test_a_mask_is_only_recorded_until_it_holds_a_nan(box, writer):
    for step in range(5):
        summaryd.tap(torch.tensor([0, -math.inf]), "mask", step=step)
    assert incidents(box, writer) == [] and len(box.alerts()) == 1
    summaryd.tap(torch.tensor([math.nan, -math.inf]), "mask", step=5)
    assert cause(box, writer) == ("critical", 5, "summary", "mask")


@pytest.mark.parametrize("how", ["leaf", "inner", "view then in place"])
def test_a_gradient_is_checked_once(box, writer, how):
    layer = nn.Linear(2, 2)
    for step in range(3):
        x = (
            layer.bias
            if how == "leaf"
            else layer(torch.ones(1, 1, 2) if "view" in how else torch.ones(2))
        )
        x = summaryd.tap(x, "x", step=step, stats=True)
        ((x.mul_(2) if "view" in how else x) * (math.nan if step == 2 else 1)).sum().backward()
    assert cause(box, writer) == ("critical", 2, "summary", "x/grad")
    assert events.steps(writer.log_dir, "x/grad/max") == [0, 1, 2]
    assert len(copy.deepcopy(layer).bias) == 2 and len(layer.bias._backward_hooks or ()) <= 1


def test_a_tap_has_the_watchs_step_and_its_place_in_the_order(box, writer):
    model = net(unit=lambda x: summaryd.tap(x / x.sum(-1, keepdim=True), "inside") + 0)
    train(model, data(0.0), replay=False)  # A replay would blame the division before the tap.
    assert cause(box, writer) == ("critical", BAD, "summary", "inside")


def test_what_it_logs_and_prints_is_rate_limited(writer, capsys):
    x = torch.tensor([[0.0, 1.0], [0.5, -math.inf]])
    for step in range(25):
        for _ in range(3):
            summaryd.tap(x, "x", step=step, stats=True, histogram=True, image=True, every=10)
    for _ in range(1000):
        summaryd.tap(torch.arange(3), "ids", print=True)
    assert writer.flush(30)
    assert (
        events.steps(writer.log_dir, "x") == events.steps(writer.log_dir, "x/image") == [0, 10, 20]
    )
    moments = [
        events.scalars(writer.log_dir, f"x/{name}")[0][1] for name in ("min", "max", "mean", "std")
    ]
    assert moments == pytest.approx([0, 1, 0.5, math.sqrt(1 / 6)])
    assert 10 <= capsys.readouterr().err.count("'ids' at step 20: tensor([0, 1, 2])") < 100


def test_it_reports_to_its_own_writer_or_to_the_newest_open_one(box):
    job = box.run("""
        assert [summaryd.tap(1, "early") for _ in range(2)] == [1, 1]
        old, new, closed = (summaryd.SummaryWriter(name) for name in ("old", "new", "closed"))
        closed.close()
        summaryd.tap(nan, "a")
        summaryd.tap(nan, "b", writer=old)
        assert "torch" not in sys.modules
    """)
    assert job.stderr.count("no SummaryWriter is open") == 1
    assert [(alert["run"], alert["first"]["name"]) for alert in box.alerts()] == [
        ("new", "a"),
        ("old", "b"),
    ]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_tap_is_not_pruned_and_breaks_nothing(box, writer, backend):
    def function(x):
        summaryd.tap((x - 0.25).log(), "unused", stats=True, writer=writer)
        return summaryd.tap(x * 2, "used").sqrt().sum()

    torch._dynamo.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(function, backend=counter, fullgraph=True)
    for step, value in enumerate([2.0, 1.0, 0.0]):
        writer.add_scalar("step", step, step)
        x = torch.full((3,), value, requires_grad=True)
        compiled(x).backward()
        assert x.grad[0] == pytest.approx(1 / math.sqrt(2 * value) if value else math.inf)
    (incident,) = incidents(box, writer)
    assert [(t["name"], t["step"]) for t in (incident["first"], *incident["followed"])] == [
        ("unused", 2),
        ("used/grad", 2),
    ]
    assert counter.frame_count == 1 and events.steps(writer.log_dir, "unused/mean") == [0, 1, 2]


def test_the_first_tap_of_a_process_may_be_a_compiled_one(box):
    box.run("""
        import torch
        w = summaryd.SummaryWriter("run")
        tapped = lambda x: summaryd.tap(x.log(), "x", step=5)
        torch.compile(tapped, backend="eager", fullgraph=True)(-torch.ones(2))
    """)
    assert [(alert["first"]["name"], alert["step"]) for alert in box.alerts()] == [("x", 5)]


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
        self.rnn = nn.GRU(4, 2)

    def forward(self, x):
        return self.rnn(checkpoint(self.block, self.block(x), use_reentrant=False))[0]


@pytest.mark.parametrize("compiled", [False, True])
def test_capture_gives_each_activation_in_order(compiled):
    model, x = Twice(), data()[0]
    runner = torch.compile(model, backend="eager") if compiled else model
    with summaryd.capture(runner) as activations:
        runner(x).sum().backward()
    model(x)
    assert list(activations) == [
        "block.0",
        "block.1",
        "block",
        "block.0#2",
        "block.1#2",
        "block#2",
        "rnn",
    ]
    assert (
        torch.equal(activations["block.0"], model.block[0](x)) and activations["block.0"].min() < 0
    )
    assert not any(module._forward_hooks for module in model.modules())


def test_capture_filters_saves_and_logs(box, writer):
    model = Twice()
    with summaryd.capture(model, names=["block.?", "r*"], types=[nn.Linear, nn.GRU]) as activations:
        model(data()[0])
    activations.save(box.path / "saved.pt")
    saved = torch.load(box.path / "saved.pt", weights_only=True)
    assert list(saved) == ["block.0", "block.0#2", "rnn[0]", "rnn[1]"]
    assert torch.equal(saved["rnn[1]"], activations["rnn"][1])
    activations.log(step=3)
    assert writer.flush(30) and events.steps(writer.log_dir, "activations/block.0#2") == [3]
    with pytest.raises(ValueError, match="begin with block"), summaryd.capture(model, names="nope"):
        pass


def test_capture_sees_inside_the_transformers_fast_path():
    model = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    with torch.no_grad(), summaryd.capture(model, types=nn.Linear) as activations:
        model(data())
    assert list(activations) == ["linear1", "linear2"]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_error_in_a_hook_or_a_compiled_op_only_turns_the_tap_off(
    box, writer, monkeypatch, is_compiled
):
    def double(x):
        return summaryd.tap(x * 2, "failing", writer=writer)

    def plant():
        monkeypatch.setattr(tensors, "floats_of", lambda _: 1 / 0)

    monkeypatch.setattr(guard, "is_strict", False)
    x = torch.ones(2, requires_grad=True)
    if is_compiled:
        plant()
    y = (torch.compile(double, backend="aot_eager") if is_compiled else double)(x)
    plant()
    y.sum().backward()
    assert x.grad.tolist() == [2, 2]
    told = " ".join(one["message"] for one in incidents(box, writer))
    assert 'the tap "failing/grad" no longer checks' in told
    assert ('the tap "failing" no longer checks' in told) == is_compiled


def test_a_failure_of_the_taps_last_read_is_told(box):
    done = box.run("""
        summaryd.SummaryWriter("run")
        summaryd._writer.deferred.collectors.append((os.getpid(), lambda: 1 / 0))
    """)
    assert "the last values of the taps were not read: division by zero" in done.stderr
