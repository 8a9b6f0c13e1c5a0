"""What a watch does about the compiled parts of a model."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from summaryd import _native
from summaryd._backends.torch import calls, internals
from summaryd._backends.torch.forward import Forward
from summaryd._backends.torch.session import Session
from summaryd._process.errors import warn_once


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
    eager = torch.compiler.disable(hook)  # type: ignore[no-untyped-call]
    return lambda *args: None if torch.compiler.is_compiling() and _hides_update() else eager(*args)


class CompiledCalls:
    """`model.compile()` compiles the global hooks too, so its calls need a wrapper of ours."""

    def __init__(self, session: Session, model: nn.Module, forward: Forward) -> None:
        self._session, self._model, self._forward = session, model, forward
        self._wrapper: Any = None

    def wrap(self) -> None:
        session, model, forward = self._session, self._model, self._forward
        compiled = internals.compiled_call_of(model)
        if compiled is None or compiled is self._wrapper:
            return

        @functools.wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or calls.replaying or not session.is_open:
                return compiled(*args, **kwargs)
            forward.begin(model, args, kwargs, sys._getframe())
            output = None
            try:
                return (output := compiled(*args, **kwargs))
            finally:
                forward.leave(model, args, sys._getframe(), output)

        self._wrapper = call
        internals.set_compiled_call(model, call)
        session.undo.callback(internals.set_compiled_call, model, compiled)


def tell_of_blind_spots(model: nn.Module, saw_layers: bool) -> None:
    model = internals.uncompiled(model)
    hidden = [
        internals.without_wrappers(name)
        for name, module in model.named_modules()
        if name
        and (
            internals.uncompiled(module) is not module
            or internals.compiled_call_of(module) is not None
            or isinstance(module, torch.jit.ScriptModule)
        )
    ]
    if not saw_layers and any(model.children()):
        where = "the model's modules, as under torch.compile"
    elif hidden:
        where = f"the compiled modules {', '.join(hidden[:3])}{', ...' * (len(hidden) > 3)}"
    else:
        return
    _native.warn(
        f"the watch cannot see inside {where}. It still checks the loss, gradients, weights, "
        "buffers and optimizer state; summaryd.tap() checks any other tensor"
    )
