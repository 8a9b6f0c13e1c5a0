"""The models and optimizers of one watch, and the names of their variables."""

from __future__ import annotations

import collections
import math
import re
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras

from summaryd._trainers.keras import calls, internals
from summaryd._watch import nested
from summaryd._watch.checks import SMALL, Phase, Site, Subject
from summaryd._watch.watch import Watch

# Of the optimizers that train the same weights, the watch follows this many of the newest.
_MAX_RIVALS = 4
_RATES = "the learning rate is no longer logged"
_FIRST_RATES = 32
_SHARE_FOR_RATES = 0.005  # Of the job's time.


class Entry(NamedTuple):
    """A variable or a tensor to check."""

    site: Site
    phase: Phase
    value: Any


def is_float(value: Any) -> bool:
    return "float" in str(getattr(value, "dtype", ""))


def unique(values: Iterable[Any]) -> list[Any]:
    return list({id(x): x for x in values}.values())


def size_of(variables: Iterable[Any]) -> int:
    bits = ((x, re.search(r"\d+", str(x.dtype))) for x in variables)
    return sum(math.prod(x.shape) * int(n[0] if n else 8) for x, n in bits) // 8


def value_of(variable: Any) -> Any:
    """The backend's own tensor or variable."""
    return variable.value if isinstance(variable, internals.Variable) else variable


def numpy_of(value: Any) -> Any:
    """PyTorch can never again resize a storage that NumPy has seen, so NumPy gets a copy."""
    own = value_of(value)
    return keras.ops.convert_to_numpy(own.detach().clone() if hasattr(own, "detach") else value)


def layers_of(model: Any) -> list[Any]:
    """The model itself, or the Keras layers that a tf.Module holds."""
    if isinstance(model, keras.Layer):
        return [model]
    found = (nested.find(x, keras.Layer) for x in vars(model).values())
    return unique(layer for layers in found for layer in layers)


class Trained:
    """Holds the watch's models and optimizers weakly."""

    def __init__(self, watch: Watch, optimizers: Sequence[Any]) -> None:
        self._watch, self._rates_due = watch, 0.0
        self._rates: list[float] = []
        # Each is called when a model or an optimizer dies, and drops what it has of the variables.
        self.on_death: list[Callable[[], object]] = []
        self._models = [weakref.ref(model, self._note_death) for model in watch.models]
        # By the id of the first weight that they train.
        self._optimizers: dict[int, collections.deque[weakref.ref[Any]]] = {}
        for optimizer in optimizers:
            self.add(optimizer, internals.trained_variables(optimizer))

    def _note_death(self, _: object) -> None:
        for forget in self.on_death:
            forget()

    def add(self, optimizer: Any, weights: Sequence[Any]) -> bool:
        """Returns whether the optimizer is new."""
        if any(one is optimizer for one in self.optimizers):
            return False
        rivals = self._optimizers.setdefault(
            id(weights[0] if weights else optimizer), collections.deque(maxlen=_MAX_RIVALS)
        )
        rivals.append(weakref.ref(optimizer, self._note_death))
        if _is_scaler(optimizer):
            self._watch.use_scaler()
        return True

    @property
    def models(self) -> list[Any]:
        return self._watch.models

    @property
    def optimizers(self) -> list[Any]:
        found = (one() for rivals in list(self._optimizers.values()) for one in rivals)
        return [optimizer for optimizer in found if optimizer is not None]

    @property
    def scaler(self) -> Any:
        return next(filter(_is_scaler, reversed(self.optimizers)), None)

    @property
    def layers(self) -> list[Any]:
        return [layer for model in self.models for layer in layers_of(model)]

    def model_variables(self) -> list[Any]:
        """With the seeds and the metrics."""
        owners = unique([*self.models, *self.layers])
        found = ((*one.variables, *getattr(one, "metrics_variables", ())) for one in owners)
        return unique(x for variables in found for x in variables)

    def optimizer_variables(self) -> list[Any]:
        return unique(x for one in self.optimizers for x in one.variables)

    def moving_on(self) -> set[int]:
        """The ids of the variables that a skipped step does not put back.

        Seeds move on, so that the next step draws other numbers. The job sets the learning rate.
        """
        weights = {id(x) for layer in self.layers for x in layer.weights}
        metrics = {id(x) for layer in self.layers for x in layer.metrics_variables}
        seeds = {id(x) for layer in self.layers for x in layer.variables} - weights - metrics
        return seeds | {id(x) for x in self.optimizer_variables() if x.name == "learning_rate"}

    def weights(self) -> Iterator[tuple[str, Any]]:
        models = self.models
        for model in models:
            prefix = f"{model.name}/" if len(self._models) > 1 else ""
            if isinstance(model, keras.Layer):
                yield from calls.named_weights(model, prefix)
                continue
            for layer in layers_of(model):  # The module does not know their weights.
                yield from calls.named_weights(layer, f"{prefix}{layer.name}/")
            for variable in model.variables:
                yield prefix + variable.name.removesuffix(":0"), variable

    def state(self, frozen: bool = False) -> list[Entry]:
        """What a step leaves behind, in the order in which it is written.

        Large weights that are not trained are included only with `frozen`.
        """
        site = self._watch.sites.get
        weights = [(name, weight) for name, weight in self.weights() if is_float(weight)]
        buffers = [
            Entry(site(name, Subject.BUFFER), Phase.FORWARD, x)
            for name, x in weights
            if not x.trainable and (frozen or math.prod(x.shape) <= SMALL)
        ]
        slots = [x for one in self.optimizers for x in internals.inner_of(one).variables]
        return [
            *buffers,
            *(Entry(site(x.name, Subject.STATE), Phase.UPDATE, x) for x in slots if is_float(x)),
            *(Entry(site(n, Subject.WEIGHT), Phase.UPDATE, x) for n, x in weights if x.trainable),
        ]

    def note_learning_rates(self, step: Any) -> None:
        """A schedule takes long to evaluate, so after the first steps it is read less often."""
        watch, now = self._watch, time.monotonic()
        if watch.numbers.count < _FIRST_RATES or now >= self._rates_due:
            step.learning_rates = self.read_learning_rates()
            self._rates_due = now + (time.monotonic() - now) / _SHARE_FOR_RATES

    def read_learning_rates(self) -> list[float]:
        """On JAX they can be read only as an epoch begins, and they then hold for the epoch."""
        self._rates = self._watch.guard.run(_RATES, self._learning_rates) or self._rates
        return self._rates

    def _learning_rates(self) -> list[float]:
        number = self._watch.numbers.next
        rates = (internals.learning_rate_of(one, number) for one in self.optimizers)
        return [float(numpy_of(rate)) for rate in rates if rate is not None]

    def check_at_start(self, step: Any) -> None:
        for site, phase, variable in self.state(frozen=True):
            own = value_of(variable)
            array = own.detach() if hasattr(own, "detach") else numpy_of(variable)
            step.check_array(site, phase, array, at_start=True)


def _is_scaler(optimizer: Any) -> bool:
    return hasattr(optimizer, "inner_optimizer") and hasattr(optimizer, "initial_scale")
