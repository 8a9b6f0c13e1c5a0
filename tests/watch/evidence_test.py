"""What a watch leaves behind: the story, the batch, and the distributions."""

import math
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import summaryd
from support import events
from support.training import STEPS, Apply, data, incidents, net, train

NAN = math.nan


def test_the_story_has_the_growth_the_chain_the_remedy_and_the_batch(box, writer):
    model = net(
        drop=nn.Dropout(), grow=lambda x: x.abs().exp(), act=nn.Identity(), mix=nn.Linear(4, 4)
    )
    x = data() * 8.0 ** torch.arange(STEPS)[:, None, None] / 50
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    watch = summaryd.watch(model, optimizer, ops=True)
    outputs = []
    for step, batch in enumerate(x):
        outputs.append(model(batch))
        writer.add_scalar("loss", outputs[-1].mean(), step)
        watch.step(outputs[-1].mean())
    (incident,) = incidents(box, writer)
    first, step = incident["first"], incident["step"]
    assert (first["name"], first["dtype"], first["shape"], first["size"]) == (
        "grow",
        "float32",
        [6, 4],
        24,
    )
    grown = next(growth for growth in incident["lead_up"] if growth["name"] == "input")
    assert [v["value"] for v in grown["last_values"]] == [
        batch.max().item() for batch in x[: step + 1]
    ]
    story = box.cli("explain", incident["id"]).stdout
    parts = [
        "from exp at",
        '"grow"',
        incident["first"]["source"],
        incident["evidence"],
        "Clamp the exponent",
        "grown the most",
        '"mix"',
        "passed on",
        '"loss"',
    ]
    assert re.search(".*".join(map(re.escape, parts)), story, re.DOTALL), story

    watch.close()
    (batch,) = torch.load(incident["evidence"], weights_only=True)["batches"]
    torch.set_rng_state(batch["rng"]["cpu"])
    torch.testing.assert_close(
        model(batch["inputs"]["input"]), outputs[step], equal_nan=True, rtol=0, atol=0
    )
    assert len(list(Path(writer.log_dir).glob("*evidence*"))) == 1


def test_the_chain_of_a_deep_model_still_ends_in_the_loss(box, writer):
    train(net(**{f"layer{n}": nn.Tanh() for n in range(80)}), data(NAN))
    assert incidents(box, writer)[0]["followed"][-1]["phase"] == "loss"


def test_evidence_keeps_to_its_cap(box, writer):
    model = Apply(lambda small, large: small.log())
    with summaryd.watch(model, evidence_mb=1) as watch:
        watch.step(model(-torch.ones(1_000_000)[:3], torch.ones(1_000_000)))
    path = Path(incidents(box, writer)[0]["evidence"])
    saved = torch.load(path, weights_only=True)
    assert (list(saved["batches"][0]["inputs"]), saved["left_out"]) == (["args[0]"], ["args[1]"])
    assert path.stat().st_size < 20_000


def test_norms_and_histograms_come_at_their_interval(writer):
    model = net()
    norms = []
    train(
        model,
        data(),
        after_backward=lambda: norms.append(model.fc.weight.grad.norm().item()),
        log_every=3,
    )
    assert writer.flush(30)
    logged = events.scalars(writer.log_dir, "watch.gradient_norms/fc.weight")
    assert logged == [(step, pytest.approx(norms[step])) for step in (0, 3, 6)]
    for tag in ("watch/weight_norm", "watch.weights/head.bias", "watch.gradients/fc.weight"):
        assert events.steps(writer.log_dir, tag) == [0, 3, 6]


@pytest.mark.parametrize(
    ("where", "error"),
    [
        ("torch.serialization._save", "TimeoutError"),
        ("torch.serialization._open_zipfile_writer_buffer.__exit__", "KeyboardInterrupt"),
        ("evidence.plain", "RuntimeError"),
    ],
)
def test_what_a_signal_handler_raises_while_evidence_is_saved_reaches_the_job(box, where, error):
    done = box.run(f"""
        import gc, glob, signal, torch
        from summaryd._backends.torch import evidence
        def handler(number, frame):
            raise {error}
        signal.signal(signal.SIGUSR1, handler)
        {where} = lambda *_: signal.raise_signal(signal.SIGUSR1)
        model = torch.nn.Linear(2, 1)
        watch = summaryd.watch(model, writer=summaryd.SummaryWriter("run"))
        try:
            watch.step(model(torch.full((2,), torch.nan)).sum())
        except {error}:
            print("caught", glob.glob("run/*evidence*"))
        gc.collect()
    """)
    assert done.stdout == "caught []\n"
