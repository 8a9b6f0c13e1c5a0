"""`summaryd run --watch` for PyTorch: records the script, and hears of what it makes."""

from __future__ import annotations

import functools
import os
import re
import sys
import weakref
from typing import Any

import torch
import torch.distributed as dist

from summaryd import _native
from summaryd._backends.floors import importing_for
from summaryd._backends.torch import device, internals, recorder, recording, tensors
from summaryd._process import patches
from summaryd._process.guard import guarded
from summaryd._run import settings
from summaryd._trainers.torch_models import Modules
from summaryd._watch.checks import NAN, POS_INF
from summaryd._watch.options import Options
from summaryd._writer import port
from summaryd._writer.writer import SummaryWriter

_FOLDER_KEY = "summaryd/run/folder"
_PREVIEWS = 20  # Until then, a device is waited for after each call of a model with no watch.
_ABOUT_NAN = re.compile(r"\b(nan|inf|finite|constraint)\b|between 0 and 1", re.IGNORECASE)
_FINDING_MODELS = "new models and optimizers are no longer found, so they are not watched"


class _Births(recorder.Scout):
    def __init__(self) -> None:
        self.guard, self._modules = port.guard_for(), Modules()
        self._calls = 0  # Of modules, while the script has no watch and no optimizer.
        self._last_model: weakref.ref[Any] | None = None

    @functools.cached_property
    def _script(self) -> Any:
        """It imports the compiler, as an optimizer does. A process with none should not pay."""
        with importing_for("torch"):
            from summaryd._trainers.unmodified import Script
        return Script(self._modules, _options, _announce, settings.is_own)

    @guarded(_FINDING_MODELS)
    def of_module(self, module: Any) -> None:
        self._modules.add(module)

    @guarded(_FINDING_MODELS)
    def of_optimizer(self, optimizer: Any) -> None:
        if not _native.is_replaying():
            self._script.add(optimizer)

    @guarded(_FINDING_MODELS)
    def before_gradient(self, args: Any) -> None:
        self._script.before_gradient(args)

    def after_gradients(self, weights: Any, loss: Any) -> None:
        if not (_native.is_replaying() or internals.in_backward()):
            self._after_gradients(weights, loss)

    @guarded(_FINDING_MODELS)
    def _after_gradients(self, weights: Any, loss: Any) -> None:
        self._script.after_gradients(weights, loss)

    @guarded(_FINDING_MODELS)
    def before_backward(self, loss: Any) -> None:
        if not (_native.is_replaying() or internals.in_backward()):
            self._script.note_losses(loss)

    @guarded(_FINDING_MODELS)
    def after_call(self, module: Any, output: Any) -> None:
        """A script that may yet train, or open its writer, gets no watch for a preview."""
        if not self._may_be_inference(module):
            return
        if internals.parameters_of(module) or internals.has_children(module):
            self._last_model = weakref.ref(module)
        settings.note_found()
        self._calls += 1
        outputs = tensors.tensors_in(output)
        devices = {x.device for x in outputs if not (x.is_cpu or x.is_meta)}
        if devices and (
            any(map(device.in_capture, devices)) or not internals.parameter_ids(module)
        ):
            return
        is_due = devices and self._calls > _PREVIEWS
        if (is_due or tensors.kinds_in(outputs) & (NAN | POS_INF)) and internals.parameter_ids(
            module
        ):
            self._script.watch_inference(module)

    @guarded(_FINDING_MODELS)
    def after_failure(self, function: Any, args: Any) -> None:
        """A script may crash on a NaN that it has made from its model's output, as in sampling."""
        is_module = isinstance(function, torch.nn.Module)
        model = function if is_module else self._last_model and self._last_model()
        if is_module:
            may_be_nan = bool(_ABOUT_NAN.search(str(sys.exc_info()[1])))
        else:
            may_be_nan = bool(tensors.kinds_in([x for x in tensors.tensors_in(args) if x.is_cpu]))
        if may_be_nan and model is not None and self._may_be_inference(model):
            self._script.watch_inference(model)

    def _may_be_inference(self, module: Any) -> bool:
        """`--ops` finds by itself whatever goes bad in inference."""
        trains = "_script" in vars(self) and self._script.trains
        return not (trains or settings.OPTIONS.get("ops")) and internals.is_made(module)


def install() -> None:
    births = _Births()
    for kind, tell in (
        (torch.nn.Module, internals.uncompiled_throughout(births.of_module)),
        (torch.optim.Optimizer, internals.uncompiled_throughout(births.of_optimizer)),
    ):

        def make(original: Any, made: Any, /, *args: Any, _tell: Any = tell, **kwargs: Any) -> None:
            original(made, *args, **kwargs)
            if not internals.is_being_compiled():
                _tell(made)

        for name in ("__init__", "__setstate__"):  # The second is for a copy, or one from a pickle.
            internals.wrap(kind, name, make)

    before_backward = internals.uncompiled_throughout(births.before_backward)
    after_gradients = internals.uncompiled_throughout(births.after_gradients)

    def backward(original: Any, *args: Any, **kwargs: Any) -> Any:
        if internals.is_being_compiled():
            return original(*args, **kwargs)
        before_backward(loss := args[0] if args else kwargs.get("tensors"))
        result = original(*args, **kwargs)
        after_gradients(None, loss)
        return result

    def compile_and_follow(original: Any, *args: Any, **kwargs: Any) -> Any:
        if not internals.is_being_compiled():
            recording.with_compiler.__enter__()
        return original(*args, **kwargs)

    internals.wrap(torch.autograd, "backward", backward)
    patches.wrap(torch, "compile", compile_and_follow)
    recorder.Recorder.scout = births
    recording.possible.__enter__()
    recorder.thread.recorder.start()


def _rank() -> int | None:
    is_distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return dist.get_rank() if is_distributed else None


def _options() -> Options:
    return Options(writer=_writer(), by_flags=True, **settings.OPTIONS)


def _announce(what: str, options: Options) -> None:
    settings.note_found()
    if what and options.writer is not None and not _rank():
        settings.announce(what, str(options.writer.log_dir))


def _writer() -> SummaryWriter:
    """Often only rank 0 has a writer. The other ranks then join its run."""
    from summaryd._backends.torch import ranks

    if (rank := _rank()) is None:
        return settings.writer()
    store = internals.store_of(dist.group.WORLD)
    if rank == 0:
        writer = settings.writer(rank=0)
        store.set(_FOLDER_KEY, os.fsencode(port.Port(writer).folder))
        return writer
    is_known = port.find() is None and ranks.wait_for_key(store, _FOLDER_KEY)
    return settings.writer(os.fsdecode(store.get(_FOLDER_KEY)) if is_known else None, rank)
