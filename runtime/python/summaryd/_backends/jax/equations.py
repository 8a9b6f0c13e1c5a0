"""What the equations of a jaxpr say about where they came from."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

# Opens a scope's name, to say that the rest is a module's whole path.
PATH = "summaryd:"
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
_OF_JAX = ("checkpoint", "rematted_computation", "while", "body", "cond")


class Pass(enum.IntEnum):
    FORWARD = 0
    BACKWARD = 1
    LATER = 2  # It uses what the backward pass gave.


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, core.ClosedJaxpr) else (jaxpr, ())


def stack_of(eqn: Any) -> tuple[Any, ...]:
    """Its scopes and transforms, from the jaxpr that holds it inwards."""
    return tuple(eqn.source_info.name_stack.stack)


def has_transform(stack: Sequence[Any], name: str) -> bool:
    return any(x.name == name and type(x).__name__ == "Transform" for x in stack)


def module_in(stack: Sequence[Any], own_scopes_only: bool) -> str | None:
    """Flax linen opens a scope for each module, and one such as `Model.encode` for a method."""
    names = [x.name for x in stack if type(x).__name__ == "Scope"]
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


def lines_of(eqn: Any) -> Iterator[tuple[str, int]]:
    traceback = eqn.source_info.traceback
    return (
        ((frame.file_name, frame.line_num) for frame in traceback.frames) if traceback else iter(())
    )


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
    return any(map(_holds_backward, opened(jaxpr)[0].eqns))


def _holds_backward(eqn: Any) -> bool:
    inner = (
        x for x in jax.tree.leaves(eqn.params) if isinstance(x, (core.Jaxpr, core.ClosedJaxpr))
    )
    return has_transform(stack_of(eqn), "transpose") or any(map(has_backward, inner))


def passes_of(jaxpr: Any, given: Sequence[Pass] = ()) -> list[Pass]:
    """The pass that gives each output."""
    jaxpr = opened(jaxpr)[0]
    known = dict(zip(jaxpr.invars, given, strict=False))

    def of(atoms: Sequence[Any]) -> list[Pass]:
        return [
            Pass.FORWARD if isinstance(x, core.Literal) else known.get(x, Pass.FORWARD)
            for x in atoms
        ]

    for eqn in jaxpr.eqns:
        if has_transform(stack_of(eqn), "transpose"):
            passes = [Pass.BACKWARD] * len(eqn.outvars)
        elif key := _BODIES.get(eqn.primitive.name):
            passes = passes_of(eqn.params[key], of(eqn.invars))
        else:
            is_later = any(of(eqn.invars)) or _holds_backward(eqn)
            passes = [Pass.LATER if is_later else Pass.FORWARD] * len(eqn.outvars)
        known.update(zip(eqn.outvars, passes, strict=True))
    return of(jaxpr.outvars)


def slopes_in(jaxpr: Any, for_backward: Sequence[bool]) -> dict[Any, bool]:
    """For each variable that is used, whether only the backward pass needs it.

    JAX computes a slope such as that of sqrt in the forward pass. `for_backward` is the answer for
    each output.
    """
    is_slope: dict[Any, bool] = {}

    def use(atom: Any, only_backward: bool) -> None:
        if not isinstance(atom, core.Literal):
            is_slope[atom] = is_slope.get(atom, True) and only_backward

    for atom, only_backward in zip(jaxpr.outvars, for_backward, strict=True):
        use(atom, only_backward)
    for eqn in reversed(jaxpr.eqns):
        only_backward = has_transform(stack_of(eqn), "transpose") or gives_slopes(eqn, is_slope)
        for atom in eqn.invars:
            use(atom, only_backward)
    return is_slope


def gives_slopes(eqn: Any, is_slope: dict[Any, bool]) -> bool:
    used = [is_slope[x] for x in eqn.outvars if x in is_slope]
    return bool(used) and all(used)
