"""One watch's share of a tape: the entries from which the replay of its step begins."""

from __future__ import annotations

import bisect
import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from summaryd import _native
from summaryd._backends.torch import internals, recorder, tensors
from summaryd._backends.torch import tape as taping
from summaryd._backends.torch.bad_writes import BadWrites
from summaryd._backends.torch.model import Model
from summaryd._backends.torch.step import TorchStep
from summaryd._backends.torch.tape import Entry, Grade
from summaryd._process.guard import guarded
from summaryd._watch.backend import FINDING
from summaryd._watch.checks import NAN, POS_INF, Phase, Subject
from summaryd._watch.origins import Origin

if TYPE_CHECKING:
    from summaryd._backends.torch.checker import Checker
    from summaryd._watch.watch import Watch


_MAX_LOOKS_AHEAD = 3  # A job that goes on after more bad losses than this discards them.


class Leads:
    """It follows the recorder of the thread that last trained the watch's model."""

    def __init__(self, watch: Watch, model: Model, checker: Checker) -> None:
        self._watch, self.guard, self._checker = watch, watch.guard, checker
        self.recorder = recorder.thread.recorder
        self._model, self.writes = model, BadWrites(watch, model, self.pin)
        self._sees_calls = False  # The last step called the model as a module.
        self._calls: list[int] = []
        self._looks_left = _MAX_LOOKS_AHEAD
        self.begin(watch.step)
        self.recorder.start()
        self.recorder.follow(self)

    def begin(self, step: TorchStep) -> None:
        self._sees_calls = bool(self._calls)
        self.roots, step.tape = step.roots, self
        self.has_backward = False
        self.foreseen: tuple[Entry, Origin] | None = None  # A bad loss, and where that began.
        self.first_current = 0  # A loss before this order belongs to an update that is done.
        # For each micro-batch, the orders of its beginning and of its first call of the model.
        self._starts: list[int] = []
        self._calls = []
        self._first_module = self._backward_at = self._updated_at = 0

    def close(self) -> None:
        self.recorder.unfollow(self)

    def forget(self) -> None:
        """Any thread may call it, at any time."""
        self.roots.clear()
        self._watch.step.gradients = _native.SeenGradients()

    def follow_this_thread(self) -> None:
        own, self.recorder = self.recorder, recorder.thread.recorder
        if own is not self.recorder:
            own.unfollow(self)
        self.recorder.follow(self)

    def note_update(self) -> None:
        """If the step goes on, as a GAN's does, the entries so far are those of another loss."""
        if self.has_backward:
            self._updated_at = _native.next_order()

    def note_call(self, module: nn.Module, entry: Entry | None) -> None:
        """For an outermost call of the model with gradients."""
        self.follow_this_thread()
        self.writes.judge()
        if self._drop_old_roots():  # The next replay begins here, so it needs this call's buffers.
            self._watch.step.old_buffers = None
        order = _native.next_order() if entry is None else entry.order
        # The parts of a model may be called one by one, so only the first begins a micro-batch.
        self._first_module = self._first_module or id(module)
        follows_backward = self._backward_at > self._last_call()
        if self._first_module == id(module) or follows_backward:
            self._starts.append(self._backward_at + 1 if follows_backward else order)
            self._calls.append(order)

    def _drop_old_roots(self) -> bool:
        """Returns whether it has. A troubled step keeps the batches of its earlier updates."""
        is_due = self._updated_at > self.first_current and not self._watch.step.is_troubled
        self.first_current = max(self.first_current, self._updated_at)
        if is_due:
            self.forget()
        return is_due

    def place_of(self, entry: Entry) -> tuple[int, Phase]:
        """The number of the entry's micro-batch, and its phase if it runs outside the model."""
        index = max(bisect.bisect_right(self._starts, entry.order) - 1, 0)
        # A step may have several updates, and each counts its own micro-batches.
        batch = max(index - bisect.bisect_left(self._calls, self.first_current), 0)
        if self._last_call() < self._backward_at < entry.order:
            return batch, Phase.BACKWARD
        is_after_call = bool(self._calls) and self._calls[index] <= entry.order
        return batch, Phase.LOSS if is_after_call else Phase.FORWARD

    def _last_call(self) -> int:
        return self._calls[-1] if self._calls else 0

    def awaits_backward(self) -> bool:
        return self._last_call() > self._backward_at

    def _is_own(self) -> bool:
        """Whether a backward pass may be this watch's. Some models show no call, as bare ones."""
        is_alone = self.recorder.followers == [self]
        return is_alone or bool(self._calls) or not self._sees_calls

    @guarded(FINDING)
    def before_backward(self, entry: Entry) -> None:
        if self._is_own() and entry not in self.roots[-3:]:
            self._drop_old_roots()
            self.roots.append(entry)

    @guarded(FINDING)
    def after_backward(self, entry: Entry, loss: Any) -> None:
        if entry not in self.roots[-3:]:  # The step has ended inside the backward pass.
            return
        if self._checker.after_backward(loss):
            self._end_backward()
        elif self.roots[-1:] == [entry]:
            self.roots.pop()

    @guarded(FINDING)
    def after_gradients(self, weights: Any, gradients: Any, loss: Any) -> None:
        if self._is_own() and self._checker.check_returned_gradients(weights, gradients, loss):
            self._end_backward()

    def _end_backward(self) -> None:
        self.has_backward, self._backward_at = True, _native.next_order()
        # With no optimizer, whatever comes next may write to the weights.
        if not (self._checker.has_optimizer or self._model.in_capture()):
            self._watch.examine_now()
            if self._watch.options.by_flags and not self._watch.step.bad:
                self.roots.clear()  # Only a next step shows that this one is over.

    @guarded(FINDING)
    def after_bad_result(self, tensor: Tensor) -> None:
        if self._watch.is_open and not self.writes.has_one:
            self.writes.note_made(tensor)
            if not (self._watch.step.bad or self._watch.has_bad_state):
                self.take_new_weights()

    @guarded(FINDING)
    def after_bad_write(self, function: Any, target: Tensor, operands: list[Tensor]) -> None:
        if self._watch.is_open and tensors.is_strided(target):
            source = self.recorder.stand_ins.sources.get(target.untyped_storage())
            self.writes.note(function, target, operands, source)

    @guarded(FINDING)
    def after_bad_call(self, module: nn.Module, inputs: Any, output: Any) -> None:
        """Such as the evaluation of an average of the model. A device is not waited for."""
        on_host = (x for x in tensors.tensors_in(output) if x.is_cpu)
        bad = next((x for x in on_host if tensors.kinds_in(x) & (NAN | POS_INF)), None)
        if (
            bad is not None
            and internals.parameter_ids(module)
            and not tensors.kinds_in(inputs) & NAN
        ):
            self.recorder.note_escape(bad, taping.Way.HOOK)
            own = TorchStep(reads_at_once=True, is_apart=True)
            site = self._watch.sites.get(type(module).__name__, Subject.OUTPUT)
            self._watch.end_evaluation(own, own.check(bad, site, Phase.FORWARD), self.pin(bad))

    def pin(self, tensor: Tensor) -> Entry | None:
        """Returns an entry that only looks at the tensor, if the tape knows how that was made."""
        own = self.recorder
        known = own.stand_ins.known(tensor)
        return None if known is None else own.tape.add(own, None, (known,), None)

    @guarded(FINDING)
    def add_suspect(self, tensor: Tensor) -> None:
        """For a loss or a gradient that may be bad."""
        if (entry := self.pin(tensor)) is not None:
            self.roots.append(entry)

    def take_new_weights(self) -> None:
        """An update by hand may make new tensors. A bad one is held, in case no step follows."""
        if self.has_backward and not self._checker.has_optimizer:
            late = (x for x in self.recorder.tape.results() if x.entry.order > self._backward_at)
            bad = (internals.tensor_at(x.tensor) for x in late if x.grade == Grade.BAD)
            made = [x for x in bad if x is not None and not self._model.weight_of(x)]
            for weight, tensor in self._model.replace_dropped(made):
                self.writes.hold(tensor, weight.site)

    def is_in_own_code(self) -> bool:
        """Whether this is the recorded thread, and between two of its calls."""
        own = self.recorder
        return own is recorder.thread.recorder and not (own.tape.is_in_function or own.running)

    @contextlib.contextmanager
    def with_bad_loss(self) -> Iterator[Tensor | None]:
        """Takes the latest result that is one bad number with a gradient for the step's loss."""
        count = len(self.roots)
        known = sorted(self.recorder.tape.results(), key=lambda result: -result.entry.order)
        loss = next(filter(_is_bad_loss, (internals.tensor_at(x.tensor) for x in known)), None)
        try:
            if loss is not None:
                self.add_suspect(loss)
            yield loss
        finally:
            del self.roots[count:]

    @guarded(FINDING)
    def look_ahead(self, loss: Entry) -> None:
        if self._looks_left and self._is_loss(loss):
            self._looks_left -= 1
            origin = self._watch.origin_of(loss)
            self.foreseen = None if origin is None else (loss, origin)

    def _is_loss(self, pin: Entry) -> bool:
        """A metric may have a gradient too. A loss comes from where earlier losses came from."""
        places, makers = self.recorder.loss_places, taping.parents_of(pin)
        is_usual = any(taping.place_of(x) in places for x in makers)
        is_current = self._is_own() and pin.order > self._last_call()
        return is_current and (is_usual if places else self._checker.has_optimizer)

    def take_unused_loss(self) -> Tensor | None:
        """The loss of a job that has ended before its backward pass, if that may be bad."""
        last, self.recorder.last_loss = self.recorder.last_loss, None
        if last is None or not self._is_loss(last[0]):
            return None
        self.roots.append(last[0])
        return last[1]


def _is_bad_loss(result: Tensor | None) -> bool:
    if result is None or result.numel() != 1 or not result.requires_grad:
        return False
    parts = filter(tensors.is_readable, tensors.float_parts(result))
    return not all(math.isfinite(part.item()) for part in parts)
