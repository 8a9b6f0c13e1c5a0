"""What Keras's TensorBoard callback logs, under its tags and in its folders."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from summaryd import _native
from summaryd._process import patches
from summaryd._process.guard import guarded
from summaryd._trainers.keras import internals
from summaryd._trainers.keras.variables import numpy_of
from summaryd._writer import port
from summaryd._writer.writer import SummaryWriter

_DT_STRING = 7
_LOGS = "the Keras callback no longer logs metrics and weights"


class Choices(NamedTuple):
    histogram_freq: int
    write_graph: bool
    write_images: bool
    write_steps_per_second: bool
    update_freq: int  # 0 for once an epoch.
    embeddings_freq: int


class Logs:
    def __init__(self, writer: SummaryWriter, choices: Choices) -> None:
        self._writer, self._choices = writer, choices
        self.guard = port.guard_for(port.key_of(writer))
        self._subruns: dict[str, SummaryWriter] = {}
        self._batches = 0
        self._epoch_started = self._batch_started = time.time()
        self._epoch_iterations = 0

    def close(self) -> None:
        while self._subruns:
            self._subruns.popitem()[1].close()

    def _subrun(self, name: str) -> SummaryWriter:
        if name not in self._subruns:
            self._subruns[name] = port.sub_run(self._writer, name)
        return self._subruns[name]

    def _scalars(self, subrun: str, tag: str, logs: Mapping[str, Any], step: int) -> None:
        for name, value in logs.items():
            if np.prod(np.shape(value)) == 1:  # A metric may be one for each class.
                self._subrun(subrun).add_scalar(tag.format(name), value, step, new_style=True)

    @guarded(_LOGS)
    def graph(self, model: Any) -> None:
        if not self._choices.write_graph or type(model).__name__ not in (
            "Functional",
            "Sequential",
        ):
            return
        has_no_config = contextlib.suppress(NotImplementedError, TypeError, ValueError)
        # The graph needs no optimizer, whose config would hand a tensor of the job's to NumPy.
        uncompiled = patches.Patch(model, "get_compile_config", lambda: None)
        with uncompiled, has_no_config, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about loading it again.
            about = ("graph_keras_model", b"1", "", 0)
            tensor = (_DT_STRING, (), b"", [model.to_json().encode()], _native.Stats())
            _native.add_tensor(self._subrun("train"), "keras", about, *tensor, 0, None)

    @guarded(_LOGS)
    def start_batch(self) -> None:
        self._batches += 1
        self._batch_started = time.time()

    @guarded(_LOGS)
    def end_batch(self, logs: Mapping[str, Any]) -> None:
        if self._choices.update_freq and self._batches % self._choices.update_freq == 0:
            if self._choices.write_steps_per_second:
                logs = {
                    "steps_per_second": 1 / max(time.time() - self._batch_started, 1e-9),
                    **logs,
                }
            self._scalars("train", "batch_{}", logs, self._batches)

    @guarded(_LOGS)
    def start_epoch(self, model: Any) -> None:
        self._epoch_started, self._epoch_iterations = time.time(), _iterations(model)

    @guarded(_LOGS)
    def end_epoch(self, model: Any, epoch: int, logs: Mapping[str, Any]) -> None:
        choices = self._choices
        train = {name: value for name, value in logs.items() if not name.startswith("val_")}
        optimizer = internals.inner_of(model.optimizer)
        for one in getattr(optimizer, "optimizers", [optimizer] if optimizer else []):
            name = "learning_rate" if one is optimizer else f"learning_rate_{one.name}"
            train[name] = numpy_of(one.learning_rate)
        if choices.write_steps_per_second:
            seconds = max(time.time() - self._epoch_started, 1e-9)
            train["steps_per_second"] = (_iterations(model) - self._epoch_iterations) / seconds
        self._scalars("train", "epoch_{}", train, epoch)
        validation = {name[4:]: value for name, value in logs.items() if name.startswith("val_")}
        self._scalars("validation", "epoch_{}", validation, epoch)
        if choices.histogram_freq and epoch % choices.histogram_freq == 0:
            self._weights(model, epoch)
        if choices.embeddings_freq and epoch % choices.embeddings_freq == 0:
            for layer in model.layers:
                if isinstance(layer, keras.layers.Embedding):
                    points = numpy_of(layer.embeddings)
                    self._writer.add_embedding(points, global_step=epoch, tag=layer.name)

    @guarded(_LOGS)
    def end_evaluation(self, model: Any, logs: Mapping[str, Any]) -> None:
        self._scalars("validation", "evaluation_{}_vs_iterations", logs, _iterations(model))

    def _weights(self, model: Any, epoch: int) -> None:
        """These histograms raise no alert, since the watch has judged the weights already."""
        train = port.Port(self._subrun("train"))
        for weight in (weight for layer in model.layers for weight in layer.weights):
            name, values = weight.path.replace(":", "_"), numpy_of(weight)
            if values.size == 0 or values.dtype.kind in "OSUc":
                continue
            train.add_histogram(f"{name}/histogram", _native.count(name, values), epoch)
            if self._choices.write_images and (image := _as_images(np.squeeze(values))) is not None:
                train.add_image(f"{name}/image", image, "NHW", epoch)


def _as_images(values: Any) -> Any:
    if values.ndim == 3:
        channels_last = keras.config.image_data_format() == "channels_last"
        return values.transpose(2, 0, 1) if channels_last else values
    if values.ndim == 2:
        return (values.T if values.shape[0] > values.shape[1] else values)[None]
    return values[None, :, None] if values.ndim == 1 else None


def _iterations(model: Any) -> int:
    optimizer = getattr(model, "optimizer", None)
    return 0 if optimizer is None else int(numpy_of(optimizer.iterations))
