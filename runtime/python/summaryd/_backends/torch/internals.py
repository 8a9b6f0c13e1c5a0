"""Every private PyTorch API that summaryd uses."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils import _device, _python_dispatch, _pytree

DispatchMode: Any = _python_dispatch.TorchDispatchMode
map_tensors = functools.partial(_pytree.tree_map_only, Tensor)
ORDERED_EFFECT = torch._library.effects.EffectType.ORDERED
# Autograd numbers its nodes in the order in which a thread makes them.
next_node_number = torch._C._autograd._get_sequence_nr
running_node = torch._C._current_autograd_node
is_jit_tracing = torch._C._get_tracing_state
is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def custom_function_of(node: Any) -> Any:
    """The `autograd.Function` subclass that made a node, or None for a built-in op."""
    return getattr(node, "_forward_cls", None)


def saved_by(node: Any) -> dict[str, Any] | None:
    """What a node kept from the forward pass, by name. None if that cannot be read."""
    if node is None or custom_function_of(node) is not None:
        return None
    raw = {name[11:]: getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")}
    # A checkpoint hands out each saved tensor only once.
    if any(saved.unpack_hook for saved in _pytree.tree_leaves(raw) if saved is not None):
        return None
    return {name: getattr(node, f"_saved_{name}") for name in raw}


def version_of(tensor: Tensor) -> int | None:
    """Counts a tensor's changes in place. A tensor from inference mode has no such count."""
    return None if tensor.is_inference() else tensor._version


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor. Any other tensor is returned as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def sparse_values(tensor: Tensor) -> Tensor:
    return tensor._values()


def is_transformed(tensor: Tensor) -> bool:
    """Under vmap and the other torch.func transforms, a tensor has no values of its own."""
    functorch = torch._C._functorch
    return functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(
        tensor
    )


def parameters_of(module: nn.Module) -> Any:
    """The module's own parameters by name. For a script module it is no dict, and has no get()."""
    return module._parameters


def buffers_of(module: nn.Module) -> Any:
    return module._buffers


def set_state_dicts(module: nn.Module, parameters: dict[str, Any], buffers: dict[str, Any]) -> None:
    vars(module).update(_parameters=parameters, _buffers=buffers)


def uncompiled(module: nn.Module) -> nn.Module:
    """The module behind torch.compile's wrapper. Any other module is returned as it is."""
    children = module._modules
    inner = children["_orig_mod"] if "_orig_mod" in children else None  # noqa: SIM401
    return module if inner is None else inner


def without_wrappers(name: str) -> str:
    """A submodule's name as it would be with nothing compiled."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def compiled_call_of(module: nn.Module) -> Any:
    """What `module.compile()` has made, or None."""
    return module._compiled_call_impl


def set_compiled_call(module: nn.Module, call: Any) -> None:
    module._compiled_call_impl = call


def eagerly() -> Any:
    """A context in which compiled code runs eagerly. It does not import the compiler."""
    is_loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_loaded else contextlib.nullcontext()


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP or DeepSpeed gathers the module's parameters from other ranks."""
    return hasattr(module, "_is_fsdp_managed_module") or any(
        hasattr(p, "_local_tensor") or hasattr(p, "ds_id") for p in module._parameters.values()
    )


def remove_global_hook(handle: Any) -> None:
    handle.remove()
    torch_module._global_forward_hooks_with_kwargs.pop(handle.id, None)  # remove() leaves it.


def allow_pickling(hook: Any) -> None:
    """Keeps torch.save from warning of a hook on a tensor."""
    hook.__torch_unserializable__ = True


def scale_of(scaler: Any) -> Tensor | None:
    return scaler._scale  # type: ignore[no-any-return]


def is_in_join(joinable: Any) -> bool:
    return bool(joinable._join_config.enable)


def unhooked_copy(optimizer: Any) -> Any:
    """A shallow copy of an optimizer with no hooks, and no scheduler's wrapper around `step`."""
    copy = object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer), _optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
    vars(copy).pop("step", None)
    return copy


def schema_of(op: Any) -> Any:
    """None for a higher-order op."""
    return getattr(op, "_schema", None)


def remove_dispatch_mode(mode: Any) -> None:
    """Leaves the modes above it in place. From another thread it does nothing."""
    if mode in _python_dispatch._get_current_dispatch_mode_stack():
        above = []
        while _python_dispatch._get_current_dispatch_mode() is not mode:
            above.append(_python_dispatch._pop_mode())
        DispatchMode.__exit__(mode, None, None, None)
        for other in reversed(above):
            _python_dispatch._push_mode(other)


def set_function_mode(mode: Any, on: bool) -> None:
    """Puts a mode on this thread's stack, or takes it off.

    It goes below the user's own modes, because each of those pops the top one when it exits.
    """
    stack = [
        torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())
    ]
    stack = [other for other in reversed(stack) if other is not mode]
    if on:  # `with torch.device(...)` insists on the bottom place.
        stack.insert(bool(stack) and isinstance(stack[0], _device.DeviceContext), mode)
    for other in stack:
        torch._C._push_on_torch_function_stack(other)


@contextlib.contextmanager
def without_function_mode(mode: Any) -> Iterator[None]:
    was_on = mode in torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    set_function_mode(mode, False)
    try:
        yield
    finally:
        set_function_mode(mode, was_on)
