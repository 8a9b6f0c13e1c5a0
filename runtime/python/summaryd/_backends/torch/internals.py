"""Every private PyTorch API that summaryd uses, and all that differs between releases.

What a watch cannot do without is looked up at import, so that its absence is an error at the call
of `watch`, and not in the middle of training.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Callable
from types import CellType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import apis, eager_transforms, pyfunctorch
from torch.utils import _python_dispatch, _pytree
from torch.utils.data import _utils, dataloader

from summaryd._process import patches

DispatchMode: Any = _python_dispatch.TorchDispatchMode
_frames: Any = torch._C._dynamo.eval_frame
_CAN_SKIP_CALLEES = hasattr(_frames, "set_code_exec_strategy")  # From 2.7.
# False whenever it really runs. The compiler takes it for True, and only on its own thread.
is_being_compiled = torch.compiler.is_dynamo_compiling
# Autograd numbers its nodes in the order in which a thread makes them.
next_node_number = torch._C._autograd._get_sequence_nr
running_node = torch._C._current_autograd_node
is_jit_tracing = torch._C._get_tracing_state
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
outside_transforms: Any = pyfunctorch.temporarily_clear_interpreter_stack
_graph_task_id = torch._C._current_graph_task_id
_is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
_is_batched = torch._C._functorch.is_legacy_batchedtensor
_function_mode_count = torch._C._len_torch_function_stack
_pop_function_mode = torch._C._pop_torch_function_stack
_push_function_mode = torch._C._push_on_torch_function_stack
_function_mode_at = torch._C._get_function_stack_at
_dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
# It packs two values into a byte, and has no NaN. It came with 2.8.
FLOAT4 = getattr(torch, "float4_e2m1fn_x2", None)
# For `custom_op`: keeps an op that runs Python out of CUDA graphs. From 2.8.
OUTSIDE_GRAPHS: dict[str, Any] = (
    {"tags": (torch.Tag.cudagraph_unsafe,)}
    if "tags" in inspect.signature(torch.library.custom_op).parameters
    else {}
)

GRAD, VMAP = "grad_and_value_impl", "vmap_impl"
# Each is a function's owner and its name. A tape takes a call of it as one entry.
WHOLE_CALLS: tuple[tuple[Any, str], ...] = (
    (eager_transforms, GRAD),
    (eager_transforms, "_jvp_with_argnums"),
    (apis, VMAP),
    (nn.utils.stateless, "_functional_call"),
    (torch.jit.ScriptFunction, "__call__"),
)
VJP = eager_transforms, "_vjp_with_argnums"
NEXT_BATCH = dataloader._BaseDataLoaderIter, "__next__"
WORKER_LOOP = _utils.worker, "_worker_loop"
# `Function.apply` hands over to this class, even if the job bound that method long ago.
FUNCTION_BASE = torch.autograd.function._SingleLevelFunction
OP_CALL = torch._ops.OpOverload.__call__.__code__
ENGINE = torch.autograd.graph._engine_run_backward.__code__


def apply_of(kind: Any) -> Any:
    return super(FUNCTION_BASE, kind).apply


def arguments_of_grad(args: Any) -> tuple[Any, Any]:
    """Takes those of `GRAD`. Returns the arguments of the job's function, and `argnums`."""
    return args[3], args[1]


def results_of_grad(args: Any, output: Any) -> tuple[Any, Any]:
    """The gradients and the loss."""
    return output[0], output[1][0] if args[2] else output[1]


def holds_transformed(value: Any) -> bool:
    return _pytree.tree_any_only(Tensor, is_transformed, value)


def compiler_switch() -> tuple[Any, str]:
    """The owner and the name of the function with which compiled code turns the compiler on."""
    import_compiler()
    return sys.modules["torch._dynamo.eval_frame"], "_maybe_set_eval_frame"


def compiled_call_in(frame: FrameType) -> tuple[Any, Any, Any] | None:
    """The uncompiled function, the args and the kwargs, if the frame is a compiled function's."""
    variables = frame.f_locals
    is_call = {"fn", "args", "kwargs"} <= variables.keys()
    return (variables["fn"], variables["args"], variables["kwargs"]) if is_call else None


def leaves_of(losses: list[Tensor]) -> list[Tensor]:
    """The tensors that a backward pass from the losses reaches, in the order of a fixed walk."""
    return [node.variable for node in nodes_of(losses) if hasattr(node, "variable")]


def nodes_of(losses: list[Tensor]) -> list[Any]:
    unvisited: list[Any] = [loss.grad_fn for loss in losses]
    seen: dict[Any, None] = {}
    while unvisited:
        if (node := unvisited.pop()) is not None and node not in seen:
            seen[node] = None
            unvisited += [target for target, _ in node.next_functions]
    return list(seen)


def forbids_graph_breaks() -> bool:
    """While torch.compile traces: whether it has `fullgraph=True`."""
    tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
    return bool(tracer.one_graph)


def is_in_traced_code() -> bool:
    """Whether torch.jit is tracing, or a compiled function is running on this thread."""
    return bool(is_jit_tracing() or _compiler_callback() or torch.compiler.is_compiling())


def _swap_compiler_callback() -> Any:
    callback = _frames.set_eval_frame(None)
    _frames.set_eval_frame(callback)
    return callback


_compiler_callback = getattr(_frames, "get_eval_frame_callback", _swap_compiler_callback)


def never_compile(function: Any, or_its_callees: bool = False) -> None:
    """torch.compile may inline it, but makes no graph of it when it runs after a graph break."""
    code = getattr(function, "__code__", function)
    if not _CAN_SKIP_CALLEES:
        _frames.skip_code(code)
        return
    action = _frames._FrameAction
    callees = action.SKIP if or_its_callees else action.DEFAULT
    _frames.set_code_exec_strategy(code, _frames._FrameExecStrategy(action.SKIP, callees))


for _function in (is_in_traced_code, _swap_compiler_callback, is_being_compiled):
    never_compile(_function)


def uncompiled_throughout(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that may run after a graph break. Nothing that it calls is compiled."""
    never_compile(function, or_its_callees=True)
    if _CAN_SKIP_CALLEES:
        return function

    def eager(*args: Any, **kwargs: Any) -> Any:
        callback = _frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            _frames.set_eval_frame(callback)

    never_compile(eager)
    return eager


def outside_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function runs eagerly. In compiled code, its call is a graph break."""
    disabled: Callable[..., Any] = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
    if not _CAN_SKIP_CALLEES:
        return disabled

    @functools.wraps(function)  # PyTorch's own wrapper would cost ten times as much at each call.
    def eager(*args: Any, **kwargs: Any) -> Any:
        return (disabled if is_being_compiled() else function)(*args, **kwargs)

    never_compile(eager, or_its_callees=True)
    return eager


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> patches.Patch:
    """Like `patches.wrap`, for a function that compiled code may call after a graph break."""
    patch = patches.wrap(owner, name, around)
    never_compile(around)
    never_compile(getattr(owner, name))
    return patch


def in_backward() -> bool:
    return _graph_task_id() != -1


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
    # A checkpoint hands out each saved tensor only once. Up to 2.8, any node may be from one.
    if any(getattr(x, "unpack_hook", True) for x in _pytree.tree_leaves(raw) if x is not None):
        return None
    return {name: getattr(node, f"_saved_{name}") for name in raw}


def version_of(tensor: Tensor) -> int | None:
    """Counts a tensor's changes in place. A tensor from inference mode has no such count."""
    return None if tensor.is_inference() else tensor._version


def has_history(tensor: Tensor) -> bool:
    """Autograd refuses to say this of a view from `no_grad` whose base has since been written."""
    try:
        return not tensor.is_leaf
    except RuntimeError:
        return False


def tensor_at(reference: Callable[[], Any]) -> Any:
    """Follows a weak reference, for a caller that goes on to hold the value.

    If only C++ owns a tensor, an older PyTorch frees it under its new holder unless it is told.
    """
    value = reference()
    if isinstance(value, Tensor):
        value._fix_weakref()  # type: ignore[attr-defined]
    return value


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor. Any other tensor is returned as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def inner_tensors(tensor: Tensor) -> list[Tensor] | None:
    """The tensors in which a subclass keeps its values, as a quantized weight keeps its scales.

    Returns None if the subclass does not say.
    """
    kind = type(tensor)
    if not is_wrapper(tensor):
        with torch._C.DisableTorchFunctionSubclass():
            return [tensor.as_subclass(Tensor)]
    if kind.__name__ == "AsyncCollectiveTensor" and not getattr(tensor, "completed", False):
        return []  # Its values are on their way from other ranks.
    if not _python_dispatch.is_traceable_wrapper_subclass(tensor):
        return None
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [x for x in inner if isinstance(x, Tensor)]


def norms(tensors: list[Tensor], order: float) -> list[Tensor]:
    """This and the next two are one op on a GPU, for contiguous tensors of one type and device."""
    return list(torch._foreach_norm(tensors, order))


def largest_values(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_max(tensors))


def copies_of(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_mul(tensors, 1))


def original_of(replica: nn.Module) -> int:
    """A number that a module shares with the replicas that nn.DataParallel makes of it."""
    return id(replica._forward_hooks)


def is_replica(module: nn.Module) -> bool:
    return bool(vars(module).get("_is_replica"))


def device_types_of(group: Any) -> list[str]:
    """Those for which a process group has a backend."""
    return [device.type for device in group._device_types]


def sparse_values(tensor: Tensor) -> Tensor:
    return tensor._values()


def is_transformed(tensor: Tensor) -> bool:
    """Under vmap and the other torch.func transforms, a tensor has no values of its own."""
    return _is_wrapped(tensor) or _is_batched(tensor)


def bytes_of(tensor: Tensor) -> bytes:
    """Of a tensor of our own. A transform or a mode of the job's would take over `numpy()`."""
    with torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch():
        return tensor.numpy().tobytes()


def is_script(kind: type) -> bool:
    return issubclass(kind, torch.jit._script.RecursiveScriptModule)


def copy_script(module: Any, copy_of: Callable[[Any], Any]) -> nn.Module:
    """A script module keeps its attributes in C++, where `copy.copy` shares them."""
    made = copy.copy(module._c)
    for name in module._concrete_type.get_attributes():
        if (copied := copy_of(value := made.getattr(name))) is not value:
            made.setattr(name, copied)
    for name, child in module._modules.items():
        made.setattr(name, copy_of(child)._c)
    return torch.jit._recursive.wrap_cpp_module(made)  # type: ignore[no-any-return, no-untyped-call]


def parameters_of(module: nn.Module) -> Any:
    """The module's own parameters by name. For a script module it is no dict, and has no get()."""
    return module._parameters


def buffers_of(module: nn.Module) -> Any:
    return module._buffers


def has_children(module: nn.Module) -> bool:
    return bool(module._modules)


def is_made(module: nn.Module) -> bool:
    return "_modules" in vars(module)


def children_of(module: nn.Module) -> list[nn.Module]:
    return [child for child in module._modules.values() if child is not None]


def parameter_ids(module: nn.Module) -> set[int]:
    """Of its own parameters and its descendants'. Its class may have redefined `parameters`."""
    found: set[int] = set()
    seen, unvisited = {id(module)}, [module]
    while unvisited:
        if is_made(one := unvisited.pop()):
            found.update(id(x) for x in one._parameters.values() if x is not None)
            new = [child for child in children_of(one) if id(child) not in seen]
            seen.update(map(id, new))
            unvisited += new
    return found


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is a subclass that keeps its values in other tensors."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def like(tensor: Tensor, values: Tensor, needs_gradient: bool) -> Tensor:
    """A new leaf with those values, and with the tensor's class and attributes."""
    if is_wrapper(tensor):
        made = values.requires_grad_(needs_gradient)
    else:
        with torch._C.DisableTorchFunctionSubclass():
            made = Tensor._make_subclass(type(tensor), values, needs_gradient)
    for name, value in vars(tensor).items():
        vars(made).setdefault(name, value)
    return made


def has_hook(tensor: Tensor, handle: Any) -> bool:
    """Whether the handle is that of a hook which runs when this tensor's gradient is ready."""
    return handle is not None and handle.id in (tensor._post_accumulate_grad_hooks or ())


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
    return getattr(module, "_compiled_call_impl", None)


def has_compiled() -> bool:
    utilities = sys.modules.get("torch._dynamo.utils")
    return utilities is not None and bool(utilities.counters["stats"]["unique_graphs"])


def import_compiler() -> None:
    import torch._dynamo  # noqa: F401


def _eagerly() -> Any:
    eval_frame: Any = sys.modules.get("torch._dynamo.eval_frame")
    if eval_frame is None:
        return contextlib.nullcontext()
    if hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")
    # In 2.5, a compiled function turns the compiler on through this.
    return patches.Patch(eval_frame, "_maybe_set_eval_frame", lambda callback: None)


# A context in which compiled code runs eagerly, in all threads. It does not import the compiler.
eagerly = patches.Shared(lambda: [_eagerly()])


def keep_in_order(op: Any) -> None:
    """Tells the compiler that a custom op has an effect, so it must not prune or move the op."""
    from torch._higher_order_ops import effects

    if hasattr(op, "register_effect"):  # From 2.10.
        op.register_effect(torch._library.effects.EffectType.ORDERED)
    else:
        effects._register_effectful_op(op._opoverload, effects._EffectType.ORDERED)


def store_of(group: Any) -> Any:
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP or DeepSpeed gathers the module's parameters from other ranks."""
    return hasattr(module, "_is_fsdp_managed_module") or any(
        hasattr(p, "_local_tensor") or hasattr(p, "ds_id") for p in module._parameters.values()
    )


def allow_pickling(hook: Any) -> None:
    """Keeps torch.save from warning of a hook on a tensor."""
    hook.__torch_unserializable__ = True


def scale_of(scaler: Any) -> Tensor | None:
    return getattr(scaler, "_scale", None)


def is_in_join(joinable: Any) -> bool:
    return bool(getattr(getattr(joinable, "_join_config", None), "enable", False))


def hooks_before_step(optimizer: Any) -> dict[int, Any] | None:
    """By the ids of their handles. None if `Optimizer.__init__` has not run."""
    return getattr(optimizer, "_optimizer_step_pre_hooks", None)


def unhooked_copy(optimizer: Any) -> Any:
    """A shallow copy of an optimizer with no hooks, and no scheduler's wrapper around `step`."""
    made = object.__new__(type(optimizer))
    vars(made).update(vars(optimizer), _optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
    vars(made).pop("step", None)
    return made


_STEP_WRAPPER = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__
_STEP_CELL = _STEP_WRAPPER.co_freevars.index("func")


def cell_of_step(optimizer: Any) -> CellType:
    """Holds the function that the optimizer's `step` calls between its hooks.

    A scheduler keeps its own reference to `step`, so a patch of the class would be passed by.
    """
    for kind in type(optimizer).__mro__:
        function = vars(kind).get("step")
        while function is not None:
            if getattr(function, "__code__", None) is _STEP_WRAPPER:
                return function.__closure__[_STEP_CELL]  # type: ignore[no-any-return]
            function = getattr(function, "__wrapped__", None)
    raise TypeError(f"the step of {type(optimizer).__name__} has no hooks")


def stepping_optimizers(frame: FrameType | None) -> list[Any]:
    """Those whose `step` is running in the frame or its callers, from the innermost outwards."""
    found = []
    while frame is not None:
        if frame.f_code is _STEP_WRAPPER:
            found.append(frame.f_locals["self"])
        frame = frame.f_back
    return found


def kernel_of(op: Any) -> Any:
    """What runs the op with no Python frame, which would take the op's warnings."""
    return getattr(op, "_op", op)


def schema_of(op: Any) -> Any:
    """None for a higher-order op."""
    return getattr(op, "_schema", None)


def tensor_places(op: Any) -> list[int]:
    """The places of the arguments that must be tensors, for which a number cannot stand."""
    if torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return []
    return [at for at, x in enumerate(op._schema.arguments) if str(x.type) == "Tensor"]


def let_higher_order_ops_pass(mode_class: Any) -> None:
    """Without this, `torch.cond` and its like raise under a dispatch mode."""
    mode_class.supports_higher_order_operators = True
    if not hasattr(DispatchMode, "supports_higher_order_operators"):  # It needs a rule for each.
        for op in torch._ops._higher_order_ops.values():
            rules = getattr(op, "python_key_table", {})
            rules.setdefault(mode_class, lambda _, *args, _op=op, **kwargs: _op(*args, **kwargs))


def without_dispatch_modes() -> Any:
    return _python_dispatch._disable_current_modes()


def remove_dispatch_mode(mode: Any) -> None:
    """Leaves the modes above it in place. From another thread it does nothing."""
    if mode in (stack := _dispatch_modes()):
        above = stack[stack.index(mode) + 1 :]
        for other in (*reversed(above), mode):  # Each restores the flags that it found.
            DispatchMode.__exit__(other, None, None, None)
        for other in above:
            DispatchMode.__enter__(other)


def set_function_mode(mode: Any, on: bool) -> None:
    """Puts a mode on this thread's stack, or takes it off.

    It goes below the user's own modes, because each of those pops the top one when it exits.
    """
    if not (count := _function_mode_count()):
        if on:
            _push_function_mode(mode)
        return
    if count == 1 and not on and _function_mode_at(0) is mode:
        _pop_function_mode()
        return
    stack = [_pop_function_mode() for _ in range(_function_mode_count())]
    stack = [other for other in reversed(stack) if other is not mode]
    if on:  # But the mode of `set_default_device`, which has this attribute, must be the lowest.
        stack.insert(bool(stack) and "old_device" in vars(stack[0]), mode)
    for other in stack:
        _push_function_mode(other)
