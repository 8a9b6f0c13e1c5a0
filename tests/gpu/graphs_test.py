"""Nothing of summaryd's spoils a CUDA graph."""

import math

import pytest
import torch

import summaryd
from support.training import BAD, cause, data, incidents, net, sgd, squared, train


@pytest.mark.parametrize("mode", ["alert", "skip"])
def test_a_whole_step_is_captured(box, writer, gpu, mode):
    model = net(tap=lambda x: summaryd.tap(x, "hidden", histogram=True)).to(gpu.device)
    optimizer = sgd(model)
    watch = summaryd.watch(model, optimizer, on_nonfinite=mode, log_every=1)
    batches, x = data(math.nan).to(gpu.device), torch.ones(6, 4, device=gpu.device)

    def step():
        optimizer.zero_grad()
        loss = squared(model(x))
        loss.backward()
        optimizer.step()
        writer.add_scalar("loss", loss, 0)
        writer.add_scalar_dict({"a": loss}, 0)
        writer.add_histogram("x", x, 0)
        writer.add_image("x", x, 0, dataformats="HW")
        writer.add_scalar("loss", 1.0, 0)
        return loss.detach()

    watch.step(step())
    with gpu.capture():
        loss = step()
        watch.step(loss)
        writer.flush()
    for batch in batches[1:]:
        x.copy_(batch)
        if gpu.is_real:
            gpu.graph.replay()
        else:  # A replay runs no Python, and changes no tensor's version.
            with torch._C.DisableTorchFunction():
                loss.data.copy_(x.sum() * 0)
                model.fc.weight.grad.data.mul_(x.sum() * 0)
        watch.step(loss)
    assert cause(box, writer) == ("critical", BAD, "loss", "loss")
    assert "fc.weight" in {x["name"] for x in incidents(box, writer)[0]["followed"]}


def test_reduce_overhead(box, writer, gpu):
    """Without a real GPU there are no graphs, and the model is compiled in main memory."""
    model = net(tap=lambda x: summaryd.tap(x, "hidden"), unit=lambda x: x / x.sum(-1, keepdim=True))
    torch._dynamo.reset()
    with torch.utils._python_dispatch._disable_current_modes():
        device = gpu.device if gpu.is_real else "cpu"
        compiled = torch.compile(model.to(device), mode="reduce-overhead")
        log = lambda: writer.add_scalar("gradient", model.head.bias.grad.sum())  # noqa: E731
        train(compiled, data(0.0).to(device), after_backward=log)
    first = incidents(box, writer)[0]["first"]
    assert (first["step"], first["name"], first["op"]) == (BAD, "unit", "div")


@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="the tag came with 2.8")
def test_the_ops_of_a_tap_stay_out_of_graphs():
    summaryd.tap(torch.ones(1), "loads the ops")
    for op in (torch.ops.summaryd.tap, torch.ops.summaryd.tap_gradient):
        assert torch.Tag.cudagraph_unsafe in op.default.tags
