"""What a watch costs on a device, counted on the simulated one. tests/gpu has its results."""

import math
import threading

import pytest
import torch

import summaryd
from summaryd._watch import watch as watching
from support import events
from support.device_costs import added_by_step
from support.training import BAD, STEPS, cause, data, incidents, net, sgd, squared, train


@pytest.mark.parametrize("mode", ["alert", "skip", "raise"])
def test_a_usual_step_adds_few_ops_one_wait_and_no_copy(device, monkeypatch, mode):
    monkeypatch.setattr(summaryd._native, "FIRST_STEPS", 2)
    *_, usual = added_by_step(device, 3, on_nonfinite=mode)
    assert usual.ops <= 30 and usual.waits == 1
    assert usual.bytes_copied == 0 and usual.bytes_to_host < 148 * 8 * 4


def test_a_step_that_checks_layers_and_logs_copies_nothing_either(device):
    _, logging = added_by_step(device, 2, log_every=1)
    assert logging.ops < 2000 and logging.waits == 1
    assert logging.bytes_copied < 30_000  # The edges of the buckets.


def test_without_replay_there_is_no_wait(device):
    assert [cost.waits for cost in added_by_step(device, 2, replay=False)] == [0, 0]


def test_no_layout_is_copied(box, writer, device):
    model = net().to(device.device)
    images = torch.rand(8, 3, 64, 64).to(device.device, memory_format=torch.channels_last)
    mask = torch.zeros(1, 64).to(device.device).expand(4096, 64)
    fp8 = images.to(torch.float8_e4m3fn)
    for name, x in {"images": images, "mask": mask, "fp8": fp8, "gaps": images[:, :2]}.items():
        model.register_buffer(name, x)
    before = device.bytes_copied
    with summaryd.watch(model, replay=False, log_every=0) as watch:
        watch.step()
    assert device.bytes_copied - before < 1000 and incidents(box, writer) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("odd", [[], [math.inf, -math.inf, math.nan]])
def test_its_histograms_are_those_of_main_memory(writer, device, dtype, odd):
    beyond = [] if odd else [1e21, -1e21]  # Beside an Inf, the ends are taken from the buckets.
    edges = torch.tensor([*writer.default_bins[::7], 0, *beyond], dtype=torch.float64)
    values = torch.cat([torch.randn(999), edges, torch.tensor(odd)]).to(dtype)
    values = values[values.isfinite() | bool(odd)]
    model = torch.nn.ParameterDict({"host": values, "gpu": values.to(device.device)})
    with summaryd.watch(model) as watch:
        watch.step()
    assert writer.flush(30)
    ours, expected = (
        events.values(writer.log_dir, f"watch.weights/{name}")[0][1].histo
        for name in ("gpu", "host")
    )
    for field in ("bucket", "bucket_limit", "num", *(() if odd else ("min", "max"))):
        assert getattr(ours, field) == getattr(expected, field)
    if not odd:
        assert ours.sum_squares == pytest.approx(expected.sum_squares, rel=0.2)


def test_gradients_are_logged_unscaled_under_a_fused_optimizer(writer, device):
    for where in ("cpu", device.device):
        model = net().to(where)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        train(model, data()[:1].to(where), optimizer=optimizer, scaler=torch.amp.GradScaler("cpu"))
        assert writer.flush(30)

    def of_both(tag):
        return [events.values(writer.log_dir, tag + suffix)[0][1] for suffix in ("", "#2")]

    host, gpu = (x.histo for x in of_both("watch.gradients/fc.weight"))
    norms = [x.simple_value for x in of_both("watch/gradient_norm")]
    assert norms[1] == pytest.approx(norms[0]) and gpu.bucket == host.bucket


@pytest.mark.parametrize("replay", [True, False])
def test_it_takes_the_writers_steps_from_values_that_arrive_late(box, writer, device, replay):
    model = net().to(device.device)
    optimizer = sgd(model)
    watch = summaryd.watch(model, optimizer, replay=replay)
    for step, x in enumerate(data(math.nan).to(device.device), 100):
        loss = squared(model(x))
        device.catch_up()
        loss.backward()
        optimizer.step()
        writer.add_scalar("loss", loss, step)
        watch.step(loss)
    assert cause(box, writer) == ("critical", 100 + BAD, "input", "input")


def test_under_alert_a_time_out_only_gives_up_the_replay(box, writer, device, monkeypatch):
    monkeypatch.setattr(watching, "_REPLAY_WAIT_SECONDS", 0.05)
    model = net(unit=lambda x: x / x.sum(-1, keepdim=True)).to(device.device)
    hangs = iter(step == BAD for step in range(STEPS))
    hang = lambda: setattr(device, "is_hung", next(hangs))  # noqa: E731
    train(model, data(0.0).to(device.device), after_backward=hang)
    assert cause(box, writer) == ("critical", BAD, "forward", "unit")
    assert incidents(box, writer)[0]["replay"] == "unavailable"


def test_under_skip_the_update_waits_for_as_long_as_it_takes(writer, device, monkeypatch):
    monkeypatch.setattr(watching, "_REPLAY_WAIT_SECONDS", 0)
    monkeypatch.setattr(summaryd._writer.deferred, "PATIENCE_SECONDS", 0)
    model = net().to(device.device)

    def stall():
        device.hang()
        threading.Timer(0.05, setattr, (device, "is_hung", False)).start()

    train(model, data(math.nan).to(device.device), after_backward=stall, on_nonfinite="skip")
    assert all(x.isfinite().all() for x in model.parameters())


def test_paged_state_is_left_where_it_is(box, writer):
    model = net()
    optimizer = sgd(model)
    paged = optimizer.state[model.fc.weight]["state1"] = torch.zeros(2)
    paged.is_paged = True
    train(model, data(), optimizer=optimizer, after_backward=lambda: paged.fill_(math.nan))
    assert incidents(box, writer) == []


def test_deepspeeds_overflows_are_no_alert(box, writer):
    class Float16Optimizer:
        dynamic_loss_scale, loss_scale = True, 2.0**130

        def __init__(self, optimizer):
            self.optimizer = optimizer

    model = net()
    wrapper = Float16Optimizer(torch.optim.SGD(model.parameters(), lr=0))
    with summaryd.watch(model, wrapper) as watch:
        for x in data():
            model.zero_grad()
            loss = squared(model(x))
            (loss.double() * wrapper.loss_scale).backward()
            wrapper.loss_scale /= 2
            watch.step(loss)
    assert incidents(box, writer) == [] and box.alerts() != []


@pytest.mark.parametrize("options", [{}, {"stats": True}, {"histogram": True}], ids=str)
def test_a_tap_neither_waits_nor_fetches_the_values(box, writer, device, options):
    x = torch.arange(100_000.0).index_fill(0, torch.tensor(5), math.nan).to(device.device)
    writer.add_scalar("step", x[0], 3)
    summaryd.tap(x, "x", **options)
    assert device.waits == 0 and device.bytes_to_host < 30_000
    assert cause(box, writer) == ("critical", 3, "summary", "x")
    assert events.steps(writer.log_dir, "x") == [3] * ("histogram" in options)
    assert events.scalars(writer.log_dir, "x/max") == [(3, 99_999)] * ("stats" in options)
