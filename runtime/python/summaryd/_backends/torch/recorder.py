"""Records all that a thread computes between two updates, so that it can be run again.

A function mode is on at the top level, and tape.cc takes each torch function from it. Inside a
whole call, such as a module's, the mode is off, and that call is one entry. All watches on a thread
share its recorder, since a value may come from anywhere.
"""

from __future__ import annotations

import collections
import functools
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from summaryd import _native
from summaryd._backends.torch import evidence, functions, internals, modes, tensors, transforms
from summaryd._backends.torch import tape as taping
from summaryd._backends.torch.stand_ins import StandIns
from summaryd._backends.torch.tape import Entry, Grade, Way, Whole
from summaryd._backends.torch.writes import Write
from summaryd._process import guard
from summaryd._process.guard import guarded
from summaryd._watch import nested, variables
from summaryd._writer import port

RECORDING = "the job's calls are no longer recorded, so no step is replayed"
_MAX_FOLLOWERS = 4  # For one thread. Each adds to the cost of every backward pass.
_MAX_ESCAPED = 4
_TORCH = types.SimpleNamespace(  # As in tape.cc.
    reader=tensors.READER,
    tensor_type=Tensor,
    kinds=functions.Kinds(),
    guard_thread=guard.thread,
    is_grad_enabled=torch.is_grad_enabled,
    is_autocast_enabled=internals.is_any_autocast_enabled,
    is_jit_tracing=internals.is_jit_tracing,
    function_type=types.FunctionType,
)


class Follower(Protocol):
    """A watch's ear on a recorder. Its methods that take arguments are guarded."""

    def before_backward(self, entry: Entry) -> None: ...
    def after_backward(self, entry: Entry, loss: Any) -> None: ...
    def after_gradients(self, weights: Any, gradients: Any, loss: Any) -> None:
        """For gradients that a function has returned, as `torch.autograd.grad` does."""

    def after_bad_result(self, tensor: Tensor) -> None: ...
    def after_bad_write(self, function: Any, target: Tensor, operands: list[Tensor]) -> None: ...
    def after_bad_call(self, module: nn.Module, inputs: Any, output: Any) -> None:
        """For a call with no gradient of a module that no watch has."""

    def look_ahead(self, loss: Entry) -> None:
        """The job has asked about a tensor while it has a bad loss with no backward pass."""

    def awaits_backward(self) -> bool: ...
    def forget(self) -> None: ...


class Scout:
    """Hears of what no watch may have yet, for `summaryd run --watch`. Its methods are guarded."""

    def before_gradient(self, args: Any) -> None:
        """For a call whose result has a gradient, if the tape `tells_of_gradients`."""

    def after_gradients(self, weights: Any, loss: Any) -> None:
        """Runs before the followers hear of them. After `backward`, `weights` is None."""

    def after_call(self, module: nn.Module, output: Any) -> None:
        """For an outermost call of a module that no watch has."""

    def after_failure(self, function: Any, args: Any) -> None:
        """For a recorded call that has raised, on a thread that no watch follows."""


class Call:
    """A whole call that is running, or has just returned."""

    __slots__ = (
        "args",
        "entry",
        "frame",
        "function",
        "is_compiled",
        "kwargs",
        "recorder",
        "rng",
        "weights",
    )

    def __init__(self, recorder: Recorder, function: Any, args: Any, kwargs: Any) -> None:
        self.recorder, self.function, self.args, self.kwargs = recorder, function, args, kwargs
        self.rng = evidence.generator_states()
        self.entry: Entry | None = None
        self.frame = 0  # The id of a frame that lasts as long as the call.
        self.is_compiled = False
        self.weights: tuple[Any] | None = None  # Those whose gradients it returns.

    def use_generators(self, states: dict[str, Tensor]) -> None:
        """For a model whose devices may not be the current one."""
        self.rng = states
        if self.entry is not None:
            self.entry.rng = evidence.as_bytes(states)


class Recorder(torch.overrides.TorchFunctionMode):
    __torch_function__: Any = modes.method_of(_native.record)
    scout: Scout | None = None
    running_layer: Callable[[], str | None]  # calls.py supplies it.

    def __init__(self) -> None:
        super().__init__()
        self.guard, self.tape = port.guard_for(), _native.Tape(_TORCH)
        self.stand_ins = StandIns(self.tape)
        self.followers: list[Follower] = []
        self.is_on = self._is_updating = False
        self.running: Call | None = None
        self.cut_at = 0  # The order of the last cut.
        self.data_seconds: float | None = None  # Spent in loaders since a watch last took it.
        # Since the last cut: the last call that raised, and what has left PyTorch or this rank.
        self.failed: Entry | None = None
        self.escaped: collections.deque[Entry] = collections.deque(maxlen=_MAX_ESCAPED)
        self._harmless: set[int] = set()  # The places at which earlier steps have done that too.
        self.unclaimed: collections.deque[Entry | None] = collections.deque(maxlen=_MAX_ESCAPED)
        self.loss_places: set[int] = set()  # Of the entries that backward passes have begun from.
        # The last number with a gradient that may be bad, if no backward pass has followed.
        self.last_loss: tuple[Entry, Tensor] | None = None
        _recorders.add(self)

    # When it listens.

    def start(self) -> None:
        if not self.is_on and self.guard.is_on(RECORDING):
            self.is_on = True
            self.resume(True)

    def stop(self) -> None:
        """From another thread it only stops listening, and stays on its own thread's stack."""
        self.is_on = self._is_updating = self.tape.is_listening = False
        if self is thread.recorder:
            internals.set_function_mode(self, False)
        self.forget()

    def pause(self) -> bool:
        """Returns what to give to `resume`."""
        tape = self.tape
        if not tape.is_listening or tape.is_in_function:
            return False
        tape.is_listening = False
        internals.set_function_mode(self, False)
        return True

    def resume(self, was_listening: bool) -> None:
        if was_listening and self.is_on and not self.guard.off:
            self.tape.is_listening = True
            if not self.tape.is_in_function:  # Otherwise PyTorch is about to put it back.
                internals.set_function_mode(self, True)

    def enter_update(self) -> None:
        """An optimizer's step is not recorded, except for its closure."""
        self._is_updating |= self.pause()

    def leave_update(self, running: float = 0) -> None:
        """Resumes if at most that many steps are running. One that raises has no hook to say so."""
        if self._is_updating and len(internals.stepping_optimizers(sys._getframe())) <= running:
            self._is_updating = False
            self.resume(True)

    def recover(self) -> None:
        """A Ctrl-C may have kept a call from saying that it is over."""
        self.leave_update()
        if self.running is not None and self is thread.recorder:
            stack = (id(frame) for frame in variables.callers())
            if self.running.frame not in stack:
                self.leave(self.running)

    def follow(self, follower: Follower) -> None:
        if self.followers[-1:] != [follower]:
            self.unfollow(follower)
            self.followers.append(follower)
            if len(self.followers) > _MAX_FOLLOWERS:
                self.followers.pop(0).forget()

    def unfollow(self, follower: Follower) -> None:
        self.followers = [other for other in self.followers if other is not follower]

    # What it forgets.

    def cut(self, follower: Follower | None) -> None:
        """For the end of a step. A bad value stays, since its first use may come later."""
        is_shared = any(x.awaits_backward() for x in self.followers if x is not follower)
        last, self.cut_at = self.cut_at, _native.next_order()
        self.tape.cut(last if is_shared else self.cut_at, spares_bad=True)
        self._thin_out_bad(last)
        self.failed = self.last_loss = None
        self._harmless.update(taping.place_of(entry) for entry in self.escaped)
        self.escaped.clear()
        self.unclaimed.clear()
        self.stand_ins.begin()

    def _thin_out_bad(self, last_cut: int) -> None:
        """A harmless bad value may be made or passed on at every step, and hold that step's batch.

        So each line keeps only its oldest, and no chain of entries reaches over two steps.
        """
        bad = [result for result in self.tape.results() if result.grade == Grade.BAD]
        old = {taping.place_of(one.entry) for one in bad if one.entry.order < last_cut}
        for result in (one for one in bad if one.entry.order > last_cut):
            is_repeat = taping.place_of(result.entry) in old
            if is_repeat or taping.needed_by([result.entry])[0].order < last_cut:
                self.tape.forget(result.tensor())

    def forget(self, gap: str = "") -> None:
        self.cut(None)
        self.tape.cut(self.cut_at, spares_bad=False)
        self.stand_ins.gap = gap
        for follower in self.followers:
            follower.forget()

    # Whole calls.

    @guarded(RECORDING)
    def enter(self, function: Any, args: Any, kwargs: Any) -> Call | None:
        """Returns None inside another call. Otherwise the recorder is paused until `leave`."""
        if self._is_updating:
            self.leave_update()
        tape = self.tape
        if not tape.is_listening or tape.is_in_function or _native.is_replaying():
            return None
        if internals.is_jit_tracing():
            return None
        if (
            tape.enters_modules
            and function in self.stand_ins.open_modules
            and torch.is_grad_enabled()
        ):
            return None
        if tape.tells_of_gradients and torch.is_grad_enabled() and not transforms.is_pullback(args):
            self.before_gradient((function, *args))
        call = self.running = Call(self, function, args, kwargs)
        call.frame = id(sys._getframe(2))
        self.pause()
        if torch.is_grad_enabled():  # Otherwise only a call that goes wrong is recorded.
            self.stand_ins.note_whole(self.entry_for(call), function)
        return call

    def entry_for(self, call: Call) -> Entry:
        if call.entry is None:
            function = call.function
            if isinstance(function, nn.Module) and not _is_light(function):
                function = self.keep(function)
            call.entry = entry = self.tape.add(self, function, call.args, call.kwargs)
            entry.rng, entry.call = evidence.as_bytes(call.rng), Whole(internals.next_node_number())
            entry.call.is_compiled = call.is_compiled
        return call.entry

    def note_compiled(self) -> None:
        """For compiled code inside the running call."""
        if (call := self.running) is not None and not call.is_compiled:
            call.is_compiled = True
            if call.entry is not None:
                call.entry.call.is_compiled = True

    def leave(self, call: Call) -> None:
        self.running = None
        self.resume(True)

    @guarded(RECORDING)
    def note_output(self, call: Call, output: Any, has_failed: bool) -> None:
        tape = self.tape
        tape.position += 1
        if has_failed:  # The closure of any other function may hold the model.
            self.failed = None
            if isinstance(call.function, nn.Module):
                self._keep_failed(self.entry_for(call), call.function, call.args)
        elif self.is_on and (
            type(output) is not Tensor or output.requires_grad or tape.grade_of(self, output)
        ):
            self._note_results(functools.partial(self.entry_for, call), output)
        if call.entry is not None:
            call.entry.call.end_node = internals.next_node_number()
            call.entry.call.was_finite = output is not None and tensors.are_finite_on_host(output)
            if call.args and isinstance(call.function, nn.Module):
                # The job may drop the output, and use what its hooks have kept.
                is_foreign = type(call.args[0]) is Tensor and not _is_light(call.function)
                if is_foreign and call.args[0].requires_grad:
                    tape.tie(call.args[0], call.entry)

    def _note_results(self, make_entry: Any, output: Any) -> None:
        tape = self.tape
        for number, tensor in enumerate(taping.results_in(output)):
            # A new leaf may have a hook that runs the real backward pass.
            grade = tape.grade_of(self, tensor) or Grade.HAS_GRADIENT * _is_trained_leaf(tensor)
            if grade and not isinstance(tensor, nn.Parameter):
                entry = make_entry()
                # An entry that returns what it was given would otherwise keep itself alive.
                if not _was_given(entry, tensor):
                    tape.note(entry, number, tensor, grade)
                    if grade == Grade.BAD:
                        self.note_bad(tensor)
                    elif grade == Grade.HAS_GRADIENT and _may_be_bad_loss(tensor):
                        self.note_loss(tensor)

    @guarded(RECORDING)
    def note_transform(self, function: Any, args: Any) -> None:
        """Gradients that are taken under `vmap` are that call's output."""
        if (outer := self.running) and transforms.is_transform(outer.function):
            outer.weights = outer.weights or transforms.weights_given_to(function, args)

    @guarded(RECORDING)
    def note_backward_inside(self, loss: Any) -> None:
        """For a backward pass that has run inside a whole call, as in a compiled step."""
        if self.running is not None and (entry := self.running.entry) is not None:
            entry.call.has_backward = True
            for follower in self.followers:
                follower.before_backward(entry)
                follower.after_backward(entry, loss)

    @guarded(RECORDING)
    def note_gradients(self, weights: Any, gradients: Any, loss: Any) -> None:
        self.last_loss = None
        if self.scout is not None:
            self.scout.after_gradients(weights, loss)
        self.tape.has_read_gradient = True
        for follower in self.followers:
            follower.after_gradients(weights, gradients, loss)

    # Functions. C++ calls these by name.

    def caller(self) -> Any:
        return modes.caller_for(sys._getframe(1))

    def keep(self, value: Any, copies: bool = False) -> Any:
        if isinstance(value, taping.KEPT_KINDS):
            return self.stand_ins.of(value, copies)
        if isinstance(value, taping.STAND_INS) or type(value) in (torch.dtype, torch.device):
            return value
        return nested.replace(self.stand_ins.of, value, taping.KEPT_KINDS, objects=True)

    def grade(self, tensor: Tensor) -> int:
        """For a tensor that C++ cannot read."""
        parts = [part for part in tensors.float_parts(tensor) if tensors.is_readable(part)]
        if parts and internals.has_history(tensor):
            return Grade.HAS_GRADIENT
        if not all(part.is_cpu for part in parts):
            return Grade.UNREAD
        return Grade.BAD if any(map(tensors.bad_stats, parts)) else Grade.FINITE

    is_lent = staticmethod(tensors.is_lent)
    autocast = staticmethod(modes.autocast_dtypes)

    def overflow(self) -> None:
        self.forget(taping.TOO_LARGE)

    def before_gradient(self, args: Any) -> None:
        if self.scout is not None:
            self.scout.before_gradient(args)

    def note_bad(self, tensor: Tensor) -> None:
        self.stand_ins.note_memory(tensor)
        self.stand_ins.reseal(tensor, is_bad=True)
        for follower in self.followers:
            follower.after_bad_result(tensor)

    def note_loss(self, loss: Tensor | None) -> None:
        """Takes a number with a gradient that may be bad, or None for a later one that is not."""
        self.tape.has_loss = self.tape.tells_of_questions = loss is not None
        self.last_loss = None
        if loss is not None:
            self.last_loss = self.tape.add(self, None, (loss,), None), loss.detach()

    def note_escape(self, tensor: Tensor, way: Way) -> None:
        """The tensor's values may come back by a way that the tape cannot follow."""
        known, is_exchanged = self.stand_ins.known(tensor), way is Way.RANKS
        if known is not None and (is_exchanged or tensors.bad_stats(tensor)):
            entry = self.tape.add(self, None, (known,), {"way": way})
            if is_exchanged or taping.place_of(entry) not in self._harmless:
                self.escaped.append(entry)
            if way is Way.NUMPY:
                self.stand_ins.seal(tensor)
        if is_exchanged:
            self.stand_ins.note_exchanged(tensor)

    def _note_question(self, asked: Tensor) -> None:
        """The job may be about to give up on a bad loss, and to drop its model before the exit."""
        last = self.last_loss
        self.tape.tells_of_questions = last is not None and asked.device != last[1].device
        if last is not None and not self.tape.tells_of_questions and tensors.bad_stats(last[1]):
            for follower in self.followers:
                follower.look_ahead(last[0])

    @guarded(RECORDING)
    def note_failure(self, function: Any, args: Any, kwargs: Any) -> None:
        if self.tape.takes((args, kwargs)):
            self._keep_failed(self.tape.add(self, function, args, kwargs), function, args)

    def _keep_failed(self, entry: Entry, function: Any, args: Any) -> None:
        self.failed = entry
        if self.scout is not None and not self.followers:
            self.scout.after_failure(function, args)

    @guarded(RECORDING)
    def fail(self, error: BaseException) -> None:
        raise error

    def before(self, function: Any, args: Any, kwargs: Any) -> modes.Plan:
        after = self._plan(function, args, kwargs)
        if type(function) is types.FunctionType:
            return modes.caller_for(sys._getframe(1)), (function, args, kwargs), {}, after
        return function, args, kwargs, after

    @guarded(RECORDING)
    def _plan(self, function: Any, args: Any, kwargs: Any) -> modes.After | None:
        about, tape = functions.describe(function), self.tape
        if about.kind is functions.Kind.QUESTION:
            self._note_question(args[0])
            if not (about.way_out and args[0].is_cpu):
                return None
        if about.way_out:
            for tensor in tensors.tensors_in((args, kwargs)):
                self.note_escape(tensor, about.way_out)
            return None
        rng = evidence.generator_states() if about.is_random else None
        call = function, args, kwargs
        if about.is_deep_copy:  # Its other argument holds all that has been copied so far.
            if args[0].requires_grad or not self.stand_ins.known(args[0]):
                return None
            call = Tensor.clone, args[:1], {}
        if about.is_backward:  # A hook may update, and so end the step, before it returns.
            entry, self.last_loss = tape.add(self, *call), None
            if taping.place_of(entry) not in self.loss_places:
                self.loss_places.update(map(taping.place_of, taping.needed_by([entry])))
            for follower in self.followers:
                follower.before_backward(entry)
            finish = functools.partial(self._finish_backward, entry, call, list(self.followers))
        elif about.is_in_place or kwargs.get("inplace") or kwargs.get("out") is not None:
            if not (write := Write(tape, self.stand_ins, call)).is_of_floats:
                return None
            finish = functools.partial(self._finish_write, write, call, rng)
        else:
            finish = functools.partial(self._finish_function, call, rng, about.is_grad)

        def after(result: Any, error: BaseException | None) -> Any:
            if error is None:
                finish(result)
            else:
                self.note_failure(*call)
            return result

        return after

    @guarded(RECORDING)
    def _finish_backward(self, entry: Entry, call: Any, told: list[Follower], result: Any) -> None:
        _, args, kwargs = call
        self.tape.has_read_gradient = False
        for follower in self.followers:
            if follower not in told:  # Its watch has opened meanwhile.
                follower.before_backward(entry)
            follower.after_backward(entry, args[0] if args else kwargs.get("tensors"))

    @guarded(RECORDING)
    def _finish_function(self, call: Any, rng: Any, is_grad: bool, result: Any) -> None:
        self._note_results(functools.cache(lambda: self._add(call, rng)), result)
        _, args, kwargs = call
        if is_grad and not kwargs.get("create_graph"):
            self.note_gradients(args[1], result, args[0])

    def _add(self, call: Any, rng: Any) -> Entry:
        entry = self.tape.add(self, *call)
        entry.rng = rng and evidence.as_bytes(rng)
        return entry

    @guarded(RECORDING)
    def _finish_write(self, write: Write, call: Any, rng: Any, result: Any) -> None:
        function, args, kwargs = call
        grades = write.grades(functools.partial(self.tape.grade_of, self))
        for number, target in enumerate(write.targets):
            self.stand_ins.reseal(target, is_bad=grades is not None and grades[number] == Grade.BAD)
        if len(args) > 1 and len(write.targets) == 1 and functions.may_average(function):
            self.stand_ins.note_source(write.targets[0], args[1])
        if grades is None:
            return
        entry = self.tape.add(self, function, *write.arguments(), copies=Grade.BAD in grades)
        entry.rng = rng and evidence.as_bytes(rng)
        write.note(entry, grades)
        for target, grade in zip(write.targets, grades, strict=True):
            if grade == Grade.HAS_GRADIENT and _may_be_bad_loss(target):
                self.note_loss(target)
            for follower in self.followers if grade == Grade.BAD else ():
                follower.after_bad_write(function, target, tensors.tensors_in((args, kwargs)))


def _is_trained_leaf(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.requires_grad and not tensor.is_meta


def _may_be_bad_loss(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or tensor.is_nested or tensor.numel() != 1:
        return False
    return not tensor.is_cpu or tensors.bad_stats(tensor) is not None


def _was_given(entry: Entry, tensor: Tensor) -> bool:
    if internals.has_history(tensor):
        return False
    givens = (x for x in taping.stand_ins_of(entry) if isinstance(x, taping.Given))
    return any(x.kept.get() is tensor for x in givens)


def _is_light(module: nn.Module) -> bool:
    """A criterion is often made for one call, and holds nothing large."""
    return not internals.parameters_of(module) and not internals.has_children(module)


for _method in (Recorder.before, Recorder.enter, Recorder.note_backward_inside):
    internals.never_compile(_method, or_its_callees=True)

_recorders: weakref.WeakSet[Recorder] = weakref.WeakSet()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.recorder = Recorder()


thread = _Thread()


def every() -> list[Recorder]:
    return list(_recorders)


def _after_fork() -> None:
    """The parent reports its own steps."""
    thread.recorder.followers = []


os.register_at_fork(after_in_child=_after_fork)
