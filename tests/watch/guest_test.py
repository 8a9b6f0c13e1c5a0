"""A watch keeps nothing that the job has dropped, and leaves no mark on it."""

import _thread
import collections
import contextlib
import dataclasses
import functools
import gc
import itertools
import logging
import math
import os
import queue
import signal
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.mutation_guard import GenerationTracker
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode
from torch.amp.grad_scaler import GradScaler
from torch.utils.flop_counter import FlopCounterMode

import summaryd
from summaryd._backends.torch import recorder
from summaryd._watch import keeping
from summaryd._watch.watch import open_watches
from support import events
from support.training import (
    BAD,
    STEPS,
    Apply,
    cause,
    data,
    incidents,
    length,
    net,
    one_step,
    sgd,
    squared,
    train,
)


def op_found(box, writer):
    (incident,) = incidents(box, writer)
    return incident["step"], incident["first"].get("op"), incident["replay"]


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


# What it keeps.


@pytest.mark.parametrize("options", [{}, {"ops": True}, {"on_nonfinite": "skip"}], ids=str)
@pytest.mark.parametrize("interrupted", [False, True])
def test_a_dropped_model_is_freed_and_ends_its_watch(box, writer, options, interrupted):
    def trial():
        model, x = net(norm=nn.BatchNorm1d(4)), data()[0].clone()
        optimizer = torch.optim.Adam(model.parameters())
        watch = summaryd.watch(model, optimizer, **options)
        watch.step(one_step(model, optimizer, x))
        if interrupted:
            one_step(model, optimizer, x)
        held = model, optimizer, x, model.fc.weight, model.fc.weight.grad, model.norm.running_mean
        return watch, list(map(weakref.ref, held))

    watches, references = zip(*(trial() for _ in range(3)), strict=True)
    gc.collect()
    assert [reference() for each in references for reference in each] == [None] * 18
    net()(data()[0])
    assert open_watches() == [] and incidents(box, writer) == []
    watches[0].step(math.nan)


def test_a_container_that_was_made_for_the_call_does_not_end_the_watch(box, writer):
    body, head = net(length=length), nn.Linear(1, 1)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.01)
    watch = summaryd.watch(nn.ModuleDict({"body": body, "head": head}), optimizer)
    gc.collect()
    for x in data(0.0):
        watch.step(one_step(lambda x: head(body(x)), optimizer, x))
    assert cause(box, writer) == ("critical", BAD, "backward", "body.length")


@pytest.mark.parametrize("keeps_preview", [False, True])
@pytest.mark.parametrize("mode", ["eval", "train"])
def test_an_evaluation_leaves_no_tensor_behind(writer, no_collector, keeps_preview, mode):
    model = net()
    optimizer, seen = sgd(model), []
    watch = summaryd.watch(model, optimizer)
    watch.step(one_step(model, optimizer, data()[0]))
    getattr(model, mode)()
    preview = model(x := data()[0].clone())
    if not keeps_preview:
        seen.append(weakref.ref(x))
        del preview, x
    with torch.no_grad():
        for _ in range(20):
            logits = model(x := torch.rand(6, 4))
            logits /= 2
            F.mse_loss(logits.float().cpu(), y := torch.rand(6, 1)).item()
            seen += map(weakref.ref, (x, y, logits))
    del x, y, logits
    assert [reference() for reference in seen] == [None] * len(seen)


def test_many_updates_in_one_step_keep_only_the_last_batch(writer, no_collector):
    model, seen = net(), []
    optimizer = torch.optim.Adam(model.parameters(), eps=0)  # Each update is risky.
    with summaryd.watch(model, optimizer) as watch:
        watch.step(one_step(model, optimizer, data()[0]))
        for _ in range(20):
            one_step(model, optimizer, x := torch.rand(6, 4))
            seen += weakref.ref(x), weakref.ref(model.fc.weight.grad)
        assert sum(reference() is not None for reference in seen) == 2


@dataclasses.dataclass
class Record:
    x: torch.Tensor


class Opaque:
    def __init__(self, x):
        self.x = x


@pytest.mark.parametrize("pack", [Record, Opaque])
def test_micro_batches_count_by_whole_storages(box, writer, no_collector, monkeypatch, pack):
    monkeypatch.setattr(keeping.FOR_TRAINING, "limit", 1 << 20)
    model, wholes = Apply(None), []
    model.function, model.net = lambda batch: model.net(batch.x), net()
    with summaryd.watch(model, sgd(model)):
        for _ in range(40):
            whole = torch.rand(25_000, 4)
            squared(model(pack(whole[:6]))).backward()
            wholes.append(weakref.ref(whole.untyped_storage()))
        del whole
        assert sum(reference() is not None for reference in wholes) == 2


def test_a_slice_of_a_data_set_past_the_budget_is_still_replayed(box, writer, monkeypatch):
    monkeypatch.setattr(keeping.FOR_TRAINING, "limit", 500)
    whole = data(0.0)
    train(net(length=length), (whole[i] for i in range(STEPS)))
    assert op_found(box, writer) == (BAD, "sqrt", "reproduced")


@pytest.mark.parametrize("trains", [False, True])
def test_batches_in_shared_memory_hold_few_descriptors(writer, trains):
    model = net()
    with summaryd.watch(model, sgd(model)), torch.set_grad_enabled(trains):
        before = len(os.listdir("/proc/self/fd"))
        for _ in range(100):
            loss = (model(torch.rand(6, 4).share_memory_()) - torch.rand(6).share_memory_()).sum()
            if trains:
                loss.backward()
        assert len(os.listdir("/proc/self/fd")) - before <= 8


# What it leaves alone.


class Pair(collections.namedtuple("Pair", "x y")):
    made = 0

    def __new__(cls, x):
        Pair.made += 1
        return super().__new__(cls, x, x)

    def __len__(self):
        return len(self.x)


class Lazy(collections.abc.Mapping):
    """Each read draws a random number, as an augmentation does."""

    def __init__(self, x):
        self.x = x

    def __getitem__(self, key):
        return self.x + torch.rand(1)

    def __iter__(self):
        return iter("x")

    def __len__(self):
        return 1


def cycle(x):
    tree = {"children": [], "x": x}
    tree["children"].append({"parent": tree, "x": x})
    return tree


def chain(x):
    link = {}
    for _ in range(2000):
        link = {"next": link, "x": x}
    return link


ODD = {
    "named tuple": Pair,
    "cycle": cycle,
    "chain": chain,
    "lazy mapping": Lazy,
    "after many numbers": lambda x: {"ids": [[1] * 512] * 256, "x": x},
    "user dict": lambda x: collections.UserDict(x=x),
}


@pytest.mark.parametrize("kind", ODD)
def test_an_odd_batch_is_checked_and_replayed_with_none_of_its_code(box, writer, kind):
    results = []
    for watched in (False, True):
        unpack = lambda batch: batch.x if hasattr(batch, "x") else batch["x"]  # noqa: E731
        model, Pair.made = nn.Sequential(Apply(unpack), net(length=length)), 0
        losses = train(model, map(ODD[kind], data(0.0)), watched=watched)
        results.append((losses, Pair.made, torch.rand(1)))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    assert op_found(box, writer) == (BAD, "sqrt", "reproduced")


def test_storages_stay_resizable_and_parameters_swappable(writer):
    model = net(norm=nn.BatchNorm1d(4))
    optimizer = sgd(model)
    with summaryd.watch(model, optimizer, log_every=1) as watch:
        for x in data():
            watch.step(one_step(model, optimizer, x))
            writer.add_histogram("weight", model.fc.weight)
        stored = (*model.parameters(), *model.buffers(), model.fc.weight.grad)
        assert all(x.untyped_storage().resizable() for x in stored)
        torch.utils.swap_tensors(model.fc.weight, nn.Parameter(torch.ones(4, 4)))


def warns(x):
    for level in (1, 2, 3, 4, 5):
        warnings.warn(f"level {level}", stacklevel=level)
    return x


@pytest.mark.parametrize("options", [{}, {"ops": True}], ids=str)
def test_warnings_keep_their_lines_and_come_as_often(writer, options):
    def loss_of(y):
        y[:1].std()
        return F.mse_loss(y, torch.ones(6)) + nn.L1Loss()(y, torch.ones(6)) + F.softmax(y).sum()

    shown = []
    for watched in (False, True):
        model = net(warns=warns, soft=nn.Softmax(), length=lambda x: length(x * (x != 0.25)))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train(model, data(0.0)[: BAD + 1], loss_of, watched=watched, **options)
        shown.append([(str(one.message), one.filename, one.lineno) for one in caught])
    assert shown[0] == shown[1] and len(set(shown[0])) == 10


@pytest.mark.parametrize(
    ("owner", "name"), [(GradScaler, "step"), (GradScaler, "unscale_"), (nn.Module, "__call__")]
)
def test_another_librarys_patch_stays(box, writer, monkeypatch, owner, name):
    original, model = getattr(owner, name), net(length=length)
    monkeypatch.setattr(owner, name, original)
    with summaryd.watch(model):
        ours = getattr(owner, name)
        setattr(owner, name, theirs := lambda *args, **kwargs: ours(*args, **kwargs))
    assert getattr(owner, name) is theirs and ours is not original
    train(model, data(0.0))
    assert getattr(owner, name) is theirs and op_found(box, writer) == (BAD, "sqrt", "reproduced")


def test_a_deep_model_that_fits_the_recursion_limit_still_does(box):
    box.run("""
        import torch
        class Tree(torch.nn.Linear):
            def forward(self, x, depth):
                return self(x, depth - 1) if depth else super().forward(x)
        model = Tree(1, 1)
        for watch in (lambda: None, lambda: summaryd.watch(model)):
            kept = watch()
            model(torch.ones(1), 240)
    """)


def test_actors_neither_crash_nor_hide_the_learners_nan(box, writer):
    model = net(mask=lambda x: x.masked_fill(torch.arange(4) > 2, -math.inf).exp(), length=length)
    model = nn.Sequential(Apply(length), model)
    stop, errors, interval = threading.Event(), [], sys.getswitchinterval()

    def act():
        try:
            while not stop.is_set():
                with torch.no_grad():
                    model(torch.rand(1, 4))
        except Exception as error:
            errors.append(error)

    actors = [threading.Thread(target=act) for _ in range(2)]
    x = data().repeat(8, 1, 1)
    x[-1, 0, 0] = math.nan
    sys.setswitchinterval(1e-5)
    try:
        for actor in actors:
            actor.start()
        train(model, x)
    finally:
        sys.setswitchinterval(interval)
        stop.set()
        for actor in actors:
            actor.join()
    assert errors == [] and cause(box, writer) == ("critical", len(x) - 1, "input", "input")


def test_an_actor_may_call_the_model_at_any_moment_while_the_watch_opens(writer):
    model, calls = net(length=length), []
    summaryd.watch(model).close()  # Its imports are done.
    with ThreadPoolExecutor(1) as actor:

        def act(frame, event, _):
            if event == "return" and frame.f_back.f_code.co_name == "make_backend":
                calls.append(actor.submit(torch.no_grad()(model), torch.ones(1, 4)).exception())

        sys.setprofile(act)
        try:
            summaryd.watch(model)
        finally:
            sys.setprofile(None)
    assert len(calls) > 10 and not any(calls)


def test_the_jobs_choice_of_device_ends_where_it_should(box, writer):
    model = net(length=length)
    watch = summaryd.watch(model, optimizer := sgd(model))
    for x in data(0.0)[: BAD + 1]:
        with torch.device("meta"):
            output = model(x)
        assert torch.empty(1).is_cpu
        optimizer.zero_grad(), squared(output).backward(), optimizer.step(), watch.step()
    assert op_found(box, writer) == (BAD, "sqrt", "reproduced")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_transformer_keeps_its_fast_path_its_script_and_its_one_graph(writer):
    torch._dynamo.reset(), torch._dynamo.utils.counters.clear()
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 4, 8)
    padding = torch.arange(4) >= torch.tensor([[4], [2]])
    with torch.no_grad():
        alone = model.forward(x, src_key_padding_mask=padding)
        with summaryd.watch(model):
            assert torch.equal(model.forward(x, src_key_padding_mask=padding), alone)
            assert torch.equal(torch.jit.script(layer.eval())(x), layer(x))
            torch.compile(model.train(), backend=(counter := CompileCounter()), fullgraph=True)(x)
    assert counter.frame_count == 1


def test_transforms_and_fake_tensors_fail_no_check(box, writer):
    model, x = net(), data()[0]
    watch = summaryd.watch(model, optimizer := sgd(model))
    torch.func.vmap(torch.func.jacrev(model))(x)
    torch.func.jvp(model, (x,), (x,))
    with warnings.catch_warnings(), FakeTensorMode(allow_non_fake_inputs=True):
        warnings.simplefilter("error")
        model(torch.empty(2, 4))
    watch.step(one_step(model, optimizer, x))
    assert incidents(box, writer) == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_function_with_a_constant_can_be_traced_while_ops_are_checked(writer):
    with summaryd.watch(net(), ops=True):
        assert torch.jit.trace(lambda x: x * 2, torch.ones(1))(torch.ones(1)) == 2


def test_a_mode_of_ours_is_looked_up_with_no_python_code():
    """PyTorch turns a Ctrl-C in that look-up into an error of its own."""
    mode, seen = recorder.Recorder(), []
    sys.setprofile(lambda frame, event, _: seen.append(event))
    callback = mode.__torch_function__
    sys.setprofile(None)
    assert callback.__self__ is mode and "call" not in seen


def test_a_replay_survives_an_interrupt_that_leaves_its_mode_off_the_stack(box, writer):
    model = net(length=length)
    watch = summaryd.watch(model, optimizer := sgd(model))
    output = model(data()[0])
    torch._C._pop_torch_function_stack()
    del output
    for x in data(0.0)[: BAD + 1]:
        watch.step(one_step(model, optimizer, x))
    assert op_found(box, writer) == (BAD, "sqrt", "reproduced")


def test_a_ctrl_c_while_a_model_is_freed_reaches_the_job(writer, no_collector, request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # It may be ignored here.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    model = net()
    # Once a process has compiled, PyTorch gives each new module a callback that loses the signal.
    GenerationTracker.generation_values.clear()
    summaryd.watch(model, optimizer := sgd(model)).step(one_step(model, optimizer, data()[0]))
    del optimizer
    # The newest callback runs first. This one is in C, and leaves the signal waiting.
    reference = weakref.ref(
        model, functools.partial(next, map(_thread.interrupt_main, [signal.SIGINT]))
    )
    with pytest.raises(KeyboardInterrupt):
        del model
        open_watches()
    assert reference() is None


# A replay.

SHARED = {}  # What a model reaches through a global.


class Busy(nn.Module):
    """Has a side effect of each kind."""

    def __init__(self, writer):
        super().__init__()
        self.rng, self.bank = np.random.default_rng(0), collections.deque(maxlen=3)
        self.stats, self.counts, self.writer = Opaque({"calls": []}), np.zeros(1), writer
        self.table, self.lock = nn.Embedding(70_000, 1, max_norm=0.01), threading.Lock()
        self.register_buffer("large", torch.zeros(70_000))
        outputs = self.outputs = []
        self.table.register_forward_hook(lambda *args: outputs.append(len(outputs)))

    def forward(self, x):
        self.bank.append(x.detach().nan_to_num())
        self.stats.x["calls"].append(self.rng.random())
        self.counts += 1
        self.large[:5] += 1
        SHARED["total"].add_(1)
        with self.lock:
            print("printed")
        logging.getLogger("busy").warning("logged")
        self.writer.add_scalar("inside", 1, len(self.outputs))
        return x * (1 + self.table(torch.tensor(len(self.outputs))))

    def seen(self):
        plain = self.stats.x, self.counts, self.outputs, self.rng.random()
        return *plain, list(self.bank), self.state_dict(), self.large._version, SHARED["total"]


def test_a_replay_changes_nothing_of_the_jobs_and_logs_nothing(box, writer, capsys, caplog):
    results = []
    for watched in (False, True):
        torch.manual_seed(0)
        SHARED["total"], busy = torch.zeros(1), Busy(writer)
        model = net(busy=busy, length=length)
        optimizer = sgd(model)
        watch = watched and summaryd.watch(model, optimizer)
        for x in data(0.0)[: BAD + 1]:
            optimizer.zero_grad()
            squared(model(x)).backward()
            with busy.lock:
                optimizer.step()
            if watch:
                watch.step()
        results.append(busy.seen())
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    assert op_found(box, writer) == (BAD, "sqrt", "reproduced")
    logged = capsys.readouterr().out.count("printed"), len(caplog.records)
    assert {*logged, len(events.steps(writer.log_dir, "inside"))} == {2 * (BAD + 1)}


def run_to_the_fault(model, around=contextlib.nullcontext):
    watch = summaryd.watch(model, optimizer := sgd(model))
    for x in data(0.0)[: BAD + 1]:
        optimizer.zero_grad(), squared(model(x)).backward()
        with around():
            optimizer.step(), watch.step()


@pytest.mark.parametrize("kind", ["generator", "cycle", "queue", "default"])
def test_a_replay_takes_nothing_that_is_meant_for_a_later_step(box, writer, kind):
    numbers, channel = list(range(BAD + 2)), queue.Queue()
    for number in numbers:
        channel.put(number)
    take = {
        "generator": functools.partial(next, (x for x in numbers)),
        "cycle": functools.partial(next, itertools.cycle(numbers)),
        "queue": channel.get,
        "default": lambda left=numbers: left.pop(0),
    }[kind]
    run_to_the_fault(net(take=lambda x: x + 0 * take(), length=length))
    assert take() == BAD + 1
    assert op_found(box, writer)[2] == ("reproduced" if kind == "default" else "unavailable")


LOCK = threading.Lock()


class Locking(nn.Module):
    def forward(self, x):
        with LOCK:
            return length(x)


@pytest.mark.parametrize("is_held", [False, True])
def test_a_replay_does_not_wait_for_a_global_lock(box, writer, is_held):
    run_to_the_fault(net(length=Locking()), lambda: LOCK if is_held else contextlib.nullcontext())
    assert op_found(box, writer)[2] == ("unavailable" if is_held else "reproduced")


def test_the_jobs_own_mode_does_not_see_a_replay(box, writer):
    counter = FlopCounterMode(display=False)
    run_to_the_fault(net(length=length), lambda: counter)
    assert counter.get_total_flops() == 0 and op_found(box, writer)[1] == "sqrt"


def test_a_replay_does_not_copy_each_item_of_a_replay_buffer(box, writer):
    model = net(length=length)
    model.bank = [(torch.zeros(1),) for _ in range(5000)]

    class Seen:  # A replay shares classes.
        bank = None

    model.register_forward_hook(lambda module, *_: setattr(Seen, "bank", module.bank))
    run_to_the_fault(model)
    assert Seen.bank is not model.bank and Seen.bank[-1] is model.bank[-1]


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (x * x).sum(-1, keepdim=True).sqrt()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_script_module_is_replayed_on_a_copy(box, writer):
    run_to_the_fault(model := torch.jit.script(net(count=Tally())))
    assert model.count.calls == BAD + 1 and op_found(box, writer)[2] == "reproduced"


def test_an_update_inside_the_backward_pass_is_replayed(box, writer):
    model = net(length=length)
    own = {x: torch.optim.SGD([x], lr=0.01) for x in model.parameters()}
    for x in own:
        x.register_post_accumulate_grad_hook(lambda x: (own[x].step(), own[x].zero_grad())[1])
    watch = summaryd.watch(model, list(own.values()))
    for x in data()[: BAD + 1]:
        squared(model(x * (watch.next_step != BAD))).backward()
        watch.step()
    assert op_found(box, writer) == (BAD, "sqrt", "reproduced")


def test_a_replay_mutes_no_other_thread(box, writer):
    def elsewhere(x):
        if summaryd._native.is_replaying():
            thread = threading.Thread(target=summaryd.tap, args=(math.nan, "other"))
            thread.start(), thread.join()
        return x

    train(net(elsewhere=elsewhere, length=length), data(0.0))
    names = [x["name"] for one in incidents(box, writer) for x in (one["first"], *one["followed"])]
    assert "other" in names


# How it ends.


def test_a_hook_of_the_jobs_may_close_the_watch(writer):
    model = net()
    optimizer = sgd(model)
    optimizer.register_step_post_hook(lambda *_: watch.close())
    watch = summaryd.watch(model, optimizer)
    one_step(model, optimizer, data()[0])
    assert open_watches() == []


def test_compiled_code_is_compiled_again_whichever_watch_closes_first(writer):
    models, graphs = [net(), net()], []
    for watch in [summaryd.watch(model, ops=True) for model in models]:
        watch.close()
    torch.compile(torch.sin, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
    assert len(graphs) == 1 and not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
