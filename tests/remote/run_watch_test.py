"""`summaryd run --watch`, on scripts that have never heard of summaryd."""

import sys
import textwrap

import pytest

from support.forked import FORKED_RANKS, TORCHRUN, guilty_lines, place_of, run_each
from support.gloo import LEAVING
from support.sandbox import SUMMARYD, Child

BAD = 5
TORCH = f"""
import os, sys, torch
from torch import nn
torch.manual_seed(0)
faulty = True

class Unit(nn.Module):
    def forward(self, x):
        return x / x.norm(dim=-1, keepdim=True)  # guilty

def network(outputs=1):
    return nn.Sequential(nn.Linear(4, 4, bias=False), Unit(), nn.Linear(4, outputs))

def batches(count=9, bad={BAD}):
    x = torch.rand(count, 8, 4) + 0.5
    x[bad, 3] *= not faulty
    return x
"""
LOOP = """
model = network()
optimizer = torch.optim.Adam(model.parameters())
for x in batches():
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
print(model[0].weight.tolist(), torch.rand(1).item())
"""
GAN = """
from torch.utils.tensorboard import SummaryWriter
generator, critic = network(4), nn.Sequential(nn.Linear(4, 1))
own, other = (torch.optim.Adam(part.parameters()) for part in (generator, critic))
writer = SummaryWriter("logs")
for step, noise in enumerate(batches()):
    fake = generator(noise)
    other.zero_grad()
    (critic(fake.detach()) - critic(torch.rand(8, 4))).mean().backward()
    other.step()
    if step % {every} == 0:
        own.zero_grad()
        loss = -critic(fake).mean()
        loss.backward()
        own.step()
        writer.add_scalar("loss", loss, step)
"""
SCALED = """
model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=2.0**127)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for x in batches():
    optimizer.zero_grad()
    for part in x.chunk(2):
        scaler.scale((model(part) + 3).square().mean()).backward()
    scaler.step(optimizer)
    scaler.update()
"""
COMPILED_UPDATE = LOOP.replace("optimizer.step()", "update()").replace(
    "for x", "update = torch.compile(lambda: optimizer.step(), backend='aot_eager')\nfor x"
)
TRAINER = f"""
import transformers
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()
    def forward(self, x):
        return {{"loss": self.net(x).square().mean()}}
class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({{"x": row}} for row in batches(18, {2 * BAD + 1}).flatten(0, 1))
arguments = transformers.TrainingArguments(
    "out", max_steps=8, gradient_accumulation_steps=2, report_to="tensorboard", logging_steps=1,
    save_strategy="no", disable_tqdm=True)
transformers.Trainer(Model(), arguments, train_dataset=Rows()).train()
"""
LIGHTNING = """
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()
    def training_step(self, x):
        return self.net(x).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
lightning.Trainer(max_epochs=1, enable_progress_bar=False).fit(
    Model(), torch.utils.data.DataLoader(batches(), batch_size=None))
"""
# A2C makes one update in 5 steps of its environment, and acts on the bad observation before that.
BASELINES = f"""
import gymnasium, stable_baselines3
class Features(stable_baselines3.common.torch_layers.BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.net = network(4)
    def forward(self, x):
        return self.net(x)
class Blind(gymnasium.ObservationWrapper):
    seen = 0
    def observation(self, x):
        self.seen += 1
        return x * (not faulty or self.seen != {5 * BAD + 3})
stable_baselines3.A2C("MlpPolicy", Blind(gymnasium.make("CartPole-v1")), seed=0,
                      policy_kwargs={{"features_extractor_class": Features}}).learn(50)
"""
JOBS = {
    "loop": (LOOP, "1"),
    "GAN": (GAN.format(every=1), "generator.1"),
    "GAN with several turns of the critic": (GAN.format(every=3), "generator.1"),
    "scaler and micro-batches": (SCALED, "1"),
    "compiled update": (COMPILED_UPDATE, "1"),
    "Transformers": (TRAINER, "net.1"),
    "Lightning": (LIGHTNING, "net.1"),
    "Stable-Baselines3": (BASELINES, "features_extractor.net.1"),
}
(GUILTY_LINE,) = guilty_lines(TORCH)
# These take long to import, so they share one command.
LIBRARIES = "torch.utils.tensorboard, lightning, stable_baselines3, transformers.trainer"


def healthy(script):
    return script.replace("faulty = True", "faulty = False")


def start(box, code, *flags, launcher=(sys.executable,), env=None):
    (box.path / "train.py").write_text(code)
    return Child(box, [SUMMARYD, "run", *flags, "--", *launcher, "train.py"], env)


def the_incident(outcome):
    assert len(outcome.incidents) == 1, outcome.stderr
    return outcome.incidents[0]


def test_the_step_the_place_the_op_and_the_line_and_nothing_for_a_healthy_twin(box):
    scripts = {(job, "faulty"): TORCH + code for job, (code, _) in JOBS.items()}
    scripts |= {(job, "healthy"): healthy(TORCH) + code for job, (code, _) in JOBS.items()}
    outcomes = run_each(box, scripts, "--watch", imports=LIBRARIES)
    found = {job: list(map(place_of, outcomes[job, "faulty"].incidents)) for job in JOBS}
    assert found == {job: [(BAD, name, "div", GUILTY_LINE)] for job, (_, name) in JOBS.items()}
    for job in JOBS:
        assert outcomes[job, "faulty"].stderr.count("summaryd: watching ") == 1, job
        twin = outcomes[job, "healthy"]
        assert (twin.status, twin.incidents) == (0, []), (job, twin.stderr)
        assert "summaryd: warning" not in twin.stderr, job


COMPILED_STEP = """
model, scaler = network(), torch.amp.GradScaler("cpu", enabled={has_scaler})
optimizer = torch.optim.Adam(model.parameters())
@torch.compile(backend="aot_eager")
def step(x):
    optimizer.zero_grad()
    scaler.scale(model(x).square().mean()).backward()
    scaler.step(optimizer)
    scaler.update()
for x in batches(12):
    step(x)
"""
OWN_WATCH = LOOP.replace(
    "for x", "import summaryd; watch = summaryd.watch(model, optimizer)\nfor x"
).replace("r.step()", "r.step(); watch.step()")
NO_MODULE = """
x = torch.tensor([5.0], requires_grad=True)
optimizer = torch.optim.SGD([x], lr=1)
for step in range(9):
    optimizer.zero_grad()
    (x + 0 * x.sqrt()).sum().backward()
    optimizer.step()
"""


def test_a_compiled_step_a_watch_of_the_scripts_own_and_parameters_of_no_module(box):
    scripts = {scaled: COMPILED_STEP.format(has_scaler=scaled) for scaled in (False, True)}
    scripts |= {"own watch": OWN_WATCH, "no module": NO_MODULE}
    outcomes = run_each(box, {name: TORCH + code for name, code in scripts.items()}, "--watch")
    assert [one.stderr for one in outcomes.values() if one.status] == []

    for compiled in (outcomes[False], outcomes[True]):
        assert "recompile_limit" not in compiled.stderr
        (incident,) = box.alerts(compiled.folder, "--tensor", "loss")
        assert place_of(incident)[:2] == (BAD, "1") and incident["first"]["op"]

    own = outcomes["own watch"]
    assert the_incident(own)["step"] == BAD
    assert "watching" not in own.stderr and "summaryd: warning" not in own.stderr

    assert place_of(the_incident(outcomes["no module"]))[:3] == (BAD, "train.py", "sqrt")
    assert "watching 1 parameter of no module" in outcomes["no module"].stderr


def test_it_changes_no_result_and_names_its_run(box, capsys):
    script = healthy(TORCH) + LOOP
    watched = start(box, script, "--watch", env={"SUMMARYD_RUN": "mine"}).finish()
    exec(script, {})
    assert watched.stdout == capsys.readouterr().out and list(box.path.glob("mine/events.*"))
    assert "summaryd: watching Sequential, trained by Adam; the run is in mine\n" in watched.stderr


def test_flags_give_the_options(box):
    done = start(box, TORCH + LOOP, "--watch", "--on-nonfinite", "skip", "--no-replay").finish()
    assert "nan" not in done.stdout
    (incident,) = box.alerts(".", "--severity", "warning")
    assert (incident["skipped"], incident["replay"]) == (1, None)
    for flags in (
        ["--skip-spikes"],
        ["--watch", "--on-nonfinite", "x"],
        ["--watch", "--log-every=-1"],
    ):
        assert flags[-1].partition("=")[0] in box.cli("run", *flags, "true", expect=2).stderr


def test_each_model_of_a_sweep_in_a_child_process(box):
    sweep = f"{TORCH}for faulty in (False, True):{textwrap.indent(LOOP, '    ')}"
    code = f"""
import multiprocessing
child = multiprocessing.get_context("spawn").Process(target=exec, args=({sweep!r}, {{}}))
if __name__ == "__main__":
    child.start(), child.join()
"""
    start(box, code, "--watch").finish()
    (incident,) = box.alerts(".", "--severity", "warning")
    assert place_of(incident)[:3] == (BAD, "1", "div")


@pytest.mark.parametrize("flags", [[], ["--on-nonfinite", "skip", "--skip-spikes"]], ids=str)
def test_ranks_meet_in_the_run_of_rank_0(box, network, flags):
    code = """
        from summaryd import SummaryWriter
        torch.distributed.init_process_group("gloo")
        rank = torch.distributed.get_rank()
        writer, faulty = rank or SummaryWriter("logs"), rank == 1
        model = nn.parallel.DistributedDataParallel(network())
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        for step, x in enumerate(batches(60)):
            optimizer.zero_grad()
            (model(x) + 1 + 50 * (rank and step == 50)).square().mean().backward()
            optimizer.step()
        open(f"weights{rank}", "w").write(str(model.module[2].bias.item()))
        leave_group()
    """
    launcher = *network.node.enter, *(FORKED_RANKS if flags else TORCHRUN)
    script = TORCH + LEAVING + textwrap.dedent(code)
    start(box, script, "--watch", *flags, launcher=launcher).finish()
    (incident,) = box.alerts(".", "--severity", "warning")
    assert place_of(incident)[:3] == (BAD, "1", "div")
    assert (incident["run"], incident["first"]["rank"]) == ("logs", 1)
    if flags:
        (spike,) = box.alerts(".", "--reason", "spike")
        assert (incident["skipped"], spike["skipped"], spike["first"]["rank"]) == (1, 1, 1)
        assert (box.path / "weights0").read_text() == (box.path / "weights1").read_text() != "nan"


def test_it_warns_if_it_found_nothing(box):
    assert "warning: --watch " in start(box, "print(1)", "--watch").finish().stderr


KERAS = f"""
import keras, numpy as np
class Unit(keras.layers.Layer):
    def call(self, x):
        return x / keras.ops.sum(x, -1, keepdims=True)  # guilty
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, use_bias=False), Unit(),
                          keras.layers.Dense(1)])
model.compile("sgd", "mse")
x = np.ones((64, 4), "f")
faulty = True
x[{8 * BAD + 3}] *= not faulty
model.fit(x, np.ones(64), batch_size=8, shuffle=False, verbose=0)
"""


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_keras(box, backend):
    scripts = {"faulty": KERAS, "healthy": healthy(KERAS)}
    outcomes = run_each(box, scripts, "--watch", imports="keras", env={"KERAS_BACKEND": backend})
    for outcome in outcomes.values():
        assert outcome.status == 0, outcome.stderr
        assert outcome.stderr.count("summaryd: watching the Keras model") == 1
    assert box.alerts(outcomes["healthy"].folder) == []
    step, name, op, source = place_of(the_incident(outcomes["faulty"]))
    assert (step, name, [source]) == (BAD, "unit", guilty_lines(KERAS)) and "div" in op.lower()
