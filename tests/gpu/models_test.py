"""Kinds of tensor, and ways to spread a model over devices."""

import contextlib
import math

import pytest
import torch
from torch import nn

import summaryd
from support.gloo import LEAVING
from support.training import BAD, cause, data, incidents, net, train

with contextlib.suppress(ImportError):
    import torchao.quantization  # noqa: F401  # Before the simulated device patches PyTorch.

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz]


def unit(x):
    return x / x.sum(-1, keepdim=True)


def op_of(box, writer):
    return (*cause(box, writer), incidents(box, writer)[0]["first"].get("op"))


@pytest.fixture(params=["host", "gpu"])
def place(request):
    return "cpu" if request.param == "host" else request.getfixturevalue("gpu").device


def quantized(kind, device):
    """A frozen layer of 256 by 256."""
    quantization = pytest.importorskip("torchao.quantization")
    layer = nn.Linear(256, 256, bias=False, dtype=torch.bfloat16).requires_grad_(False).to(device)
    if kind == "nf4":
        layer.weight = nn.Parameter(quantization.to_nf4(layer.weight), requires_grad=False)
    else:
        quantization.quantize_(layer, getattr(quantization, f"{kind}WeightOnlyConfig")())
    return layer


class Beside(nn.Module):
    """Runs a quantized layer, whose result the job does not differentiate."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        with torch.no_grad():
            y = self.layer(x.repeat(1, 64).bfloat16())
        return x + 0 * y[:, :4]


@pytest.mark.parametrize("kind", ["nf4", "Int8", "Float8"])
@pytest.mark.parametrize("row", [None, 0.0])
def test_a_model_with_quantized_weights(box, writer, place, kind, row):
    model = net(base=Beside(quantized(kind, place)), unit=unit)
    model.fc.to(place), model.head.to(place)
    train(model, data(row).to(place), log_every=1)
    if row is None:
        assert incidents(box, writer) == []
    else:
        assert op_of(box, writer) == ("critical", BAD, "forward", "unit", "div")


def test_a_bad_scale_in_a_quantized_weight_is_the_cause(box, writer, place):
    model = net(base=Beside(quantized("nf4", place)))
    model.fc.to(place), model.head.to(place)
    model.base.layer.weight.scaler_mean.fill_(math.nan)
    train(model, data().to(place))
    assert cause(box, writer) == ("critical", 0, "input", "base.layer.weight")


def test_an_optimizer_with_quantized_state(box, writer, place):
    optim = pytest.importorskip("torchao.optim")
    model = net(up=nn.Linear(4, 1024), unit=unit, down=nn.Linear(1024, 4)).to(place)
    optimizer = optim.AdamW8bit(model.parameters())
    with torch.compiler.set_stance("force_eager"):
        train(model, data().to(place), optimizer=optimizer)
    assert type(optimizer.state[model.up.weight]["exp_avg"]) is not torch.Tensor
    assert incidents(box, writer) == []


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
@pytest.mark.parametrize("sign", [1, -1])
def test_an_8_bit_buffer_that_goes_bad(box, writer, place, dtype, sign):
    model = net()
    model.register_buffer("cache", torch.tensor([-3.0, 0, 0.5, 2]).to(dtype))
    model.to(place)
    caches = iter([[-3.0, 0, 0.5, 2]] * BAD + [[-3.0, sign * math.nan, 0.5, 2]] * 9)
    refill = lambda: model.cache.copy_(torch.tensor(next(caches)).to(dtype))  # noqa: E731
    train(model, data().to(place), after_backward=refill)
    first = incidents(box, writer)[0]["first"]
    assert [first[key] for key in ("name", "step", "nan")] == ["cache", BAD, 1]
    assert incidents(box, writer)[0]["last_values"][-1]["value"] == 3


class Opaque(torch.Tensor):
    @staticmethod
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (3,))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def test_what_cannot_be_checked_is_passed_over_with_one_warning(box, writer, capfd):
    model = net()
    model.register_buffer("secret", Opaque())
    train(model, data())
    assert incidents(box, writer) == []
    assert capfd.readouterr().err.count("Opaque does not show its values") == 1


def test_channels_last(box, writer, gpu):
    layers = nn.Conv2d(3, 4, 2, bias=False), net(unit=unit).unit, nn.Conv2d(4, 2, 2)
    model = nn.Sequential(*layers).to(gpu.device, memory_format=torch.channels_last)
    x = torch.rand(8, 2, 3, 5, 5)
    x[BAD, 1] = 0
    train(model, [one.to(gpu.device, memory_format=torch.channels_last) for one in x], log_every=1)
    assert op_of(box, writer) == ("critical", BAD, "forward", "1", "div")


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("watched", ["the module", "the wrapper"])
def test_data_parallel(box, writer, gpu, watched, replay):
    model = net(unit=unit).to(gpu.device)
    parallel, optimizer = gpu.data_parallel(model), torch.optim.SGD(model.parameters())
    x = data().to(gpu.device)
    x[BAD, 5] = 0  # In the second device's share.
    given = model if watched == "the module" else parallel
    with summaryd.watch(given, optimizer, replay=replay) as watch:
        train(parallel, x, optimizer=optimizer, watched=False, after_step=watch.step)
    name = "unit" if watched == "the module" else "module.unit"
    assert op_of(box, writer) == ("critical", BAD, "forward", name, "div" if replay else None)


@pytest.mark.parametrize("fused", [False, True])
def test_a_model_on_two_devices(box, writer, gpu, fused):
    model = net(move=lambda x: x.to(gpu.second), unit=unit)
    model.fc.to(gpu.device), model.head.to(gpu.second)
    groups = [{"params": layer.parameters()} for layer in (model.fc, model.head)]
    optimizer = torch.optim.Adam(groups, fused=fused)
    loss_of = lambda y: y.square().mean().to(gpu.device)  # noqa: E731
    scaler = torch.amp.GradScaler(gpu.device.type, init_scale=4, enabled=gpu.second.index == 1)
    train(model, data().to(gpu.device), loss_of, optimizer, scaler=scaler, log_every=1)
    # Not with the scaler: on two devices, PyTorch's fused optimizers miss its sign to skip.
    train(model, data(0.0).to(gpu.device), loss_of, optimizer)
    assert op_of(box, writer) == ("critical", BAD, "forward", "unit", "div")


ONE_RANK = """
import torch.distributed as dist
dist.init_process_group("nccl" if gpu.is_real else "gloo", "file://" + os.path.abspath("store"),
                        rank=0, world_size=1)
if not gpu.is_real:  # Collectives are not simulated.
    gpu.context.__exit__(None, None, None)
    device = torch.device("cpu")
# One rank then agrees with itself, as several would.
import summaryd._backends.torch.ranks as ranks
ranks.is_distributed = lambda: True
model = net(unit=lambda x: x / x.sum(-1, keepdim=True)).to(device)
{wrap}
writer = summaryd.SummaryWriter("run")
train(model, data(0.0).to(device), on_nonfinite="skip", log_every=1)
assert all(getattr(x, "_local_tensor", x).isfinite().all() for x in model.parameters())
leave_group()
"""
SHARD = """
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
mesh = torch.distributed.init_device_mesh(device.type, (1,))
fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=gpu.is_real))
"""


@pytest.mark.parametrize(
    ("wrap", "name"),
    [("model = nn.parallel.DistributedDataParallel(model)", "module.unit"), (SHARD, "unit")],
    ids=["DDP", "FSDP2 with offload"],
)
def test_one_rank(box, script, wrap, name):
    script(LEAVING + ONE_RANK.format(wrap=wrap)).finish()
    (incident,) = box.alerts(".", "--severity", "warning")
    assert (incident["step"], incident["first"]["name"]) == (BAD, name)


def test_jax(box):
    pytest.importorskip("jax")
    box.run(
        """
        import jax, jax.numpy as jnp
        writer = summaryd.SummaryWriter("run")
        step = jax.jit(lambda x: summaryd.tap(jnp.log(x), "log").sum())
        for number in range(3):
            writer.add_scalar("loss", step(jnp.full(4, 1.5 - number)), number)
        """,
        env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    )
    assert [(x["first"]["name"], x["first"]["nan"]) for x in box.alerts()] == [("log", 4)]
