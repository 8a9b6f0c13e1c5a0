"""Seeded programs that pass one fault through views, copies and writes. Each must get its line."""

import random
import re
import textwrap

import pytest

import summaryd

# Each makes N from A, which is the last value, and from B, which is any earlier one.
LINES = """
N = A + B
N = A * B.tanh()
N = A.tanh()
N = A.t()
N = A.T.contiguous()
N = A.view(-1).view(4, 4) if A.is_contiguous() else A.reshape(16).reshape(4, 4)
N = A.clone(); N.diagonal().add_(B[0])
N = A.clone(); N[0] = B[1]
N = A.clone(); N[:, 1] += B[0]
N = A.clone(); N[1:3].mul_(2)
N = A.clone(); v = N[0]; N.mul_(2); N = N + v
N = A.clone(); v = N[0]; v.add_(1); w = N[1]; w.sub_(v.clone()); N = N + w
N = A.clone(); N += B
N = A.clone(); N[B > 0] *= 2
N = A.clone(); F.relu(N, inplace=True); N = N + A
N = torch.zeros(4, 4); N[:2] = A[:2]; N[2:] = A[2:] + B[2:]
N = torch.zeros(4, 4); N += A
N = torch.empty(4, 4); N.copy_(A)
N = torch.empty_like(A); N[:2], N[2:] = A[2:], A[:2]
N = A.new_zeros(4, 4).index_add_(0, idx, A)
N = torch.zeros(4, 4).scatter_add(0, idx[:, None].expand(4, 4), A)
N = torch.zeros(4, 4); N[idx] = A
N = A[idx]
N = A[torch.randperm(4)]
N = torch.cat(A.chunk(2)[::-1])
N = torch.stack(A.unbind(1))
N = torch.stack([x * 2 for x in A])
N = A.sort(1).values
N = A - A.max(1, keepdim=True)[0]
N = A.detach()
N = A.data
N = A.double().float()
N = A.to(torch.bfloat16).to(A.dtype)
N = A + torch.randn_like(A)
N = F.dropout(A, 0.1) + A
N = A + torch.empty(4, 4).normal_()
N = model.a(A)
N = model.a(A).mul_(2)
N = model.a(A[None])[0]
N = model.a(A[None]).squeeze(0).add_(B)
N = model.norm(A)
N = model.pair(A)[1]
N = model.pair(x=A)[0].sigmoid_() * 1 + A
N = frozen(A)
N = A @ model.a.weight
N = F.linear(A, model.a.weight.t(), model.a.bias)
N = torch.einsum("ij,jk->ik", A, B.tanh())
N = torch.where(B > 0, A, A * 2)
N = A.masked_fill(tri, 0) + A
N = (B.tanh().masked_fill(tri, -torch.inf)).softmax(1) + A
N = A * float(B.shape[0])
N = Twice.apply(A)
N = checkpoint(lambda t: model.a(t).tanh(), A, use_reentrant=False)
with torch.no_grad(): N = A * 2
with torch.no_grad(): N = frozen(A) + B
with torch.no_grad(): buffer.copy_(A); N = buffer.clone()
with torch.no_grad(): N = torch.empty(4, 4); torch.add(A, B, out=N)
with torch.no_grad(): N = A.clone(); N[0].zero_(); N.add_(A)
with torch.no_grad(): N = A.clone(); torch._foreach_mul_([N], 2.0)
with torch.autocast("cpu"): N = model.a(A).float()
N = torch.distributions.Normal(A, 1, validate_args=False).rsample()
N = torch.view_as_real(torch.fft.fft(A))[..., 0]
N = A[None].expand(2, 4, 4).sum(0)
N = A.clone().unsqueeze_(0).squeeze_(0)
N = A.clone().t_()
N = torch.as_tensor(A)
N = sum([A, B])
N = torch.vmap(lambda r: r * 2)(A)
k = torch.ones(4, 4).requires_grad_(); N = grad((A * k**2).sum(), k, create_graph=True)[0]
""".strip().splitlines()
FAULTS = {
    "div": ["N = A / (step - 2)", "N = A.clone(); N[1] /= step - 2"],
    "sqrt": ["N = A + (A - A.detach() + (2 - step)).sqrt()"],
}
PROGRAM = """
import torch, torch.nn.functional as F, summaryd
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint
class Twice(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: x * 2)
class Pair(nn.Linear):
    def forward(self, x): y = super().forward(x); return y.clone(), y.view(2, 8).view(4, 4)
class Body(nn.Module):
    def forward(self, t0, t1):
{body}
torch.manual_seed(0)
model = nn.ModuleDict(dict(a=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), pair=Pair(4, 4)))
frozen, buffer = nn.Linear(4, 4).requires_grad_(False), torch.zeros(4, 4)
idx, tri = torch.tensor([2, 0, 3, 1]), torch.ones(4, 4).triu(1).bool()
optimizer, body = torch.optim.SGD(model.parameters(), 1e-6), Body(){call}
with summaryd.watch(model, optimizer, log_every=0) as watch:
    for step in range(3):
        y = model.a(x := torch.rand(4, 4) + 1)
        loss = (body(x, y) * y).square().mean()
        optimizer.zero_grad(); loss.backward(); optimizer.step(); watch.step(loss)
is_spoiled = not all(x.isfinite().all() for x in (loss, *model.parameters()))
"""


def program(chance, op, call):
    """Returns its text, and the number of its guilty line."""
    lines = chance.choices(LINES, k=chance.randint(2, 6))
    lines.insert(chance.randrange(len(lines)), chance.choice(FAULTS[op]) + "  # guilty")
    body = []
    for last, line in enumerate(lines, 1):
        names = {"N": last + 1, "A": last, "B": chance.randint(0, last)}
        body.append(re.sub(r"\b[NAB]\b", lambda found, at=names: f"t{at[found[0]]}", line))
    body = textwrap.indent("\n".join([*body, f"return t{len(lines) + 1}"]), " " * 8)
    text = PROGRAM.format(body=body, call=call)
    return text, text[: text.index("# guilty")].count("\n") + 1


@pytest.mark.usefixtures("writer")  # For its environment.
@pytest.mark.parametrize("call", ["", ".forward"], ids=["one call", "line by line"])
@pytest.mark.parametrize("op", FAULTS)
def test_the_step_the_op_and_the_line(box, op, call):
    chance, expected = random.Random(op + call), {}
    for number in range(50):
        text, line = program(chance, op, call)
        (path := box.path / f"{number}.py").write_text(text)
        with summaryd.SummaryWriter(box.path / f"run{number}"):
            exec(compile(text, path, "exec"), variables := {})
        if variables["is_spoiled"]:  # A `detach` may keep a bad gradient from every weight.
            expected[f"run{number}"] = [(2, op, f"{path}:{line}")]
    told = {run: [] for run in expected}
    for one in box.alerts(".", "--severity", "critical"):
        first, run = one["first"], one["run"].rpartition("/")[2]
        told.setdefault(run, []).append((one["step"], first.get("op"), first.get("source")))
    assert len(expected) > 20 and told == expected
