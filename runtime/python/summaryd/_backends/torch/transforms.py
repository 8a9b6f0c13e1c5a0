"""Finds the weights and the gradients of a step that is written with `torch.func`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from summaryd import _native
from summaryd._backends.torch import evidence, internals, modes


class Pullback:
    """Stands for the function that `vjp` returns, which `jacrev` calls too.

    That function holds the job's graph. A replay needs a graph of its own, so it calls `vjp` again.
    """

    def __init__(self, record: Callable[..., Any], vjp: Any, args: Any, kwargs: Any) -> None:
        """Takes a call that is about to run. `record` runs a function as one entry of the tape."""
        self._record, self._vjp, self._args, self._kwargs = record, vjp, args, kwargs
        self._rng, self._autocast = evidence.rng_states(()), modes.autocast_dtypes()

    def finish(self, value: Any, function: Any) -> Pullback:
        """Stores the output and the function that `vjp` has returned."""
        functools.update_wrapper(self, function)
        self._function, self.weights = function, self._find_weights()
        self.loss = value if isinstance(value, Tensor) and value.numel() == 1 else None
        return self

    def _find_weights(self) -> tuple[Any] | None:
        """A derivative by a plain tensor is mostly one by an input, as are any after the first."""
        numbers = self._kwargs.get("argnums") or 0
        found = _weights_among(self._args[1:], numbers[0] if type(numbers) is tuple else numbers)
        is_input = found and isinstance(found[0], Tensor) and not isinstance(found[0], nn.Parameter)
        return found if torch.is_grad_enabled() and not is_input else None

    def for_replay(self, copy_of: Callable[[Any], Any]) -> Pullback:
        made = copy.copy(self)
        made._args = copy_of(self._args)
        return made

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._record(Pullback.run, self, *args, **kwargs)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if internals.is_being_compiled() or not _native.is_replaying():
            return self._function(*args, **kwargs)
        evidence.set_rng_states(self._rng)
        # jacrev calls this under a vmap, but not the vjp.
        with internals.outside_transforms(), modes.autocast(self._autocast):
            function = self._vjp(*self._args, **self._kwargs)[1]
        return function(*args, **kwargs)


internals.never_compile(Pullback.__call__)
internals.never_compile(Pullback.run)


def is_transform(function: Any) -> bool:
    return function is Pullback.run or _name_of(function) in (internals.GRAD, internals.VMAP)


def is_pullback(args: Any) -> bool:
    """Whether a call with these arguments runs a pullback, alone or under `vmap`."""
    return bool(args) and type(args[0]) is Pullback


def weights_given_to(function: Any, args: Any) -> tuple[Any] | None:
    """What a call differentiates by. None if it takes no gradient."""
    if _name_of(function) == internals.GRAD:
        return _weights_among(*internals.arguments_of_grad(args))
    return args[0].weights if function is Pullback.run else None


def gradients_in(transform: Any, args: Any, output: Any) -> tuple[Any, Any]:
    """The gradients in a transform's output, and the loss if that is known."""
    if _name_of(transform) == internals.GRAD:
        return internals.results_of_grad(args, output)
    return output, args[0].loss if transform is Pullback.run else None


def _name_of(function: Any) -> str:
    return function.__name__ if type(function) is FunctionType else ""


def _weights_among(given: Any, numbers: Any) -> tuple[Any] | None:
    """Takes a transform's arguments and its `argnums`."""
    try:
        weights = given[numbers] if isinstance(numbers, int) else tuple(given[n] for n in numbers)
    except (IndexError, TypeError):  # PyTorch is about to refuse the call.
        return None
    return None if internals.holds_transformed(weights) else (weights,)
