"""Spikes, and the count of the updates that a watch drops."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import summaryd
from support import events
from support.training import incidents, net, train

SPIKE = 50


def batches(count=60, spikes=(SPIKE,), factor=40):
    x = torch.rand(count, 6, 4, generator=torch.Generator().manual_seed(1)) + 0.5
    x[list(spikes)] *= factor
    return x


def slowly(model):
    return torch.optim.SGD(model.parameters(), lr=1e-5)


def recorded(box, writer):
    assert writer.flush(30)
    return box.alerts()


@pytest.fixture(params=["host", "gpu"])
def place(request):
    return "cpu" if request.param == "host" else request.getfixturevalue("device").device


@pytest.mark.parametrize("replay", [True, False])
def test_a_spike_is_recorded_with_its_layers_and_its_batch(box, writer, place, replay):
    model, x = net().to(place), batches()
    train(model, x.to(place), optimizer=slowly(model), replay=replay)
    (spike,) = recorded(box, writer)
    assert [spike[key] for key in ("reason", "severity", "step", "skipped")] == [
        "spike",
        "info",
        SPIKE,
        0,
    ]
    assert spike["first"]["name"] == "loss" and "a jump from about" in spike["message"]
    assert {"fc.weight", "head.weight"} <= {grown["name"] for grown in spike["lead_up"]}
    saved = torch.load(spike["evidence"], weights_only=True)
    assert torch.equal(saved["batches"][0]["inputs"]["input"], x[SPIKE])
    assert "skip_spikes=True" in box.cli("explain", spike["id"], "--logdir", ".").stdout


@pytest.mark.parametrize("options", [{}, {"replay": False}, {"on_nonfinite": "raise"}], ids=str)
def test_skip_spikes_drops_that_update_although_it_is_clipped(box, writer, place, options):
    def weights_after(x, **options):
        model = net().to(place)
        clip = lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # noqa: E731
        train(model, x.to(place), optimizer=slowly(model), after_backward=clip, **options)
        return model.fc.weight.detach().cpu()

    x = batches()
    without = weights_after(torch.cat([x[:SPIKE], x[SPIKE + 1 :]]), watched=False)
    assert torch.equal(weights_after(x, skip_spikes=True, **options), without)
    assert [(x["step"], x["skipped"]) for x in recorded(box, writer)] == [(SPIKE, 1)]
    assert events.scalars(writer.log_dir, "watch/skipped") == [(0, 0), (SPIKE, 1)]


def test_skip_spikes_adds_no_wait(device):
    model = net().to(device.device)
    train(model, batches(40, ()).to(device.device), skip_spikes=True, log_every=0)
    assert device.waits == 40 + 1  # The last is in close().


def test_a_scale_that_grows_is_no_spike(box, writer, place):
    model, scaler = net().to(place), torch.amp.GradScaler("cpu", 1, 16, growth_interval=40)
    train(model, batches().to(place), optimizer=slowly(model), scaler=scaler)
    assert [x["step"] for x in recorded(box, writer)] == [SPIKE]


def test_a_level_that_lasts_stops_being_a_spike(box, writer):
    model = net()
    optimizer = slowly(model)
    with summaryd.watch(model, optimizer, skip_spikes=True) as watch:
        train(
            model,
            batches(150, range(SPIKE, 150), 8),
            optimizer=optimizer,
            watched=False,
            after_step=watch.step,
        )
    assert watch.skipped == 16 and incidents(box, writer) == []
    assert sum(x["skipped"] for x in box.alerts()) == 16


@pytest.mark.parametrize("period", [4, 20])
def test_skip_spikes_learns_from_a_loss_that_is_often_zero(box, writer, period):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    x = torch.full((400, 1), 2.0)
    x[40::period], x[301] = 0.5, -500
    optimizer = slowly(model)
    with summaryd.watch(model, optimizer, skip_spikes=True) as watch:
        hinge = lambda output: (1 - output).relu().sum()  # noqa: E731
        train(model, x, hinge, optimizer, watched=False, after_step=watch.step)
    assert watch.skipped == 1
    assert [(x["reason"], x["step"]) for x in recorded(box, writer)] == [("spike", 301)]


def test_a_spike_rule_gets_the_watchs_evidence(box, configure):
    configure({"on": "spike", "tensors": "train/loss"})
    box.run(
        """
        import torch
        writer, model = summaryd.SummaryWriter("run"), torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        watch = summaryd.watch(model, optimizer)
        for step in range(60):
            loss = model(torch.full((6, 4), 99.0 if step == 50 else 1.0)).square().mean()
            writer.add_scalar("train/loss", loss, step)
            optimizer.zero_grad(), loss.backward(), optimizer.step(), watch.step(loss)
        """
    )
    ruled, watched = sorted(box.alerts(), key=lambda x: x["severity"] == "info")
    assert (ruled["severity"], ruled["step"]) == ("warning", 50)
    assert ruled["evidence"] == watched["evidence"] and ruled["evidence"].endswith(".pt")
    assert ruled["lead_up"] == watched["lead_up"] != []


def test_skips_are_counted_and_a_stall_is_told(box, writer):
    model, x = net(), batches(200, range(5, 200), math.nan)
    optimizer = slowly(model)
    watch = summaryd.watch(model, optimizer, on_nonfinite="skip")
    train(model, x[:34], optimizer=optimizer, watched=False, after_step=watch.step)
    assert [(x["reason"], x["skipped"]) for x in incidents(box, writer)] == [("nonfinite", 29)]
    train(model, x[34:], optimizer=optimizer, watched=False, after_step=watch.step)
    damage, stall = incidents(box, writer)
    assert watch.skipped == damage["skipped"] == stall["skipped"] == 195
    assert [stall[key] for key in ("reason", "severity", "step")] == ["stalled", "critical", 5]
    assert events.scalars(writer.log_dir, "watch/skipped")[-1] == (199, 195)
    assert "skipped 195 updates" in box.cli("explain", damage["id"], "--logdir", ".").stdout
    train(model, x[:1], optimizer=optimizer, watched=False, after_step=watch.step)
    assert incidents(box, writer)[1]["state"] == "resolved"


@pytest.mark.parametrize(("factor", "counts"), [(math.nan, "(25 for NaN"), (400, "25 for spikes")])
def test_a_high_share_of_skips_is_told_until_it_falls(box, writer, factor, counts):
    model, x = net(), batches(300, range(SPIKE, 200, 3), factor)
    optimizer = slowly(model)
    watch = summaryd.watch(model, optimizer, on_nonfinite="skip", skip_spikes=True)

    def share_after(steps):
        train(model, steps, optimizer=optimizer, watched=False, after_step=watch.step)
        (share,) = (x for x in recorded(box, writer) if x["reason"] == "stalled")
        return share

    share = share_after(x[:200])
    assert (share["severity"], share["state"], share["skipped"]) == ("warning", "firing", 50)
    assert "25 of the 100 up to step 123" in share["message"] and counts in share["message"]
    assert "does not learn" in box.cli("explain", share["id"], "--logdir", ".").stdout
    assert share_after(x[200:])["state"] == "resolved"


class Trainee:
    """A model whose watch is placed by hand."""

    def __init__(self, writer):
        self.model = net()
        self.optimizer = slowly(self.model)
        self.watch = summaryd.watch(
            self.model, self.optimizer, writer=writer, on_nonfinite="skip", replay=False
        )

    def train(self, x):
        train(self.model, x, optimizer=self.optimizer, watched=False, after_step=self.watch.step)


@pytest.mark.parametrize("closed", [True, False])
def test_models_in_turn_have_their_own_counts(box, writer, closed):
    counts = [1 + number % 3 for number in range(40)]  # More than a search for an incident covers.
    trainees = [] if closed else [Trainee(writer) for _ in counts]
    for number, count in enumerate(counts):
        trainee = Trainee(writer) if closed else trainees[number]
        trainee.train(batches(6, range(2, 2 + count), math.nan))
        if closed:
            trainee.watch.close()
    if not closed:
        trainees[0].train(batches(1, [0], math.nan))
        counts[0] += 1
    assert [x["skipped"] for x in incidents(box, writer)] == counts


@pytest.mark.parametrize("bad_steps", [[3, 4], [9, 12]], ids=["together", "later"])
def test_models_that_step_by_turns_have_their_own_counts(box, writer, bad_steps):
    first, second = Trainee(writer), Trainee(writer)
    x, y = batches(16, [3, 10, 14], math.nan), batches(16, bad_steps, math.nan)
    for step in range(16):
        first.train([x[step]])
        second.train([y[step]])
    assert [x["skipped"] for x in incidents(box, writer)] == [3, 2]


def train_language_model(garbage, **options):
    """Returns the loss on clean text at the end, and the number of skipped updates."""
    torch.manual_seed(0)
    successors = torch.randint(64, (64, 2))
    text = torch.zeros(400, 16, 17, dtype=torch.long).random_(64)
    for place in range(16):
        text[..., place + 1] = successors[text[..., place], torch.randint(2, (400, 16))]
    clean = text[-1].clone()
    if garbage:
        text[150::12] = torch.randint(64, text[150::12].shape)
    model = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 64))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)

    def loss_of(tokens):
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    with summaryd.watch(model, optimizer, **options) as watch:
        for tokens in text:
            optimizer.zero_grad()
            loss_of(tokens).backward()
            optimizer.step()
            watch.step()
    return loss_of(clean).item(), watch.skipped


def test_a_language_model_survives_garbage_and_skips_little_without_it(writer):
    (healthy, idle), (kept, _), (skipping, skipped) = (
        train_language_model(garbage, skip_spikes=skips)
        for garbage, skips in ((False, True), (True, False), (True, True))
    )
    assert idle < 4 and skipped == 21
    assert skipping < healthy + 0.02 < kept - 0.04
