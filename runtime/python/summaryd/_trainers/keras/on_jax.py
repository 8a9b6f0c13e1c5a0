"""The watch for `fit` on JAX. It jits the step itself, so as to keep the state from before it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np

from summaryd._backends.jax import replay, sums
from summaryd._backends.jax.backend import as_step
from summaryd._backends.jax.internals import PATH
from summaryd._process import patches
from summaryd._process.errors import NonFiniteError
from summaryd._process.guard import EVERYTHING, guarded
from summaryd._trainers.keras import calls, functions, internals
from summaryd._trainers.keras.fit import Fit, hearing_loss, losses_in, named_batch
from summaryd._trainers.keras.replay import Replay, restoring
from summaryd._trainers.keras.snapshot import KEPT_BYTES, NOT_KEPT
from summaryd._trainers.keras.step import KerasStep
from summaryd._trainers.keras.variables import size_of
from summaryd._watch.backend import Backend, Checker, Finder, NotSeen, Question, Snapshot
from summaryd._watch.checks import Phase, Site, Subject
from summaryd._watch.origins import Origin
from summaryd._watch.quiet import quietly
from summaryd._watch.watch import Watch


class _Step(KerasStep):
    """`old` and `new` are the leaves of the state that Keras passes from step to step."""

    new: list[Any]


class _Checker(Checker):
    def new_step(self) -> _Step:
        return _Step()


class _Snapshot(Snapshot):
    def __init__(self, moving_on: set[int]) -> None:
        self._moving_on = moving_on  # The indexes of the leaves that are not put back.

    def put_back(self, step: Any) -> bool:
        for index, old in enumerate(step.old or ()):
            if index not in self._moving_on:
                step.new[index] = old
        return bool(step.old)


class _Scopes(calls.Listener):
    def before(self, call: calls.Call) -> None:
        call.exits.enter_context(jax.named_scope(PATH + call.name))


class JaxFit(Fit):
    def hook(self, watch: Watch) -> Backend:
        model, options = self.model, watch.options
        self._train_step, self._test_step = model.train_step, model.test_step
        # Find the variables now, because they hold no values while the model trains.
        optimizer = model.optimizer and internals.inner_of(model.optimizer)
        variables = [*model.trainable_variables, *model.non_trainable_variables]
        self._model_leaves = len(variables)
        variables += model.optimizer.variables if optimizer else []
        indexes = {id(variable): index for index, variable in enumerate(variables)}
        self._places = {
            indexes[id(variable)]: (site, phase)
            for site, phase, variable in self.trained.state()
            if id(variable) in indexes
        }
        self._counter = indexes[id(internals.step_counter(optimizer))] if optimizer else None
        self._each = (optimizer and optimizer.gradient_accumulation_steps) or 1
        self._scale = indexes.get(id(getattr(self.trained.scaler, "dynamic_scale", None)))
        self._sums: sums.Sums | None = None
        self._logs: Any = None
        fits = options.replay and size_of(model.variables) <= KEPT_BYTES
        keeps = options.stops_damage or options.ops or fits
        self._compiled_train = self._compile(self._train_and_sum, donates=not keeps)
        self._compiled_test = self._compile(self._test_and_keep, donates=True)
        if self.trains:
            self._replace("train", self._train)
        self._replace("test", self._test)
        moving_on = {indexes[key] for key in self.trained.moving_on() if key in indexes}
        return Backend(
            _Checker(),
            [Replay() if options.replay else Finder()],
            _Snapshot(moving_on),
            framework="keras",
        )

    def _replace(self, kind: str, step: Callable[[Any, Any], Any]) -> None:
        """Has Keras loop over an execution's steps in Python."""

        def around(original: Any, /, state: Any, data: Any) -> Any:
            return (step if self.is_stepping else original)(state, data)

        self.watch.undo.enter_context(patches.wrap(self.model, f"{kind}_step", around))
        with functions.set_for_a_while(self.model, "run_eagerly", True):
            function = functions.made_anew(self.model, kind)
        self.take_over(kind, patches.unseen(lambda *args: function(*args)))

    def _compile(self, step: Any, donates: bool) -> Any:
        if self.model.run_eagerly or not self.model.jit_compile:
            return functools.partial(as_step, step)

        @functools.cache
        def compiled(shardings: Any) -> Any:
            out = (None, shardings and shardings[1].unflatten(shardings[0]), None)
            return jax.jit(step, donate_argnums=(0,) * donates, out_shardings=out)

        def run(state: Any, data: Any) -> Any:
            if keras.distribution.distribution() is None:
                return compiled(None)(state, data)
            leaves, structure = jax.tree.flatten(tuple(state))
            return compiled((tuple(x.sharding for x in leaves), structure))(state, data)

        return run

    # Inside the step, which is usually being traced.

    def _with_losses(self, step: Any, state: Any, data: Any) -> tuple[Any, Any, list[Any]]:
        heard: list[Any] = []
        with hearing_loss(self.model, heard.append):
            logs, state = step(state, data)
        return logs, tuple(state), heard

    def _train_and_sum(self, before: Any, data: Any) -> Any:
        logs, after, heard = self._with_losses(self._train_step, before, data)
        return self._sum(before, logs, after, heard) or (logs, after, None)

    @guarded(EVERYTHING)
    def _sum(self, before: Any, logs: Any, after: Any, heard: list[Any]) -> Any:
        # Without the barrier, XLA would fuse the step differently, and change the last bits.
        logs, after, losses = jax.lax.optimization_barrier((logs, after, losses_in(logs, heard)))
        new = jax.tree.leaves(after)
        summed = sums.sums_of([*losses.values(), *(new[i] for i in self._places)])
        counted = None if self._counter is None else jax.tree.leaves(before)[self._counter]
        scale = None if self._scale is None else new[self._scale]
        return logs, after, (losses, (summed, counted, scale))

    def _test_and_keep(self, state: Any, data: Any) -> Any:
        logs, state = self._test_step(state, data)
        return logs, tuple(state), None

    # Around the step.

    def _train(self, before: Any, data: Any) -> Any:
        if self.failure is not None:  # The rest of an execution of several steps.
            return self._logs, before
        self._logs, after, results = self._compiled_train(before, data)
        new, structure = jax.tree.flatten(after)
        try:
            self._end(before, new, data, results)
        except NonFiniteError as error:
            self.failure = error  # Raising now would leave the model with no values.
        return self._logs, structure.unflatten(new)

    @guarded(EVERYTHING)
    def _end(self, before: Any, new: list[Any], data: Any, results: Any) -> None:
        """Puts the old values in `new` if the step must be undone."""
        if not self.watch.is_open:  # A signal handler or another thread has closed the writer.
            return
        watch, step, (losses, small) = self.watch, self.watch.step, results
        arrays = [*losses.values(), *(new[i] for i in self._places)]
        if self._sums is None:
            places = [(watch.sites.get(name, Subject.LOSS), Phase.LOSS) for name in losses]
            self._sums = sums.Sums([*places, *self._places.values()], arrays)
        summed, counted, scale = jax.device_get(small)
        jax.effects_barrier()  # The step's taps belong to it.
        if counted is not None:
            watch.numbers.next = int(counted) // self._each
        if self._sums.add(step, summed, arrays):
            batch, site = named_batch(data), watch.sites.get
            entries = ((site(name, Subject.INPUT), Phase.INPUT, x) for name, x in batch)
            sums.add_bad(step, entries, step.first_order)
            step.old, step.new = jax.tree.leaves(before), new
        step.keep_batch(named_batch(data))
        step.sizes = [(float(summed[0]), np.nan)] * bool(losses)
        step.scale = None if scale is None else float(scale)
        step.again = functools.partial(self._run_again, self._train_step, before, data)
        self.end_step()

    def _test(self, state: Any, data: Any) -> Any:
        logs, state, _ = self._compiled_test(state, data)
        again = functools.partial(self._run_again, self._test_step, state, data)
        self.end_evaluation_batch(logs, data, again)
        return logs, state

    def _run_again(
        self, run: Any, state: Any, data: Any, step: Any, question: Question
    ) -> Origin | None:
        old = jax.tree.leaves(state)
        if any(map(sums.is_deleted, old)):
            raise NotSeen(NOT_KEPT)
        arrays, structure = jax.tree.flatten((state, data))
        # In an evaluation's state, the metrics take the place of the optimizer.
        known = len(old) if step.updates else self._model_leaves
        places = {i: site for i, (site, _) in self._places.items() if i < known}
        sites: list[Site | None] = list(map(places.get, range(len(old))))
        names, site = {id(x): name for name, x in named_batch(data)}, self.watch.sites.get
        sites += [site(names.get(id(x), "x"), Subject.INPUT) for x in arrays[len(old) :]]
        bad = {check.site for check in step.bad_checks() if not check.at_start}
        suspects = {1 + i: x for i, x in places.items() if x in bad}
        suspects[0] = Site("loss", Subject.LOSS, 0)  # Only the state lends its name to an op.

        def pure(arrays: list[Any]) -> list[Any]:
            logs, after, heard = self._with_losses(run, *structure.unflatten(arrays))
            losses = losses_in(logs, heard).values()
            return [sum(jax.numpy.sum(x) for x in losses), *jax.tree.leaves(after)]

        with restoring([self.model]), quietly(), _Scopes([self.model]):
            return replay.find_origin(pure, arrays, sites, question, suspects, own_scopes_only=True)
