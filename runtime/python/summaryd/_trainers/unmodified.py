"""A PyTorch script that knows nothing of summaryd: places its watches, and finds its losses.

A watch begins at a model's first call after it has an optimizer, when the script has placed and
wrapped it. With no optimizer it begins at the first gradients, or at a bad output. It stays with
that model, whatever optimizers come later, until the model is dropped.
"""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from summaryd import _native
from summaryd._backends.torch import calls, internals, recorder, recording, scalers, tensors
from summaryd._backends.torch.adoption import adopter
from summaryd._backends.torch.model import parameters_in
from summaryd._backends.torch.updates import Updates
from summaryd._process.guard import guarded
from summaryd._process.weak import WeakMap
from summaryd._trainers import torch_models
from summaryd._trainers.by_hand import HandTurns
from summaryd._trainers.lightning import Lightning
from summaryd._trainers.plain_torch import TorchLoop
from summaryd._trainers.torch_models import trained_by
from summaryd._trainers.transformers import Transformers
from summaryd._trainers.turns import Turns
from summaryd._watch.options import Options
from summaryd._watch.watch import open_watches, watch_of
from summaryd._writer import port
from summaryd._writer.writer import SummaryWriter

_STATES_READ = 16
_STARTING = "new models are no longer watched, and their updates are not stopped"
_LOSSES = "the losses that are given to backward() are no longer checked"


@dataclasses.dataclass(eq=False)
class _Placed:
    loop: TorchLoop
    turns: Turns
    models: list[weakref.ref[nn.Module]]

    @property
    def has_optimizer(self) -> bool:
        return bool(self.loop.updates and self.loop.updates.has_optimizer)

    @property
    def is_frozen(self) -> bool:
        return not (self.loop.updates and any(self.loop.updates.model.trainable()))

    def alive(self) -> list[nn.Module]:
        return [model for reference in self.models if (model := reference()) is not None]


class _Thread(threading.local):
    # The last loss that was checked, or a scaler's form of it.
    last_loss: weakref.ref[Tensor] | None = None
    latest: _Placed | None = None  # The watch that it last started or updated.
    by_hand: HandTurns | None = None

    def __init__(self) -> None:
        self.stepped: dict[_Placed, None] = {}  # Their steps may end when a scaler is updated.


class Script:
    def __init__(
        self,
        modules: torch_models.Modules,
        options: Callable[[], Options],
        announce: Callable[[str, Options], object],
        is_makeshift: Callable[[SummaryWriter], bool],
    ) -> None:
        """`options` gives those of a new watch. `announce` takes what it watches, if anything.

        `is_makeshift` tells a writer that was opened because the script had none.
        """
        self.guard, self._is_makeshift = port.guard_for(), is_makeshift
        self.trains = False  # It has made an optimizer, or has computed gradients.
        self._modules, self._options, self._announce = modules, options, announce
        # The optimizers that have not been placed yet, each with the ids of its parameters.
        self._new: WeakMap[set[int]] = WeakMap()
        self._placed: dict[Updates | None, _Placed] = {}
        self._by_optimizer: WeakMap[_Placed | None] = WeakMap()
        self._next_steps: WeakMap[int] = WeakMap()
        self._thread, self._lock = _Thread(), threading.RLock()
        adopter.tell_first(self._before_update)
        recording.with_compiler.__enter__()
        # A scaled loss may overflow with no harm, so the loss is checked before that.
        scalers.hearing("scale", lambda _, x: self.note_losses(x), self._note_scaled)
        scalers.hearing("update", None, self._after_scaler)

    @guarded(_STARTING)
    def add(self, optimizer: Any) -> None:
        """Takes each optimizer that the script makes."""
        with self._lock:
            self._new[optimizer], self.trains = trained_by([optimizer]), True
            calls.observe(self._before_call, on=True)
            recorder.thread.recorder.tape.tells_of_gradients = True

    def before_gradient(self, args: Any) -> None:
        """Weights that are used with no call of a module show here."""
        by_hand = self._thread.by_hand
        if by_hand is not None:
            by_hand.before_gradient()
        if self._new:
            own = set(map(id, tensors.tensors_in(args)))
            with self._lock:
                if used := [one for one, ids in self._new.items() if not own.isdisjoint(ids)]:
                    self._place(used, [], is_late=False)
        if not self._new and not (by_hand and by_hand.is_active):
            recorder.thread.recorder.tape.tells_of_gradients = False

    def after_gradients(self, weights: Any, loss: Any) -> None:
        """Trained tensors are those that a backward pass reaches. `weights` may say which."""
        thread, self.trains = self._thread, True
        placed = next(iter(self._in_training()), None)
        is_driven = placed is not None and placed.loop.watch.is_open and placed.has_optimizer
        if is_driven and placed and (updates := placed.loop.updates) and not updates.has_stepped:
            if not (thread.by_hand and thread.by_hand.watch is updates.watch):
                thread.by_hand = HandTurns(updates)
            thread.by_hand.after_gradients()
        if is_driven and not self._new:
            return
        if not (weights is None and thread.by_hand and thread.by_hand.has_gradients()):
            reached = tensors.tensors_in(weights) or internals.leaves_of(tensors.tensors_in(loss))
            with self._lock:
                if self._new and (used := self._new_optimizers_of(reached)):
                    self._place(used, [], is_late=True)
                    self.note_losses(loss, again=True)
                elif not is_driven and self._watch_by_hand(reached, weights is None):
                    self.note_losses(loss if weights is None else None, again=True)
        if thread.by_hand is not None and thread.by_hand.is_active:
            thread.by_hand.after_gradients()

    def _new_optimizers_of(self, weights: list[Tensor]) -> list[Any]:
        """`torch.func` is often given detached weights, which have the same memory."""
        own = set(map(tensors.storage_of, weights))
        trained = ((one, map(tensors.storage_of, parameters_in(one))) for one in self._new)
        return [one for one, storages in trained if not own.isdisjoint(storages)]

    def _watch_by_hand(self, reached: list[Tensor], are_leaves: bool) -> bool:
        """Returns whether it has opened a watch."""
        ids, thread = set(map(id, reached)), self._thread
        if (owner := adopter.owner_of(reached)) is not None:  # It may have been for inference.
            if owner in self._placed and not (
                thread.by_hand and thread.by_hand.watch is owner.watch
            ):
                thread.by_hand = HandTurns(owner)
            return False
        models = self._modules.holding(ids)
        is_renewed = not models and thread.by_hand and thread.by_hand.is_active
        if (
            not reached
            or is_renewed
            or any(map(watch_of, models))
            or _has_other_watch(self._placed)
        ):
            return False
        own = {key for model in models for key in internals.parameter_ids(model)}
        bare = [(None, x) for x in reached if id(x) not in own and are_leaves and not models]
        if (placed := self._open(models, [], bare)) is not None and placed.loop.updates:
            placed.loop.watch.step.is_partial = True
            thread.by_hand = HandTurns(placed.loop.updates)
        return placed is not None

    def watch_inference(self, module: nn.Module) -> None:
        with self._lock:
            models = self._modules.holding(internals.parameter_ids(module), [module])
            if not any(map(watch_of, models)):
                self._open(models, [])

    @guarded(_STARTING)
    def _before_call(self, module: nn.Module) -> None:
        # A DataLoader's worker has a copy of the optimizers, which it will never use.
        if internals.in_backward() or torch.utils.data.get_worker_info() is not None:
            return
        with self._lock:
            own = internals.parameter_ids(module)
            if called := [one for one, trained in self._new.items() if not own.isdisjoint(trained)]:
                self._place(called, [module], is_late=False)
            elif not self._new:
                calls.observe(self._before_call, on=False)

    @guarded(_STARTING)
    def _before_update(self, optimizer: Any) -> None:
        """For a model whose calls were missed, and for one whose watch has been closed."""
        placed = self._by_optimizer.get(optimizer)
        if optimizer not in self._by_optimizer or (placed and not placed.loop.watch.is_open):
            with self._lock:
                self._place([optimizer], placed.alive() if placed else [], is_late=True)
            placed = self._by_optimizer.get(optimizer)
        self._thread.latest = placed
        if placed is not None:
            waiting = (other for other in self._thread.stepped if other.turns.awaits_scaler)
            self._thread.stepped = dict.fromkeys([*waiting, placed])

    def _place(self, optimizers: list[Any], hints: list[nn.Module], is_late: bool) -> None:
        """Gives the optimizers a watch. `hints` are modules that may hold their parameters."""
        homeless = [one for one in optimizers if not self._joins_a_watch(one)]
        if homeless:
            self._start(homeless, hints, is_late)
        calls.observe(self._before_call, on=bool(self._new))

    def _forget(self, placed: _Placed) -> None:
        """For a watch that has closed. Its writer may have, and the script may train on."""
        del self._placed[placed.loop.updates]
        optimizers = placed.loop.updates.model.optimizers() if placed.loop.updates else []
        trained = placed.alive() or optimizers
        self._next_steps.update((one, placed.loop.next_step) for one in trained)
        for module in (x for model in placed.alive() for x in model.modules()):
            self._modules.add(module)

    def _joins_a_watch(self, optimizer: Any) -> bool:
        """Whether an open watch has the optimizer's model: one of ours, or one of the script's."""
        self._new.pop(optimizer, None)
        trained, best = trained_by([optimizer]), adopter.best_for(optimizer)
        placed = self._placed.get(best)
        if best is None or placed is None:
            # Keras's callback watches a model on PyTorch without this backend's hooks.
            is_the_scripts = best is not None or any(map(watch_of, self._modules.holding(trained)))
            if is_the_scripts:
                self._by_optimizer[optimizer] = None
                self._announce("", Options())
            return is_the_scripts
        if placed.models and not placed.alive():  # The next trial has wrapped old parts anew.
            placed.loop.watch.close()
            return False
        rest = {id(x) for x in parameters_in(optimizer) if best.model.weight_of(x) is None}
        if rest and self._modules.holding(rest):  # It is a new model that shares a part.
            return False
        adopter.give(optimizer, best)
        self._by_optimizer[optimizer] = placed
        return True

    def _start(self, optimizers: list[Any], hints: list[nn.Module], is_late: bool) -> None:
        if trains_with_others := not is_late and self._give_up_first_step(optimizers, hints):
            optimizers += self._new
            self._new.clear()
        trained, best = trained_by(optimizers), adopter.best_for(optimizers[0])
        shared = self._placed[best].alive() if best in self._placed else []
        models = self._modules.holding(trained, [*hints, *shared])
        # Models that the script has in variables train together, as those of a GAN do. Those that
        # it has only in a list may be a sweep, so each gets a watch of its own.
        others = set().union(*self._new.values())
        others |= self._modules.ids_with_gradients() if is_late else set()
        names = torch_models.names_of_models() if others or len(models) > 1 else {}
        own = {key for model in models for key in internals.parameter_ids(model)}
        if others - own:
            models += [x for x in self._modules.holding(others - own) if id(x) in names]
        own = trained.union(*map(internals.parameter_ids, models))
        for optimizer, ids in list(self._new.items()):
            if not own.isdisjoint(ids) or not self._modules.holding(ids):
                optimizers.append(optimizer)
                del self._new[optimizer]

        if (placed := self._open(models, optimizers, names=names)) is not None:
            placed.loop.watch.step.is_partial = is_late or trains_with_others

    def _open(
        self,
        models: list[nn.Module],
        optimizers: list[Any],
        bare: Sequence[tuple[str | None, Tensor]] = (),
        names: dict[int, str | None] | None = None,
    ) -> _Placed | None:
        names = names or (torch_models.names_of_models() if len(models) > 1 else {})
        model, options = torch_models.as_one_model(models, names), self._options()
        trainers = ((kind, kind.calling_trainer()) for kind in (Transformers, Lightning))
        trainer = next((kind(one) for kind, one in trainers if one is not None), None)
        options = dataclasses.replace(options, scaler=trainer and trainer.scaler)
        loop = TorchLoop(model, optimizers, options, bare)
        if loop.updates is None:
            self._by_optimizer.update((one, None) for one in optimizers)
            return None
        try:
            # The script may drop a wrapper, such as a loss module, and train on what it held.
            loop.watch.ends_with(models or optimizers, torch_models.owners_in(model, optimizers))
            earlier = [self._next_steps[x] for x in (*models, *optimizers) if x in self._next_steps]
            loop.watch.numbers.shift(max(earlier) if earlier else _updates_so_far(optimizers))
            loop.updates.turns = turns = Turns(loop.watch, loop.updates, trainer)
            placed = self._thread.latest = _Placed(loop, turns, list(map(weakref.ref, models)))
            self._placed[loop.updates] = placed
            loop.watch.undo.callback(self._forget, placed)
        except BaseException:  # Such as a Ctrl-C. The next update starts a watch again.
            loop.watch.close()
            raise
        self._by_optimizer.update((one, placed) for one in optimizers)
        self._modules.remove(model)
        self._announce(_describe(model, len(models), optimizers, len(bare)), options)
        return placed

    def _give_up_first_step(self, optimizers: list[Any], hints: list[nn.Module]) -> bool:
        """A model that is called before the last one has had any update trains together with it.

        Closes that one's watch, and adds its optimizers and its models to the lists.
        """
        placed = self._thread.latest
        if placed is None or (updates := placed.loop.updates) not in adopter.in_training():
            return False
        watch = placed.loop.watch
        if updates is None or watch.numbers.count or watch.step.updated_at or watch.step.bad:
            return False
        optimizers += updates.model.optimizers()
        hints += placed.alive()
        watch.close()
        return True

    @guarded(_LOSSES)
    def note_losses(self, value: Any, again: bool = False) -> None:
        if _native.is_replaying() or internals.in_backward():
            return
        thread = self._thread
        for placed in self._in_training():
            self._move_to_scripts_writer(placed)
        for loss in tensors.tensors_in(value):
            is_new = again or not (thread.last_loss and thread.last_loss() is loss)
            if loss.numel() == 1 and is_new:
                thread.last_loss = weakref.ref(loss)
                for placed in self._in_training():
                    placed.loop.watch.check_losses(loss)

    def _move_to_scripts_writer(self, placed: _Placed) -> None:
        """A logger may open its writer only at its first call. The tape keeps the step."""
        watch, updates = placed.loop.watch, placed.loop.updates
        writer = watch.port.writer
        is_due = watch.is_open and self._is_makeshift(writer) and port.find() is not writer
        if is_due and updates is not None and not (watch.has_bad_state or watch.step.updated_at):
            optimizers, models = updates.model.optimizers(), placed.alive()
            watch.step.bad.clear()
            watch.close()
            with self._lock:
                if optimizers and (moved := self._open(models, optimizers)):
                    moved.loop.watch.step.is_partial = True

    def _in_training(self) -> list[_Placed]:
        """The watches that a loss may belong to. Compiled code and bare tensors show no call."""
        found = list(filter(None, map(self._placed.get, adopter.in_training())))
        latest = self._thread.latest
        if latest is not None:  # Something else may be trained through a frozen model.
            found = [one for one in found if one is latest or not one.is_frozen]
        return [*found, latest] if latest and not (found and latest.models) else found

    @guarded(_LOSSES)
    def _note_scaled(self, scaler: Any, scaled: Any) -> None:
        if isinstance(scaled, Tensor):
            self._thread.last_loss = weakref.ref(scaled)

    def _after_scaler(self, scaler: Any, result: Any) -> None:
        waiting, self._thread.stepped = self._thread.stepped, {}
        for placed in waiting:
            placed.turns.after_scaler(scaler)
            if placed.turns.awaits_scaler:
                self._thread.stepped[placed] = None


def _has_other_watch(placed: dict[Updates | None, _Placed]) -> bool:
    """The script's own watch, or Keras's callback, may have the weights under other names."""
    ours = {one.loop.watch for one in placed.values()}
    return any(watch not in ours and watch.models for watch in open_watches())


def _updates_so_far(optimizers: list[Any]) -> int:
    """After a resume, most optimizers' states say how many steps there have been."""
    counts = []
    for optimizer in optimizers:
        states = [*optimizer.param_groups, *optimizer.state.values()]
        found: list[Any] = [x.get("step") for x in states if isinstance(x, dict)][:_STATES_READ]
        counts.append(max((int(x) for x in found if _is_count(x)), default=0))
    return min(counts, default=0)


def _is_count(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Tensor) and value.numel() == 1)


def _describe(model: nn.Module, count: int, optimizers: list[Any], bare: int) -> str:
    names = [type(model).__name__] if count == 1 else list(dict(model.named_children()))
    if strays := bare + len(trained_by(optimizers).difference(internals.parameter_ids(model))):
        names.append(f"{strays} parameter{'s' * (strays > 1)} of no module")
    by = " and ".join(dict.fromkeys(type(one).__name__ for one in optimizers))
    what = " and ".join(names) or "the tensors that get gradients"
    return f"{what}, trained by {by}" if by else f"{what}, with no optimizer"
