"""`summaryd run --watch` for JAX: hears each call of a function that the script has jitted."""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import source_info_util

from summaryd._backends.floors import importing_for
from summaryd._process import frames, guard, patches
from summaryd._process.errors import warn_once
from summaryd._run import settings
from summaryd._watch.options import Options
from summaryd._writer import port
from summaryd._writer.writer import SummaryWriter

_OPTIONS = ("on_nonfinite", "evidence_mb", "replay", "log_every")
# What these jit is no step of the script's, or is heard in another way.
_LEFT_ALONE = ("equinox", "flax", "jax", "jaxlib", "keras", "optax", "orbax", "summaryd")
_FINDING_STEPS = "jitted functions are no longer watched"
_guard = port.guard_for()


def install() -> None:
    source_info_util.register_exclusion(frames.OURS)  # JAX's own messages keep the script's lines.
    for name in ("jit", "pmap"):
        _patch(jax, name, _compile)
    for name in ("vmap", "grad", "value_and_grad"):
        _patch(jax, name, _transform)
    _patch(jax.lax, "scan", _scan)


def _patch(module: types.ModuleType, name: str, around: Callable[..., Any]) -> None:
    patches.wrap(module, name, around)
    # A pickle refers to a function by its module, and the private one still has the original.
    getattr(module, name).__module__ = module.__name__


def install_for(*kinds: type) -> None:
    """For the classes of the functions that another library's jit returns."""
    for kind in kinds:
        patches.wrap(kind, "__call__", _call_object)


def _is_left_alone() -> bool:
    """For a patch, whose own two frames lie between this one and its caller's."""
    caller = sys._getframe(2).f_back
    return not caller or str(caller.f_globals.get("__name__")).partition(".")[0] in _LEFT_ALONE


def _compile(jit: Any, /, *args: Any, **kwargs: Any) -> Any:
    made = jit(*args, **kwargs)
    if _is_left_alone():
        return made
    if args or "fun" in kwargs:
        return _Jitted(made)
    return lambda function: _Jitted(made(function))  # As in `@jax.jit(static_argnums=0)`.


def _transform(transform: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In `jax.vmap(jax.jit(train))`, the jitted function itself sees only tracers."""
    made = transform(*args, **kwargs)
    return _Jitted(made) if args and type(args[0]) is _Jitted and not _is_left_alone() else made


def _scan(scan: Any, /, *args: Any, **kwargs: Any) -> Any:
    """JAX compiles a scan that is outside any jit, too."""
    options = dict(zip(("f", "init", "xs"), args, strict=False)) | kwargs
    if not {"f", "init"} <= options.keys() or _is_left_alone():
        return scan(*args, **kwargs)
    body, rest = options.pop("f"), args[3:]
    given = options.pop("init"), options.pop("xs", None)

    def loop(carry: Any, xs: Any) -> Any:
        return scan(body, carry, xs, *rest, **options)

    vars(loop).update(lower=None, _summaryd_body=body)  # It counts as jitted.
    return _call(loop, lambda *_: scan(*args, **kwargs), given, {})


def _call_object(method: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _call(function, functools.partial(method, function), args, kwargs)


@patches.unseen
def _call(function: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`run` calls the function and nothing of ours."""
    watched = None
    if not guard.thread.depth:
        watched = _guard.run(_FINDING_STEPS, _find, function, args, kwargs)
    return run(*args, **kwargs) if watched is None else watched(run, args, kwargs)


def _find(function: Any, args: Any, kwargs: Any) -> Any:
    return _script().runner_for(function, args, kwargs)


@functools.cache
def _script() -> Any:
    """A process that only imports JAX should not pay for this import."""
    with importing_for("jax"):
        from summaryd._backends.jax.script import Script
    options = Options(by_flags=True, **{k: v for k, v in settings.OPTIONS.items() if k in _OPTIONS})
    return Script(options, _writer_for, settings.note_found, _guard)


def _writer_for(name: str) -> SummaryWriter:
    for option in settings.OPTIONS.keys() - _OPTIONS:
        warn_once(f"--{option.replace('_', '-')} has no effect on a jitted function of JAX")
    writer = settings.writer()
    settings.announce(f"the JAX function {name}", str(writer.log_dir))
    return writer


class _Jitted:
    """Stands for what `jax.jit` or `jax.pmap` returned, whose own class cannot be patched."""

    __slots__ = ("__dict__", "__weakref__", "_summaryd_function")

    def __init__(self, function: Any) -> None:
        self._summaryd_function = function
        functools.update_wrapper(self, function)
        self.__wrapped__ = getattr(function, "__wrapped__", function)

    @patches.unseen
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self._summaryd_function, self._summaryd_function, args, kwargs)

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        return self if owner is None else types.MethodType(self, owner)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_summaryd_function"), name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        kind = type(self._summaryd_function)
        return _Jitted if kind is types.FunctionType else kind

    def __repr__(self) -> str:
        return repr(self._summaryd_function)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle must also load where there is no summaryd."""
        return operator.getitem, ((self._summaryd_function,), 0)

    def __deepcopy__(self, memo: Any) -> _Jitted:
        return self

    def _summaryd_take_over(self) -> Any:
        """For `summaryd.jax.watch`."""
        settings.note_found()
        return self._summaryd_function
