"""The private parts of JAX, Flax and Equinox that we use.

Most are about jaxprs: what an equation holds, and where it came from. The other files rely only on
the names and parameters of primitives.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple

import jax
from jax._src import core as private_core
from jax._src import source_info_util
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

from summaryd._watch.backend import NotSeen

# Opens a scope's name, to say that the rest is a module's whole path.
PATH = "summaryd:"
RULE = "summaryd-rule:"  # The same for the scope of a custom derivative, with its number.
# For each primitive that only calls a jaxpr, the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "pjit": "jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "core_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_BODIES = CALLS | {"shard_map": "jaxpr", "xla_pmap": "call_jaxpr"}
# Of the primitives on one line, these are the likeliest to have a bad derivative.
STEEP = frozenset(
    """
    acos acosh asin atan2 atanh cbrt div exp exp2 expm1 log log1p pow rsqrt sqrt tan
    """.split()  # noqa: SIM905
)
ELEMENTWISE = STEEP | frozenset(
    """
    abs add add_any clamp convert_element_type copy cos cosh erf erf_inv integer_pow lgamma
    logistic max min mul neg rem select_n sin sinh square stop_gradient sub tanh
    """.split()  # noqa: SIM905
)
_JITTED = type(jax.jit(lambda: None))
_MACHINERY = re.compile(
    r"/(jax/_src/(?!(nn|numpy|scipy)/)|equinox/_|flax/(core/|linen/module|nnx/transforms))"
)
_traces = itertools.count()
_OF_JAX = ("checkpoint", "rematted_computation", "while", "body", "cond")


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, core.ClosedJaxpr) else (jaxpr, ())


def stack_of(eqn: Any) -> tuple[Any, ...]:
    """Its scopes and transforms, from the jaxpr that holds it inwards."""
    return tuple(eqn.source_info.name_stack.stack)


def has_transform(stack: Sequence[Any], name: str) -> bool:
    return any(x.name == name and type(x).__name__ == "Transform" for x in stack)


def module_in(stack: Sequence[Any], own_scopes_only: bool) -> str | None:
    """Flax linen opens a scope for each module, and one such as `Model.encode` for a method."""
    names = [x.name for x in stack if type(x).__name__ == "Scope" and not x.name.startswith(RULE)]
    paths = [name.removeprefix(PATH) for name in names if name.startswith(PATH)]
    if paths or own_scopes_only:
        return paths[-1] if paths else None
    modules: list[str] = []
    for name in names:
        if name not in _OF_JAX and "->" not in name:  # einsum has a scope of its own.
            owner, is_method, _ = name.partition(".")
            if not (is_method and modules[-1:] == [owner]):
                modules.append(owner)
    return "/".join(modules[1:] or modules) or None


class Frame(NamedTuple):
    path: str
    line: int
    function: str
    offset: int  # In the function's bytecode. It tells the calls on one line apart.


def _frame(code: Any, line: int, offset: int) -> Frame:
    return Frame(code.co_filename, line, code.co_name, offset)


def frames_of(eqn: Any) -> list[Frame]:
    """From the innermost outwards."""
    traceback = eqn.source_info.traceback
    if not traceback:
        return []
    calls = zip(*traceback.raw_frames(), strict=True)
    return [_frame(code, traceback.code_addr2line(code, at), at) for code, at in calls]


def calls_of(eqn: Any) -> tuple[tuple[int, int], ...]:
    """Stands for its frames outside JAX, which an op and its derivative share."""
    traceback = eqn.source_info.traceback
    calls = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    return tuple((id(code), at) for code, at in calls if "/jax/_src/" not in code.co_filename)


def is_worth_showing(frame: Frame) -> bool:
    """Not a frame of the machinery that traces a function or runs a module."""
    return not _MACHINERY.search(frame.path)


def frames_from(innermost: FrameType) -> list[Frame]:
    return [_frame(x.f_code, line, x.f_lasti) for x, line in walk_stack(innermost)]


@contextlib.contextmanager
def with_own_lines() -> Iterator[None]:
    """New equations get the stack that makes them, not that of the one which is transformed."""
    state = source_info_util._source_info_context
    before = state.context
    try:
        state.context = source_info_util.new_source_info().replace(name_stack=before.name_stack)
        yield
    finally:
        state.context = before


def tracing_anew() -> Any:
    """In this context no jitted function has been traced yet, and the job's traces are kept."""
    return set_xla_metadata(summaryd_trace=str(next(_traces)))


def scan_counts(eqn: Any) -> tuple[int, int]:
    """How many operands of a scan are constants, and how many are carried.

    JAX 0.11 has no such parameters. But only what is stacked has an axis that the body lacks.
    """

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(x.aval.ndim == y.aval.ndim for x, y in zip(outer, inner, strict=True))

    body = opened(eqn.params["jaxpr"])[0]
    carried = unstacked(eqn.outvars, body.outvars)
    return unstacked(eqn.invars, body.invars) - carried, carried


def has_backward(jaxpr: Any) -> bool:
    return any(map(holds_backward, opened(jaxpr)[0].eqns))


def holds_backward(eqn: Any) -> bool:
    return is_backward(eqn) or any(map(has_backward, jaxprs_in(eqn)))


def has_one_backward(jaxpr: Any) -> bool:
    """Whether the backward pass is in no loop or map, which would give the batch another axis."""

    def holds_it(eqn: Any) -> bool:
        outermost = [x for x in stack_of(eqn) if type(x).__name__ == "Transform"][:1]
        if has_transform(outermost, "vmap"):
            return False
        is_call = eqn.primitive.name in CALLS
        return is_backward(eqn) or (is_call and has_one_backward(body_of(eqn)))

    return any(map(holds_it, opened(jaxpr)[0].eqns))


def jaxprs_in(eqn: Any) -> list[Any]:
    return [x for x in jax.tree.leaves(eqn.params) if isinstance(x, (core.Jaxpr, core.ClosedJaxpr))]


def is_backward(eqn: Any) -> bool:
    return has_transform(stack_of(eqn), "transpose")


def is_recomputed(eqn: Any) -> bool:
    """Whether it is a forward op that `remat` runs again in the backward pass."""
    return any(x.name == "rematted_computation" for x in stack_of(eqn))


def is_differentiated(eqn: Any) -> bool:
    return has_transform(stack_of(eqn), "jvp")


def body_of(eqn: Any) -> Any:
    """The jaxpr of an equation that runs it once, on the equation's operands. Else None."""
    return eqn.params.get(_BODIES.get(eqn.primitive.name))


def while_counts(eqn: Any) -> tuple[int, int]:
    """Where the constants of a while loop's test end, and where those of its body end."""
    tested = eqn.params["cond_nconsts"]
    return tested, tested + eqn.params["body_nconsts"]


def uses_refs(closed: Any) -> bool:
    return any(type(x.aval).__name__ == "AbstractRef" for x in closed.jaxpr.constvars)


def rewritten(value: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to the equations of a jaxpr at every depth. It returns None to drop one."""
    if not isinstance(value, (core.Jaxpr, core.ClosedJaxpr)):
        return value

    def with_inner(eqn: Any) -> Any:
        inner = {k: v for k, v in eqn.params.items() if k.endswith("jaxpr") or k == "branches"}
        return eqn.replace(params=eqn.params | jax.tree.map(lambda x: rewritten(x, change), inner))

    jaxpr = opened(value)[0]
    eqns = [with_inner(eqn) for eqn in map(change, jaxpr.eqns) if eqn is not None]
    changed = jaxpr.replace(eqns=eqns)
    return changed if jaxpr is value else core.ClosedJaxpr(changed, value.consts)


def without_output(eqn: Any) -> Any:
    """Returns None for a print or a tap, which must not show their values a second time."""
    if eqn.primitive.name == "io_callback":
        raise NotSeen("the step has an io_callback, which must not run twice")
    return None if eqn.effects and not eqn.outvars else eqn


def without_variance(eqn: Any) -> Any:
    """Replaces the primitives that track which values vary over a mesh, as `vmap` does not."""
    if eqn.primitive.name == "psum_invariant":
        params = {"axes": eqn.params["axes"], "axis_index_groups": None}
        return eqn.replace(primitive=jax.lax.psum_p, params=params)
    if eqn.primitive.name == "pvary":
        return eqn.replace(primitive=jax.lax.copy_p, params={})
    return eqn


def jit_options(function: Any) -> dict[str, Any] | None:
    """The options that `jax.jit` was given for the function. None for any other callable."""
    # functools.wraps copies the attribute to a wrapper, which is not jitted.
    info = getattr(function, "_jit_info", None) if type(function) is _JITTED else None
    if info is None:
        return None
    names = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
    options = {name: getattr(info, name) for name in names}
    return options | {"compiler_options": dict(info.compiler_options_kvs) or None}


def is_outside_traces() -> bool:
    return bool(private_core.trace_state_clean())


def identity_of(jitted: Any) -> Any:
    """What stays the same if the function is jitted again."""
    inner = getattr(jitted, "__wrapped__", jitted)
    if is_equinox_transform(type(jitted)) and not inspect.isfunction(inner):
        return jitted._cached  # Equinox makes a module anew at each look.
    return inner


def is_equinox_transform(kind: type) -> bool:
    """Such as the result of `filter_grad`, which is a module of one of Equinox's private files."""
    return kind.__module__.startswith("equinox._")


def set_variable(variable: Any, source: Any) -> None:
    """Gives an NNX variable the value of another, and runs none of its hooks."""
    variable.update_from_state(source)
