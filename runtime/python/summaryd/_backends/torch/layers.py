"""Checks what goes into a model and what comes out of each module."""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from summaryd import _native
from summaryd._backends.torch import calls, evidence, flows, internals, keeping, recorder, tensors
from summaryd._backends.torch.model import Layer, Model
from summaryd._backends.torch.step import TorchStep
from summaryd._backends.torch.tape import Entry, Given, stand_ins_of
from summaryd._process.guard import guarded
from summaryd._process.weak import WeakMap
from summaryd._watch import nested
from summaryd._watch.backend import EVIDENCE, LAYERS
from summaryd._watch.checks import SMALL, Check, Phase, Site, Subject
from summaryd._watch.evidence import Batch
from summaryd._watch.keeping import FOR_TRAINING, Kept, Shelf
from summaryd._watch.watch import Watch

_MAX_SEEN = 4096
_MAX_FORWARD_ENDS = 1000


class Inputs(NamedTuple):
    """Of an outermost call."""

    named: list[tuple[str, Any]]
    order: int
    rng: dict[str, Tensor]


class Pass:
    """What the calls inside one outermost call share. It belongs to that call's thread."""

    def __init__(self, step: TorchStep, evaluating: bool, recomputing: bool = False) -> None:
        self.apart: TorchStep | None = step if step.is_apart else None  # It takes the checks.
        self.evaluating = evaluating
        self.recomputing = recomputing  # It is a checkpoint's second run, which shows nothing new.
        self.graph: flows.Graph | None = None
        self.bad_before = 0  # How many bad checks the step had.
        self.recorded: recorder.Call | None = None
        self.inputs: Inputs | None = None
        self.unread: tuple[Layer, Any, Any] | None = None  # Inputs to take if anything goes bad.
        self.batch: Batch | None = None  # With gradients, it is made when the call begins.
        self.trace = step.trace
        # By id, the layers whose calls need no Call. A replay makes up for what that leaves out.
        self.quick: dict[int, Layer] = {}
        self.quick_calls = 0  # That the step has not counted yet.


class Call:
    """calls.py reads `quick` and `trace`, and keeps `inside` and `shared.quick_calls`."""

    __slots__ = (
        *("depth", "inside", "layer", "listener", "module", "order", "parent"),
        *("quick", "shared", "trace"),
    )

    def __init__(
        self, listener: Layers, layer: Layer, module: nn.Module, parent: Call | None, shared: Pass
    ) -> None:
        self.listener, self.layer, self.module = listener, layer, module
        self.parent, self.shared = parent, shared
        self.quick, self.trace = shared.quick, shared.trace
        self.inside: list[Layer] = []  # The quick layers that are running, outermost first.
        self.order = _native.next_order()
        self.depth: int = parent.depth + len(parent.inside) + 1 if parent else 0


class Layers:
    def __init__(
        self, watch: Watch, model: Model, shelf: Shelf, before_training: Callable[[TorchStep], None]
    ) -> None:
        self._watch, self.guard, self._model, self._shelf = watch, watch.guard, model, shelf
        self._before_training = before_training
        self._trainer = threading.get_ident()  # The thread that last called with gradients.
        self._parallel: Pass | None = None  # Of a running call of nn.DataParallel.
        self._clean: list[TorchStep] = []  # Steps apart that have seen nothing, to be used again.

    def module_ids(self) -> list[int]:
        layers = self._model.layers
        return [*layers, *(layer.hooks_id for layer in layers.values())]

    def running(self) -> str | None:
        """The name of the model's innermost module that is running on this thread."""
        call = calls.thread.call
        return call.layer.name if call is not None and call.listener is self else None

    def _layer_of(self, module: nn.Module) -> Layer | None:
        model = self._model
        layer = model.layer_of(module) or model.layer_of(calls.unwrapped(module))
        if layer is None and internals.is_replica(module):
            original = internals.original_of(module)
            return next((x for x in model.layers.values() if x.hooks_id == original), None)
        return layer

    @guarded(LAYERS)
    def enter(
        self, module: nn.Module, args: Any, kwargs: Any, recorded: recorder.Call | None
    ) -> Call | None:
        """Starts an outermost call of the model, or of one of its modules."""
        watch, model, layer = self._watch, self._model, self._layer_of(module)
        if layer is None or not watch.is_open:
            return None
        step: TorchStep = watch.step
        if internals.is_replica(module):  # nn.DataParallel runs it in a thread of its own.
            if self._parallel is None or not step.checks_layers:
                return None
            return Call(
                self,
                layer,
                module,
                None,
                Pass(self._parallel.apart or step, self._parallel.evaluating),
            )
        if model.in_capture():
            return None

        trains, thread = torch.is_grad_enabled(), threading.get_ident()
        if trains:
            self._trainer, calls.thread.trained[id(watch)] = thread, None
        is_trainer = thread == self._trainer
        whole = (None if model.is_container else model.root.module()) or module
        evaluating = not (trains or (whole.training and is_trainer))
        recomputing = internals.in_backward()
        # Inference may have gradients on. A call inside a custom Function has none, yet trains.
        is_inference = not (whole.training or watch.has_trained)
        is_apart = evaluating or (recorded is not None and (is_inference or not trains))
        own = self._step_apart() if is_apart and not recomputing else step
        shared = Pass(own, evaluating, recomputing)
        shared.recorded = recorded
        if not recomputing:
            shared.bad_before = len(step.bad)
            if len(own.seen) > _MAX_SEEN:
                own.seen.clear()
            if is_trainer and not step.forward_ends:
                watch.follow_writer(steps_back=1)
            if step.tape is not None and trains:
                step.tape.note_call(module, recorded.entry if recorded else None)
            if not evaluating:
                self._before_training(step)
                if step.updates_run and not step.is_troubled:
                    step.forget_gradients()
            has_replay = step.can_replay if own is step else step.tape is not None
            if has_replay and step.checks_layers and recorded is not None and not model.devices:
                shared.quick = model.layers
            if shared.quick and not trains:
                shared.unread = layer, args, kwargs
            else:
                self._take_inputs(own, shared, layer, args, kwargs)
        if step.checks_flows and step.checks_layers and trains:
            shared.graph = flows.Graph()
            shared.graph.turn_to(layer.flow)
        if model.devices and isinstance(internals.uncompiled(module), nn.DataParallel):
            self._parallel = shared
        return Call(self, layer, module, None, shared)

    def _step_apart(self) -> TorchStep:
        try:
            return self._clean.pop()
        except IndexError:
            return TorchStep(self._watch.options.ops, is_apart=True)

    def _take_inputs(
        self, step: TorchStep, shared: Pass, layer: Layer, args: Any, kwargs: Any
    ) -> None:
        named = named_inputs(layer, args, kwargs)
        if layer is not self._model.root:
            named = [(name, x) for name, x in named if not _is_known(step, x)]
        devices = self._model.devices
        rng = shared.recorded.rng if shared.recorded and not devices else None
        entry = shared.recorded.entry if shared.recorded else None
        order = _native.next_order() if entry is None else entry.order
        shared.inputs = Inputs(named, order, rng or evidence.generator_states(devices))
        if shared.recorded is not None and devices:
            shared.recorded.use_generators(shared.inputs.rng)
        self._check_inputs(step, named)
        if torch.is_grad_enabled():
            shared.batch = self._keep_batch(step, shared.inputs, FOR_TRAINING)

    @guarded(LAYERS)
    def enter_inner(self, outer: Call, module: nn.Module) -> Call | None:
        layer = self._layer_of(module)
        if layer is None:
            return None
        if outer.depth + len(outer.inside) >= calls.DEEP:
            calls.make_room_for_our_frames()
        if not (self._watch.is_open and self._watch.step.checks_layers):
            return outer
        shared = outer.shared
        if shared.graph is not None:
            shared.graph.turn_to(layer.flow)
        if isinstance(module, nn.DataParallel):
            self._parallel = shared
        return Call(self, layer, module, outer, shared)

    @guarded(LAYERS)
    def leave(self, call: Call, args: Any, kwargs: Any, output: Any) -> None:
        if not self._watch.is_open:
            return
        layer, parent, shared = call.layer, call.parent, call.shared
        step: TorchStep = self._watch.step
        own, quick_calls, shared.quick_calls = shared.apart or step, shared.quick_calls, 0
        step.inner_calls += quick_calls + (layer is not self._model.root)
        own.count += quick_calls
        has_passed = (
            shared.quick
            and not internals.buffers_of(call.module)
            and tensors.READER.passes_output(output, call.trace, layer.output.number)
        )
        if not (has_passed or shared.recomputing):
            if shared.unread is not None:
                unread, shared.unread = shared.unread, None
                self._take_inputs(own, shared, *unread)
            self.check_output(own, call, args, kwargs, output)
        elif has_passed and parent is None and own is step and type(output) is Tensor:
            _remember(step, output, None)  # It is no input if the job hands it to another part.
        if shared.graph is not None:
            outputs = tensors.tensors_in(output)
            shared.graph.add_results(outputs)
            if parent is not None:
                shared.graph.turn_to(parent.layer.flow)
            elif layer.module() is call.module:  # A compiled graph is a single node.
                is_final = layer is self._model.root and not shared.recomputing
                flows.hook(self._watch, shared.graph, outputs if is_final else [])
        if parent is None and not internals.is_replica(call.module):
            self._leave_outermost(step, call, output)

    def leave_quick(
        self, outer: Call, module: nn.Module, order: int, inputs: Any, output: Any
    ) -> None:
        """For a quick layer whose output needs a closer look."""
        call = Call(self, outer.quick[id(module)], module, outer, outer.shared)
        call.order = order
        self.leave(call, inputs[0], inputs[1], output)

    def _leave_outermost(self, step: TorchStep, call: Call, output: Any) -> None:
        shared = call.shared
        own = shared.apart or step
        if self._parallel is shared:
            self._parallel = None
        if self._model.devices:  # If the loss asserts on a NaN, the results must have left.
            own.send()
            own.receive()
        if shared.recomputing:
            return
        if not shared.evaluating:
            step.phase = Phase.LOSS
            step.forward_ends.append(_native.next_order())
            del step.forward_ends[:-_MAX_FORWARD_ENDS]
        is_clean = len(own.bad) == shared.bad_before * (own is step) and own.devices.is_idle()
        if not (is_clean and output is not None) and shared.batch is None and shared.inputs:
            self._keep_batch(own, shared.inputs, self._shelf)  # With no gradient, only then.
        entry = shared.recorded.entry if shared.recorded else None
        if own is not step:
            self._end_apart(own, is_clean, output)
        elif entry is not None and step.tape is not None and not is_clean:
            step.roots.append(entry)
        elif entry is not None and shared.batch and step.can_replay:
            # The tape holds the batch for as long as it can reach a loss.
            step.evidence.replace(shared.batch, _held_by(entry, shared.batch))

    def _end_apart(self, own: TorchStep, is_clean: bool, output: Any) -> None:
        if is_clean:
            own.evidence.batches.clear()
            if self._watch.evaluations.may_recover:
                self._watch.end_evaluation(own, None, None)
            self._clean.append(own)
            return
        leads, outputs = self._watch.step.tape, tensors.tensors_in(output)
        checks = ((x, seen[2]) for x in outputs if (seen := _is_known(own, x)) and seen[2])
        tensor, check = next(checks, (None, None))
        self._watch.end_evaluation(own, check, leads and check and leads.pin(tensor))

    def check_batch(self, step: TorchStep, batch: Any) -> None:
        """For data that does not pass through the model."""
        named = nested.leaves(batch, "batch", Tensor)
        inputs = Inputs(named, _native.next_order(), evidence.generator_states(self._model.devices))
        self._check_inputs(step, named)
        self._keep_batch(step, inputs, FOR_TRAINING)

    def _check_inputs(self, step: TorchStep, named: list[tuple[str, Any]]) -> None:
        for name, value in named:
            if isinstance(value, Tensor) and not internals.has_history(value):
                site = self._watch.sites.get(name, Subject.INPUT)
                check = step.check(value, site, Phase.INPUT)
                _remember(step, value, check)
                if check is not None:
                    step.input_sites[tensors.storage_of(value)] = site

    @guarded(EVIDENCE)
    def _keep_batch(self, step: TorchStep, inputs: Inputs, shelf: Shelf) -> Batch | None:
        if (cap := self._watch.options.evidence_bytes) <= 0 or not inputs.named:
            return None
        values: dict[str, Any] = {
            name: x for name, x in inputs.named if isinstance(x, (Tensor, int, float, str))
        }
        size = sum(map(evidence.size_of, values.values()))
        # With no tape the step is judged later, when the job may have refilled an input buffer.
        copies = self._watch.step.tape is None and size <= cap
        for name, x in values.items():
            if isinstance(x, Tensor):
                values[name] = keeping.keep(
                    x.detach().clone() if copies and not x.is_cpu else x, shelf
                )
        batch = Batch(values, evidence.as_bytes(inputs.rng), inputs.order, size)
        step.evidence.keep(batch, cap, step.cleanness)
        return batch

    def check_output(
        self, step: TorchStep, call: Call, args: Any, kwargs: Any, output: Any
    ) -> None:
        layer = call.layer
        if layer.may_be_idle and args and output is args[0]:  # It has made nothing.
            return
        buffers = internals.buffers_of(call.module)
        if not buffers and call.module is not layer.module():  # It may be a wrapper.
            buffers = internals.buffers_of(calls.unwrapped(call.module))
        for name, buffer in buffers.items() if buffers else ():
            if buffer is not None and not nn.parameter.is_lazy(buffer) and buffer.numel() <= SMALL:
                site = self._watch.sites.get(layer.prefix + name, Subject.BUFFER)
                # A call in training mode may spoil it, which is damage.
                owner = self._watch.step if step.is_apart and not call.shared.evaluating else step
                owner.check(buffer, site, Phase.FORWARD)
        given, outputs = None, tensors.tensors_in(output)
        for tensor in outputs:
            if _is_known(step, tensor):
                continue
            check = step.check(tensor, layer.output, Phase.FORWARD)
            if check is not None:
                # The inputs are read only now, so a healthy step in main memory never reads them.
                if given is None:
                    callers = call.parent and [call.parent.layer, *call.parent.inside]
                    inner = (callers[-1] if callers else self._model.root).inner
                    given = _checks_of_inputs(step, call, (args, kwargs), outputs, inner)
                check.given, check.call_order = given, call.order
            _remember(step, tensor, check)


def named_inputs(
    layer: Layer, args: Any, kwargs: Any, objects: bool = False
) -> list[tuple[str, Any]]:
    names = _argument_names(type(layer.module()), len(args))
    return nested.leaves(dict(zip(names, args, strict=True)) | kwargs, layer.path, Tensor, objects)


def check_again(step: TorchStep, tensor: Tensor, site: Site | None) -> None:
    """For an input of a replay. It has a site if it was bad the first time."""
    _remember(step, tensor, site and step.check(tensor, site, Phase.INPUT))


def _checks_of_inputs(
    step: TorchStep, call: Call, inputs: Any, outputs: list[Tensor], inner: Site
) -> list[Check]:
    """An input that has no check yet is the work of the calling module, whose site is `inner`."""
    given = []
    for tensor in tensors.tensors_in(inputs):
        # An in-place module has overwritten its input, so the earlier check stands for it.
        is_overwritten = any(tensor is output for output in outputs)
        seen = _is_known(step, tensor, any_version=is_overwritten)
        if is_overwritten and not seen and call.quick:  # A quick check leaves no note if it passes.
            continue
        check = seen[2] if seen else step.check(tensor, inner, Phase.FORWARD)
        if not seen:
            _remember(step, tensor, check)
            if check is not None:
                check.order = call.order
        if check is not None:
            given.append(check)
    return given


def _is_known(step: TorchStep, tensor: Tensor, any_version: bool = False) -> Any:
    """Returns the tensor's entry in `step.seen`, if it has not changed since."""
    seen = step.seen.get(id(tensor))
    if seen is None or seen[0]() is not tensor:
        return None
    return seen if any_version or seen[1] == internals.version_of(tensor) else None


def _remember(step: TorchStep, tensor: Tensor, check: Check | None) -> None:
    if type(tensor) is not nn.Parameter and (version := internals.version_of(tensor)) is not None:
        step.seen[id(tensor)] = weakref.ref(tensor), version, check


def _held_by(entry: Entry, batch: Batch) -> Batch:
    """The batch, with only a weak hold on the tensors that the tape's entry keeps."""
    held = {id(x.kept.get()) for x in stand_ins_of(entry) if isinstance(x, Given)}
    inputs = {
        name: x.weakly() if type(x) is Kept and id(x.get()) in held else x
        for name, x in batch.inputs.items()
    }
    return batch._replace(inputs=inputs)


# By class. A class may hold its one instance, so it is held weakly too.
_names: WeakMap[list[str]] = WeakMap()


def _argument_names(kind: Any, count: int) -> list[str]:
    names = _names.get(kind)
    if names is None:
        try:
            parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
        except (TypeError, ValueError, AttributeError):
            parameters = []
        names = _names[kind] = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    return [names[i] if i < len(names) else f"args[{i}]" for i in range(count)]
