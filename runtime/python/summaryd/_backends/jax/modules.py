"""What NNX and Equinox need: NNX changes its arguments, and neither names its modules' ops."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax

from summaryd._backends.jax.equations import PATH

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
        variable.update_from_state(values[path])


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
    """The outermost module has the name of its class, which the others' paths leave out."""
    running: list[tuple[Any, str]] = []

    def hearing(method: Any) -> Any:
        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            def run() -> Any:
                return method.__get__(module, type(module))(*args, **kwargs)

            parent, prefix = running[-1] if running else (None, "")
            if parent is module:  # By way of super().
                return run()
            name = prefix + ((running and _name_in(parent, module)) or type(module).__name__)
            running.append((module, f"{name}/" if running else ""))
            try:
                return around(name, module, run)
            finally:
                running.pop()

        return call

    with contextlib.ExitStack() as stack:
        for kind in set().union(*map(_subclasses, _bases())):
            # Equinox's transforms, such as filter_grad, return modules of its private files.
            is_transform = kind.__module__.startswith("equinox._")
            if (method := vars(kind).get("__call__")) is not None and not is_transform:
                stack.callback(type.__setattr__, kind, "__call__", method)
                type.__setattr__(kind, "__call__", hearing(method))
        yield


def in_scope(path: str, module: Any, run: Callable[[], Any]) -> Any:
    with jax.named_scope(PATH + path):
        return run()
