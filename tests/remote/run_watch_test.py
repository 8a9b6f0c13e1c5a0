"""`summaryd run --watch` and `--ops`, on scripts that have never heard of summaryd."""

import json
import sys
import textwrap

import pytest

from support.gloo import LEAVING
from support.sandbox import SUMMARYD, Child

BAD = 5
TORCH = f"""
import os, sys, torch
from torch import nn
torch.manual_seed(0)
faulty = sys.argv[1] == "faulty"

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
GUILTY_LINE = 1 + next(i for i, line in enumerate(TORCH.splitlines()) if "# guilty" in line)


def start(box, code, *flags, twin="faulty", launcher=(sys.executable,), env=None):
    (box.path / "train.py").write_text(code)
    return Child(box, [SUMMARYD, "run", *flags, "--", *launcher, "train.py", twin], env)


def the_incident(box):
    (incident,) = box.alerts(".", "--severity", "warning")
    return incident


def place_of(incident):
    first = incident["first"]
    return incident["step"], first["name"], first.get("op"), first.get("source", "").split("/")[-1]


@pytest.mark.parametrize("job", JOBS)
def test_the_step_the_place_the_op_and_the_line(box, job):
    code, name = JOBS[job]
    done = start(box, TORCH + code, "--watch").finish(None)
    assert place_of(the_incident(box)) == (BAD, name, "div", f"train.py:{GUILTY_LINE}"), done.stderr
    assert done.stderr.count("summaryd: watching ") == 1


@pytest.mark.parametrize("job", JOBS)
def test_a_healthy_twin_gives_nothing(box, job):
    done = start(box, TORCH + JOBS[job][0], "--watch", twin="healthy").finish()
    assert box.alerts(".", "--severity", "warning") == [] and "summaryd: warning" not in done.stderr


@pytest.mark.parametrize("has_scaler", [False, True])
def test_a_step_that_is_compiled_as_a_whole(box, has_scaler):
    code = f"""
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
    done = start(box, TORCH + textwrap.dedent(code), "--watch").finish()
    assert "recompile_limit" not in done.stderr
    (incident,) = box.alerts(".", "--tensor", "loss")
    assert place_of(incident)[:2] == (BAD, "loss")


def test_it_changes_no_result_and_names_its_run(box):
    env = {"SUMMARYD_RUN": "mine"}
    watched = start(box, TORCH + LOOP, "--watch", twin="healthy", env=env).finish()
    plain = Child(box, [sys.executable, "train.py", "healthy"]).finish()
    assert watched.stdout == plain.stdout and list(box.path.glob("mine/events.*"))
    assert "summaryd: watching Sequential, trained by Adam; the run is in mine\n" in watched.stderr


def test_flags_give_the_options(box):
    done = start(box, TORCH + LOOP, "--watch", "--on-nonfinite", "skip", "--no-replay").finish()
    assert "nan" not in done.stdout
    assert [the_incident(box)[key] for key in ("skipped", "replay")] == [1, None]
    for flags in (
        ["--skip-spikes"],
        ["--watch", "--on-nonfinite", "x"],
        ["--watch", "--log-every=-1"],
    ):
        assert flags[-1].partition("=")[0] in box.cli("run", *flags, "true", expect=2).stderr


def test_a_scripts_own_watch_is_left_alone(box):
    code = LOOP.replace("for x", "import summaryd; watch = summaryd.watch(model, optimizer)\nfor x")
    done = start(
        box, TORCH + code.replace("r.step()", "r.step(); watch.step()"), "--watch"
    ).finish()
    assert the_incident(box)["step"] == BAD
    assert "watching" not in done.stderr and "summaryd: warning" not in done.stderr


def test_parameters_of_no_module(box):
    code = """
        x = torch.tensor([5.0], requires_grad=True)
        optimizer = torch.optim.SGD([x], lr=1)
        for step in range(9):
            optimizer.zero_grad()
            (x + 0 * x.sqrt()).sum().backward()
            optimizer.step()
    """
    done = start(box, TORCH + textwrap.dedent(code), "--watch").finish()
    assert place_of(the_incident(box))[:2] == (BAD, "param_groups[0][0]")
    assert "watching 1 parameter of no module" in done.stderr


def test_each_model_of_a_sweep_in_a_child_process(box):
    code = f"""
def sweep():
    global faulty
    for faulty in (False, True):
{textwrap.indent(LOOP, " " * 8)}
if __name__ == "__main__":
    child = torch.multiprocessing.get_context("spawn").Process(target=sweep)
    child.start(), child.join()
"""
    start(box, TORCH + code, "--watch").finish()
    assert place_of(the_incident(box))[:3] == (BAD, "1", "div")


@pytest.mark.parametrize("flags", [[], ["--on-nonfinite", "skip", "--skip-spikes"]], ids=str)
def test_ranks_meet_in_the_run_of_rank_0(box, network, flags):
    code = """
        from torch.utils.tensorboard import SummaryWriter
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
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    launcher = *network.node.enter, *torchrun
    script = TORCH + LEAVING + textwrap.dedent(code)
    start(box, script, "--watch", *flags, launcher=launcher).finish()
    incident = the_incident(box)
    assert place_of(incident)[:3] == (BAD, "1", "div")
    assert (incident["run"], incident["first"]["rank"]) == ("logs", 1)
    if flags:
        (spike,) = box.alerts(".", "--reason", "spike")
        assert (incident["skipped"], spike["skipped"], spike["first"]["rank"]) == (1, 1, 1)
        assert (box.path / "weights0").read_text() == (box.path / "weights1").read_text() != "nan"


@pytest.mark.parametrize("flag", ["--watch", "--ops"])
def test_it_warns_if_it_found_nothing(box, flag):
    assert f"warning: {flag} " in start(box, "print(1)", flag).finish().stderr


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
@pytest.mark.parametrize("twin", ["faulty", "healthy"])
def test_keras(box, backend, twin):
    code = f"""
        import sys, keras, numpy as np
        class Unit(keras.layers.Layer):
            def call(self, x):
                return x / keras.ops.sum(x, -1, keepdims=True)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, use_bias=False), Unit(),
                                  keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        x = np.ones((64, 4), "f")
        x[{8 * BAD + 3}] *= sys.argv[1] != "faulty"
        model.fit(x, np.ones(64), batch_size=8, shuffle=False, verbose=0)
    """
    done = start(
        box, textwrap.dedent(code), "--watch", twin=twin, env={"KERAS_BACKEND": backend}
    ).finish()
    assert done.stderr.count("summaryd: watching the Keras model") == 1
    if twin == "healthy":
        assert box.alerts() == []
    else:
        step, name, op, source = place_of(the_incident(box))
        assert (step, name, source) == (BAD, "unit", "train.py:5") and "div" in op.lower()


OPS = {
    "torch": """
        import threading, torch
        x = torch.tensor([[2.0, -1], [3, 4]])
        mask = torch.ones(2, 2).tril().log()
        (x + mask).masked_fill(x < 0, float("-inf")).softmax(-1), torch.full((2,), float("nan")) + 1
        def work():
            print(torch.compile(lambda x: x.log() * 2)(x).sum())
        (thread := threading.Thread(target=work)).start(), thread.join()
    """,
    "tensorflow": """
        import tensorflow as tf
        x = tf.constant([[2.0, -1], [3, 4]])
        mask = tf.math.log(tf.constant([[1.0, 0], [1, 1]]))
        tf.nn.softmax(tf.where(x < 0, float("-inf"), x + mask)), tf.fill([2], float("nan")) + 1
        def work():
            print(tf.reduce_sum(tf.function(lambda x: tf.math.log(x) * 2)(x)))
        work()
    """,
}


@pytest.mark.parametrize("framework", OPS)
def test_ops_names_the_first_op_and_no_mask_or_constant(box, framework):
    done = start(box, textwrap.dedent(OPS[framework]), "--ops").finish()
    (incident,) = box.alerts()
    first = incident["first"]
    assert (incident["severity"], first["op"].lower()) == ("critical", "log"), json.dumps(first)
    assert first["source"].endswith("train.py:7") and "nan" in done.stdout
    assert (
        first["facts"] == "log of 1 value below 0, the least -1" and first["facts"] in done.stderr
    )


def test_ops_passes_over_what_pytorch_makes_and_discards_inside_an_op(box):
    code = """
        import torch
        from torch.nn import functional as F
        zeros = torch.zeros(2, 3, requires_grad=True)
        for function in (torch.norm, torch.std, lambda x: x.pow(torch.ones(3)), F.normalize):
            function(zeros).sum().backward()
        scores = torch.rand(5, 1, 4, requires_grad=True).log_softmax(2)
        F.ctc_loss(scores, torch.tensor([[1, 2]]), [5], [2]).backward()
        assert zeros.grad.isfinite().all()
        zeros.sqrt().sum().backward()
        torch.func.vmap(torch.func.grad(torch.sqrt))(torch.zeros(3))
    """
    start(box, textwrap.dedent(code), "--ops").finish()
    assert [place_of(one)[2:] for one in box.alerts()] == [
        ("sqrt", f"train.py:{n}") for n in (10, 11)
    ]
