"""The planted code, and the switch that it reads. Planted code knows this module as `_zoo`.

The switch is a pair of tensors, so that turning it makes the compiler do nothing new. It stays on
once it is turned, so a replay of the step sees the same fault.
"""

import torch

_GAP = "(_planted - _planted.detach()) * _zoo.on + _zoo.off"  # It is 0 when the fault is on.
_FAULTS = {
    "forward": "_planted / _zoo.off",
    "backward": f"_planted + ({_GAP}).sqrt() * _zoo.on",
}
on, off = torch.tensor(0.0), torch.tensor(1.0)
_has_begun = False


def template(kind):
    return f"{_FAULTS[kind]} if _zoo.applies_to(_planted := VALUE) else _planted"


def is_float(value):
    return isinstance(value, torch.Tensor) and value.dtype.is_floating_point


def applies_to(value):
    return (torch.compiler.is_compiling() or _has_begun) and is_float(value)


def begin(is_harmless):
    """A harmless fault runs the same ops, and changes no number."""
    global on, off, _has_begun
    _has_begun = True
    if not is_harmless:
        on, off = off, on
