"""`summaryd run --watch` on scripts that make many models or many optimizers."""

import json
import sys
import textwrap

import pytest

from support.sandbox import SUMMARYD, Child

HEAD = """
import copy, gc, json, sys, threading, weakref, torch
from torch import nn
torch.manual_seed(0)
def network():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01)
def fit(model, optimizers, bad, steps=4):
    for step in range(steps):
        model.zero_grad()
        model(torch.rand(8, 4) * (float("nan") if step == bad else 1)).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
    assert all(x.isfinite().all() for x in model.state_dict().values())
"""
# Each gives the step and the count of skipped updates of each incident.
SCRIPTS = {
    "models made beforehand": (
        """
        models = [network() for _ in range(5)]
        for number, (model, optimizer) in enumerate([(x, sgd(x)) for x in models]):
            fit(model, [optimizer], bad=number - 2)
        """,
        [(0, 1), (1, 1), (2, 1)],
    ),
    "a new optimizer in each round": (
        """
        model = network()
        for number in range(30):
            fit(model, [sgd(model)], bad=2 if number == 25 else None)
        """,
        [(102, 1)],
    ),
    "a new optimizer for a part": (
        """
        model = network()
        fit(model, [sgd(model)], bad=None)
        fit(model, [sgd(model[2])], bad=1)
        """,
        [(5, 1)],
    ),
    "optimizers that share weights": (
        """
        model = network()
        fit(model, [sgd(model[0]), sgd(model)], bad=3)
        """,
        [(3, 2)],
    ),
    "a weight that is renamed": (
        """
        from torch.nn.utils import prune
        optimizer = sgd(model := network())
        fit(model, [optimizer], bad=None)
        prune.l1_unstructured(model[0], "weight", 0.3)
        fit(model, [optimizer], bad=1)
        """,
        [(5, 1)],
    ),
    "parts in a dict": (
        """
        parts = {"body": network(), "head": nn.Linear(1, 1)}
        optimizers = [sgd(x) for x in parts.values()]
        for scale in (1, 1, float("nan"), 1):
            [x.zero_grad() for x in optimizers]
            parts["head"](parts["body"](torch.rand(8, 4) * scale)).sum().backward()
            [x.step() for x in optimizers]
        """,
        [(2, 2)],
    ),
    "a GAN in a list": (
        """
        models = [network(), nn.Linear(1, 1)]
        optimizers = list(map(sgd, models))
        for scale in (1, 1, float("nan"), 1):
            fake = models[0](torch.rand(8, 4) * scale)
            for optimizer, x in ((optimizers[1], fake.detach()), (optimizers[0], fake)):
                optimizer.zero_grad(), models[1](x).sum().backward(), optimizer.step()
        """,
        [(2, 2)],
    ),
    "a temperature with an optimizer of its own": (
        """
        temperature = torch.zeros(1, requires_grad=True)
        optimizer, other = sgd(model := network()), torch.optim.SGD([temperature], 0.01)
        for step in range(4):
            fit(model, [optimizer], bad=0 if step == 3 else None, steps=1)
            if step < 3:
                temperature.exp().backward(), other.step()
        """,
        [(3, 1)],
    ),
    "optimizers inside another": (
        """
        class Both(torch.optim.Optimizer):
            def __init__(self, model):
                super().__init__(model.parameters(), {})
                self.inner = [sgd(model[0]), sgd(model[1:])]
            def step(self):
                return [x.step() for x in self.inner]
        fit(model := network(), [Both(model)], bad=3)
        """,
        [(3, 1)],
    ),
    "a call in a DataLoader's worker": (
        """
        optimizer = sgd(model := network())
        def embed(items):
            return model[0](torch.stack(items)).detach()
        list(torch.utils.data.DataLoader(torch.rand(4, 4), 2, collate_fn=embed, num_workers=1))
        fit(model, [optimizer], bad=1)
        """,
        [(1, 1)],
    ),
    "copies of one model": (
        """
        server = network()
        for number in range(30):
            model = copy.deepcopy(server)
            fit(model, [sgd(model)], bad=0 if number == 29 else None)
            server.load_state_dict(model.state_dict())
        """,
        [(0, 1)],
    ),
    "new heads on one body": (
        """
        body = network()
        for number in range(5):
            model = nn.Sequential(body, nn.Linear(1, 1))
            fit(model, [sgd(model)], bad=1 if number == 3 else None)
        """,
        [(1, 1)],
    ),
    "an optimizer for each parameter": (
        """
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(20)))
        fit(model, [torch.optim.Adam([x]) for x in model.parameters()], bad=2)
        """,
        [(2, 40)],
    ),
    "updates inside the backward pass": (
        """
        model = network()
        own = {x: torch.optim.Adam([x]) for x in model.parameters()}
        for x in own:
            x.register_post_accumulate_grad_hook(lambda x: (own[x].step(), own[x].zero_grad())[1])
        fit(model, [], bad=2)
        """,
        [(2, 6)],
    ),
    "a model in each thread": (
        """
        def work(bad):
            model = network()
            fit(model, [sgd(model)], bad, steps=60)
            done.append(bad)
        done, threads = [], [threading.Thread(target=work, args=(x,)) for x in (None, 30, 50)]
        sys.setswitchinterval(1e-4)
        [x.start() for x in threads], [x.join() for x in threads]
        assert len(done) == 3
        """,
        [(30, 1), (50, 1)],
    ),
}


def run(box, code):
    (box.path / "train.py").write_text(HEAD + textwrap.dedent(code))
    command = [SUMMARYD, "run", "--watch", "--on-nonfinite", "skip", "--", sys.executable]
    done = Child(box, [*command, "train.py"]).finish()
    assert "summaryd: warning" not in done.stderr
    found = box.alerts(".", "--severity", "warning")
    assert {one["first"]["phase"] for one in found} == {"input"}
    return done, sorted((one["step"], one["skipped"]) for one in found)


@pytest.mark.parametrize("script", SCRIPTS)
def test_each_update_is_guarded_and_each_model_has_its_own_counts(box, script):
    code, expected = SCRIPTS[script]
    assert run(box, code)[1] == expected


@pytest.mark.parametrize("keeps", [False, True])
def test_a_sweep_of_200_models_has_a_flat_cost(box, keeps):
    code = f"""
        calls, kept, references = [], [], []
        def count(frame, event, argument):
            calls[-1] += event == "call"
        for number in range(200):
            calls.append(0)
            sys.setprofile(count if number in (20, 198) else None)
            model = network()
            fit(model, [sgd(model)], bad=3 if number == 199 else None)
            kept += [model] * {keeps}
            references.append(weakref.ref(model))
        gc.collect()
        print(json.dumps([calls[20], calls[198], sum(x() is not None for x in references)]))
    """
    done, found = run(box, code)
    early, late, alive = json.loads(done.stdout)
    assert found == [(3, 1)] and alive == (200 if keeps else 1)
    assert late < 1.1 * early
