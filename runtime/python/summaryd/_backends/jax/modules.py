"""What NNX and Equinox need: NNX changes its arguments, and neither names its modules' ops."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax

from summaryd._backends.jax import internals
from summaryd._process import patches

# Takes a module's path, the module, and a function that runs it.
Around = Callable[[str, Any, Callable[[], Any]], Any]


def is_nnx(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, (nnx.Module, nnx.Optimizer, nnx.Rngs, nnx.Metric))


def variables_of(node: Any) -> dict[str, Any]:
    """The variables of an NNX object, by path. A jitted step gives them new values."""
    nnx = sys.modules["flax.nnx"]
    found = ((path, x) for path, x in nnx.iter_graph(node) if isinstance(x, nnx.Variable))
    return {"/".join(map(str, path)): variable for path, variable in found}


def assign(variables: dict[str, Any], values: dict[str, Any]) -> None:
    for path, variable in variables.items():
        internals.set_variable(variable, values[path])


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
