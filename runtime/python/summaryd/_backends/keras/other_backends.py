"""The watch for `fit` on JAX and PyTorch."""

from __future__ import annotations

import collections
from typing import Any

import keras
import numpy as np

from summaryd import _native
from summaryd._backends.keras import functions, internals
from summaryd._backends.keras.watch import KerasWatch, State, is_float, named_batch, optimizers_of
from summaryd._watch.checks import Phase, Subject
from summaryd._watch.engine import Options
from summaryd._watch.step_log import ORDERS_PER_STEP, CheckGroup
from summaryd._writer.errors import NonFiniteError, warn_once


class OtherBackend(KerasWatch):
    def __init__(self, model: Any, options: Options) -> None:
        backend = keras.backend.backend()
        if options.ops or options.on_nonfinite == "skip":
            raise ValueError(f"ops=True and on_nonfinite='skip' need TensorFlow, not {backend}")
        super().__init__([model], optimizers_of(model), options)
        self._model = model
        self._arrived: collections.deque[tuple[int, CheckGroup, list[float], float | None]] = (
            collections.deque()
        )
        self.next_step = int(keras.ops.convert_to_numpy(self.optimizers[0].iterations))
        warn_once(
            f"on the {backend} backend the callback cannot see layers or gradients. It checks the "
            "batch, the loss, the weights and the optimizer's state; summaryd.tap() checks any "
            "other tensor"
        )
        self.replace_train_function(
            model, self._for_jax() if backend == "jax" else self._for_torch()
        )

    def _seen(self, data: Any, logs: Any, state: list[State]) -> list[State]:
        losses = [
            # Keras 3.4 on PyTorch gives plain numbers.
            (name, np.asarray(value, np.float32) if type(value) is float else value)
            for name, value in logs.items()
            if name == "loss" or "loss" not in logs
        ]
        seen = [
            *((name, Subject.INPUT, Phase.INPUT, value) for name, value in named_batch(data)),
            *((name, Subject.LOSS, Phase.LOSS, value) for name, value in losses if "loss" in name),
            *state,
        ]
        return [entry for entry in seen if is_float(entry[3])]

    def _for_torch(self) -> Any:
        self._model.make_train_function(force=True)
        train = self._model.train_function

        def one_by_one(batches: Any) -> Any:
            logs = {}
            for data in batches:
                self.next_step = int(self.optimizers[0].iterations.numpy())
                logs = train([data])
                for name, subject, phase, value in self._seen(data, logs, self.state()):
                    self.check(name, subject, phase, getattr(value, "value", value))
                scale = None if self.scaler is None else float(self.scaler.dynamic_scale.numpy())
                self.finish(self.take_log(), scale)
            return logs

        return one_by_one

    def _for_jax(self) -> Any:
        import jax
        import jax.numpy as jnp

        model, train_step = self._model, self._model.train_step
        # Find the variables now, because they hold no values while the model trains.
        variables = [
            *model.trainable_variables,
            *model.non_trainable_variables,
            *model.optimizer.variables,
        ]
        places = {id(variable): index for index, variable in enumerate(variables)}
        state = [entry for entry in self.state() if id(entry[3]) in places]
        counter = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        counted, each = (
            places[id(internals.step_counter(counter))],
            counter.gradient_accumulation_steps or 1,
        )
        scale_at = None if self.scaler is None else places[id(self.scaler.dynamic_scale)]

        def watched(before: Any, data: Any) -> Any:
            logs, after = train_step(before, data)
            old, new = (
                [value for group in groups[:3] for value in group] for groups in (before, after)
            )
            seen = self._seen(
                data, logs, [(*entry[:3], new[places[id(entry[3])]]) for entry in state]
            )
            group = CheckGroup([self.traced_check(*entry) for entry in seen])
            values = [
                jnp.asarray(entry[3]).astype(jnp.promote_types(entry[3].dtype, jnp.float32))
                for entry in seen
            ]
            ends = [
                *(jnp.nanmax(x, initial=-jnp.inf) for x in values),
                *(-jnp.nanmin(x, initial=jnp.inf) for x in values),
                *(jnp.isnan(x).any() for x in values),
            ]

            def receive(number: Any, ends: Any, scale: Any) -> None:
                numbers = np.nan_to_num(ends, posinf=np.inf, neginf=-np.inf).tolist()
                self._arrived.append(
                    (int(number), group, numbers, None if scale is None else float(scale))
                )

            jax.debug.callback(
                receive,
                old[counted] // each,
                jnp.stack(ends),
                None if scale_at is None else new[scale_at],
            )
            return logs, after

        self.undo.enter_context(functions.patched(model, "train_step", watched))
        model.make_train_function(force=True)
        train = model.train_function

        def train_and_read(*args: Any) -> Any:
            first_order = _native.next_order(ORDERS_PER_STEP * model.steps_per_execution)
            result = train(*args)
            jax.effects_barrier()
            arrived, self._arrived = self._arrived, collections.deque()
            for number, group, numbers, scale in sorted(arrived, key=lambda entry: entry[0]):
                log = self.take_log()
                log.first_order, log.last_order = first_order, first_order + ORDERS_PER_STEP - 1
                first_order += ORDERS_PER_STEP
                log.add_min_max(group, numbers)
                try:
                    self.finish(log, scale, number)
                except NonFiniteError as error:
                    self.failure = error  # Raising now would leave the model with no values.
                    break
            return result

        return train_and_read
