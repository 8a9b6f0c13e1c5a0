"""What NNX and Equinox need: NNX changes its arguments, and neither names its modules' ops."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from summaryd._backends.jax import internals, trees
from summaryd._process import patches

# Takes a module's path, the module, and a function that runs it.
Around = Callable[[str, Any, Callable[[], Any]], Any]

_PLAIN = frozenset({type(None), bool, int, float, str, type, types.FunctionType})


def _nnx_kinds() -> tuple[type, ...]:
    nnx = sys.modules.get("flax.nnx")
    return (
        ()
        if nnx is None
        else (nnx.Module, nnx.Optimizer, nnx.Rngs, nnx.RngStream, nnx.Metric, nnx.Variable)
    )


def leaf_test() -> Callable[[Any], bool]:
    """For a walk through a pytree that stops at NNX objects, and at bulk."""
    kinds = _nnx_kinds()
    return lambda value: issubclass(type(value), kinds) or trees.is_bulk(value)


def nodes_in(leaves: Sequence[Any]) -> dict[int, Any]:
    """The NNX objects among the leaves, by index."""
    kinds = _nnx_kinds()
    return {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, kinds)}


def variables_of(nodes: dict[int, Any]) -> list[Any]:
    """A jitted step gives these new values.

    The job may replace a layer between steps, so they are looked for at each. `nnx.iter_graph`
    would take several times as long. A clone has its variables in the same order.
    """
    if not nodes:
        return []
    kinds, variable, is_leaf = _nnx_kinds(), sys.modules["flax.nnx"].Variable, leaf_test()
    found: dict[int, Any] = {}
    waiting = list(nodes.values())
    for node in waiting:
        if id(node) not in found:
            found[id(node)] = node
            if not issubclass(type(node), variable):
                fields = [x for _, x in sorted(vars(node).items()) if type(x) not in _PLAIN]
                waiting += [
                    x for x in jax.tree.leaves(fields, is_leaf) if issubclass(type(x), kinds)
                ]
    return [node for node in found.values() if issubclass(type(node), variable)]


def paths_in(node: Any) -> dict[int, str]:
    """Of an NNX object's variables and inner objects, by their id."""
    found = sys.modules["flax.nnx"].iter_graph(node)
    return {id(x): "/".join(map(str, path)) for path, x in reversed(list(found))}


def random_leaves(variables: list[Any]) -> list[bool]:
    """For each leaf of the variables, whether it is a key or the count of a stream of keys."""
    kind = sys.modules["flax.nnx"].RngState if variables else ()
    return [isinstance(x, kind) for x in variables for _ in jax.tree.leaves(x)]


def clone(nodes: dict[int, Any]) -> dict[int, Any]:
    return dict(sys.modules["flax.nnx"].clone(nodes)) if nodes else {}


def assign(variables: list[Any], values: list[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        internals.set_variable(variable, value)


def may_have_unnamed_modules() -> bool:
    return bool(_bases())


def _bases() -> tuple[type, ...]:
    return tuple(sys.modules[x].Module for x in ("flax.nnx", "equinox") if x in sys.modules)


def _subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_subclasses, kind.__subclasses__()))


def _name_in(parent: Any, child: Any) -> str | None:
    def search(value: Any, name: str, depth: int) -> Iterator[str]:
        if value is child:
            yield name
        elif depth and isinstance(value, (dict, list, tuple, *_bases())):
            items = value if isinstance(value, (dict, list, tuple)) else vars(value)
            for key, item in items.items() if isinstance(items, dict) else enumerate(items):
                yield from search(item, f"{name}/{key}", depth - 1)

    return next((x[1:] for depth in (1, 2, 4) for x in search(parent, "", depth)), None)


@contextlib.contextmanager
def hearing_calls(around: Around) -> Iterator[None]:
    """Sends this thread's calls of NNX and Equinox modules through `around`.

    The outermost module has the name of its class, which the others' paths leave out.
    """
    running: list[tuple[Any, str]] = []
    thread = threading.get_ident()

    def patch_call(kind: type, method: Any) -> patches.Patch:
        @patches.unseen
        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(method.__get__(module, type(module)), *args, **kwargs)
            if threading.get_ident() != thread or not patch.is_on:
                return run()
            parent, prefix = running[-1] if running else (None, "")
            if parent is module:  # It has called the method of its base class.
                return run()
            name = prefix + ((running and _name_in(parent, module)) or type(module).__name__)
            running.append((module, f"{name}/" if running else ""))
            try:
                return around(name, module, run)
            finally:
                running.pop()

        patch = patches.Patch(kind, "__call__", call)
        return patch

    with contextlib.ExitStack() as stack:
        for kind in set().union(*map(_subclasses, _bases())):
            method = vars(kind).get("__call__")
            if method is not None and not internals.is_equinox_transform(kind):
                stack.enter_context(patch_call(kind, method))
        yield


def in_scope(path: str, module: Any, run: Callable[[], Any]) -> Any:
    with jax.named_scope(internals.PATH + path):
        return run()
