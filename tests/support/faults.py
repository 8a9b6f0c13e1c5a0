"""Jobs with a fault, each with its phase, place and op, and healthy jobs that look like them."""

import copy
import math

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.training import BAD, STEPS, Apply, data, length, net, squared

NAN, INF = math.nan, math.inf


def is_zero(x):
    return (x == 0).all(-1, keepdim=True)


class Between(nn.Module):
    """Makes the value itself, and hands it to a child."""

    def __init__(self):
        super().__init__()
        self.child = nn.Linear(4, 4)

    def forward(self, x):
        return self.child(x / x.abs().amax(-1, keepdim=True))


class TwoUsers(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.guilty, self.after = nn.Tanh(), Apply(length), nn.Sigmoid()

    def forward(self, x):
        return self.before(x) + self.guilty(x) + self.after(x)


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


def half_adam():
    model = net(scale=nn.PReLU()).half()
    model.scale.weight.requires_grad_(False)
    nn.init.ones_(model.fc.weight)
    steps = iter(range(1, STEPS + 1))
    thaw = lambda: model.scale.weight.requires_grad_(next(steps) >= BAD)  # noqa: E731
    optimizer = torch.optim.Adam([model.scale.weight, model.head.bias])
    return {"model": model, "x": data().half(), "optimizer": optimizer, "after_backward": thaw}


def adam_state():
    model = net()
    optimizer = torch.optim.Adam(model.fc.parameters())
    return {"model": model, "x": data(1e25), "loss_of": torch.mean, "optimizer": optimizer}


def job(row, loss_of=squared, **middle):
    return lambda: {"model": net(**copy.deepcopy(middle)), "x": data(row), "loss_of": loss_of}


def hidden_root(x):
    x = x.abs() - is_zero(x).float()
    return torch.where(x > 0, x.sqrt(), 0)


def mask_all_if_zero(x):
    return x.masked_fill(is_zero(x), -INF)


def mask_one_if_zero(x):
    return x.masked_fill((x.detach().abs() < 1e-9) & (torch.arange(4, device=x.device) == 3), -INF)


def log_with_a_zero_that_was_harmless():
    x = data()
    x[1, 0, 0] = x[BAD, 0, 2] = 0
    floor = torch.tensor([-9, -INF, -INF, -INF])
    model = net(log=torch.log, floor=lambda x: x.maximum(floor.to(x.device)))
    model.fc = nn.Identity()
    return {"model": model, "x": x}


def nan_where_it_used_to_be_filled_in():
    x = data()
    x[:, 0, 0] = x[BAD, 0, 2] = NAN
    model = net()
    model.fc = Apply(lambda x: torch.cat([x[:, :1].nan_to_num(), x[:, 1:]], 1))
    return {"model": model, "x": x}


FAULTS = {
    "a new mask, then softmax": (
        job(0.0, mask=mask_all_if_zero, attn=nn.Softmax(-1)),
        "forward",
        "attn",
        "_softmax",
    ),
    "a new mask, and a slope": (
        job(0.0, length=length, mask=mask_one_if_zero, attn=nn.Softmax(-1)),
        "backward",
        "length",
        "sqrt",
    ),
    "harmless before": (log_with_a_zero_that_was_harmless, "forward", "log", "log"),
    "filled in before": (nan_where_it_used_to_be_filled_in, "input", "input", None),
    "data": (job(NAN), "input", "input", None),
    "overflow": (job(1e4, grow=lambda x: x.abs().exp()), "forward", "grow", "exp"),
    "division": (job(0.0, unit=lambda x: x / x.sum(-1, keepdim=True)), "forward", "unit", "div"),
    "through a batched product": (
        job(
            0.0,
            unit=lambda x: (
                (x / x.sum(-1, keepdim=True)).view(2, 3, 4) @ torch.eye(4, device=x.device)
            ).view(6, 4),
        ),
        "forward",
        "unit",
        "div",
    ),
    "between modules": (job(0.0, block=Between()), "forward", "block", "div"),
    "erased in place": (
        job(0.0, log=lambda x: x.square().log(), act=nn.ReLU(True)),
        "forward",
        "log",
        "log",
    ),
    "masked row": (
        job(0.0, attn=lambda x: x.masked_fill(is_zero(x), -INF).softmax(-1)),
        "forward",
        "attn",
        "_softmax",
    ),
    "hidden by where": (job(0.0, root=hidden_root), "forward", "root", "sqrt"),
    "running variance": (
        job(1e22, norm=nn.BatchNorm1d(4)),
        "forward",
        "norm.running_var",
        "native_batch_norm",
    ),
    "loss": (job(1e25), "loss", "loss", "mse_loss"),
    "slope": (job(0.0, length=length), "backward", "length", "sqrt"),
    "slope before in place": (
        job(0.0, length=length, act=nn.ReLU(True)),
        "backward",
        "length",
        "sqrt",
    ),
    "one of two users": (job(0.0, fork=TwoUsers()), "backward", "fork.guilty", "sqrt"),
    "checkpoint": (
        job(0.0, block=Checkpointed(Apply(length), False)),
        "backward",
        "block.inner",
        "sqrt",
    ),
    "reentrant checkpoint": (
        job(0.0, block=Checkpointed(Apply(length), True)),
        "backward",
        "block.inner",
        "sqrt",
    ),
    "eps in float16": (half_adam, "update", "scale.weight", "addcdiv"),
    "optimizer state": (adam_state, "update", "fc.weight.exp_avg_sq", "addcmul"),
}


HEALTHY = {
    "huge values": lambda: net(
        fill=lambda x: x.index_fill(-1, torch.tensor([0, 1], device=x.device), -3e38),
        attn=nn.Softmax(-1),
    ),
    "sentinel buffers": lambda: net(observer=torch.ao.quantization.MinMaxObserver()),
    "odd outputs": lambda: net(
        odd=lambda x: (x, x[:0], x > 0, None, {"a": [x.cfloat(), x.to_sparse()]}),
        first=lambda t: t[0],
    ),
    "uninitialized memory": lambda: net(copy=lambda x: x.new_empty(6, 4).fill_(NAN).copy_(x)),
    "lazy module": lambda: net(lazy=nn.LazyLinear(4)),
    "attention": lambda: net(attn=nn.TransformerEncoderLayer(4, 2, 8)),
}
