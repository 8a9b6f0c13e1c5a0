"""Runs entries of a tape again, on copies, eagerly and with every op checked."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from summaryd._backends.torch import calls, evidence, functions, internals, modes, ops, tensors
from summaryd._backends.torch import tape as taping
from summaryd._backends.torch.arrivals import Arrivals
from summaryd._backends.torch.isolation import Isolated
from summaryd._backends.torch.layers import named_inputs
from summaryd._backends.torch.leads import Leads
from summaryd._backends.torch.model import Layer, Model
from summaryd._backends.torch.playback import Gone, Playback
from summaryd._backends.torch.recount import LayerRecount
from summaryd._backends.torch.step import TorchStep
from summaryd._backends.torch.tape import Entry, Way
from summaryd._process import frames, guard, patches
from summaryd._watch import nested, variables
from summaryd._watch.backend import NotSeen, Question
from summaryd._watch.checks import Phase, Replay, Site, Sites, Subject
from summaryd._watch.origins import Origin, Place, is_made, likeliest

# A crash is put down to a bad value only if one of the job's last few calls took or gave it.
_CALLS_BEFORE_A_CRASH = 40


class _Left(BaseException):
    """Leaves a call that holds a whole step, at its update or at its first damage."""

    def __init__(self, origin: Origin | None = None) -> None:
        super().__init__()
        self.origin = origin


class _WholeStep(torch.overrides.TorchFunctionMode):
    """A whole call may reach the job's weights through a global, and may run a backward pass."""

    def __init__(self, run: Rerun) -> None:
        super().__init__()
        self._run = run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self._run.with_stand_ins((args, kwargs or {}))
        if not functions.describe(func).is_backward:
            return func(*args, **kwargs)
        if origin := self._run.differentiate(args, kwargs, is_inner=True):
            raise _Left(origin)
        return None


class Rerun(Isolated):
    """One replay."""

    def __init__(
        self,
        sites: Sites,
        model: Model,
        step: TorchStep,
        leads: Leads,
        recount: LayerRecount | None = None,
        spoiled: Tensor | None = None,
    ) -> None:
        """`spoiled` is a weight or a buffer whose bad values are replaced before the replay."""
        old = step.buffers_with_old_values(model)
        old += [] if spoiled is None else [(spoiled, _mended(spoiled))]
        self._playback = Playback(leads.recorder.tape, old)
        super().__init__(self._site_of, self._playback.copier)
        self._sites, self._model, self._step = sites, model, step
        self._leads, self._recount = leads, recount
        self._place = Place(None, Phase.LOSS)
        self._outer: tuple[frames.Frame, ...] = ()  # The frames that called the running entry.
        self._layers: dict[int, Layer] = {}  # By the id of the module's copy.
        self._others: dict[int, str] = {}  # The same for the names of modules with no watch.
        self._other_sites: dict[int, tuple[str, Subject]] = {}  # By the storage of their weights.
        self._running: list[str] = []  # The names of the modules that are running, outermost first.
        self._is_tracing = self._counts_gradients = False
        self._arrivals = Arrivals()
        self._latest: Origin | None = None
        # The bad values that have left the tape, each with those that had come in by then.
        self._escaped: list[tuple[Origin, Way, set[int]]] = []
        self._from_lists: set[int] = set()  # The bad tensors that were made of Python's numbers.
        self._held: list[Tensor] = []  # Those that are known by an address, so that none is reused.
        self.gradient_pins: dict[Entry, Site] = {}
        self.gap = ""  # Why a replay that stays finite proves nothing.

    # What the mode asks.

    def _site_of(self, tensor: Tensor) -> Site | None:
        storage = tensors.storage_of(tensor)
        site = self._model.site_of(tensor) or self._step.input_sites.get(storage)
        other = self._other_sites.get(storage)
        return site or (other and self._sites.get(*other))

    def is_paused(self) -> bool:
        return not self._is_tracing

    def here(self, op: str) -> Place:
        source, stack = ops.locate(sys._getframe(1), Rerun._traced.__code__, self._outer)
        place = self._place._replace(op=op, source=source, stack=stack)
        if self._running:
            return place._replace(module=self._running[-1], phase=Phase.FORWARD)
        # Code outside all modules goes by its function.
        if place.phase is not Phase.LOSS and stack and not place.module:
            path, _, function = stack[-1]
            return place._replace(module=os.path.basename(path) if "<" in function else function)
        return place

    def after(self, results: list[Tensor], origins: list[Origin], place: Place) -> None:
        super().after(results, origins, place)
        self._playback.note_made(results)
        self._latest = likeliest(x for x in origins if not x.intended) or self._latest

    # What the patches ask.

    def call_module(self, original: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Takes every call of a module. The job's code may reach an original through a global."""
        with self._tracing(False):
            module = self.copier.copy_if_known(module)
            if not self._running and self.running_node() is None:
                self._note_inputs(module, args, kwargs)
        layer = self._layers.get(id(module))
        name = self._others.get(id(module)) if layer is None else layer.name
        if name is None:
            return original(module, *args, **kwargs)
        recount, output = None if self.running_node() or not layer else self._recount, None
        self._running.append(name)
        if recount is not None and layer is not None:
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

    def before_update(self) -> None:
        raise _Left

    def with_stand_ins(self, values: Any) -> Any:
        with self._tracing(False):
            return nested.replace(self._stand_in_if_trained, values, Tensor)

    def _stand_in_if_trained(self, tensor: Tensor) -> Any:
        is_trained = (
            tensor.requires_grad
            and not internals.has_history(tensor)
            and not internals.is_transformed(tensor)
        )
        return self.copier.copy(tensor) if is_trained and not self._is_own(tensor) else tensor

    def _is_own(self, leaf: Tensor) -> bool:
        """Whether a gradient may be left in it."""
        is_new = tensors.storage_of(leaf) in self._made
        return is_new or self._playback.is_own(leaf)

    # The entries.

    def find_origin(
        self, roots: list[Entry], others: list[Entry], question: Question
    ) -> Origin | None:
        """Returns the origin of the first loss, gradient or pinned tensor that is not finite.

        A buffer that the checks blame counts too, and after a crash so does a value that the job's
        last calls met. Returns None if all stays finite.
        """
        self._counts_gradients = question.counts(Subject.GRADIENT)
        entries = taping.needed_by([*roots, *others])
        with self._on_copies():
            origin = self._search(entries, set(roots), question)
            if origin is None or origin.place.op:
                return origin
            if reason := self._playback.unknown.get(origin.storage):
                self.gap = reason
                return None
            is_received = self.jobs_storage(origin) in self._leads.recorder.stand_ins.exchanged
            for made, way, earlier in self._escaped:
                is_later = origin.storage not in earlier and self._may_come_back(made, way, origin)
                if is_received if way is Way.RANKS else is_later:
                    return made
            if is_received:
                raise NotSeen("this rank only received the value from another", Replay.RECEIVED)
            self._arrivals.describe(origin, self._sites)
            return origin

    def find_write(self, roots: list[Entry], site: Site, spoiled: Tensor) -> Origin | None:
        """Returns the origin of what a module's call has written to a weight or a buffer.

        The old values are gone, so an op is blamed only if each element that it spoils is bad in
        the job's tensor too.
        """
        with self._on_copies():
            for entry, played in self._playback.play(taping.needed_by(roots)):
                if isinstance(played, Gone) or played[0] is None or _is_backward(entry):
                    continue
                self._move_to(entry)
                self._call(entry, *played)
                if origin := self._origin_at(site):
                    left = self._stored_at(site).isfinite()
                    is_alike = left.shape == spoiled.shape and (left | ~spoiled.isfinite()).all()
                    return origin if origin.place.op and is_alike else None
        return None

    def _may_come_back(self, made: Origin, way: Way, arrival: Origin) -> bool:
        """Whether a value that came in may be the one that `made` describes, back by that way."""
        if self._arrivals.is_data(arrival):
            return way is Way.NUMPY and not self._arrivals.is_loaded(arrival)
        if way is Way.HOOK:  # The call's later layers may have turned an infinity into NaN.
            return arrival.site is None
        is_from_python = arrival.is_number or arrival.storage in self._from_lists
        return way is Way.PYTHON and is_from_python and bool(made.stats.kinds & arrival.stats.kinds)

    def jobs_storage(self, origin: Origin) -> int:
        jobs_own = self.copier.cloned.get(origin.storage)
        return origin.storage if jobs_own is None else tensors.storage_of(jobs_own)

    def _search(self, entries: list[Entry], roots: set[Entry], question: Question) -> Origin | None:
        leads, cause, suspect = self._leads, question.cause, None
        recorded = leads.recorder
        buffer = cause.site if cause and cause.site.subject is Subject.BUFFER else None
        is_cut = bool(recorded.stand_ins.gap) or not leads.has_backward
        for entry, played in self._playback.play(entries):
            is_current = entry.order >= leads.first_current or question.subject is not None
            if isinstance(played, Gone):
                self.gap = self.gap or (str(played) if entry in roots and is_current else "")
                continue
            function, args, kwargs = played
            self._move_to(entry)
            self._note_holders()
            origin = None
            if entry in recorded.escaped:
                made = self._origin_of(args)
                if made and is_made(made):
                    self._escaped.append((made, kwargs["way"], self._arrivals.so_far()))
            elif function is None:
                origin = self._origin_of(args) if is_current else None
                if origin and entry in self.gradient_pins:
                    site = self.gradient_pins[entry]
                    is_cause = cause is not None and cause.site is site
                    if is_cause or origin.shape == tensors.shape_of(args[0]):
                        origin.site = site
                    origin = origin if origin.place.op else None  # A gradient does not come in.
            elif _is_backward(entry):
                with modes.autocast(entry.autocast):
                    origin = self.differentiate(args, kwargs) if is_current else None
            elif is_current or not (entry.call and entry.call.has_backward):
                output, origin = self._call(entry, function, args, kwargs)
                if entry in roots:
                    self.gap = self.gap or self._playback.failures.get(entry, "")
                origin = origin or (self._origin_at(buffer) if buffer else None)
                is_recent = entry.position + _CALLS_BEFORE_A_CRASH >= recorded.tape.position
                if question.crashed and is_recent and entry.order > recorded.cut_at:
                    met = self._origin_of((args, kwargs, output))
                    met = met or (self._latest if entry is recorded.failed else None)
                    suspect = met if met and not met.intended else suspect
                elif is_cut and is_current and entry.call and entry.grad_enabled and not suspect:
                    # Where the loss cannot be followed, a NaN that the model gave is the best lead.
                    made = self._origin_of(output) if id(function) in self._layers else None
                    suspect = made if is_made(made) else None
            if origin is not None:
                return origin
        return suspect

    def _move_to(self, entry: Entry) -> None:
        self._outer = tuple(frames.frame_at(*frame) for frame in entry.frames)
        source, stack = ops.locate(None, None, self._outer)
        batch, phase = self._leads.place_of(entry)
        is_explicit = phase is Phase.BACKWARD
        phase = phase if entry.layer is None else Phase.FORWARD
        self._place = Place(entry.layer, phase, "", source, batch, entry.order, stack, is_explicit)

    def _call(self, entry: Entry, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Returns the entry's output, and the origin of any damage that it has found inside."""
        evidence.set_rng_states(entry.rng or {})
        if isinstance(function, nn.Module):
            self._name_other_modules(entry, function)
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(torch.set_grad_enabled(entry.grad_enabled))
                stack.enter_context(modes.autocast(entry.autocast))
                if entry.call is not None and entry.grad_enabled:
                    stack.enter_context(_WholeStep(self))
                output = self._traced(_as_recorded(function), *args, **kwargs)
        except _Left as left:
            return None, left.origin
        except torch.OutOfMemoryError:
            raise NotSeen("there was not enough memory to replay the step") from None
        except (Exception, NotSeen) as error:
            if guard.is_from_signal_handler(error):
                raise
            is_ours = isinstance(error, NotSeen)
            why = str(error) if is_ours else f"the replay raised {type(error).__name__}: {error}"
            self._playback.fail(entry, why)
            return None, None
        self._playback.finish(entry, output)
        if entry in self._playback.failures:
            return None, None
        for tensor in tensors.tensors_in(output) if not tensors.tensors_in(args) else ():
            if (origin := self._origin_of(tensor)) and not origin.place.op:
                self._held.append(tensor)
                given = taping.stand_ins_of(entry)
                if any(isinstance(x, taping.Given) and x.is_data for x in given):
                    self._arrivals.note_data(origin)  # It has turned an array into a tensor.
                elif not given:
                    self._from_lists.add(origin.storage)
        return output, None

    def differentiate(self, args: Any, kwargs: Any, is_inner: bool = False) -> Origin | None:
        """Takes the arguments of `backward`. Returns the origin of a bad loss or gradient."""
        with self._tracing(False):
            given = args[0] if args else kwargs["tensors"]
            losses = [loss for loss in tensors.tensors_in(given) if loss.requires_grad]
            is_needed = self._counts_gradients or is_inner  # The job's code may read its results.
            if (origin := self._origin_of(given)) or not (losses and is_needed):
                return origin
            nodes = internals.nodes_of(losses)
            leaves = [x for x in internals.leaves_of(losses) if self._is_own(x)]
            # `inputs` keeps the gradients from the job's leaves. A reentrant checkpoint refuses it.
            is_reentrant = any("Checkpoint" in node.name() for node in nodes)
            if not (leaves or is_reentrant):
                return None
            seeds = kwargs.get("gradient", kwargs.get("grad_tensors"))
            options = kwargs.get("retain_graph"), bool(kwargs.get("create_graph"))
            inputs = None if is_reentrant else leaves
            self._traced(torch.autograd.backward, losses, seeds, *options, inputs=inputs)
            # The gradient of an input, or of a teacher, may be bad and do no harm.
            weights = [self._playback.stand_in_of(x) for _, x in self._model.all_weights()]
            reached = [x for x in weights if x is not None and x.grad is not None]
            counted = (reached or leaves) if self._counts_gradients else []
            return likeliest(self._origin_of(leaf.grad) for leaf in counted)

    def _origin_of(self, values: Any) -> Origin | None:
        current = map(self.current, tensors.tensors_in(values))
        return likeliest(self.origins.of(x, self._place) for x in current)

    def _origin_at(self, site: Site) -> Origin | None:
        origin = self._origin_of(values := self._stored_at(site))
        # With no op, a later entry may yet be the one that has written the value.
        if origin and origin.place.op and origin.storage == tensors.storage_of(values):
            origin.site = site
        return origin

    def _stored_at(self, site: Site) -> Any:
        """What the replay has left in a weight or a buffer of the model."""
        for layer, module in self._model.modules():
            copy = self.copier.copy(module)
            held = *internals.buffers_of(copy).items(), *internals.parameters_of(copy).items()
            for key, values in held:
                if layer.prefix + key == site.name and values is not None:
                    return self.current(values)
        return None

    # Names.

    def _name_other_modules(self, entry: Entry, copy: nn.Module) -> None:
        """A teacher or a frozen encoder goes by its variable, or else by its class."""
        if id(copy) in self._others or not isinstance(entry.function, taping.Given):
            return
        original: Any = entry.function.kept.get()
        name = variables.names_of([original]).get(id(original), type(original).__name__)
        inner = calls.named_modules(copy, name)
        if any(id(module) in self._layers for _, module in inner):  # It only wraps the model.
            return
        self._others.update((id(module), path) for path, module in inner)
        for path, module in calls.named_modules(original, name):
            held = (internals.parameters_of(module), Subject.WEIGHT)
            for own, subject in (held, (internals.buffers_of(module), Subject.BUFFER)):
                for key, x in own.items():
                    if x is not None:
                        self._other_sites[tensors.storage_of(x)] = f"{path}.{key}", subject

    def _note_holders(self) -> None:
        for tensor, jobs_own, field, is_data in self._playback.taken:
            if (
                not internals.has_history(tensor)
                and (origin := self._origin_of(tensor))
                and not origin.place.op
            ):
                self._arrivals.note(origin, self.current(tensor), jobs_own, field)
                if is_data:
                    self._arrivals.note_data(origin)

    def _note_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if (layer := self._layers.get(id(module))) is not None:
            for name, value in named_inputs(layer, args, kwargs, objects=True):
                is_input = isinstance(value, Tensor) and not internals.has_history(value)
                if is_input and (origin := self._origin_of(value)) and not origin.place.op:
                    self._arrivals.note(origin, self.current(value), argument=name)

    # The setting.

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
                calls.thread.replay = self
                with patches.wrap(Tensor, "register_hook", _register_lenient_hook):
                    yield
            finally:
                calls.thread.replay = None


def _register_lenient_hook(register: Any, tensor: Tensor, hook: Any) -> Any:
    """A library's hook may refuse a backward pass that the library did not start."""

    def lenient(gradient: Tensor) -> Any:
        try:
            return hook(gradient)
        except Exception as error:
            if guard.is_from_signal_handler(error):
                raise
            return None

    return register(tensor, lenient if calls.thread.replay is not None else hook)


def _mended(tensor: Tensor) -> Tensor:
    """A copy with unequal values in place of the bad ones. Equal ones would have no variance."""
    values = tensor.detach()
    ramp = torch.arange(values.numel(), device=values.device).reshape(values.shape) % 97
    return values.where(values.isfinite(), (0.01 + ramp / 1000).to(values.dtype))


def _is_backward(entry: Entry) -> bool:
    return entry.call is None and functions.describe(entry.function).is_backward


def _as_recorded(function: Any) -> Any:
    """A module's entry begins inside any `__call__` that its class has of its own."""
    inner = _unwrapped(function)
    is_module = inner is function and isinstance(function, nn.Module)
    return functools.partial(nn.Module.__call__, function) if is_module else inner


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
