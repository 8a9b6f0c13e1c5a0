"""Runs a recorded step again, on copies, eagerly and with every op checked."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from summaryd import _native
from summaryd._backends.torch import calls, evidence, internals, ranks, stopping, tensors
from summaryd._backends.torch import tape as taping
from summaryd._backends.torch.isolation import Copier, Isolated
from summaryd._backends.torch.layers import Layers
from summaryd._backends.torch.model import Layer, Model
from summaryd._backends.torch.ops import source_of
from summaryd._backends.torch.recount import LayerRecount
from summaryd._backends.torch.step import TorchStep
from summaryd._backends.torch.tape import Entry, Given, Result, Tape
from summaryd._process import guard
from summaryd._watch import nested
from summaryd._watch.backend import Finder, NotSeen, Question
from summaryd._watch.checks import Check, Phase, Replay, Subject
from summaryd._watch.keeping import Shelf
from summaryd._watch.origins import Origin, Place, likeliest
from summaryd._watch.watch import Watch

# A crash is put down to a bad value only if one of the step's last few calls took or gave it.
_ENTRIES_BEFORE_A_CRASH = 10
_COLLECTIVES = (
    "the model has collectives (FSDP or SyncBatchNorm), so one rank cannot replay it alone"
)
_RECEIVED = "this rank only received the value, in the exchange of gradients"
_NOT_RECORDED = (
    "the watch saw no call of the model with gradients, as when the whole step is compiled"
)


class ReplayFinder(Finder):
    needs_old_weights = True

    def __init__(
        self,
        watch: Watch,
        model: Model,
        layers: Layers,
        shelf: Shelf,
        after_backward: Callable[[Any], bool],
    ) -> None:
        self._watch, self._model, self._layers = watch, model, layers
        self._new_tape = functools.partial(Tape, watch.guard, model, shelf, after_backward)
        self._has_collectives = ranks.is_distributed() and model.has_collectives()
        self._tape = self._new_tape()
        watch.undo.callback(lambda: self._tape.close())

    def begin(self, step: TorchStep) -> bool:
        """It expects an answer if the last step could have been replayed."""
        last, self._tape = self._tape, self._new_tape()
        last.close()
        step.tape = self._tape
        step.can_replay = last.has_backward and not last.gap and not self._has_collectives
        return step.can_replay

    def find(self, step: TorchStep, question: Question) -> Origin | None:
        is_received = question.cause is not None and question.cause.exchanged
        if is_received and step.sees_own_gradients:
            raise NotSeen(_RECEIVED, Replay.RECEIVED)
        step.pause_tape()
        try:
            origin = self._replay(step, question)
        except NotSeen as reason:
            raise NotSeen(f"{reason}. ops=True checks each op as it runs") from None
        if origin is None and is_received:
            raise NotSeen(_RECEIVED, Replay.RECEIVED)
        return origin

    def _replay(self, step: TorchStep, question: Question) -> Origin | None:
        cause, tape, model = question.cause, self._tape, self._model
        if cause is not None and cause.phase is Phase.UPDATE and step.updated_at:
            return self._replay_update(step, cause)
        entries = tape.entries(question.crashed)
        if self._has_collectives or not entries:
            raise NotSeen(_COLLECTIVES if self._has_collectives else tape.gap or _NOT_RECORDED)
        checks = (check for check in step.bad_checks() if not check.at_start)
        if step.updated_at and any(check.site.subject is Subject.WEIGHT for check in checks):
            raise NotSeen("the update has spoiled the weights. Give the watch the optimizer")
        recount = LayerRecount(self._layers, step) if model.devices else None
        run = _Run(model, step, recount)
        origin = run.find_origin(tape, entries, question)
        if origin is None and (run.gap or step.updated_at or not tape.has_backward):
            unrecorded = "the step's loss was not computed by calls that the watch recorded"
            raise NotSeen(run.gap or unrecorded)
        if origin is not None and recount is not None:
            recount.replace_layer_checks()
        return origin

    def _replay_update(self, step: TorchStep, cause: Check) -> Origin:
        name = cause.site.name
        weights = [
            x for own, x in self._model.trainable() if own in (name, name.rpartition(".")[0])
        ]
        for weight in weights:
            for reference, source, gradients in step.updates_run.values():
                optimizer, gradient = reference(), gradients.get(id(weight), weight.grad)
                # Another optimizer may have side effects, and L-BFGS needs its closure.
                if optimizer is None or gradient is None or not stopping.is_plain(optimizer):
                    continue
                run = _Run(self._model, step, None)
                origin = run.find_update_origin(optimizer, weight, gradient, source)
                if origin is not None and origin.place.op:
                    return origin
        raise NotSeen("the values from before the update are gone")

    def reasons_to_stay_finite(self, step: TorchStep, question: Question) -> list[str]:
        reasons = []
        if question.cause is not None and question.cause.site.subject is Subject.GRADIENT:
            reasons.append("a hook or the code after backward() changed the gradients")
        if step.inner_calls == 0 and len(self._model.layers) > 1:
            reasons.append("compiled and eager code differ")
        return reasons


class _Gone(Exception):
    """An entry cannot run, since something that it took is missing."""


class _Copier(Copier):
    def copy_special(self, value: Any) -> Any:
        return value if type(value) in (Result, Given) else super().copy_special(value)


class _Run(Isolated):
    """One replay."""

    def __init__(self, model: Model, step: TorchStep, recount: LayerRecount | None) -> None:
        def site_of(tensor: Tensor) -> Any:
            return model.site_of(tensor) or step.input_sites.get(tensors.storage_of(tensor))

        super().__init__(site_of, _Copier(step.buffers_with_old_values(model)))
        self._model, self._recount = model, recount
        self._place = Place(None, Phase.LOSS)
        self._layers: dict[int, Layer] = {}  # By the id of the module's copy.
        self._running: list[str] = []  # The names of the modules that are running, outermost first.
        self._is_tracing = False
        self._given: dict[int, tuple[Tensor, Tensor]] = {}  # By id: a tensor and its stand-in.
        self._unknown: set[int] = set()  # Storages that unrecorded code computed.
        self._results: dict[Entry, list[Tensor]] = {}
        self._latest: Origin | None = None
        self.gap = ""  # Why a replay that stays finite proves nothing.

    def is_paused(self) -> bool:
        return not self._is_tracing

    def here(self, op: str) -> Place:
        source = source_of(sys._getframe(1), stop=_Run._traced.__code__) or self._place.source
        place = self._place._replace(op=op, source=source)
        if self._running:
            return place._replace(module=self._running[-1], phase=Phase.FORWARD)
        return place

    def after(self, results: list[Tensor], origins: list[Origin], place: Place) -> None:
        super().after(results, origins, place)
        self._latest = likeliest(x for x in origins if not x.intended) or self._latest

    def _call_module(self, original: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Takes every call of a module. The job's code may reach an original through a global."""
        with self._tracing(False):
            module = self.copier.copy_if_known(module)
        layer = self._layers.get(id(module))
        if layer is None:
            return original(module, *args, **kwargs)
        recount, output = None if self.running_node() else self._recount, None
        self._running.append(layer.name)
        if recount is not None:
            with self._tracing(False):
                order, site_of = self._place.order, self.origins.site_of
                recount.enter(layer, module, (args, kwargs), order, site_of)
        try:
            return (output := original(module, *args, **kwargs))
        finally:
            self._running.pop()
            if recount is not None:
                with self._tracing(False):
                    recount.leave(args, kwargs, output)

    @contextlib.contextmanager
    def _tracing(self, is_on: bool) -> Iterator[None]:
        was_tracing, self._is_tracing = self._is_tracing, is_on
        try:
            yield
        finally:
            self._is_tracing = was_tracing

    def _traced(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._tracing(True):
            return function(*args, **kwargs)

    @contextlib.contextmanager
    def _on_copies(self) -> Iterator[None]:
        copies = self.copier.copy([module for _, module in self._model.modules()])
        layers = (layer for layer, _ in self._model.modules())
        self._layers = dict(zip(map(id, copies), layers, strict=True))
        with torch.inference_mode(False), self.running(self._model.devices):
            try:
                calls.thread.replay = self._call_module
                yield
            finally:
                calls.thread.replay = None

    def find_origin(self, tape: Tape, entries: list[Entry], question: Question) -> Origin | None:
        """Returns the origin of the first loss or gradient that is not finite.

        A buffer that the checks blame counts too, and after a crash so does a value that the job's
        last calls met. Returns None if all stays finite.
        """
        self.gap, cause = tape.gap, question.cause
        last_use = {parent: entry for entry in entries for parent in entry.parents}
        suspect = None
        with self._on_copies():
            buffer = cause if cause and cause.site.subject is Subject.BUFFER else None
            for index, entry in enumerate(entries):
                is_current = entry.order >= tape.first_current
                try:
                    function, (args, kwargs) = self._resolve((entry.function, entry.arguments))
                except _Gone:
                    continue
                self._place = Place(None, Phase.LOSS, "", entry.source, entry.batch, entry.order)
                origin = None
                if function is None or entry.is_backward:
                    origin = self._origin_of(args[0]) if is_current else None
                    differentiates = entry.is_backward and question.counts(Subject.GRADIENT)
                    if origin is None and is_current and differentiates:
                        origin = self._backward(entry, args, kwargs)
                else:
                    output, failed = self._call(entry, function, args, kwargs)
                    origin = self._origin_in_buffer(buffer) if buffer else None
                    # Where the loss cannot be followed, a NaN that the model gave is the best lead.
                    is_cut = self.gap or not tape.has_backward
                    if is_cut and is_current and entry.is_module and suspect is None:
                        made = self._origin_of(output)
                        suspect = made if made and made.place.op and made.stats.nan else None
                    if question.crashed and index >= len(entries) - _ENTRIES_BEFORE_A_CRASH:
                        met = self._origin_of((args, kwargs, output))
                        met = met or (self._latest if failed else None)
                        suspect = met if met and not met.intended else suspect
                if origin is not None:
                    if self._is_explained(origin):
                        return origin
                    break
                for done in (x for x in (entry, *entry.parents) if last_use.get(x, x) is entry):
                    self._results.pop(done, None)
        return suspect if suspect and self._is_explained(suspect) else None

    def _origin_in_buffer(self, check: Check) -> Origin | None:
        for layer, module in self._model.modules():
            for key, values in internals.buffers_of(self.copier.copy(module)).items():
                if layer.prefix + key == check.site.name and values is not None:
                    origin = self._origin_of(values)
                    storage = tensors.storage_of(self.current(values))
                    if origin is not None and origin.storage == storage:
                        origin.site = check.site
                    return origin
        return None

    def _is_explained(self, origin: Origin) -> bool:
        if not origin.place.op and origin.storage in self._unknown:
            self.gap = self.gap or "the value came from code that ran before the model was called"
            return False
        return True

    def _resolve(self, recorded: Any) -> Any:
        copy = self.copier.copy(recorded)
        return nested.replace(self._value_of, copy, (Result, Given), objects=True)

    def _value_of(self, reference: Result | Given) -> Any:
        if isinstance(reference, Result):
            results = self._results.get(reference.entry, ())
            if reference.number >= len(results):  # The entry that gave it has failed.
                raise _Gone
            return results[reference.number]
        value = reference.kept.get()
        if value is None:
            self.gap = self.gap or taping.TOO_LARGE
            raise _Gone
        if not isinstance(value, Tensor) or isinstance(value, nn.Parameter):
            return self.copier.copy(value)
        if reference.version != internals.version_of(value) and value.numel() > 1:
            self.gap = self.gap or "an input of the step has been changed in place"
        if id(value) not in self._given:
            is_as_kept = value.requires_grad == reference.needs_gradient
            made = self.copier.copy(value) if is_as_kept else self.copier.stand_in(value, True)
            self._given[id(value)] = value, made
        made = self._given[id(value)][1]
        if reference.has_history:
            self._unknown.add(tensors.storage_of(made))
        return made

    def _origin_of(self, values: Any) -> Origin | None:
        current = map(self.current, tensors.tensors_in(values))
        return likeliest(self.origins.of(x, self._place) for x in current)

    def _call(self, entry: Entry, function: Any, args: Any, kwargs: Any) -> tuple[Any, bool]:
        """Returns the entry's output, and whether it raised."""
        evidence.set_rng_states(entry.rng)
        try:
            with torch.set_grad_enabled(entry.grad_enabled), _autocast(entry.autocast):
                output = self._traced(_unwrapped(function), *args, **kwargs)
        except torch.OutOfMemoryError:
            raise NotSeen("there was not enough memory to replay the step") from None
        except Exception as error:
            if guard.is_from_signal_handler(error):
                raise
            self.gap = self.gap or f"the replay raised {type(error).__name__}: {error}"
            return None, True
        self._results[entry] = taping.results_in(output, args)
        return output, False

    def _backward(self, entry: Entry, args: Any, kwargs: Any) -> Origin | None:
        losses = [loss for loss in tensors.tensors_in(args[0]) if loss.requires_grad]
        leaves = [x for x in self.copier.leaves if x.requires_grad]
        if not losses or not leaves:
            return None
        # `inputs` keeps the gradients from any other leaf, but a reentrant checkpoint refuses it.
        inputs = None if _has_reentrant_checkpoint(losses) else leaves
        given = kwargs.get("gradient", kwargs.get("grad_tensors"))
        with _autocast(entry.autocast):
            retains = kwargs.get("retain_graph")
            self._traced(torch.autograd.backward, losses, given, retains, inputs=inputs)
        origin = likeliest(self._origin_of(leaf.grad) for leaf in leaves)
        for leaf in leaves:
            leaf.grad = None
        return origin

    def find_update_origin(
        self, optimizer: Any, weight: Tensor, gradient: Tensor, source: tuple[str, int] | None
    ) -> Origin | None:
        """Runs the update of one weight again, on copies in which each bad value is 0.

        The old values are gone. But the op that divides by 0 or overflows does so with these too.
        """

        def cleaned(x: Tensor) -> Tensor:
            made = x.detach().nan_to_num(0, 0, 0) if x.is_floating_point() else x.clone()
            self.after([made], [], self._place)
            return made

        groups = [g for g in optimizer.param_groups if any(x is weight for x in g["params"])]
        if not groups:
            return None
        copy, stand_in = internals.unhooked_copy(optimizer), cleaned(weight)
        stand_in.grad = cleaned(gradient) if not gradient.is_sparse else gradient.clone()
        copy.param_groups = [{**groups[0], "params": [stand_in]}]
        copy.state = {
            stand_in: nested.replace(cleaned, dict(optimizer.state.get(weight, {})), Tensor)
        }
        self._place = Place(None, Phase.UPDATE, "", source, None, _native.next_order())
        with self.running():
            self._traced(internals.cell_of_step(optimizer).cell_contents, copy)
            return self._origin_of([copy.state[stand_in], stand_in])


def _unwrapped(function: Any) -> Any:
    """What runs a module's own code, eagerly and in this thread."""
    if not isinstance(function, nn.Module):
        return function
    module = internals.uncompiled(function)
    if isinstance(module, nn.DataParallel) and module.device_ids:
        return functools.partial(_share_by_share, module)
    is_wrapper = isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel))
    return _unwrapped(module.module) if is_wrapper else module


def _share_by_share(parallel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs each device's share of the batch on the first device."""
    first, run = parallel.device_ids[0], _unwrapped(parallel.module)
    shares = zip(*parallel.scatter(args, kwargs, [first] * len(parallel.device_ids)), strict=True)
    outputs = [run(*own_args, **own_kwargs) for own_args, own_kwargs in shares]
    return (
        parallel.gather(outputs, parallel.output_device) if parallel.device_ids[1:] else outputs[0]
    )


@contextlib.contextmanager
def _autocast(dtypes: dict[str, torch.dtype]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in ("cpu", "cuda"):
            if kind in dtypes or torch.is_autocast_enabled(kind):
                stack.enter_context(
                    torch.autocast(kind, dtypes.get(kind), kind in dtypes, cache_enabled=False)
                )
        yield


def _has_reentrant_checkpoint(losses: list[Tensor]) -> bool:
    unvisited: list[Any] = [loss.grad_fn for loss in losses]
    seen = {None}
    while unvisited:
        if (node := unvisited.pop()) not in seen:
            if "Checkpoint" in node.name():
                return True
            seen.add(node)
            unvisited += [target for target, _ in node.next_functions]
    return False
