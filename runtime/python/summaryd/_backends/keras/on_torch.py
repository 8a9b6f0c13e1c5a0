"""The watch for `fit` on PyTorch."""

from __future__ import annotations

import functools
import itertools
import math
import sys
from typing import Any

import keras
import torch

from summaryd._backends.keras import calls, functions
from summaryd._backends.keras.kept import Kept
from summaryd._backends.keras.watch import (
    KerasWatch,
    State,
    hearing_loss,
    is_float,
    losses_in,
    named_batch,
    optimizers_of,
)
from summaryd._backends.torch import internals, ops, tensors
from summaryd._backends.torch.step_log import TorchLog
from summaryd._process import frames
from summaryd._watch.checks import Check, Phase, Site, Subject
from summaryd._watch.engine import Options
from summaryd._watch.origins import Origin, Place, likeliest
from summaryd._watch.replays import STATE, Deadline, Unavailable

_NEVER_A_SOURCE = frames.folders_of(torch, keras)


def _reader(variables: list[Any]) -> Any:
    return lambda: [variable.value.detach().clone() for variable in variables]


def _tensor_of(value: Any) -> Any:
    """Keras 3.4 has plain numbers in its logs."""
    return torch.as_tensor(getattr(value, "value", value))


class _Tracer(ops.OpTracer):
    def __init__(self, model: Any, sites: dict[int, Site]) -> None:
        super().__init__(lambda tensor: sites.get(tensors.storage_of(tensor)))
        self.layers, self._deadline = calls.Listener([model]), Deadline()
        self._outside = Phase.LOSS

    def here(self, op: str) -> Place:
        self._deadline.check()
        source = frames.source_in(frames.lines_of(sys._getframe(1)), _NEVER_A_SOURCE)
        if internals.in_backward():
            self._outside = Phase.UPDATE
        if running := self.layers.running:
            return Place(running[-1][0], Phase.FORWARD, op, source)
        return Place(None, self._outside, op, source)


class TorchFitWatch(KerasWatch):
    def __init__(self, model: Any, options: Options) -> None:
        super().__init__([model], optimizers_of(model), options)
        self._model, self._state = model, self.state()
        self._kept = Kept(self, _reader, guards_optimizer=False)
        self._heard: list[Any] = []
        self.undo.enter_context(hearing_loss(model, self._heard.append))
        if self.optimizers:
            self.next_step = int(self.optimizers[0].iterations.numpy())
        for kind, step in ("train", self._train), ("test", self._test):
            function = functools.partial(self._one_by_one, step, functions.made_anew(model, kind))
            self.replace_function(model, kind, function)

    def _one_by_one(self, step: Any, function: Any, batches: Any) -> Any:
        logs = {}
        for data in batches:
            self._heard.clear()
            logs = step(function, data)
        return logs

    def _train(self, function: Any, data: Any) -> Any:
        self.next_step = int(self.optimizers[0].iterations.numpy())
        log, batch = TorchLog(), named_batch(data)
        log.bad, self.log = self.log.bad, log  # The checks from before the first step.
        self._check(log, [(name, Subject.INPUT, Phase.INPUT, x) for name, x in batch])
        self._kept.take()
        logs = function([data])
        if self.steps == 0:  # The step may have made variables.
            self._state = self.state()
            self._kept.choose()
        losses = {name: _tensor_of(x) for name, x in losses_in(logs, self._heard).items()}
        gradients = [
            (name, Subject.GRADIENT, Phase.BACKWARD, variable.value.grad)
            for name, subject, _, variable in reversed(self._state)
            if subject is Subject.WEIGHT
        ]
        self._check(log, [(name, Subject.LOSS, Phase.LOSS, x) for name, x in losses.items()])
        self._check(log, gradients + self._state)
        log.devices.send()
        log.wait(math.inf)  # As Keras does, when it reads the loss.
        log.sizes = [(float(x.detach().mean()), math.nan) for x in losses.values()][:1]
        self.keep_batch(
            [
                (name, x.detach().cpu())
                for name, x in batch
                if log.result().bad and torch.is_tensor(x)
            ]
        )
        scale = None if self.scaler is None else float(self.scaler.dynamic_scale.numpy())
        self.finish(scale, functools.partial(self._replay, "train", data), self._kept.put_back)
        return logs

    def _test(self, function: Any, data: Any) -> Any:
        logs = function([data])
        self.finish_evaluation(logs, data, functools.partial(self._replay, "test", data))
        return logs

    def _check(self, log: TorchLog, entries: list[State]) -> None:
        floats = (entry for entry in entries if is_float(entry[3]))
        for phase, group in itertools.groupby(floats, key=lambda entry: entry[2]):
            names, subjects, _, values = zip(*group, strict=True)
            sites = list(map(self.sites.get, names, subjects))
            log.check_many(list(map(_tensor_of, values)), sites, phase)

    def _replay(self, kind: str, data: Any, cause: Check, damaged: bool) -> Origin | None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            raise Unavailable("the step has a collective, which one rank cannot run alone")
        given = [(name, Subject.INPUT, Phase.INPUT, x) for name, x in named_batch(data)]
        sites = {
            tensors.storage_of(_tensor_of(x)): self.sites.get(name, subject)
            for name, subject, _, x in given + self._state
            if is_float(x)
        }
        tracer, is_training = _Tracer(self._model, sites), kind == "train"
        bad = {check.site for check in self.log.bad if not check.at_start}
        state = [(x, self.sites.get(name, subject)) for name, subject, _, x in self._state]
        self._heard.clear()
        with self._kept.rewound(needs_old=is_training), torch.random.fork_rng([]):
            with internals.eagerly(), torch.set_grad_enabled(is_training), tracer.layers, tracer:
                logs = getattr(self._model, f"{kind}_step")(data)
            # Beside damage, a gradient that a scaler discards is not the cause.
            counts = is_training and not (self.is_scaled and damaged)
            groups = [
                list(losses_in(logs, self._heard).values()),
                [x.value.grad for x, _ in state if counts and x.value.grad is not None],
                [x for x, site in state if site in bad and site.subject in STATE],
            ]
            place = Place(None, Phase.LOSS)
            found = (likeliest(tracer.origins.of(_tensor_of(x), place) for x in g) for g in groups)
            return next(filter(None, found), None)
