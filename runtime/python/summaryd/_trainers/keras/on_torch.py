"""The watch for `fit` on PyTorch."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from summaryd import _native
from summaryd._backends.torch import internals, isolation, tensors
from summaryd._backends.torch.step import TorchStep
from summaryd._process import frames, patches
from summaryd._process.guard import EVERYTHING, guarded
from summaryd._trainers.keras import calls
from summaryd._trainers.keras.fit import Fit, hearing_loss, losses_in, named_batch
from summaryd._trainers.keras.replay import Replay, restoring
from summaryd._trainers.keras.snapshot import Variables
from summaryd._trainers.keras.step import KerasStep
from summaryd._trainers.keras.variables import Entry, is_float, unique, value_of
from summaryd._watch import nested
from summaryd._watch.backend import STOPPING, Backend, Checker, Finder, NotSeen, Question
from summaryd._watch.checks import STATE, Phase, Site, Subject
from summaryd._watch.origins import Origin, Place
from summaryd._watch.watch import Watch

_NEVER_A_SOURCE = frames.folders_of(torch, keras)
_NEVER_IN_STACK = frames.folders_of(torch)


def _tensor_of(value: Any) -> Any:
    """Keras 3.4 has plain numbers in its logs."""
    return torch.as_tensor(value_of(value))


def _clone(tensor: Any) -> Any:
    return tensor.detach().clone()


class _Step(KerasStep, TorchStep):
    def __init__(self) -> None:
        super().__init__()
        # For each `torch.optim` optimizer that the model's own step uses, its state before it.
        self.optimizer_states: dict[Any, dict[Any, Any]] = {}


class _Checker(Checker):
    def new_step(self) -> _Step:
        return _Step()


class _Snapshot(Variables):
    def reader_of(self, chosen: list[Any]) -> Callable[[], list[Any]]:
        return lambda: [_clone(value_of(variable)) for variable in chosen]

    def assign(self, variable: Any, value: Any) -> None:
        with torch.no_grad():
            value_of(variable).copy_(value)

    def model_variables(self) -> list[Any]:
        """With the buffers of the PyTorch modules that the model holds."""
        buffers = (x for model in self._trained.models for x in model.buffers())
        return unique([*super().model_variables(), *buffers])

    def keep_optimizer(self, step: _Step, optimizer: torch.optim.Optimizer) -> None:
        if optimizer in step.optimizer_states:
            return
        step.optimizer_states[optimizer] = {
            weight: nested.replace(_clone, dict(state), torch.Tensor)
            for weight, state in optimizer.state.items()
        }
        step.old = step.old or {}
        kept = {id(value_of(variable)) for variable, _ in step.old.values()}
        weights = (x for group in optimizer.param_groups for x in group["params"])
        step.old |= {id(x): (x, _clone(x)) for x in weights if id(x) not in kept}

    def put_back(self, step: Any, spared: Iterable[Any] = ()) -> bool:
        for optimizer, state in step.optimizer_states.items():
            optimizer.state.clear()
            optimizer.state.update(state)
        return super().put_back(step, spared)


class _Tracer(isolation.Isolated):
    def __init__(self, model: Any, sites: dict[int, Site]) -> None:
        super().__init__(lambda tensor: sites.get(tensors.storage_of(tensor)), isolation.Copier())
        self.layers, self._outside = calls.Listener([model]), Phase.LOSS

    def here(self, op: str) -> Place:
        outwards = list(frames.frames_of(sys._getframe(1)))
        source = frames.source_in(outwards, _NEVER_A_SOURCE)
        stack = frames.short_stack(outwards, _NEVER_IN_STACK)
        if internals.in_backward():
            self._outside = Phase.UPDATE
        layer = self.layers.running_layer()
        return Place(
            layer, self._outside if layer is None else Phase.FORWARD, op, source, stack=stack
        )


@contextlib.contextmanager
def _without_gradients(weights: Iterable[Any]) -> Iterator[None]:
    """The block's backward pass makes gradients of its own. The job's are put back afterwards."""
    with contextlib.ExitStack() as undo:
        for weight in weights:
            undo.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
        yield


class TorchFit(Fit):
    def hook(self, watch: Watch) -> Backend:
        model, options = self.model, watch.options
        self._state = self.trained.state()
        self._snapshot = _Snapshot(watch, self.trained, options.replay)
        self._heard: collections.deque[Any] = collections.deque(maxlen=1)
        watch.undo.enter_context(hearing_loss(model, self._heard.append))
        if options.stops_damage:
            watch.undo.enter_context(register_optimizer_step_pre_hook(self._keep_optimizer))
        if self.trains:
            self._replace("train", self._train)
        self._replace("test", self._test)
        return Backend(
            _Checker(),
            [Replay() if options.replay else Finder()],
            self._snapshot,
            framework="keras",
        )

    def _replace(self, kind: str, step: Callable[[Any, Any], Any]) -> None:
        function = getattr(self.model, f"{kind}_function")

        def one_by_one(batches: Any) -> Any:
            logs = {}
            for data in batches:
                self._heard.clear()
                logs = step(function, data)
            self._heard.clear()
            return logs

        self.take_over(kind, one_by_one)

    @guarded(STOPPING)
    def _keep_optimizer(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self.is_stepping and not _native.is_replaying():
            self._snapshot.keep_optimizer(self.watch.step, optimizer)

    @patches.unseen
    def _train(self, function: Any, data: Any) -> Any:
        self._before_train(data)
        logs = function([data])
        self._after_train(data, logs)
        return logs

    @guarded(EVERYTHING)
    def _before_train(self, data: Any) -> None:
        self.follow_optimizer()
        self._check(self._inputs_in(data))
        # The first step may have made variables.
        self._snapshot.keep(self.watch.step, has_new_variables=self.watch.numbers.count == 1)

    @guarded(EVERYTHING)
    def _after_train(self, data: Any, logs: Any) -> None:
        if not self.watch.is_open:  # A signal handler or another thread has closed the writer.
            return
        step, site = self.watch.step, self.watch.sites.get
        if self.watch.numbers.count == 0:
            self._state = self.trained.state()
        losses = {name: _tensor_of(x) for name, x in losses_in(logs, self._heard).items()}
        gradients = [
            Entry(site(at.name, Subject.GRADIENT), Phase.BACKWARD, variable.value.grad)
            for at, _, variable in reversed(self._state)
            if at.subject is Subject.WEIGHT
        ]
        self._check([Entry(site(name, Subject.LOSS), Phase.LOSS, x) for name, x in losses.items()])
        self._check(gradients + self._state)
        step.send()
        step.wait(math.inf)  # As Keras does, when it reads the loss.
        step.sizes = [(float(x.detach().float().mean()), math.nan) for x in losses.values()][:1]
        if step.result().bad:
            step.keep_batch(_on_host(data))
        if (scaler := self.trained.scaler) is not None:
            step.scale = float(scaler.dynamic_scale.value)
        step.again = functools.partial(self._run_again, self.model.train_step, data)
        self.end_step()

    @patches.unseen
    def _test(self, function: Any, data: Any) -> Any:
        logs = function([data])
        again = functools.partial(self._run_again, self.model.test_step, data)
        self.end_evaluation_batch(logs, data, again)
        return logs

    def batch_for_evidence(self, data: Any) -> list[tuple[str, Any]]:
        return _on_host(data)

    def _inputs_in(self, data: Any) -> list[Entry]:
        site = self.watch.sites.get
        return [Entry(site(name, Subject.INPUT), Phase.INPUT, x) for name, x in named_batch(data)]

    def _check(self, entries: list[Entry]) -> None:
        floats = (entry for entry in entries if is_float(entry.value))
        for phase, group in itertools.groupby(floats, key=lambda entry: entry.phase):
            sites, _, values = zip(*group, strict=True)
            self.watch.step.check_many(list(map(_tensor_of, values)), list(sites), phase)

    def _run_again(self, run: Any, data: Any, step: Any, question: Question) -> Origin | None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            raise NotSeen("the step has a collective, which one rank cannot run alone")
        given = [entry for entry in self._inputs_in(data) + self._state if is_float(entry.value)]
        sites = {tensors.storage_of(_tensor_of(x)): site for site, _, x in given}
        tracer = _Tracer(self.model, sites)
        bad = {check.site for check in step.bad_checks() if not check.at_start}
        weights = list(self.model.parameters())
        self._heard.clear()
        for variable, value in self._snapshot.for_replay(step):
            tracer.start_from(value_of(variable), value)
        entered = (torch.nn.Module, torch.optim.Optimizer)
        with restoring([self.model], modules=entered), _without_gradients(weights):
            devices = {weight.device for weight in weights}
            with torch.set_grad_enabled(step.updates), tracer.layers, tracer.running(devices):
                logs = run(data)
            values: dict[tuple[Subject, ...], list[Any]] = {
                (Subject.LOSS,): list(losses_in(logs, self._heard).values()),
                (Subject.GRADIENT,): [x.grad for x in weights if x.grad is not None],
                STATE: [x for site, _, x in self._state if site in bad],
            }
        place = Place(None, Phase.LOSS)
        return question.first_origin(
            lambda group: (
                tracer.origins.of(tracer.current(_tensor_of(x)), place) for x in values[group]
            )
        )


def _on_host(data: Any) -> list[tuple[str, Any]]:
    """A copy, since the evidence is saved through NumPy, which makes a storage unresizable."""
    named = named_batch(data)
    return [(name, x.detach().to("cpu", copy=True)) for name, x in named if torch.is_tensor(x)]
