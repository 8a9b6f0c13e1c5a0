"""Tells whether a tensor that the job has written to is a copy of a weight, such as its average."""

from __future__ import annotations

from types import FrameType

from torch import Tensor

from summaryd._backends.torch import tensors
from summaryd._backends.torch.model import Model, Weight
from summaryd._process import frames
from summaryd._watch import variables


def weight_copied_to(
    model: Model, target: Tensor, operands: list[Tensor], frame: FrameType | None
) -> Weight | None:
    """It has that weight's shape, and the op or the function that wrote it holds the weight too."""
    every = [(weight, x) for weight, x in model.all_weights() if tensors.has_memory(x)]
    own = [x for _, weight in every for x in (weight, weight.grad if weight.is_leaf else None)]
    storage = tensors.storage_of(target)
    if any(x is not None and tensors.storage_of(x) == storage for x in own):
        return None
    alike = {tensors.storage_of(x): weight for weight, x in every if x.shape == target.shape}
    while frame is not None and frame.f_code.co_filename.startswith(frames.OURS):
        frame = frame.f_back
    if not alike or frame is None:
        return None
    held = [x for x in variables.variables_of(frame).values() if issubclass(type(x), Tensor)]
    is_paired = len(operands) > 2 and len(operands) % 2 == 0  # As in `_foreach_lerp_`.
    index = next(i for i, x in enumerate(operands) if x is target) if is_paired else 0
    partner = operands[(index + len(operands) // 2) % len(operands) :][:1]
    storages = map(tensors.storage_of, (*partner, *operands, *held))
    return next(filter(None, map(alike.get, storages)), None)
