"""The watch for `fit` on JAX. It jits the step itself, so as to keep the state from before it."""

from __future__ import annotations

import functools
from typing import Any

import jax
import keras
import numpy as np

from summaryd._backends.jax import modules, replay, sums
from summaryd._backends.keras import calls, functions, internals
from summaryd._backends.keras.watch import (
    KEPT_BYTES,
    NOT_KEPT,
    KerasWatch,
    hearing_loss,
    losses_in,
    named_batch,
    optimizers_of,
    size_of,
)
from summaryd._process.errors import NonFiniteError
from summaryd._watch.backend import Question
from summaryd._watch.checks import STATE, Check, Phase, Site, Subject
from summaryd._watch.engine import Options
from summaryd._watch.origins import Origin
from summaryd._watch.replays import Unavailable
from summaryd._watch.step_log import StepLog


class _Scopes(calls.Listener):
    def around(self, name: str, layer: Any, call: calls.Call, args: Any, kwargs: Any) -> Any:
        return modules.in_scope(name, layer, lambda: call(args, kwargs))


class JaxFitWatch(KerasWatch):
    def __init__(self, model: Any, options: Options) -> None:
        super().__init__([model], optimizers_of(model), options)
        self._model, self._train_step, self._test_step = model, model.train_step, model.test_step
        # Find the variables now, because they hold no values while the model trains.
        optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        variables = [*model.trainable_variables, *model.non_trainable_variables]
        variables += model.optimizer.variables if optimizer else []
        indexes = {id(variable): index for index, variable in enumerate(variables)}
        self._places = {
            indexes[id(variable)]: (self.sites.get(name, subject), phase)
            for name, subject, phase, variable in self.state()
            if id(variable) in indexes
        }
        self._counter = optimizer and indexes[id(internals.step_counter(optimizer))]
        self._each = (optimizer and optimizer.gradient_accumulation_steps) or 1
        self._scale = indexes.get(id(getattr(self.scaler, "dynamic_scale", None)))
        self._sums: sums.Sums | None = None
        self._logs: Any = None
        self.next_step = int(keras.ops.convert_to_numpy(optimizer.iterations)) if optimizer else 0
        fits = options.replay and size_of(model.variables) <= KEPT_BYTES
        keeps = self.guards or options.ops or fits
        self._compiled_train = self._compile(self._train_and_sum, donates=not keeps)
        self._compiled_test = self._compile(self._test_and_keep, donates=True)
        for kind, step in ("train", self._train), ("test", self._test):
            self.undo.enter_context(functions.patched(model, f"{kind}_step", step))
            with functions.set_for_a_while(model, "run_eagerly", True):
                self.replace_function(model, kind, functions.made_anew(model, kind))

    def _compile(self, step: Any, donates: bool) -> Any:
        if self._model.run_eagerly or not self._model.jit_compile:
            return step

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

    def _with_losses(self, step: Any, state: Any, data: Any) -> tuple[Any, Any, dict[str, Any]]:
        heard: list[Any] = []
        with hearing_loss(self._model, heard.append):
            logs, state = step(state, data)
        return logs, tuple(state), losses_in(logs, heard)

    def _train_and_sum(self, before: Any, data: Any) -> Any:
        logs, after, losses = jax.lax.optimization_barrier(
            self._with_losses(self._train_step, before, data)
        )
        new = jax.tree.leaves(after)
        summed = sums.sums_of([*losses.values(), *(new[i] for i in self._places)])
        scale = None if self._scale is None else new[self._scale]
        return logs, after, (losses, (summed, jax.tree.leaves(before)[self._counter], scale))

    def _test_and_keep(self, state: Any, data: Any) -> Any:
        logs, state = self._test_step(state, data)
        return logs, tuple(state), None

    def _train(self, before: Any, data: Any) -> Any:
        if self.failure is not None:  # The rest of an execution of several steps.
            return self._logs, before
        log: Any = self.log
        self._logs, after, (losses, small) = self._compiled_train(before, data)
        new, structure = jax.tree.flatten(after)
        arrays = [*losses.values(), *(new[i] for i in self._places)]
        if self._sums is None:
            places = [(self.sites.get(name, Subject.LOSS), Phase.LOSS) for name in losses]
            self._sums = sums.Sums([*places, *self._places.values()], arrays)
        summed, counted, scale = jax.device_get(small)
        jax.effects_barrier()  # The step's taps belong to it.
        self.next_step, batch = int(counted) // self._each, named_batch(data)
        if self._sums.add(log, summed, arrays):
            entries = ((self.sites.get(name, Subject.INPUT), Phase.INPUT, x) for name, x in batch)
            sums.add_bad(log, entries, log.first_order)
        log.sizes = [(float(summed[0]), np.nan)] * bool(losses)
        self.keep_batch(batch)

        def put_back() -> None:
            for index, old in enumerate(jax.tree.leaves(before)):
                new[index] = new[index] if sums.is_random_state(old) else old

        find = functools.partial(self._replay, self._train_step, before, data, log)
        try:
            self.finish(None if scale is None else float(scale), find, put_back)
        except NonFiniteError as error:
            self.failure = error  # Raising now would leave the model with no values.
        return self._logs, structure.unflatten(new)

    def _test(self, state: Any, data: Any) -> Any:
        logs, state, _ = self._compiled_test(state, data)
        find = functools.partial(self._replay, self._test_step, state, data, self.log)
        self.finish_evaluation(logs, data, find)
        return logs, state

    def _replay(
        self, step: Any, state: Any, data: Any, log: StepLog, cause: Check, damaged: bool
    ) -> Origin | None:
        old = jax.tree.leaves(state)
        if any(map(sums.is_deleted, old)):
            raise Unavailable(NOT_KEPT)
        arrays, structure = jax.tree.flatten((state, data))
        own = len(self._model.variables) if step is self._test_step else len(old)
        sites: list[Site | None] = [
            self._places[i][0] if i in self._places and i < own else None for i in range(len(old))
        ]
        names = {id(x): name for name, x in named_batch(data)}
        sites += [self.sites.get(names.get(id(x), "x"), Subject.INPUT) for x in arrays[len(old) :]]
        bad = {check.site for check in log.bad if not check.at_start}

        def pure(arrays: list[Any]) -> list[Any]:
            _, after, losses = self._with_losses(step, *structure.unflatten(arrays))
            return [sum(x.sum() for x in losses.values()), *jax.tree.leaves(after)]

        question = Question(cause, damaged, False, [(Subject.LOSS,), STATE])
        suspects = {0: Subject.LOSS}
        suspects |= {1 + i: site.subject for i, (site, _) in self._places.items() if site in bad}
        with _Scopes([self._model]):
            return replay.find_origin(pure, arrays, sites, question, suspects, own_scopes_only=True)
