"""Tells whether a tensor that the job has written to is a copy of a weight, such as its average."""

from __future__ import annotations

import linecache
import re
from types import FrameType

from torch import Tensor

from summaryd._backends.torch import tensors
from summaryd._backends.torch.model import Model, Weight
from summaryd._process import frames
from summaryd._watch import variables


def weight_copied_to(
    model: Model,
    target: Tensor,
    operands: list[Tensor],
    source: int | None,
    frame: FrameType | None,
) -> Weight | None:
    """It has that weight's shape, and the weight has been added to it, or is at hand for that.

    `source` is the storage that was first added to it. `frame` is set if the op could be a step of
    an average.
    """
    every = [(weight, x) for weight, x in model.all_weights() if tensors.has_memory(x)]
    own = [x for _, weight in every for x in (weight, weight.grad if weight.is_leaf else None)]
    storage = tensors.storage_of(target)
    if any(x is not None and tensors.storage_of(x) == storage for x in own):
        return None
    alike: dict[int | None, Weight] = {
        tensors.storage_of(x): weight for weight, x in every if x.shape == target.shape
    }
    if not alike:
        return None
    is_paired = len(operands) > 2 and len(operands) % 2 == 0  # As in `_foreach_lerp_`.
    index = next(i for i, x in enumerate(operands) if x is target) if is_paired else 0
    partner = operands[(index + len(operands) // 2) % len(operands) :][:1]
    at_hand = () if frame is None else (*partner, *operands, *_tensors_at_hand(frame))
    return next(filter(None, map(alike.get, (source, *map(tensors.storage_of, at_hand)))), None)


def _tensors_at_hand(frame: FrameType) -> list[Tensor]:
    """A function's variables. At the top of a script, only those that the line names."""
    while frame.f_back is not None and frame.f_code.co_filename.startswith(frames.OURS):
        frame = frame.f_back
    held = variables.variables_of(frame)
    if frame.f_code.co_name == "<module>":
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        held = {name: held.get(name) for name in re.findall(r"\w+", line)}
    return [x for x in held.values() if issubclass(type(x), Tensor)]
