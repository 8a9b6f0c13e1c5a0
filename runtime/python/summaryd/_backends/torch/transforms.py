"""Finds the weights and the gradients of a step that is written with `torch.func`."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor

from summaryd import _native
from summaryd._backends.torch import evidence, internals, tensors


class Pullback:
    """Stands for the function that `vjp` returns, which `jacrev` calls too.

    That function holds the job's graph. A replay needs a graph of its own, so it calls `vjp` again.
    """

    def __init__(self, record: Callable[..., Any], vjp: Any, args: Any, kwargs: Any) -> None:
        """Takes a call that is about to run. `record` runs a function as one entry of the tape."""
        self._record, self._vjp, self._args, self._kwargs = record, vjp, args, kwargs
        self._rng = evidence.rng_states(())

    def finish(self, value: Any, function: Any) -> Pullback:
        """Takes what that call has returned."""
        weights = _weights_among(self._args[1:], self._kwargs.get("argnums"))
        # If only other tensors need a gradient, this is a derivative by an input, for a later loss.
        is_by_input = _needs_gradient(value) and not _needs_gradient(weights)
        self._function, self.weights = function, None if is_by_input else weights
        self.loss = value if isinstance(value, Tensor) and value.numel() == 1 else None
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._record(Pullback.run, self, *args, **kwargs)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if internals.is_being_compiled() or not _native.is_replaying():
            return self._function(*args, **kwargs)
        evidence.set_rng_states(self._rng)
        with internals.outside_transforms():  # jacrev calls this under a vmap, but not the vjp.
            function = self._vjp(*self._args, **self._kwargs)[1]
        return function(*args, **kwargs)


internals.never_compile(Pullback.__call__)
internals.never_compile(Pullback.run)


def is_transform(function: Any) -> bool:
    return function is Pullback.run or _name_of(function) in (internals.GRAD, internals.VMAP)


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


def _needs_gradient(value: Any) -> bool:
    return any(x.requires_grad for x in tensors.tensors_in(value))


def _weights_among(given: Any, numbers: Any) -> tuple[Any] | None:
    """Takes a transform's arguments and its `argnums`, which is None for all of them."""
    if numbers is None:
        numbers = range(len(given)) if given[1:] else 0
    try:
        weights = given[numbers] if isinstance(numbers, int) else tuple(given[n] for n in numbers)
    except (IndexError, TypeError):  # PyTorch is about to refuse the call.
        return None
    return None if internals.holds_transformed(weights) else (weights,)
