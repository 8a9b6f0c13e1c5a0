"""What a watch does about the compiled parts of a model."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from summaryd import _native
from summaryd._backends.torch import internals, ranks
from summaryd._process.errors import warn_once

if TYPE_CHECKING:
    from summaryd._backends.torch.model import Model
    from summaryd._backends.torch.step import TorchStep


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _hides_update() -> bool:
    """The compiler runs this as it traces, and keeps the answer."""
    if hides := internals.forbids_graph_breaks():
        warn_once(
            "a watch cannot see or stop an update that is compiled with fullgraph=True. Compile "
            "the optimizer's step without it"
        )
    return hides


def optimizer_hook(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Has a hook run eagerly in a compiled `optimizer.step()`, which has graph breaks anyway."""
    eager = internals.outside_compiler(hook)
    return lambda *args: None if internals.is_being_compiled() and _hides_update() else eager(*args)


def tell_of_blind_spots(model: Model, step: TorchStep) -> None:
    """For the end of the first step. A replay sees inside compiled code, so then there are none."""
    if step.has_backward and not (ranks.is_distributed() and model.has_collectives()):
        return
    hidden = [
        internals.without_wrappers(layer.prefix + name)
        for layer, module in model.modules()
        for name, child in module.named_children()
        if internals.uncompiled(child) is not child
        or internals.compiled_call_of(child) is not None
        or isinstance(child, torch.jit.ScriptModule)
    ]
    if step.inner_calls == 0 and len(model.layers) > 1:
        where = "the model's modules, as under torch.compile"
    elif hidden:
        where = f"the compiled modules {', '.join(hidden[:3])}{', ...' * (len(hidden) > 3)}"
    else:
        return
    _native.warn(
        f"the watch cannot see inside {where}. It still checks the loss, gradients, weights, "
        "buffers and optimizer state; summaryd.tap() checks any other tensor"
    )
