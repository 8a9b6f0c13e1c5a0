"""What is added to a program for each kind of run. Each role tells what it saw with `tell`."""

import json
import os
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from zoo.mutants import fault, rewriting, updates

_FRAMEWORKS = {"torch", "functorch", "numpy", "jax", "tensorflow", "summaryd"}
_told = os.path.abspath("told")


def tell(kind, value):
    """Each rank of a program appends to the same file."""
    with open(_told, "a") as file:
        file.write(json.dumps([kind, value]) + "\n")


def _rank():
    return dist.get_rank() if dist.is_initialized() else 0


def list_files():
    """Tells which files of libraries have code that runs, and which modules they are."""
    seen = set()

    def note_call(frame, event, argument):
        path = frame.f_code.co_filename
        if path in seen:
            return
        if frame.f_code.co_name == "<module>":
            if "-packages/" in path and "/summaryd/" not in path:
                tell("module", frame.f_globals.get("__name__"))
            return
        seen.add(path)
        name = path.partition("-packages/")[2]
        is_library = name.endswith(".py") and name.split("/")[0] not in _FRAMEWORKS
        if is_library and re.search(b"torch|keras", Path(path).read_bytes()):
            tell("file", name)

    torch.compiler.set_stance("force_eager")
    sys.settrace(note_call)


class _Survey(updates.Listener):
    """Numbers the steps as docs/run.md does: one update of each optimizer, from 0 in each model."""

    def __init__(self):
        self._sites = set()
        self._counts = {}  # By a weight's id: its updates, and the weight, which keeps the id.
        self._births = {}  # By an optimizer's id: the number of updates when it was made.
        self._step = self._model_birth = 0

    def note_birth(self, optimizer):
        self._births[id(optimizer)] = self.count

    def after(self, optimizer, weights):
        earlier = max(self._counts.get(id(x), (0,))[0] for x in weights)
        birth = self._births.get(id(optimizer), self.count - 1)
        if optimizer is None:  # An update by hand may make new tensors.
            earlier = self.count - 1
        elif earlier == 0 and birth > self._model_birth:
            self._step, self._model_birth = 0, birth
        self._step = max(self._step, earlier)
        self._counts.update((id(x), (earlier + 1, x)) for x in weights)
        if _rank() == 0:
            tell("step", self._step)

    def note_value(self, value, file, line):
        if fault.is_float(value) and _rank() == 0:
            has_slope = value.requires_grad and torch.is_grad_enabled() and _is_finite([value])
            for kind in ("forward", "backward")[: 1 + has_slope]:
                if (site := (file, line, kind, self.count)) not in self._sites:
                    self._sites.add(site)
                    tell("site", site)
        return value


def survey(files):
    """Tells the step of each update, and the lines that give a float tensor before that update."""
    listener, make_optimizer = _Survey(), torch.optim.Optimizer.__init__

    def make_and_note(optimizer, *args, **kwargs):
        listener.note_birth(optimizer)
        make_optimizer(optimizer, *args, **kwargs)

    torch.optim.Optimizer.__init__ = make_and_note
    torch.compiler.set_stance("force_eager")
    rewriting.rewrite(files, "_zoo(VALUE, 'FILE', LINE)", listener.note_value)
    updates.listen(listener)


def _is_finite(values):
    for value in filter(fault.is_float, values):
        if torch.nn.parameter.is_lazy(value):
            continue
        while torch._C._functorch.is_functorch_wrapped_tensor(value):
            value = torch._C._functorch.get_unwrapped(value)
        with torch._C._DisableFuncTorch():
            has_numbers = value.layout is torch.strided and not value.is_meta
            if has_numbers and not value.detach().isfinite().all():
                return False
    return True


class _Planted(updates.Listener):
    def __init__(self, mutant, last_update, mode):
        self._mutant, self._last_update, self._mode = mutant, last_update, mode

    def begin_if_due(self):
        if self.count == self._mutant["update"]:
            fault.begin(is_harmless=self._mode == "harmless" or _rank() != self._mutant["rank"])
            if self._mode == "anomaly":
                torch.autograd.set_detect_anomaly(True)

    def before(self, optimizer, weights):
        if self._mode == "alone":
            self._stop_at_damage(self.count, [x.grad for x in weights])

    def after(self, optimizer, weights):
        if self._mode == "alone":
            states = (
                optimizer.state.values() if isinstance(optimizer, torch.optim.Optimizer) else ()
            )
            kept = [x for state in states if isinstance(state, dict) for x in state.values()]
            self._stop_at_damage(self.count - 1, [*weights, *(x.grad for x in weights), *kept])
        tell("updates", self.count)
        if self.count > self._last_update:
            sys.exit(0)
        self.begin_if_due()

    def _stop_at_damage(self, update, values):
        if not _is_finite(values):
            tell("damage", update)
            sys.exit(0)


def plant(mutant, last_update, mode):
    """Plants the fault, and ends the program after `last_update`. Updates count from 0.

    The mode "alone" tells the first update with damage, "harmless" keeps the switch off, "anomaly"
    turns on PyTorch's anomaly mode along with the fault, and "watched" adds nothing.
    """
    rewriting.rewrite([mutant["file"]], fault.template(mutant["kind"]), fault, mutant["line"])
    listener = _Planted(mutant, last_update, mode)
    updates.listen(listener)
    listener.begin_if_due()
