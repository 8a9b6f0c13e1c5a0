"""Works out what each leaf that a step takes and gives is: a weight, a loss, a batch."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from summaryd._backends.jax import sums
from summaryd._backends.jax.flow import Pass
from summaryd._backends.jax.trees import name_of
from summaryd._watch.checks import Phase, Subject

_OF_OPTIMIZER = re.compile(r"(^|[/_])opt(im|imizer)?([/_]|$)|/(mu|nu|trace)/")


def _shapes(tree: Any) -> tuple[Any, list[Any]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [x.shape if sums.is_array(x) else () for x in leaves]


def _children(tree: Any) -> list[Any]:
    return list(jax.tree.leaves(tree, is_leaf=lambda x: x is not tree))


def _is_leaf(tree: Any) -> bool:
    return bool(jax.tree_util.all_leaves([tree]))


class Layout:
    """An output is state if it has the structure of an argument, which it is to replace."""

    def __init__(self, inputs: dict[str, Any], outputs: Any, passes: Sequence[Pass]) -> None:
        """`passes` has one for each leaf of the outputs."""
        named = jax.tree_util.tree_leaves_with_path(inputs)
        self.input_names = [_without_value(name_of(path)) for path, _ in named]
        self._passes, self._unmatched, start = passes, [], 0
        for argument in (inputs[name] for name in sorted(inputs)):
            self._unmatched.append((start, _shapes(argument)))
            start += len(jax.tree.leaves(argument))
        # A batch may look like the weights, but seldom comes first.
        order = {name: index for index, name in enumerate(sorted(inputs))}
        self._unmatched = [self._unmatched[order[name]] for name in inputs]
        self.old: dict[int, int] = dict(self._match(outputs, 0))  # From an output to its input.
        leaves = jax.tree_util.tree_leaves_with_path(outputs)
        self.floats = [i for i, (_, leaf) in enumerate(leaves) if sums.is_float(leaf)]
        names = {i: name_of(leaves[i][0][1:]) for i in self.floats if i not in self.old}
        losses = [i for i, name in names.items() if "loss" in name.lower() and "scale" not in name]
        if not losses:
            # Under pmap or vmap, a scalar has the leading axis that all of the state has.
            leading = {np.shape(leaves[i][1])[:1] for i in self.old}
            scalars = [i for i in names if leaves[i][1].ndim == 0] or [
                i for i in names if leading == {leaves[i][1].shape}
            ]
            losses = sorted(scalars, key=lambda i: passes[i])[:1]
            names.update(dict.fromkeys(losses, "loss"))
        # The name, subject and phase of each float output.
        self.roles = {
            i: self._role_of_state(i)
            if i in self.old
            else (names[i].lstrip("0123456789/"), Subject.LOSS, Phase.LOSS)
            if i in losses
            else self._role_of_other(f"output/{names[i]}".rstrip("/"), i, leaves[i][1])
            for i in self.floats
        }

    def _match(self, tree: Any, start: int) -> Iterator[tuple[int, int]]:
        shapes = _shapes(tree)
        passes = self._passes[start : start + len(shapes[1])]
        # Gradients have the weights' structure, and a prediction may have the targets' shape.
        could_be = Pass.BACKWARD not in passes or Pass.LATER in passes
        if _is_leaf(tree):
            is_trained = passes[0] is Pass.LATER or not any(self._passes)
            could_be &= sums.is_float(tree) and is_trained and (np.ndim(tree) > 0 or any(passes))
        for entry in self._unmatched if could_be and passes else ():
            if entry[1] == shapes:
                self._unmatched.remove(entry)
                yield from ((start + i, entry[0] + i) for i in range(len(passes)))
                return
        for child in () if _is_leaf(tree) else _children(tree):
            yield from self._match(child, start)
            start += len(jax.tree.leaves(child))

    def _role_of_state(self, index: int) -> tuple[str, Subject, Phase]:
        name = self.input_names[self.old[index]]
        if self._passes[index] is Pass.FORWARD and any(self._passes):
            return name, Subject.BUFFER, Phase.FORWARD
        return name, Subject.STATE if _OF_OPTIMIZER.search(name) else Subject.WEIGHT, Phase.UPDATE

    def _role_of_other(self, name: str, index: int, leaf: Any) -> tuple[str, Subject, Phase]:
        if self._passes[index] is Pass.FORWARD:
            return name, Subject.OUTPUT, Phase.LOSS
        if leaf.ndim == 0:  # Such as a norm of gradients, which a loss scaler may discard.
            return name, Subject.FLOW, Phase.BACKWARD
        if self._passes[index] is Pass.BACKWARD:
            return name, Subject.GRADIENT, Phase.BACKWARD
        return name, Subject.WEIGHT, Phase.UPDATE


def _without_value(name: str) -> str:
    """An NNX variable, and a linen box, has one leaf of that name."""
    return name.removesuffix("/value")
