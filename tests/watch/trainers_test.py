"""Loops that users don't own, with the real libraries."""

import math
import os
import signal
from importlib import metadata

import pytest
import torch
from packaging.version import Version

import summaryd
from summaryd._process import guard
from summaryd._watch.watch import watch_of
from support import events
from support.training import BAD, Apply, cause, data, incidents, net, squared


def lightning_fit(box, batches, callback, **options):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, rate=0.01):
            super().__init__()
            self.save_hyperparameters()
            self.body = net(unit=lambda x: x / x.abs().sum(-1, keepdim=True))

        def training_step(self, batch, index):
            loss = squared(self.body(batch["x"]) - batch["y"])
            self.log("loss", loss)
            return loss

        def validation_step(self, batch, index):
            self.body(batch["x"])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.hparams.rate)

    module = Module()
    quiet = {
        "enable_progress_bar": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(
        max_epochs=1,
        log_every_n_steps=1,
        callbacks=[callback],
        default_root_dir=box.path,
        **quiet,
        **options,
    )
    trainer.fit(module, batches, torch.utils.data.DataLoader(batches.dataset[:1], batch_size=None))
    return module


def as_batches(x, y):
    return torch.utils.data.DataLoader(
        [{"x": a, "y": b[:, :1]} for a, b in zip(x, y, strict=True)], batch_size=None
    )


@pytest.mark.parametrize(
    ("x", "y", "accumulate", "expected"),
    [
        (0.0, None, 1, (BAD, "forward", "body.unit")),
        (None, math.nan, 2, (BAD // 2, "input", "batch.y")),
        (None, None, 1, None),
    ],
)
def test_lightning(box, writer, x, y, accumulate, expected):
    logger = summaryd.lightning.Logger(box.path, name="logs")
    lightning_fit(
        box,
        as_batches(data(x), data(y)),
        summaryd.lightning.Callback(),
        logger=logger,
        accumulate_grad_batches=accumulate,
    )
    found = [(i["step"], i["first"]["phase"], i["first"]["name"]) for i in incidents(box, writer)]
    assert found == ([expected] if expected else [])
    folder = box.path / "logs/version_0"
    assert events.steps(folder) == list(range(8 // accumulate))
    assert (
        events.values(folder, "_hparams_/session_start_info") and (folder / "hparams.yaml").exists()
    )
    assert events.steps(folder, "watch.gradients/body.fc.weight") == [0]


def test_lightning_skips_a_bad_update_without_our_logger(box, writer):
    callback = summaryd.lightning.Callback(on_nonfinite="skip")
    module = lightning_fit(
        box, as_batches(data(0.0), data()), callback, logger=False, gradient_clip_val=1
    )
    assert all(parameter.isfinite().all() for parameter in module.parameters())
    assert cause(box, writer) == ("critical", BAD, "forward", "body.unit")


def transformers_train(box, model, tokens, labels, **options):
    import transformers

    arguments = transformers.TrainingArguments(
        box.path / "out",
        per_device_train_batch_size=1,
        num_train_epochs=1,
        logging_steps=2,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    rows = [{"input_ids": row, "labels": label} for row, label in zip(tokens, labels, strict=True)]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, callbacks=[summaryd.transformers.Callback()]
    )
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(rows)
    trainer.train()
    assert "backward" not in vars(trainer.accelerator)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("faulty", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing_factor": 0.1, "gradient_checkpointing": True}]
)
def test_transformers_hides_a_nan_loss_and_the_callback_sees_it(box, writer, faulty, options):
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    tokens = torch.randint(16, (8, 6))
    labels = tokens.clone()
    labels[BAD] = -100 if faulty else 3
    logged = transformers_train(
        box, transformers.GPT2LMHeadModel(config), tokens, labels, **options
    )
    assert all(map(math.isfinite, logged))
    found = [(i["severity"], i["step"]) for i in incidents(box, writer)]
    assert found == [("critical", BAD)] * faulty
    assert [
        value for _, value in events.scalars(box.path / "out/runs", "train/loss")
    ] == pytest.approx(logged)


@pytest.mark.skipif(not os.environ.get("SUMMARYD_TEST_HUB"), reason="it downloads a model")
@pytest.mark.parametrize("faulty", [False, True])
def test_distilgpt2_fine_tunes_with_no_alarm_and_a_planted_fault_is_found(box, writer, faulty):
    import transformers

    from support.sandbox import REPO

    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    text = transformers.AutoTokenizer.from_pretrained(name)(
        (REPO / "docs/architecture.md").read_text()
    )
    tokens = torch.tensor(text["input_ids"][: 2 * 64]).reshape(2, 64).repeat(6, 1)
    mlp, calls = model.transformer.h[3].mlp, iter(range(100))
    gelu = mlp.act.forward
    mlp.act = Apply(lambda x: gelu(x.sqrt() if next(calls) == 7 and faulty else x))
    logged = transformers_train(box, model, tokens, tokens)
    found = [(i["step"], i["first"]["phase"], i["first"]["name"]) for i in incidents(box, writer)]
    assert found == [(7, "forward", "transformer.h.3.mlp.act")] * faulty
    assert faulty or logged[-1] < logged[0]


class Regression(torch.nn.Linear):
    """Raises `error` in its third call."""

    def __init__(self, error=None):
        super().__init__(1, 1)
        self.error, self.calls = error, 0

    def forward(self, input_ids, labels):
        self.calls += 1
        if self.error and self.calls == 3:
            raise self.error
        return {"loss": squared(super().forward(input_ids) - labels)}


@pytest.mark.parametrize(
    ("library", "where"),
    [
        ("lightning", "summaryd._trainers.lightning.Lightning._holder_of_scaler"),
        ("lightning", "summaryd._trainers.lightning.Lightning._step_of"),
        ("lightning", "summaryd._trainers.plain_torch.TorchLoop.inputs"),
        ("lightning", "summaryd._trainers.plain_torch.TorchLoop.loss"),
        ("transformers", "summaryd._trainers.transformers.Transformers.calling_trainer"),
        ("transformers", "summaryd._trainers.transformers.Transformers.hear_losses"),
        ("transformers", "summaryd.SummaryWriter.add_scalar_dict"),
    ],
)
def test_an_error_in_a_callback_stays_inside(box, writer, monkeypatch, library, where):
    monkeypatch.setattr(guard, "is_strict", False)
    monkeypatch.setattr(where, lambda *_: 1 / 0)
    if library == "lightning":
        callback = summaryd.lightning.Callback()
        module = lightning_fit(box, as_batches(data(), data()), callback, logger=False)
        assert module.global_step == 8
    else:
        assert len(transformers_train(box, Regression(), torch.ones(8, 1), torch.ones(8, 1))) == 4
    (incident,) = incidents(box, writer)
    assert incident["severity"] == "warning" and "ZeroDivisionError" in incident["message"]


@pytest.mark.parametrize("library", ["lightning", "transformers"])
def test_a_callback_refuses_a_wrong_option_at_once(library):
    with pytest.raises(ValueError, match="on_nonfinite must be"):
        getattr(summaryd, library).Callback(on_nonfinite="ignore")


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_interrupted_train_ends_its_watch(box, error):
    model = Regression(error)
    with pytest.raises(error) as raised:
        transformers_train(box, model, torch.ones(8, 1), torch.ones(8, 1))
    trainer = raised.traceback[1].locals["trainer"]
    assert watch_of(model) is None and "backward" not in vars(trainer.accelerator)


def test_an_interrupted_fit_ends_its_watch(box, writer):
    def collate(batch):
        if batch["x"].isnan().any():
            assert len(writer._watches) == 1
            raise KeyboardInterrupt
        return batch

    batches = as_batches(data(math.nan), data())
    batches.collate_fn = collate
    previous = signal.getsignal(signal.SIGINT)
    exits = Version(metadata.version("lightning")) >= Version("2.4")
    with pytest.raises(SystemExit) if exits else pytest.warns(match="Detected KeyboardInterrupt"):
        lightning_fit(box, batches, summaryd.lightning.Callback(writer), logger=False)
    signal.signal(signal.SIGINT, previous)  # Lightning ignores it from then on.
    assert writer._watches == []
