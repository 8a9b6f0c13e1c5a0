"""Taps on PyTorch tensors: their gradients, devices, and torch.compile."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from summaryd import _native
from summaryd._backends.torch import device, internals, tensors
from summaryd._watch.tap import Call, Tap

# What each tap of a compiled graph was asked to do, by the number that its ops carry.
_compiled: dict[Tap, int] = {}
_NO_STEP = -(2**62)


def eager(x: Tensor, tap: Tap, step: Any) -> None:
    if _native.is_replaying() or internals.is_jit_tracing() or internals.is_transformed(x):
        return
    if not internals.in_backward():  # A checkpoint runs its code again.
        _report(x, tap, step)
    if not x.requires_grad or not torch.is_grad_enabled():
        return

    def on_gradient(gradient: Tensor | None, shape: torch.Size | None = None) -> None:
        of_gradient = tap.of_gradient()
        of_gradient.guarded(_report_gradient, gradient, shape, of_gradient, step)

    # A parameter outlives the step, and would otherwise gather a hook at each.
    if x.is_leaf:
        handles = x.__dict__.setdefault("_summaryd_taps", _Handles())
        if (old := handles.get(tap.name)) is not None:
            old.remove()
        handles[tap.name] = _hook(x, on_gradient)
    elif (
        (base := internals.base_of(x)) is not None
        and base.grad_fn
        and base.numel() == x.numel()
        and base.is_contiguous()
        and x.is_contiguous()
    ):
        # An in-place op on a view drops the view's hooks, as after a Linear of three dimensions.
        shape = x.shape
        _hook(base, lambda g: on_gradient(g, shape))
    else:
        _hook(x, on_gradient)


def _hook(x: Any, hook: Any) -> Any:
    internals.allow_pickling(hook)
    return x.register_hook(hook)


class _Handles(dict[str, Any]):
    """A parameter's tap hooks, by name. A copy or a pickle of the parameter gets an empty dict."""

    def __reduce__(self) -> Any:
        return dict, ()


def _report_gradient(
    gradient: Tensor | None, shape: torch.Size | None, tap: Tap, step: Any
) -> None:
    if gradient is not None and not internals.is_transformed(gradient):
        _report(gradient if shape is None else gradient.reshape(shape), tap, step)


def _report(x: Tensor, tap: Tap, step: Any) -> None:
    if x.is_meta or x.is_quantized or _native.is_replaying():
        return
    values = tensors.floats_of(x)
    if values is None and type(x) not in tensors.PLAIN and x.is_floating_point():
        for part in tensors.float_parts(x):  # They are not its values, so they are only checked.
            _report(part, Tap(tap.name, tap.writer_key), step)
        return
    values = (x if values is None else values).detach()
    if not values.is_cpu and device.is_only_captured(values):
        return
    call = Call.start(tap, step)
    if call is None:
        return

    def on_arrival(copy: device.Copy, report: Callable[[Any], object]) -> None:
        call.port.defer((tap.name,), copy, lambda host: tap.guarded(report, host))

    if values.is_cpu or values.numel() == 0:
        call.report(values if values.is_cpu else torch.zeros(0))
    elif call.needs_values:
        on_arrival(device.Copy(values), lambda host: call.report(host[0]))
    elif call.shows_values and tap.histogram:
        copy = device.histogram(values, [], 0)
        on_arrival(copy, lambda host: call.report_counted(device.to_counted(host)))
    else:
        copy = device.Copy(device.stats(values))
        on_arrival(copy, lambda host: call.report(None, device.to_stats(host[0])))


def number_of(tap: Tap) -> int:
    return _compiled.setdefault(tap, len(_compiled))


def _run(x: Tensor, number: int, step: int, is_gradient: bool) -> None:
    tap = list(_compiled)[number]
    if is_gradient or not internals.in_backward():
        tap = tap.of_gradient() if is_gradient else tap
        tap.guarded(_report, x, tap, None if step == _NO_STEP else step)


@torch.library.custom_op("summaryd::tap", mutates_args=(), **internals.OUTSIDE_GRAPHS)
def _tap_op(x: Tensor, number: int, step: int) -> None:
    _run(x, number, step, is_gradient=False)


@torch.library.custom_op("summaryd::tap_gradient", mutates_args=(), **internals.OUTSIDE_GRAPHS)
def _tap_gradient(gradient: Tensor, number: int, step: int) -> Tensor:
    _run(gradient, number, step, is_gradient=True)
    return gradient.clone()


_tap_op.register_fake(lambda x, number, step: None)
_tap_gradient.register_fake(lambda gradient, number, step: torch.empty_like(gradient))
internals.keep_in_order(_tap_op)  # It has no result.


class _OnGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, number: int, step: int) -> Tensor:
        context.number, context.step = number, step
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _tap_gradient(gradient, context.number, context.step), None, None


def compiled(x: Tensor, number: int, step: Any) -> Tensor:
    step = _NO_STEP if step is None else step
    _tap_op(x.detach(), number, step)
    return _OnGradient.apply(x, number, step) if x.requires_grad else x  # type: ignore[no-untyped-call]
