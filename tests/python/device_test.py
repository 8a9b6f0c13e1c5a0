"""The path for tensors on a GPU, with a device that is simulated in main memory."""

import math

import pytest
import torch

import summaryd
from support import events
from support.device import SimulatedGpu
from support.sandbox import REPO


def on_device(tensor):
    return tensor.to(SimulatedGpu.device)


def stored(writer, tag):
    return [value for _, value in events.values(writer.log_dir, tag)]


def test_no_call_waits_and_values_arrive_in_order_with_their_own_step_and_time(writer, device):
    loss = on_device(torch.tensor(0.0))
    for step in range(3):
        writer.add_scalar("loss", loss.add_(1), step)
        writer.add_scalar_dict({"a": loss * 2, "b": step, "c": loss.long()}, step, 100.0 + step)
    writer.add_scalar("other", 1.0, 0)
    assert summaryd._native.flush(writer, 30) and device.waits == 0
    assert (events.scalars(writer.log_dir), events.steps(writer.log_dir, "other")) == ([], [0])

    device.catch_up()
    writer.add_scalar("other", 1.0, 1)
    assert summaryd._native.flush(writer, 30) and device.waits == 0
    assert (
        events.scalars(writer.log_dir)
        == events.scalars(writer.log_dir, "c")
        == [(0, 1), (1, 2), (2, 3)]
    )
    assert events.scalars(writer.log_dir, "a") == [(0, 2), (1, 4), (2, 6)]
    times = [
        e.wall_time for e in events.events(writer.log_dir) for v in e.summary.value if v.tag == "b"
    ]
    assert times == [100, 101, 102]


def test_a_plain_value_waits_only_for_its_own_tag(writer, device):
    writer.add_scalar("loss", on_device(torch.tensor(1.0)), 0)
    writer.add_scalar("loss", 2.0, 1)
    assert writer.flush(30) and events.scalars(writer.log_dir) == [(0, 1), (1, 2)]


@pytest.mark.parametrize("bins", ["tensorflow", 7, [-1, 0, 0.5, 1], "auto"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
@pytest.mark.parametrize("data", ["normal", "odd", "constant", "bad", "empty"])
def test_a_histogram_is_that_of_main_memory(writer, device, monkeypatch, bins, dtype, data):
    monkeypatch.setattr(summaryd._writer.lazy.device, "_CHUNK", 700)
    values = {
        "normal": torch.randn(40, 50, generator=torch.manual_seed(0)).T,
        "odd": torch.tensor([math.nan, math.inf, 1e28, -1e28, 0, -0.0, 1, 0.5]),
        "constant": torch.full((5,), 3.0),
        "bad": torch.tensor([math.nan, -math.inf]),
        "empty": torch.zeros(0, 3),
    }[data].to(dtype)
    writer.add_histogram("device", on_device(values), 0, bins)
    writer.add_histogram("host", values, 0, bins)
    assert device.waits == 0 and writer.flush(30)
    ours, expected = (stored(writer, tag)[0].histo for tag in ("device", "host"))
    for field in ("bucket", "bucket_limit", "min", "max", "num"):
        assert getattr(ours, field) == getattr(expected, field)
    assert ours.sum_squares == pytest.approx(expected.sum_squares)


def test_only_the_summary_leaves_the_device(writer, device):
    writer.add_histogram("h", on_device(torch.randn(1_000_000)), 0)
    assert device.bytes_to_host < 30_000
    writer.add_image("i", on_device(torch.rand(3, 200, 200)), 0)
    assert device.bytes_to_host < 30_000 + 3 * 200 * 200


def test_an_image_has_the_same_pixels_and_alerts_with_its_counts(box, writer, device):
    pixels = torch.rand(2, 3, 5, 7) * 3 - 1
    pixels[0, 0, 0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    writer.add_images("device", on_device(pixels), 4)
    assert writer.flush(30)
    writer.add_images("host", pixels, 4)
    assert writer.flush(30)
    # ISA-L can compress the same pixels to other bytes from one call to the next.
    ours, host = (events.pixels(stored(writer, tag)[0].image) for tag in ("device", "host"))
    assert ours.tolist() == host.tolist()
    first = box.alerts()[0]["first"]
    assert [first[key] for key in ("name", "step", "nan", "neg_inf", "size")] == [
        "device",
        4,
        1,
        1,
        210,
    ]


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("add_scalar", {"scalar_value": torch.zeros(2)}),
        ("add_scalar", {"scalar_value": torch.zeros(1), "global_step": 2**63}),
        ("add_histogram", {"values": torch.zeros(2), "bins": [2, 1]}),
        ("add_image", {"img_tensor": torch.zeros(8, 8, 3)}),
    ],
)
def test_a_wrong_call_still_raises_at_once(writer, device, method, arguments):
    arguments = {k: on_device(v) if torch.is_tensor(v) else v for k, v in arguments.items()}
    with pytest.raises(ValueError, match="my/tag"):
        getattr(writer, method)("my/tag", **arguments)


@pytest.mark.parametrize("ending", ["pass", "raise KeyError"])
def test_the_end_of_a_job_waits_for_its_last_values(box, ending):
    box.run(
        f"""
        import torch
        from support.gpu import for_the_process
        gpu = for_the_process()
        loss = torch.tensor(nan, device=gpu.device)
        summaryd.SummaryWriter("run").add_scalars("loss", {{"a": loss}}, 7)
        {ending}
        """,
        env={"PYTHONPATH": str(REPO / "tests")},
        expect=None,
    )
    assert [(alert["reason"], alert["step"]) for alert in box.alerts()] == [("nonfinite", 7)]


def test_the_simulated_device_refuses_an_early_read(device):
    host = torch.empty(2, pin_memory=True)
    host.copy_(on_device(torch.ones(2)), non_blocking=True)
    with pytest.raises(AssertionError, match="before it had arrived"):
        host.sum()
    device.catch_up()
    assert host.sum() == 2
