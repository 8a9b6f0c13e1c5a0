"""Tells a listener of each update of a program's weights, whichever optimizer makes it."""

import functools
import sys
import traceback

import _marks
import torch
from torch.optim import optimizer as torch_optimizer

_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


class Listener:
    count = 0  # The updates that have ended.

    def before(self, optimizer, weights):
        pass

    def after(self, optimizer, weights):
        """`count` includes this update."""


def listen(listener):
    def before(optimizer, weights):
        if not _is_replaying():
            listener.before(optimizer, weights)

    def after(optimizer, weights):
        if not _is_replaying():
            listener.count += 1
            listener.after(optimizer, weights)

    def hook_for(tell):
        @torch.compiler.disable
        def hook(optimizer, args, kwargs):
            if not _is_inside_another_step():
                tell(optimizer, [x for group in optimizer.param_groups for x in group["params"]])

        return hook

    def wrap(kind, name, weights_of):
        original = getattr(kind, name)

        @functools.wraps(original)
        def update(optimizer, *args, **kwargs):
            before(optimizer, weights_of(optimizer))
            result = original(optimizer, *args, **kwargs)
            after(optimizer, weights_of(optimizer))
            return result

        setattr(kind, name, update)

    torch_optimizer.register_optimizer_step_pre_hook(hook_for(before))
    torch_optimizer.register_optimizer_step_post_hook(hook_for(after))
    _marks.updated = lambda weights: after(None, list(weights))
    if fastai := sys.modules.get("fastai.optimizer"):
        wrap(fastai.Optimizer, "step", lambda one: [x for xs in one.param_lists for x in xs])
    if keras := sys.modules.get("keras.src.optimizers.base_optimizer"):
        wrap(keras.BaseOptimizer, "apply", lambda one: [x.value for x in one._trainable_variables])


def _is_inside_another_step():
    """An optimizer such as Lookahead wraps another, and the two make one update."""
    return sum(frame.f_code is _STEP for frame, _ in traceback.walk_stack(sys._getframe())) > 1


def _is_replaying():
    native = sys.modules.get("summaryd._native")
    return native is not None and native.is_replaying()
