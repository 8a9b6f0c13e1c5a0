"""A watch beside PyTorch's own features, its three modes, and devices."""

import copy
import gc
import io
import math
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import _get_current_dispatch_mode

import summaryd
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
    sgd,
    squared,
    train,
)


def busy_net():
    torch.manual_seed(0)
    shared = nn.Linear(4, 4)
    return net(
        norm=nn.BatchNorm1d(4),
        a=shared,
        act=nn.ReLU(True),
        drop=nn.Dropout(0.3),
        b=shared,
        frozen=nn.Linear(4, 4).requires_grad_(False),
        attn=nn.TransformerEncoderLayer(4, 2, 8),
    )


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("row", [None, math.nan])
@pytest.mark.parametrize("autocast", [False, True])
def test_alert_changes_no_bit(writer, row, autocast):
    results = []
    for watched in (False, True):
        model = busy_net()
        with torch.autocast("cpu", enabled=autocast, cache_enabled=False):
            losses = train(
                model,
                data(row),
                optimizer=torch.optim.AdamW(model.parameters()),
                watched=watched,
                log_every=2,
            )
        results.append((losses, model.state_dict(), torch.get_rng_state()))
    assert_same(*results)


def test_evaluation_keeps_the_fast_path_and_needs_bounded_memory(box, writer):
    model = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    x, mask = data(), nn.Transformer.generate_square_subsequent_mask(6)
    with torch.inference_mode():
        expected = model(x, mask)
    watch = summaryd.watch(model)
    with torch.inference_mode():
        for _ in range(1500):
            assert_same(model(x.clone(), mask.clone()), expected)
    assert len(watch.watch.step.bad) < 300 and len(watch.watch.step.evidence.batches) <= 256
    watch.close()
    assert incidents(box, writer) == []


def test_a_nan_in_a_last_evaluation_is_reported_at_the_close(box, writer):
    model = net(log=torch.log).eval()
    with summaryd.watch(model) as watch, torch.no_grad():
        watch.next_step = 77
        model(-data()[0]), model(data()[0])
    assert cause(box, writer) == ("warning", 77, "forward", "log")


def test_sparse_gradients_and_several_optimizers(box, writer):
    model = nn.ModuleDict({"table": nn.Embedding(9, 4, sparse=True), "rest": net(length=length)})
    temperature = nn.Parameter(torch.ones(()))
    optimizers = [
        torch.optim.SparseAdam(model.table.parameters()),
        torch.optim.SGD([*model.rest.parameters(), temperature], lr=0.01),
    ]
    nn.init.zeros_(model.table.weight[BAD])
    watch = summaryd.watch(model, optimizers, log_every=1)
    for step in range(STEPS):
        loss = squared(model.rest(model.table(torch.tensor([step, 8]))) * temperature)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        watch.step(loss)
    assert cause(box, writer) == ("critical", BAD, "backward", "rest.length")
    assert "table.weight" in [tensor["name"] for tensor in incidents(box, writer)[0]["followed"]]
    for name in ("table.weight", "param_groups[1][3]"):
        assert events.steps(writer.log_dir, f"watch.gradients/{name}") == list(range(STEPS))


@pytest.mark.parametrize("ops", [False, True])
def test_a_copy_is_not_watched_and_close_leaves_no_trace(box, writer, ops):
    model = busy_net()
    optimizer = torch.optim.Adam(model.parameters())
    filters, attributes = (
        list(warnings.filters),
        [set(vars(m)) for m in (*model.modules(), *model.parameters())],
    )
    watch = summaryd.watch(model, optimizer, ops=ops, on_nonfinite="skip")
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.save((model, optimizer), file)
    assert b"summaryd" not in file.getvalue()
    copy.deepcopy(model)(data(math.nan)[BAD]).sum().backward()
    watch.step()
    late = model(data()[0])

    writer.close()
    (late * math.nan).sum().backward()
    watch.step(math.nan)
    assert incidents(box, writer) == []
    assert not has_global_hooks() and _get_current_dispatch_mode() is None
    assert not optimizer._optimizer_step_pre_hooks and not optimizer._optimizer_step_post_hooks
    assert not any(p._post_accumulate_grad_hooks for p in model.parameters())
    assert [set(vars(m)) for m in (*model.modules(), *model.parameters())] == attributes
    assert [f for f in warnings.filters if f not in filters and "compile" in str(f)] == []
    reference = weakref.ref(model)
    del model, optimizer, watch, late
    gc.collect()
    assert reference() is None


def test_a_step_frees_its_activations_with_no_collector(writer):
    kept = []
    model = net(keep=lambda x: kept.append(weakref.ref(x)) or x.sin())
    gc.disable()
    try:
        watch = summaryd.watch(model)
        squared(model(data()[0])).backward()
        watch.step()
        assert kept[0]() is None
    finally:
        gc.enable()


def test_a_forward_that_raises_unbalances_nothing(box, writer):
    model = net(length=length)
    watch = summaryd.watch(model)
    with pytest.raises(RuntimeError, match="shapes"):
        model(torch.ones(3))
    watch.step(model(data(math.nan)[BAD]).sum())
    assert cause(box, writer) == ("critical", 0, "input", "input")


@pytest.mark.parametrize("fused", [False, True])
def test_skip_is_as_if_the_batch_had_not_come(box, writer, fused):
    results = []
    for x in (data(math.nan), torch.cat([data()[:BAD], data()[BAD + 1 :]])):
        model = net(norm=nn.BatchNorm1d(4))
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        train(model, x, optimizer=optimizer, on_nonfinite="skip")
        model.norm.num_batches_tracked.zero_()
        results.append((model.state_dict(), optimizer.state_dict()["state"]))
    assert_same(*results)
    assert cause(box, writer) == ("critical", BAD, "input", "input")


@pytest.mark.parametrize("closure", [False, True])
def test_raise_stops_before_the_update_with_the_incident_recorded(box, writer, closure):
    model = net(length=length)
    optimizer = torch.optim.Adam(model.parameters())
    watch = summaryd.watch(model, optimizer, on_nonfinite="raise")
    with pytest.raises(summaryd.NonFiniteError, match=f'"length" is not finite at step {BAD}'):
        for x in data(0.0):
            before = copy.deepcopy(model.state_dict())
            work = lambda x=x: optimizer.zero_grad() or squared(model(x)).backward()  # noqa: E731
            optimizer.step(closure=work) if closure else (work(), optimizer.step())
            watch.step()
    assert_same(model.state_dict(), before)
    assert [(alert["step"], alert["first"]["name"]) for alert in box.alerts()] == [(BAD, "length")]


def test_raise_leaves_a_scalers_overflow_to_it(box, writer):
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    train(model, data() * 1000, optimizer=optimizer, scaler=scaler, on_nonfinite="raise")
    assert scaler.get_scale() < 2.0**127 and incidents(box, writer) == []


def test_a_rule_stops_a_job_that_only_watches(box):
    box.configure(rules=[{"stop": True}])
    job = box.run(
        """
        import torch
        watch = summaryd.watch(torch.nn.Identity())
        while True:
            watch.step(nan)
        """,
        expect=1,
    )
    assert "summaryd.Stopped" in job.stderr


@pytest.mark.parametrize("how", ["wrapper", "original", "method", "function"])
def test_compile_gets_no_break_and_no_recompilation(box, writer, capfd, how):
    torch._dynamo.reset()
    counters.clear()
    backend = CompileCounterWithBackend("aot_eager")
    model = net(length=length)
    optimizer = sgd(model)
    compiled = model
    if how == "method":
        model.compile(backend=backend, fullgraph=True)
    else:
        compiled = torch.compile(
            (lambda x: model(x)) if how == "function" else model, backend=backend, fullgraph=True
        )
    watch = summaryd.watch(compiled if how == "wrapper" else model, optimizer)
    with warnings.catch_warnings(record=True) as warned:
        for x in data(0.0):
            loss = squared(compiled(x))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            watch.step(loss)
    assert (backend.frame_count, dict(counters["graph_break"])) == (1, {})
    assert not [warning for warning in warned if "global hooks" in str(warning.message)]
    assert cause(box, writer) == ("critical", BAD, "backward", "length")
    assert "cannot see inside" not in capfd.readouterr().err


@pytest.mark.parametrize("whole_step", [False, True])
def test_a_compiled_update_is_skipped_with_no_more_graphs(box, writer, whole_step):
    def graphs_of(watched):
        torch._dynamo.reset()
        backend, model = CompileCounterWithBackend("aot_eager"), net(length=length)
        optimizer = torch.optim.Adam(model.parameters())
        watch = watched and summaryd.watch(model, optimizer, on_nonfinite="skip")

        def update():
            nn.utils.clip_grad_value_(model.parameters(), 1)
            optimizer.step()

        def step(x):
            optimizer.zero_grad()
            (loss := squared(model(x))).backward()
            (update if whole_step else compiled)()
            return loss

        compiled = torch.compile(step if whole_step else update, backend=backend)
        for x in data(0.0):
            loss = (compiled if whole_step else step)(x)
            if watch:
                watch.step(loss)
        assert model.fc.weight.isfinite().all() == watched
        return backend.frame_count

    plain, watched = graphs_of(watched=False), graphs_of(watched=True)
    assert plain == watched or torch.__version__ < "2.6"  # It cannot leave a frame uncompiled.
    assert cause(box, writer)[1:] == (BAD, "backward", "length")


def test_an_update_with_fullgraph_still_runs_and_is_warned_of(box, writer, capfd):
    class Plain(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight -= 0.01 * weight.grad

    torch._dynamo.reset()
    model = net(length=length)
    optimizer = Plain(model.parameters(), {})
    watch = summaryd.watch(model, optimizer)
    update = torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)
    for x in data(0.0):
        optimizer.zero_grad()
        (loss := squared(model(x))).backward()
        update()
        watch.step(loss)
    assert cause(box, writer)[:2] == ("critical", BAD)
    assert capfd.readouterr().err.count("compiled with fullgraph=True") == 1


def test_a_watch_that_comes_and_goes_recompiles_nothing(writer):
    torch._dynamo.reset()
    backend = CompileCounterWithBackend("eager")
    model = torch.compile(net(), backend=backend)
    model(data()[0])
    with summaryd.watch(model) as watch:
        watch.step(model(data()[0]))
    model(data()[0])
    assert backend.frame_count == 1


@pytest.mark.parametrize(
    ("arguments", "error", "says"),
    [
        ({"model": [Apply(abs)]}, TypeError, "ModuleDict"),
        ({"optimizer": "adam"}, TypeError, "torch.optim"),
        ({"on_nonfinite": "ignore"}, ValueError, "'skip'"),
        ({"on_nonfinite": "skip"}, ValueError, "needs the optimizer"),
        ({"writer": io.StringIO()}, TypeError, "summaryd.SummaryWriter"),
        ({"layers_every": 0}, ValueError, "layers_every"),
        ({"log_every": -1}, ValueError, "log_every"),
    ],
)
def test_a_wrong_watch_says_why_and_hooks_nothing(writer, arguments, error, says):
    with pytest.raises(error, match=says):
        summaryd.watch(**{"model": net(), **arguments})
    assert not has_global_hooks()


def has_global_hooks():
    kinds = ("_global_forward", "_global_backward")
    return any(hooks for name, hooks in vars(torch_module).items() if name.startswith(kinds))
