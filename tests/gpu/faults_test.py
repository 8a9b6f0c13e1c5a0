"""On a GPU, damage gives the same incident as in main memory."""

import pytest
import torch

import summaryd
from support.faults import FAULTS, HEALTHY, NAN
from support.gpu import moved
from support.training import BAD, STEPS, cause, data, incidents, length, net, sgd, squared, train


def story(box, run):
    """What the incident says of its own step."""
    (incident,) = box.alerts(run, "--severity", "warning")
    first = incident["first"]
    if "batch_norm" in first.get("op", ""):  # A GPU has an op of its own.
        first["op"] = "batch_norm"
    keys = ("name", "phase", "made", "nan", "pos_inf", "neg_inf", "uncounted")
    followed = [tuple(map(x.get, keys)) for x in incident["followed"] if x["step"] == BAD]
    return incident["severity"], incident["step"], incident["replay"], first, followed


def both(box, gpu, make, **options):
    """Runs a job in main memory and on the GPU."""
    for run, device in (("host", "cpu"), ("gpu", gpu.device)):
        with summaryd.SummaryWriter(box.path / run) as writer:
            train(**moved(make(), device), writer=writer, **options)
    return story(box, "host"), story(box, "gpu")


@pytest.mark.parametrize("layers", ["checked", "not due"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_gives_the_same_incident(box, gpu, monkeypatch, fault, layers):
    monkeypatch.setattr(summaryd._native, "FIRST_STEPS", STEPS if layers == "checked" else BAD)
    host, device = both(box, gpu, FAULTS[fault][0])
    assert device == host


@pytest.mark.parametrize("fault", FAULTS)
def test_without_a_replay_the_place_is_the_same(box, gpu, fault):
    host, device = (
        (*one[:3], *map(one[3].get, ("phase", "name", "op")))
        for one in both(box, gpu, FAULTS[fault][0], replay=False)
    )
    assert device == host


@pytest.mark.parametrize("options", [{"ops": True}, {"on_nonfinite": "skip"}], ids=str)
@pytest.mark.parametrize("fault", ["overflow", "slope", "running variance", "optimizer state"])
def test_the_other_modes_name_the_same_cause(box, gpu, fault, options):
    host, device = both(box, gpu, FAULTS[fault][0], **options)
    assert device[:4] == host[:4]


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("healthy", HEALTHY)
def test_a_look_alike_raises_nothing(box, writer, gpu, healthy, replay):
    job = moved({"model": HEALTHY[healthy](), "x": data()}, gpu.device)
    assert torch.stack(train(**job, replay=replay)).isfinite().all()
    assert incidents(box, writer) == []


def test_skip_keeps_weights_and_statistics_clean(gpu):
    model = net(norm=torch.nn.BatchNorm1d(4)).to(gpu.device)
    train(model, data(NAN).to(gpu.device), on_nonfinite="skip")
    assert all(x.isfinite().all() for x in model.state_dict().values())


def test_raise_comes_before_the_update(gpu):
    model = net(length=length).to(gpu.device)
    with pytest.raises(summaryd.NonFiniteError, match=f"step {BAD} .*sqrt"):
        train(model, data(0.0).to(gpu.device), on_nonfinite="raise")
    assert all(x.isfinite().all() for x in model.parameters())


def test_a_bad_learning_rate_is_found_in_its_update(box, writer, gpu):
    model, rates = net().to(gpu.device), iter([0.1] * BAD + [NAN] * STEPS)
    optimizer = torch.optim.SGD(model.parameters())
    schedule = lambda: optimizer.param_groups[0].update(lr=next(rates))  # noqa: E731
    train(model, data().to(gpu.device), optimizer=optimizer, after_backward=schedule)
    assert cause(box, writer) == ("critical", BAD, "input", "lr")
    assert incidents(box, writer)[0]["answer"] == "came_in_here"


def test_a_bad_loss_with_finite_gradients_is_replayed(box, writer, gpu):
    terms = iter([1.0] * BAD + [-1.0] * STEPS)
    loss_of = lambda y: squared(y) + y.new_full((), next(terms)).log()  # noqa: E731
    train(net().to(gpu.device), data().to(gpu.device), loss_of)
    assert cause(box, writer) == ("critical", BAD, "loss", "loss")
    assert incidents(box, writer)[0]["first"]["op"] == "log"


@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_overflows_are_no_alert(box, writer, gpu, fused):
    model = net().to(gpu.device)
    scaler = torch.amp.GradScaler(gpu.device.type, init_scale=2.0**127)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    train(model, (data() * 9).to(gpu.device), optimizer=optimizer, scaler=scaler, log_every=1)
    assert scaler.get_scale() < 2.0**127 and incidents(box, writer) == []


@pytest.mark.parametrize("replay", [True, False])
def test_the_evidence_is_the_guilty_micro_batch_and_no_evaluation(box, writer, gpu, replay):
    model = net(unit=lambda x: x / x.sum(-1, keepdim=True)).to(gpu.device)
    optimizer = sgd(model)
    with summaryd.watch(model, optimizer, replay=replay, evidence_mb=70 / 2**20) as watch:
        for batch in data(0.0).to(gpu.device):
            with torch.no_grad():
                model.eval()(batch[:1] + 7)
            losses = [squared(model.train()(row)) for row in batch.split(1)]
            sum(losses).backward()
            optimizer.step()
            watch.step(losses)
    saved = torch.load(incidents(box, writer)[0]["evidence"], weights_only=True)
    inputs = [x for batch in saved["batches"] for x in batch["inputs"].values()]
    assert not inputs[0].any() and all(x.max() < 7 for x in inputs)


@pytest.mark.parametrize("replay", [True, False])
def test_the_evidence_is_saved_before_its_buffer_is_refilled(box, writer, gpu, replay):
    buffer = torch.empty(6, 4, device=gpu.device)
    batches = (buffer.copy_(x) for x in data(NAN).to(gpu.device))
    train(net().to(gpu.device), batches, replay=replay)
    saved = torch.load(incidents(box, writer)[0]["evidence"], weights_only=True)
    assert saved["batches"][0]["inputs"]["input"][2].isnan().all()
