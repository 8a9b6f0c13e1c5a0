"""Checks what goes into a model and what comes out of each module."""

from __future__ import annotations

import functools
import inspect
import threading
import time
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from summaryd._places import Phase, Subject
from summaryd._watching import backward, calls, evidence, tensors
from summaryd._watching.record import Mark, Site
from summaryd._watching.session import Session

_MAX_SEEN = 4096
_MAY_BE_IDLE = (nn.Dropout, nn.Identity)


class _Module:
    def __init__(self, session: Session, name: str, module: nn.Module) -> None:
        self.module, self.prefix = module, f"{name}." if name else ""
        self.name = name or type(module).__name__
        self.output = session.sites.get(self.name, Subject.OUTPUT)
        self.inner = session.sites.get(self.name, Subject.INNER)
        self.flow = session.sites.get(self.name, Subject.FLOW)


class _Thread(threading.local):
    def __init__(self) -> None:
        # The running modules, each with the number of marks and the time at its start.
        self.stack: list[tuple[_Module, int, float]] = []
        self.graph = backward.Graph()
        self.recomputing = self.evaluating = False


class Forward:
    def __init__(self, session: Session, model: nn.Module, trace_graph: bool) -> None:
        self._session = session
        self._modules = {
            id(module): _Module(session, name, module)
            for name, module in calls.named_modules(model)
        }
        self._root = self._modules[id(calls.unwrapped(model))]
        self._trace_graph = trace_graph
        self._thread = _Thread()
        # By id: a tensor that was checked, its version then, and its mark.
        self._seen: dict[int, tuple[weakref.ref[Tensor], int, Mark | None]] = {}
        self.inner_calls = 0
        calls.listen(self, [entry.module for entry in self._modules.values()])

    def close(self) -> None:
        calls.forget(self)

    def start_step(self) -> None:
        self._seen.clear()
        self._thread.stack.clear()  # Ctrl-C leaves a call unfinished.

    def running(self) -> _Module | None:
        stack = self._thread.stack
        return stack[-1][0] if stack else None

    def check_inputs(self, named: list[tuple[str, Any]], evaluating: bool = False) -> None:
        session, record = self._session, self._session.record
        for name, value in named:
            if isinstance(value, Tensor) and value.grad_fn is None:
                mark = record.add(value, session.sites.get(name, Subject.INPUT), Phase.INPUT)
                if mark is not None:
                    mark.evaluating = evaluating
                self._remember(value, mark)
        evidence.keep(record, named, session.evidence_bytes, evaluating)

    def enter(self, module: nn.Module, args: tuple[Any, ...], frame: Any) -> None:
        entry = self._modules[id(calls.unwrapped(module))]
        thread = self._thread
        if not thread.stack:
            with self._session:
                self._begin(entry, args, frame)
        thread.stack.append((entry, len(self._session.record.marks), time.time()))
        thread.graph.turn_to(entry.flow)

    def _begin(self, entry: _Module, args: tuple[Any, ...], frame: Any) -> None:
        thread = self._thread
        thread.graph = backward.Graph()
        # A checkpoint's second run shows nothing new, but may build the graph that counts.
        thread.recomputing = tensors.in_backward()
        thread.evaluating = not self._root.module.training and not torch.is_grad_enabled()
        if thread.recomputing:
            return
        self._session.record.tidy()
        if len(self._seen) > _MAX_SEEN:
            self._seen.clear()
        kind: Any = type(entry.module)
        given = dict(zip(_argument_names(kind, len(args)), args, strict=True))
        given.update(frame.f_locals.get("kwargs", {}))
        prefix = entry.prefix[:-1]
        named = [
            (name, leaf)
            for name, leaf in tensors.leaves(given, prefix)
            if entry is self._root or not self._is_known(leaf)
        ]
        if named:
            self.check_inputs(named, thread.evaluating)

    def leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        thread, entry = self._thread, self._modules[id(calls.unwrapped(module))]
        if not thread.stack or thread.stack[-1][0] is not entry:
            return
        _, index, started = thread.stack.pop()
        parent = thread.stack[-1][0] if thread.stack else None
        session, outputs = self._session, tensors.tensors_in(output)
        self.inner_calls += entry is not self._root
        with session:
            # One that hands back its input has made nothing, and the next module answers for it.
            idle = type(module) in _MAY_BE_IDLE and bool(args) and output is args[0]
            if not thread.recomputing and not (idle and not getattr(module, "inplace", False)):
                self._check(entry, parent or self._root, index, started, (args, kwargs), outputs)
            if self._trace_graph:
                thread.graph.add_results(outputs)
                if parent is not None:
                    thread.graph.turn_to(parent.flow)
                elif calls.unwrapped(module) is module:  # A compiled graph is one node.
                    backward.hook(
                        session,
                        thread.graph,
                        outputs if entry is self._root and not thread.recomputing else [],
                    )
        if parent is None:
            thread.graph = backward.Graph()
            if not thread.recomputing and not thread.evaluating:
                session.phase = Phase.LOSS
                session.record.forward_ends.append((len(session.record.marks), time.time()))
                del session.record.forward_ends[:-1000]

    def _check(
        self,
        entry: _Module,
        parent: _Module,
        index: int,
        started: float,
        inputs: Any,
        outputs: list[Tensor],
    ) -> None:
        session, record = self._session, self._session.record
        if entry.module._buffers:
            for name, buffer in entry.module._buffers.items():
                if buffer is not None and buffer.numel() <= session.SMALL:
                    record.add(
                        buffer,
                        session.sites.get(entry.prefix + name, Subject.BUFFER),
                        Phase.FORWARD,
                    )
        fresh = [
            (t, record.look(t, entry.output, Phase.FORWARD))
            for t in outputs
            if not self._is_known(t)
        ]
        marks = [mark for _, mark in fresh if mark is not None]
        if marks:
            # Only now, so that a healthy step in main memory never pays for them.
            given, early = self._given(inputs, outputs, parent.inner)
            for mark in early:
                mark.time = started
            for mark in (*early, *marks):
                mark.evaluating = self._thread.evaluating
            for mark in marks:
                mark.given = given
            record.marks[index:index] = early
            record.marks += marks
        for tensor, mark_or_none in fresh:
            self._remember(tensor, mark_or_none)

    def _given(
        self, inputs: Any, outputs: list[Tensor], inner: Site
    ) -> tuple[list[Mark], list[Mark]]:
        """The marks of a call's inputs, and those of them that are new: its caller's own work."""
        given, early = [], []
        for tensor in tensors.tensors_in(inputs):
            # What an in-place module was given is gone, and only remembered.
            if self._is_known(tensor, any_version=any(tensor is output for output in outputs)):
                mark = self._seen[id(tensor)][2]
            else:
                mark = self._session.record.look(tensor, inner, Phase.FORWARD)
                self._remember(tensor, mark)
                if mark is not None:
                    early.append(mark)
            if mark is not None:
                given.append(mark)
        return given, early

    def _is_known(self, tensor: Any, any_version: bool = False) -> bool:
        seen = self._seen.get(id(tensor))
        if seen is None or id(seen[0]()) != id(tensor):
            return False
        return any_version or seen[1] == tensor._version

    def _remember(self, tensor: Tensor, mark: Mark | None) -> None:
        if not tensor.is_inference():  # Those have no version.
            self._seen[id(tensor)] = (weakref.ref(tensor), tensor._version, mark)


@functools.cache
def _argument_names(kind: Any, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
    except (TypeError, ValueError, AttributeError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[i] if i < len(names) else f"args[{i}]" for i in range(count)]
