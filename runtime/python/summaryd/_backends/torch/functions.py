"""Sorts PyTorch's functions by what a tape must do about a call of each."""

from __future__ import annotations

import enum
import functools
import re
from typing import Any, NamedTuple

import torch

from summaryd._backends.torch.tape import Way

_MAX_KNOWN = 4096
# These compute nothing that a loss could depend on, or return memory that may hold any bytes.
_IGNORED = re.compile(
    r"""
    __(int|index|len|hash|repr|format|dir|reduce_ex|setstate|contains)__
    | _?is_.* | .*empty.* | register_.* | retain_grad | record_stream | share_memory_
    | resize_ | set_
    | data_ptr | dim | ndimension | element_size | numel | nelement | size | stride
    | storage.* | untyped_storage | get_device | equal | allclose | _set_.* | _record_function.*
    """,
    re.VERBOSE,
)
_IN_PLACE = re.compile(r".*[^_]_|__(i(add|sub|mul|truediv|div|pow|mod|floordiv)|setitem)__")
# These read nothing of the places that they write.
_OVERWRITING = re.compile(r"__setitem__|(_foreach_)?(copy|fill|zero|index_(put|copy|fill))_")
# These may write to a small part of their target.
_PARTIAL = re.compile("__setitem__|(index|scatter|masked)_.*|put_")
_HAS_DOMAIN = re.compile("(log|r?sqrt|pow|exp|a(cos|sin|tan)|reciprocal|__ipow).*")
_AVERAGES = re.compile("(_foreach_|__i)?(add|sub|mul|lerp|copy)_*|__set__")
_KEEPS_VALUES = re.compile("(requires_grad|detach|(un)?squeeze|t|transpose|as_strided)_")
_RANDOM = re.compile(
    "rand|dropout|bernoulli|normal(?!ize)|nomial|gumbel|uniform|exponential|poisson|gamma|dirichlet"
    "|attention|rrelu"
)


class Kind(enum.IntEnum):
    """As in tape.cc."""

    IGNORED = 0
    PURE = 1
    SPECIAL = 2
    SPECIAL_ON_TAPE = 3
    READS_GRADIENT = 4
    QUESTION = 5
    ALIAS = 6


_PROPERTIES = dict.fromkeys(("T", "mT", "H", "mH", "real", "imag"), Kind.PURE) | {
    "data": Kind.ALIAS,
    "grad": Kind.READS_GRADIENT,
}


class Function(NamedTuple):
    kind: Kind
    is_in_place: bool = False
    overwrites: bool = False
    is_random: bool = False
    is_partial: bool = False
    has_domain: bool = False  # It can fail on its target's own values.
    is_backward: bool = False
    is_grad: bool = False  # It is `torch.autograd.grad`.
    is_deep_copy: bool = False
    way_out: Way | None = None  # Where it hands its values to.


@functools.lru_cache(_MAX_KNOWN)
def describe(function: Any) -> Function:
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", "") or ""
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(function.__self__, "__name__", "")
        if name == "__get__":
            return Function(_PROPERTIES.get(attribute, Kind.IGNORED))
        is_write = name == "__set__" and attribute == "data"
        return Function(Kind.SPECIAL_ON_TAPE, True, True) if is_write else Function(Kind.IGNORED)
    if function is torch.Tensor.detach:
        return Function(Kind.ALIAS)
    name = name.partition(".")[0]  # An op's overload follows its name.
    if module.startswith("torch.distributed") or "c10d" in module:
        return Function(Kind.SPECIAL, way_out=Way.RANKS)
    if _IGNORED.fullmatch(name):
        return Function(Kind.IGNORED)
    if module in ("torch._tensor", "torch.autograd") and name in ("backward", "grad"):
        return Function(Kind.SPECIAL, is_backward=name == "backward", is_grad=name == "grad")
    if name in ("item", "__bool__", "__float__"):
        return Function(Kind.QUESTION, way_out=None if name == "__bool__" else Way.PYTHON)
    if name == "__deepcopy__":
        return Function(Kind.SPECIAL, is_deep_copy=True)
    if name in ("numpy", "__array__", "tolist"):
        return Function(Kind.SPECIAL_ON_TAPE, way_out=Way.PYTHON if name == "tolist" else Way.NUMPY)
    is_random = bool(_RANDOM.search(name))
    if _IN_PLACE.fullmatch(name) and not is_random and not _KEEPS_VALUES.fullmatch(name):
        overwrites, is_partial, has_domain = (
            bool(kind.fullmatch(name)) for kind in (_OVERWRITING, _PARTIAL, _HAS_DOMAIN)
        )
        return Function(Kind.SPECIAL, True, overwrites, False, is_partial, has_domain)
    if _IN_PLACE.fullmatch(name):  # It makes no bad value.
        return Function(Kind.SPECIAL_ON_TAPE, True, True, is_random)
    return Function(Kind.SPECIAL_ON_TAPE if is_random else Kind.PURE, is_random=is_random)


def may_average(function: Any) -> bool:
    return bool(_AVERAGES.fullmatch(getattr(function, "__name__", "")))


class Kinds(dict[Any, int]):
    """The kind of each function that has been called, which C++ looks up."""

    def add(self, function: Any) -> int:
        if len(self) == _MAX_KNOWN:
            self.clear()
        kind = self[function] = int(describe(function).kind)
        return kind
