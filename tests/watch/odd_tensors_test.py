"""What a watch cannot read must not harm the job."""

import math

import pytest
import torch
from torch import nn

import summaryd
from support.training import BAD, Apply, cause, data, incidents, net, train


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_script_module_runs_inside_and_beside_the_model(box, writer):
    script = torch.jit.script(nn.Linear(4, 4))
    train(net(script=script), data(math.nan), after_backward=lambda: script(torch.ones(4)))
    assert cause(box, writer) == ("critical", BAD, "input", "input")


def test_a_view_of_freed_memory_is_not_read(box, writer):
    model, flat, x = net(), torch.zeros(64), data(math.nan)
    with summaryd.watch(model, log_every=0) as watch:
        loss = model(x[BAD]).sum()
        model.fc.weight.grad = flat[16:32].view(4, 4)
        flat.untyped_storage().resize_(0)
        x.untyped_storage().resize_(0)
        watch.step(loss)
    (incident,) = incidents(box, writer)
    assert torch.load(incident["evidence"], weights_only=True)["left_out"] == ["input"]


def test_a_batch_that_cannot_be_saved_does_not_cost_the_alert(box, writer):
    model = net()
    with summaryd.watch(model) as watch:
        watch.step(torch.vmap(model)(data(math.nan)[BAD]).sum())
    assert cause(box, writer)[:3] == ("critical", 0, "input")


def test_a_teacher_from_inference_mode_and_a_packed_buffer(box, writer):
    with torch.inference_mode():
        teacher = nn.Linear(4, 4).requires_grad_(False)
    model = net()
    model.head.teacher = teacher
    narrowest = getattr(torch, "float4_e2m1fn_x2", torch.float8_e5m2)
    model.register_buffer("packed", torch.zeros(4, dtype=torch.uint8).view(narrowest))
    train(model, data())
    assert incidents(box, writer) == []


def test_ops_lets_a_whole_graph_and_a_higher_order_op_run(box, writer):
    double = torch.compile(lambda x: 2 * x, backend="eager", fullgraph=True)
    model = Apply(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (double(x),)))
    with summaryd.watch(model, ops=True):
        assert torch.equal(model(torch.ones(2)), torch.full((2,), 2.0).sin())


def test_keys_that_are_new_at_each_step_share_a_name(box, writer):
    model = Apply(lambda batch: sum(batch.values()))
    with summaryd.watch(model) as watch:
        for step in range(1100):
            watch.step(model({f"id{step}": torch.tensor(math.nan if step == 1099 else 1.0)}))
    assert cause(box, writer) == ("critical", 1099, "input", "other inputs")
