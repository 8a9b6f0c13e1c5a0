"""Finds the steps of a loop that does not mark them. A step holds one update of each optimizer."""

from __future__ import annotations

from typing import Any

from summaryd._backends.torch import internals
from summaryd._backends.torch.model import parameters_in
from summaryd._backends.torch.updates import Updates
from summaryd._process.guard import EVERYTHING, guarded
from summaryd._trainers.libraries import Adapter
from summaryd._watch.watch import Watch


class Turns:
    """An optimizer is known by its slot, so a new one for the same weights takes the old one's."""

    def __init__(self, watch: Watch, updates: Updates, trainer: Adapter | None) -> None:
        self.watch, self.guard, self._updates, self._trainer = watch, watch.guard, updates, trainer
        self._expected = set(map(updates.slot_of, updates.model.optimizers()))
        self._updated: set[int] = set()
        self._scaled: dict[int, int] = {}  # These turns end when the scaler of that id is updated.
        # Those whose last update followed another's at once, with no call of the model between.
        self._followers: set[int] = set()
        self._last_call = 0  # The order of the model's last call before the last update.
        self._has_ended, self._is_damaged = True, False
        self._take_trainers_number()

    def _take_trainers_number(self) -> bool:
        step = None if self._trainer is None else self._trainer.step
        if step is not None:
            self.watch.numbers.next = step
        return step is not None

    @guarded(EVERYTHING)
    def before_update(self, slot: int, scaler: Any = None) -> None:
        """A scaler may not call the optimizer at all, so its own step counts as the update."""
        if scaler is None and slot in self._scaled:
            return
        watch, is_repeat = self.watch, slot in self._updated
        if is_repeat:
            self._expected, self._updated = self._updated, set()
            if self._is_damaged:
                self._end()
        if self._has_ended or is_repeat:
            is_numbered = self._take_trainers_number()
            if not is_numbered and not self._has_ended:  # An optimizer has sat the last step out.
                watch.numbers.shift(1)
            elif self._updated:  # The step was ended before this optimizer's turn.
                watch.numbers.shift(0 if is_numbered else -1)
                watch.step.is_partial = True
        last_call = max(watch.step.forward_ends[-1:], default=self._last_call)
        is_follower = self._updated and last_call == self._last_call
        (self._followers.add if is_follower else self._followers.discard)(slot)
        self._updated.add(slot)
        if scaler is not None:
            self._scaled[slot] = id(scaler)
        self._has_ended, self._last_call = False, last_call

    @property
    def awaits_scaler(self) -> bool:
        return bool(self._scaled)

    def after_scaler(self, scaler: Any) -> None:
        if id(scaler) in self._scaled.values():
            self._scaled = {slot: key for slot, key in self._scaled.items() if key != id(scaler)}
            self.after_update()

    def after_update(self) -> None:
        if self._is_over():
            self._end()
            self.watch.port.raise_stop()

    @guarded(EVERYTHING)
    def _is_over(self) -> bool:
        if self._has_ended or self._scaled:
            return False
        if len(self._updated) >= len(self._expected) and self._expected <= self._updated:
            return True
        if self._is_damaged:
            return False
        # Damage is told now, unless an update is about to follow. Another's turn may never come.
        self._is_damaged = self.watch.is_damaged(self.watch.step)
        return self._is_damaged and not self._is_update_imminent()

    def _is_update_imminent(self) -> bool:
        waiting = self._expected - self._updated
        if self.watch.numbers.count:
            return not waiting.isdisjoint(self._followers)
        updates = self._updates
        others = (one for one in updates.model.optimizers() if updates.slot_of(one) in waiting)
        has_gradients = any(x.grad is not None for one in others for x in parameters_in(one))
        return has_gradients or internals.in_backward()

    def _end(self) -> None:
        self._has_ended, self._is_damaged = True, False
        self.watch.follow_writer(steps_back=0)
        self.watch.end()
