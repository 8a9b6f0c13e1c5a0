"""`summaryd run --ops`, on scripts that have never heard of summaryd."""

import sys
import textwrap

import pytest

from support.forked import FORKED_RANKS, guilty_lines, place_of, run_each
from support.gloo import LEAVING
from support.sandbox import SUMMARYD, Child

TORCH = """
import os, threading, torch
from torch import nn
from torch.nn import functional as F
torch.manual_seed(0)
x = torch.tensor([[2.0, -1], [3, 4]])
zeros = torch.zeros(2, 3, requires_grad=True)
hits, counts = torch.tensor([1.0, 0]), torch.tensor([2.0, 0])
saturated = torch.tensor([[0.0, 200]]).softmax(-1)

def ctc(**options):
    scores = torch.rand(3, 2, 4, requires_grad=True).log_softmax(2)
    return F.ctc_loss(scores, torch.tensor([[1, 2, 0], [1, 1, 1]]), [3, 3], [2, 3], **options)

def train_scaled(scaler, extra=lambda y: 0, steps=12, **options):
    model = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 1))
    optimizer, first = torch.optim.Adam(model.parameters(), **options), scaler.get_scale()
    for step in range(steps):
        optimizer.zero_grad(set_to_none=step % 2)
        with torch.autocast("cpu", torch.float16):
            y = model(x).float()
        scaler.scale((y + 9).square().mean() + extra(y)).backward()
        scaler.unscale_(optimizer)
        print(nn.utils.clip_grad_norm_(model.parameters(), 1).item())
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < first
"""
# Ends a script with no chance to report later.
KILLED = "\nimport summaryd._writer.port as port; port.find().flush(30); os.kill(os.getpid(), 9)"
HARMLESS = {
    "masks and constants": """
        mask = torch.ones(2, 2).tril().log()
        print((x + mask).masked_fill(x < 0, float("-inf")).softmax(-1), x + mask, mask)
        print(torch.full((2,), float("nan")) + 1, x.masked_fill(x < 0, float("-inf")).min())
        torch.save(mask, "mask.pt")
    """,
    "inside a derivative": """
        for function in (torch.norm, torch.std, lambda x: x.pow(torch.ones(3)), F.normalize):
            function(zeros).sum().backward()
        scores = torch.rand(5, 1, 4, requires_grad=True).log_softmax(2)
        F.ctc_loss(scores, torch.tensor([[1, 2]]), [5], [2]).backward()
        assert zeros.grad.isfinite().all()
    """,
    "nanmean": "ratio = hits / counts; print((ratio * 100).nanmean())",
    "nanmean, many steps later": """
        optimizer, ratios = torch.optim.SGD([zeros], 1), []
        for step in range(5):
            ratios.append(hits / counts)
            optimizer.step()
        print(torch.stack(ratios).nanmean(0)[0].item())
    """,
    "other ways to drop": """
        print((hits / counts).nan_to_num(), torch.where(counts > 0, hits / counts, 0))
        a, b, c, d = (hits / counts for _ in range(4))
        a[a.isnan()], b[1] = 0, 0
        print(a, b, c[~c.isnan()], d[:1], F.layer_norm(hits / counts, [2]).nan_to_num_())
    """,
    "a log of 0 as a mask": "(zeros + 1).tril().detach().requires_grad_().log().softmax(-1)",
    "a sigmoid by hand": "print(1 / (1 + (x * 200).exp()))",
    "zero_infinity": "(loss := ctc(zero_infinity=True)).backward(); print(loss)",
    "a scaler": "train_scaled(torch.amp.GradScaler('cpu'))",
    "a scaler, fused": "train_scaled(torch.amp.GradScaler('cpu'), fused=True)",
    "a scaled loss": "train_scaled(torch.amp.GradScaler('cpu', init_scale=2.0**127))",
    "a scaler by hand": """
        (zeros.half().float() * 1e6).sum().backward()
        assert not zeros.grad.isfinite().all()
    """,
}
# The op to name, and the script.
HARMFUL = {
    "compiled, on a thread": (
        "log",
        """
        def work():
            print(torch.compile(lambda x: x.log() * 2)(x).sum())  # guilty
        (thread := threading.Thread(target=work)).start(), thread.join()
        """,
    ),
    "never used": ("log", "x.log()  # guilty"),
    "alive at the exit": ("log", "kept = x.log()  # guilty"),
    "only tested": ("log", "print(x.log().isnan().any())  # guilty"),
    "an argmax": ("log", "print(x.log().argmax())  # guilty"),
    "a gradient": ("sqrt", "zeros.sqrt().sum().backward()  # guilty"),
    "a gradient of torch.func": (
        "sqrt",
        "torch.func.vmap(torch.func.grad(torch.sqrt))(torch.zeros(3))  # guilty",
    ),
    "a norm that overflows": (
        "pow",
        "squares = (x.half() * 200).pow(2)  # guilty\nprint(x * squares.mean().rsqrt())",
    ),
    "in a loader's worker": (
        "reciprocal",
        """
        def collate(rows):
            return torch.utils.data.default_collate([1 / row for row in rows])  # guilty
        list(torch.utils.data.DataLoader(counts, 2, num_workers=1, collate_fn=collate))
        """,
    ),
    "no zero_infinity": ("_ctc_loss", "ctc().backward()"),
    "a log of 0 in a sum": (
        "log",
        "logs = saturated.log()  # guilty\nprint((hits * -logs).sum())",
    ),
    "a log of 0 times 0": (
        "log",
        "logs = saturated.log()  # guilty\nprint((saturated * logs).sum())",
    ),
    "a log of 0 in nll_loss": (
        "log",
        "logs = saturated.log()  # guilty\nprint(F.nll_loss(logs, torch.tensor([0])))",
    ),
    "a masked row": (
        "_softmax",
        "mask = torch.ones(2, 2).tril(-1).log()\nprint((x + mask).softmax(-1))  # guilty",
    ),
    "dropped, but not from the gradient": (
        "sqrt",
        """
        roots = (zeros - 1).sqrt()  # guilty
        torch.where(zeros > 1, roots, 0).sum().backward()
        """,
    ),
    "a forward NaN under a scaler": (
        "log",
        "train_scaled(torch.amp.GradScaler('cpu'), lambda y: (-y.abs()).log().sum())  # guilty",
    ),
    "a scaler that never recovers": (
        "sqrt",
        "train_scaled(torch.amp.GradScaler('cpu', 4), lambda y: (y * 0).sqrt().sum())  # guilty",
    ),
}
# Each is told at once, although something else has dropped the value.
HARMFUL |= {
    use: ("div", f"ratio = hits / counts  # guilty\nratio.nanmean()\n{use}{KILLED}")
    for use in (
        "print(ratio)",
        "ratio[1].item()",
        "ratio.tolist()",
        "ratio.numpy()",
        "torch.save(ratio, 'ratio.pt')",
        "(zeros.sum() * ratio.sum()).backward()",
        "try: ratio.multinomial(1)\nexcept RuntimeError: pass",
        "zeros.grad = ratio[:, None].repeat(1, 3); torch.optim.SGD([zeros], 1).step()",
    )
}


def blamed(outcome):
    return [(one["severity"], *place_of(one)[2:]) for one in outcome.incidents]


def test_a_value_pages_only_if_it_reaches_a_result(box):
    scripts = HARMLESS | {name: code for name, (_, code) in HARMFUL.items()}
    scripts = {name: TORCH + textwrap.dedent(code) for name, code in scripts.items()}
    outcomes = run_each(box, scripts, "--ops")
    assert {name: x.stderr for name, x in outcomes.items() if x.status not in (0, -9)} == {}
    expected = {name: [] for name in HARMLESS}
    for name, (op, _) in HARMFUL.items():
        (line,) = guilty_lines(scripts[name]) or ["train.py:13"]
        expected[name] = [("critical", op, line)]
    assert {name: blamed(outcome) for name, outcome in outcomes.items()} == expected
    told = outcomes["compiled, on a thread"]
    facts = told.incidents[0]["first"]["facts"]
    assert facts == "log of 1 value below 0, the least -1" and facts in told.stderr
    assert "nan" in told.stdout


MODEL = """
import copy, torch
from torch import nn
from summaryd import SummaryWriter
torch.manual_seed(0)

class Unit(nn.Module):
    def forward(self, x):
        return x / x.square().sum(-1, keepdim=True).sqrt()

class Length(nn.Module):
    def forward(self, x):
        return x * x.square().sum(-1, keepdim=True).sqrt()

def network(kind=Unit):
    return nn.Sequential(nn.Linear(4, 4, bias=False), nn.Sequential(kind()), nn.Linear(4, 1))

def batches(bad=3):
    x = torch.rand(6, 8, 4) + 0.5
    x[bad : bad + 1, 2] = 0
    return x

def train(model, data, after=lambda step, loss: None, weigh=lambda x: 1):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, x in enumerate(data):
        weight = weigh(x)
        optimizer.zero_grad()
        (loss := (model(x) * weight).square().mean()).backward()
        optimizer.step()
        after(step, loss)
"""
UNIT, LENGTH = ("div", "train.py:9"), ("sqrt", "train.py:13")
LAST = f"train.py:{len(MODEL.splitlines()) + 1}"
# Each has one cause: the script, and then the step, the name, the op and the line.
PLACES = {
    "forward": ("train(network(), batches())", 3, "1.0", *UNIT),
    "backward": ("train(network(Length), batches())", 3, "1.0", *LENGTH),
    "a copy": ("train(copy.deepcopy(network()), batches())", 3, "1.0", *UNIT),
    "a logged loss": (
        "w = SummaryWriter('logs')\n"
        "train(network(), batches(), lambda step, loss: w.add_scalar('loss', loss, step))",
        *(3, "1.0", *UNIT),
    ),
    "a logged output": (
        "with SummaryWriter('logs') as w, torch.no_grad():\n"
        "    for step, x in enumerate(batches(0)): w.add_scalar('y', network()(x).sum(), step)",
        *(0, "1.0", *UNIT),
    ),
    "a part that is called": ("model = network(); print(model[1](batches()[3]))", 0, "1.0", *UNIT),
    "a metric beside the training": (
        "train(network(), batches(9), lambda step, _: print(1 / torch.tensor(step - 2.0)))",
        *(3, LAST, "reciprocal", LAST),
    ),
    "weights from outside the model": (
        "train(network(), batches(9), weigh=lambda x, all=iter(batches()): 1 / next(all)[:, :1])",
        *(3, None, "reciprocal", LAST),
    ),
    "made steps before it is used": (
        "all = iter(1 / batches()); train(network(), batches(9), weigh=lambda x: next(all)[:, :1])",
        *(None, None, "reciprocal", LAST),
    ),
}


@pytest.mark.parametrize("flags", [["--ops"], ["--watch", "--ops"]], ids=" ".join)
def test_one_cause_is_one_incident_with_its_step_and_its_layer(box, flags):
    scripts = {name: MODEL + code for name, (code, *_) in PLACES.items()}
    for name, outcome in run_each(box, scripts, *flags).items():
        assert outcome.status == 0 and len(outcome.incidents) == 1, (name, outcome.stderr)
        (incident,) = outcome.incidents
        found = zip(place_of(incident), PLACES[name][1:], strict=True)
        assert all(wanted in (None, got) for got, wanted in found), (name, place_of(incident))
        assert incident["severity"] == "critical"
        if name == "forward":
            assert all(x in str(incident["first"]["stack"]) for x in ("train", "forward"))
        if "--watch" in flags and name in ("forward", "backward"):
            assert incident["evidence"], name


def test_a_watch_that_skips_counts_in_the_same_incident(box):
    scripts = {name: MODEL + PLACES[name][0] for name in ("forward", "backward")}
    flags = "--watch", "--ops", "--on-nonfinite", "skip"
    outcomes = run_each(box, scripts, *flags)
    for name, outcome in outcomes.items():
        found = [(place_of(one), one["skipped"]) for one in outcome.incidents]
        assert found == [(PLACES[name][1:], 1)], outcome.stderr


def start(box, code, *flags, launcher=(sys.executable,)):
    (box.path / "train.py").write_text(code)
    return Child(box, [SUMMARYD, "run", *flags, "--", *launcher, "train.py"])


def test_a_crash_joins_the_incident_in_the_scripts_closed_run(box):
    code = "with SummaryWriter('logs'): y = network()(batches()[3])\nassert y.isfinite().all()"
    start(box, MODEL + code, "--ops").finish(1)
    (incident,) = box.alerts()
    assert (incident["run"], *place_of(incident)[1:]) == ("logs", "1.0", *UNIT)
    assert incident["exit"]["type"] == "AssertionError"


RANKS = """
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
writer = rank or SummaryWriter("logs")
train(nn.parallel.DistributedDataParallel(network()), batches(3 if rank else 9))
leave_group()
"""


@pytest.mark.parametrize("flags", [["--ops"], ["--watch", "--ops"]], ids=" ".join)
def test_the_rank_that_made_the_value_tells_the_run_of_rank_0(box, network, flags):
    start(
        box, MODEL + LEAVING + RANKS, *flags, launcher=(*network.node.enter, *FORKED_RANKS)
    ).finish()
    (incident,) = box.alerts(".", "--severity", "warning")
    assert place_of(incident) == (3, "1.0", *UNIT)
    assert (incident["run"], incident["first"]["rank"]) == ("logs", 1)


def test_it_warns_if_it_checked_nothing(box):
    assert "warning: --ops " in start(box, "print(1)", "--ops").finish().stderr


TENSORFLOW = """
import os, tensorflow as tf
x = tf.constant([[2.0, -1], [3, 4]])
mask = tf.math.log(tf.constant([[1.0, 0], [1, 1]]))
tf.nn.softmax(tf.where(x < 0, float("-inf"), x + mask)), tf.fill([2], float("nan")) + 1
ratio = tf.constant([1.0, 0]) / tf.constant([2.0, 0])
print(tf.experimental.numpy.nanmean(ratio), tf.where(x > 0, tf.sqrt(x), 0))
"""


def test_tensorflow(box):
    scripts = {
        "harmless": "",
        "traced": "print(tf.reduce_sum(tf.function(lambda x: tf.math.log(x) * 2)(x)))  # guilty",
        "never used": "tf.math.log(x)  # guilty",
        "a log of 0": "logs = tf.math.log(tf.nn.softmax([0.0, 200]))  # guilty\n"
        "float(tf.reduce_sum([1.0, 0] * -logs))" + KILLED,
        "an update": "step = tf.math.log(x)  # guilty\ntf.Variable(x).assign_sub(step)" + KILLED,
    }
    scripts = {name: TENSORFLOW + code for name, code in scripts.items()}
    outcomes = run_each(box, scripts, "--ops", imports="tensorflow")
    assert {name: x.stderr for name, x in outcomes.items() if x.status not in (0, -9)} == {}
    assert {name: blamed(outcome) for name, outcome in outcomes.items()} == {
        name: [("critical", "Log", line) for line in guilty_lines(code)]
        for name, code in scripts.items()
    }
    told = outcomes["traced"]
    facts = told.incidents[0]["first"]["facts"]
    assert facts == "log of 1 value below 0, the least -1" and facts in told.stderr
    assert "nan" in told.stdout
