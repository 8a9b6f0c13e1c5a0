"""Checks what goes into a model and what comes out of each module."""

from __future__ import annotations

import functools
import inspect
import threading
import weakref
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from summaryd import _native
from summaryd._backends.torch import backward, calls, evidence, internals, tensors
from summaryd._backends.torch.session import Session
from summaryd._backends.torch.tape import Tape
from summaryd._watch.checks import SMALL, Check, Phase, Site, Subject
from summaryd._watch.evidence import Batch

_MAX_SEEN = 4096
# On a device, where a replay can stand in for them: the steps on which the layers are checked.
_FIRST_STEPS, _THEN_EVERY = 100, 20
_MAY_BE_IDLE = (nn.Dropout, nn.Identity)


class _Module:
    def __init__(self, session: Session, name: str, module: nn.Module) -> None:
        self.module, self.prefix = module, f"{name}." if name else ""
        self.name = name or type(module).__name__
        self.output = session.sites.get(self.name, Subject.OUTPUT)
        self.inner = session.sites.get(self.name, Subject.INNER)
        self.flow = session.sites.get(self.name, Subject.FLOW)
        self.may_be_idle = type(module) in _MAY_BE_IDLE and not getattr(module, "inplace", False)


class _Thread(threading.local):
    def __init__(self) -> None:
        # The running modules, each with the order at which it was called.
        self.stack: list[tuple[_Module, int]] = []
        self.graph: backward.Graph | None = None
        self.recomputing = self.evaluating = False


class Forward:
    def __init__(self, session: Session, model: nn.Module, tape: Tape | None) -> None:
        self._session, self._tape = session, tape
        self._modules = {
            id(module): _Module(session, name, module)
            for name, module in calls.named_modules(model)
        }
        self._root = self._modules[id(internals.uncompiled(model))]
        self._originals = {internals.original_of(x.module): x for x in self._modules.values()}
        self._thread = _Thread()
        # By id: a tensor that was checked, its version then, and its check if it may be bad.
        self._seen: dict[int, tuple[weakref.ref[Tensor], int | None, Check | None]] = {}
        self.checks_layers = True
        self.inner_calls = 0  # In this step.
        self._outer_evaluates: bool | None = None  # None outside a call of the model.

    def start_step(self) -> None:
        self._seen.clear()
        self._thread.stack.clear()  # Ctrl-C leaves a call unfinished.
        self.inner_calls = 0
        session = self._session
        every = session.options.layers_every
        if every is None and session.devices and session.can_replay:
            is_usual = session.steps >= _FIRST_STEPS and not session.watcher.is_spiking()
            every = _THEN_EVERY if is_usual else 1
        self.checks_layers = session.steps % (every or 1) == 0

    def _entry_of(self, module: nn.Module) -> _Module | None:
        return self._modules.get(id(module)) or self._modules.get(id(calls.unwrapped(module)))

    def name_of(self, module: nn.Module) -> str | None:
        entry = self._modules.get(id(module))
        return entry.name if entry else None

    def running(self) -> str | None:
        stack = self._thread.stack
        return stack[-1][0].name if stack else None

    def check_inputs(self, named: list[tuple[str, Any]], evaluating: bool = False) -> None:
        session, log = self._session, self._session.log
        if (cap := session.options.evidence_bytes) > 0:
            inputs = {
                name: x.detach() if isinstance(x, Tensor) and x.grad_fn else x
                for name, x in named
                if isinstance(x, (Tensor, int, float, str))
            }
            size = sum(map(evidence.size_of, inputs.values()))
            if self._tape is None and size <= cap:
                # The step is judged later, when the job may have refilled an input buffer.
                inputs = {
                    name: x.clone() if isinstance(x, Tensor) and not x.is_cpu else x
                    for name, x in inputs.items()
                }
            rng = evidence.rng_states(session.devices, inputs.values())
            batch = Batch(inputs, rng, _native.next_order(), evaluating, size)
            log.evidence.keep(batch, cap, log.verdicts)
        for name, value in named:
            if isinstance(value, Tensor) and value.grad_fn is None:
                site = session.sites.get(name, Subject.INPUT)
                check = session.check(value, site, Phase.INPUT, evaluating)
                self._remember(value, check)
                if check is not None and not evaluating:
                    log.input_sites[tensors.storage_of(value)] = site

    def enter(self, module: nn.Module, args: tuple[Any, ...], frame: FrameType) -> None:
        thread = self._thread
        stack = thread.stack
        if stack and not self.checks_layers:
            return
        entry = self._entry_of(module)
        if entry is None and internals.is_replica(module):
            # nn.DataParallel runs it in another thread, inside a call that the watch has seen.
            entry = self._originals.get(internals.original_of(module))
            if entry is not None and self.checks_layers and self._outer_evaluates is not None:
                thread.recomputing, thread.evaluating = False, self._outer_evaluates
                stack.append((entry, _native.next_order()))
            return
        if not stack:
            kwargs = frame.f_locals.get("kwargs", {})
            if entry is None:
                if self._tape is not None:
                    self._tape.enter_other(module, args, kwargs, frame)
                return
            self.begin(module, args, kwargs, frame)
        elif entry is not None:
            stack.append((entry, _native.next_order()))
            if thread.graph is not None:
                thread.graph.turn_to(entry.flow)

    def begin(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: Any, frame: FrameType
    ) -> None:
        """Starts an outermost call of the model, or of one of its modules."""
        session, thread = self._session, self._thread
        if session.in_capture():
            if self._tape is not None:
                self._tape.pause()
            return
        entry = self._modules.get(id(module)) or self._modules[id(calls.unwrapped(module))]
        # A checkpoint's second run shows nothing new, but may build the graph that counts.
        thread.recomputing = internals.in_backward()
        # A ModuleDict only holds models, each of which has its own mode.
        model = entry if type(self._root.module) is nn.ModuleDict else self._root
        thread.evaluating = not model.module.training and not torch.is_grad_enabled()
        if not thread.recomputing:
            if self._tape is not None:
                self._tape.pause()
            if len(self._seen) > _MAX_SEEN:
                self._seen.clear()
            if not session.log.forward_ends:
                session.follow_writer(steps_back=1)
            kind: Any = type(entry.module)
            given = {**dict(zip(_argument_names(kind, len(args)), args, strict=True)), **kwargs}
            with session.own_work:
                named = [
                    (name, leaf)
                    for name, leaf in tensors.leaves(given, entry.prefix[:-1])
                    if entry is self._root or not self._is_known(leaf)
                ]
                if named:
                    self.check_inputs(named, thread.evaluating)
            if self._tape is not None:
                self._tape.enter(module, args, kwargs, frame)
        thread.stack.append((entry, _native.next_order()))
        self._outer_evaluates = thread.evaluating
        # A replay, or ops=True, finds a bad gradient's maker without these hooks on the graph.
        thread.graph = None
        if self.checks_layers and not session.can_replay and not session.options.ops:
            thread.graph = backward.Graph()
            thread.graph.turn_to(entry.flow)

    def leave(self, module: nn.Module, args: Any, frame: FrameType, output: Any) -> None:
        thread = self._thread
        stack = thread.stack
        if not stack:
            if self._tape is not None:
                self._tape.leave(module, output)
            return
        entry = stack[-1][0]
        is_replica = entry.module is not module and internals.is_replica(module)
        if is_replica:
            original = self._originals.get(internals.original_of(module))
            if original is not entry or not self.checks_layers:
                return
        elif entry.module is not module and entry.module is not calls.unwrapped(module):
            return
        _, called = stack.pop()
        self.inner_calls += entry is not self._root
        # A module that returns its input has made nothing, so it needs no check.
        is_idle = thread.recomputing or (entry.may_be_idle and args and output is args[0])
        session = self._session
        if stack and session.can_replay and (is_idle or self._is_plainly_fine(entry, output)):
            return
        parent, outputs = stack[-1][0] if stack else None, tensors.tensors_in(output)
        with session.own_work:
            if not is_idle:
                self._check(entry, module, parent or self._root, called, args, frame, outputs)
            if thread.graph is not None:
                thread.graph.add_results(outputs)
                if parent is not None:
                    thread.graph.turn_to(parent.flow)
                elif entry.module is module:  # A compiled graph is a single node.
                    is_final = entry is self._root and not thread.recomputing
                    backward.hook(session, thread.graph, outputs if is_final else [])
        if parent is None and not is_replica:
            thread.graph = self._outer_evaluates = None
            if session.devices:
                with session.own_work:  # If the loss asserts on a NaN, these must have left.
                    session.log.devices.send()
                    session.log.receive()
            if not thread.recomputing and not thread.evaluating:
                session.phase = Phase.LOSS
                session.log.forward_ends.append(_native.next_order())
                del session.log.forward_ends[:-1000]
            if self._tape is not None and not thread.recomputing:
                self._tape.leave(module, output)

    def recheck_enter(self, module: nn.Module, args: Any, frame: FrameType) -> None:
        """For a replay: this and `recheck_leave` check the layers, and do nothing else."""
        thread = self._thread
        if (entry := self._modules.get(id(module))) is not None:
            if not thread.stack:
                thread.evaluating = False
                for tensor in tensors.tensors_in((args, frame.f_locals.get("kwargs", {}))):
                    site = self._session.log.input_sites.get(tensors.storage_of(tensor))
                    self._remember(tensor, site and self._session.check(tensor, site, Phase.INPUT))
            thread.stack.append((entry, _native.next_order()))

    def recheck_leave(self, module: nn.Module, args: Any, frame: FrameType, output: Any) -> None:
        stack = self._thread.stack
        if stack and stack[-1][0].module is module:
            entry, called = stack.pop()
            parent = stack[-1][0] if stack else self._root
            if not (entry.may_be_idle and args and output is args[0]):
                self._check(entry, module, parent, called, args, frame, tensors.tensors_in(output))

    def _is_plainly_fine(self, entry: _Module, output: Any) -> bool:
        """A short way through `_check` for most calls: one finite output, and no buffers."""
        if type(output) is not Tensor or internals.buffers_of(entry.module):
            return False
        if id(output) in self._seen and self._is_known(output):
            return True
        log = self._session.log
        if not tensors.READER.is_plain_and_finite(output, log.trace, entry.output.number):
            return False
        log.count += not self._thread.evaluating
        self._remember(output, None)
        return True

    def _check(
        self,
        entry: _Module,
        module: nn.Module,
        parent: _Module,
        called: int,
        args: Any,
        frame: FrameType,
        outputs: list[Tensor],
    ) -> None:
        session, evaluating = self._session, self._thread.evaluating
        holder = module if internals.is_replica(module) else entry.module
        for name, buffer in internals.buffers_of(holder).items():
            if buffer is not None and buffer.numel() <= SMALL:
                session.check(
                    buffer,
                    session.sites.get(entry.prefix + name, Subject.BUFFER),
                    Phase.FORWARD,
                    evaluating,
                )
        given = None
        for tensor in outputs:
            if self._is_known(tensor):
                continue
            check = session.check(tensor, entry.output, Phase.FORWARD, evaluating)
            if check is not None:
                # The inputs are read only now, so a healthy step in main memory never reads them.
                if given is None:
                    inputs = args, frame.f_locals.get("kwargs", {})
                    given = self._given(inputs, outputs, parent.inner, called)
                check.given, check.call_order = given, called
            self._remember(tensor, check)

    def _given(self, inputs: Any, outputs: list[Tensor], inner: Site, called: int) -> list[Check]:
        """The checks of a call's inputs. An input that has none yet is the caller's own work."""
        given = []
        for tensor in tensors.tensors_in(inputs):
            # An in-place module has overwritten its input, so the earlier check stands for it.
            if self._is_known(tensor, any_version=any(tensor is output for output in outputs)):
                check = self._seen[id(tensor)][2]
            else:
                check = self._session.check(tensor, inner, Phase.FORWARD, self._thread.evaluating)
                self._remember(tensor, check)
                if check is not None:
                    check.order = called
            if check is not None:
                given.append(check)
        return given

    def _is_known(self, tensor: Any, any_version: bool = False) -> bool:
        seen = self._seen.get(id(tensor))
        if seen is None or id(seen[0]()) != id(tensor):
            return False
        return any_version or seen[1] == internals.version_of(tensor)

    def _remember(self, tensor: Tensor, check: Check | None) -> None:
        if (version := internals.version_of(tensor)) is not None:
            self._seen[id(tensor)] = (weakref.ref(tensor), version, check)


@functools.cache
def _argument_names(kind: Any, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
    except (TypeError, ValueError, AttributeError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[i] if i < len(names) else f"args[{i}]" for i in range(count)]
