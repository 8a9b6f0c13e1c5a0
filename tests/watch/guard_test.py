"""Each way into the watch is made to fail in turn, and the job never notices."""

import json
import signal
import sys

import pytest
import torch

import summaryd
from summaryd._backends.torch import step as torch_step
from summaryd._process import guard
from support.sandbox import SUMMARYD, Child
from support.training import data, incidents, length, net, train

# Runs the job once to learn the entry points, and then in a forked child for each.
JOB = """
import collections, gc, json, os, sys, torch, torch._dynamo, summaryd
from torch import nn
from summaryd._process import guard
import summaryd._trainers.unmodified
torch.set_num_threads(1)
how, guard.is_strict = sys.argv[1], False

def job():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    scaler, criterion = torch.amp.GradScaler("cpu", enabled=how != "skip"), nn.MSELoss()
    try:
        model(torch.ones(5))
    except RuntimeError:
        pass
    optimizers = [torch.optim.Adam(part.parameters()) for part in (model[:2], model[2])]
    options = json.loads(os.environ.get("OPTIONS", "null"))
    watch = options is not None and summaryd.watch(model, optimizers, log_every=1, **options)
    for step in range(4):
        x = torch.rand(6, 4) * (float("nan") if step == 3 else 1)
        if step == 2:
            optimizers[1] = torch.optim.RMSprop(model[2].parameters())
        def closure():
            model.zero_grad()
            loss = criterion(model(watch.inputs(x) if watch else x), torch.ones(6, 1)) * 2
            scaler.scale(loss).backward()
            return loss
        result = [x.tolist() for x in model.state_dict().values()]
        if step == 1:
            loss = optimizers[0].step(closure)
        else:
            loss = closure()
            scaler.step(optimizers[0])
        scaler.step(optimizers[1])
        scaler.update()
        if watch:
            watch.step(loss)
    summaryd._writer.port.given_or_newest(None).flush(30)
    if watch:
        watch.close()
    return result, torch.rand(1).item()

def intercept(before):
    attempt = guard.Guard.attempt
    def heard(function):
        name = getattr(function, "__qualname__", "?")
        return lambda *args, **kwargs: (before(name), function(*args, **kwargs))[1]
    guard.Guard.attempt = lambda self, part, f, *a, **k: attempt(self, part, heard(f), *a, **k)
    entries = [x for x in gc.get_objects() if type(x) is type(job) and "guarded_part" in vars(x)]
    entries = [x for x in entries if "method" in x.__code__.co_freevars]  # Not their wrappers.
    for entry in entries:
        cell = entry.__closure__[entry.__code__.co_freevars.index("method")]
        cell.cell_contents = heard(cell.cell_contents)
    return [entry.__qualname__ for entry in entries]

def in_child(run, work):
    reader, sender = os.pipe()
    if (pid := os.fork()) == 0:
        writer = summaryd.SummaryWriter(run)
        os.write(sender, json.dumps(work()).encode())
        writer.close()
        os._exit(0)
    os.close(sender)
    with open(reader) as pipe:
        return [json.loads(pipe.read() or "null"), os.waitpid(pid, 0)[1]]

failing, reached = None, []
def before(name):
    reached.append(name)
    if name == failing:
        raise KeyError("planted")
known = intercept(before)
(expected, names), _ = in_child("healthy", lambda: (job(), sorted(set(reached))))
names = [name for name in names if name.startswith(tuple(sys.argv[2:]) or "")]
results = {}
for number, failing in enumerate(names):
    results[failing] = in_child(f"failing/{number}", job) == [expected, 0]
print(json.dumps({"same": results, "known": known}))
"""
WAYS = {
    "skip": ({"on_nonfinite": "skip"}, [], []),
    "ops=True": ({"ops": True}, [], ["OpTracer", "LiveFinder", "Updates.on_scaler", "_Adopter"]),
    "--watch": (None, ["--watch"], ["Script", "_Births", "Turns"]),
    "--ops": (None, ["--ops"], []),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_entry_point_fails_in_turn(box, way):
    options, flags, prefixes = WAYS[way]
    (box.path / "job.py").write_text(JOB)
    command = [*([SUMMARYD, "run", *flags, "--"] if flags else []), sys.executable, "job.py", way]
    done = Child(box, [*command, *prefixes], {"OPTIONS": json.dumps(options)}).finish()
    outcome = json.loads(done.stdout)
    assert [name for name, is_same in outcome["same"].items() if not is_same] == [], done.stderr
    assert len(outcome["same"]) >= {"skip": 30, "--ops": 3}.get(way, 5)
    told = box.alerts("failing", "--reason", "unchecked")
    runs = sorted(int(one["run"].rpartition("/")[2]) for one in told)
    assert runs == list(range(len(outcome["same"]))), list(enumerate(outcome["same"]))
    assert all(one["severity"] == "warning" and "planted" in one["message"] for one in told)
    if way == "--watch":
        own = {name for name in outcome["known"] if name.startswith(tuple(prefixes))}
        assert own <= set(outcome["same"])


class Timeout(Exception):
    pass


def keeps_its_place(number, frame):
    del number, frame
    raise Timeout


def uninstalls_itself(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    raise Timeout


@pytest.mark.parametrize("where", ["a check", "a replay"])
@pytest.mark.parametrize(
    "handler", [keeps_its_place, uninstalls_itself, signal.default_int_handler]
)
def test_what_a_signal_handler_raises_reaches_the_job(box, writer, monkeypatch, handler, where):
    monkeypatch.setattr(guard, "is_strict", False)

    def interrupt(*args):
        if summaryd._native.is_replaying() or where == "a check":
            signal.raise_signal(signal.SIGUSR1)
        return args[0]

    if where == "a check":
        monkeypatch.setattr(torch_step.TorchStep, "check", interrupt)
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(KeyboardInterrupt if handler is signal.default_int_handler else Timeout):
            train(
                net(interrupt=interrupt if where == "a replay" else abs, length=length), data(0.0)
            )
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        writer.close()
        signal.signal(signal.SIGUSR1, previous)
    assert not summaryd._native.is_replaying() and box.alerts(".", "--reason", "unchecked") == []


def test_the_jobs_own_error_and_a_wrong_call_pass_and_turn_nothing_off(box, writer, monkeypatch):
    monkeypatch.setattr(guard, "is_strict", False)
    model, error = net(), ZeroDivisionError()
    optimizer = torch.optim.SGD(model.parameters())
    watch = summaryd.watch(model, optimizer, on_nonfinite="skip")

    def closure():
        raise error

    with pytest.raises(ZeroDivisionError) as raised:
        optimizer.step(closure)
    output = model(data()[0])
    with pytest.raises(RuntimeError, match="shapes"):
        output @ output
    with pytest.raises(TypeError, match="text"):
        watch.step("loss")
    assert raised.value is error and not watch.watch.guard.off and incidents(box, writer) == []


def test_an_error_in_the_lookup_of_an_enum_is_not_a_signal_handlers():
    with pytest.raises(ValueError, match="not a valid") as raised:
        signal.Handlers(99)
    assert not guard.is_from_signal_handler(raised.value)
