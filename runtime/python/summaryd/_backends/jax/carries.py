"""Sees which outputs of a step the job passes back in, by the identity of the arrays.

That shows state which the flow of data does not, such as an RNN's hidden state. It only fills gaps,
since a job may well pass one call's student as the next call's teacher.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from summaryd._backends.jax.calls import Call

_MAX_CALLS = 8  # A job may train several models in turn with one step.


class Returned(NamedTuple):
    """Some outputs of an earlier call. It holds them weakly."""

    arrays: dict[int, tuple[int, weakref.ref[Any]]]  # By id, each with its index.
    structure: int
    form: int
    restored: Mapping[int, int]  # Its plan's.
    bad: frozenset[int]
    dropped: list[int]  # `Step.dropped`, which is filled in later.

    def news_in(self, sources: Mapping[int, int]) -> Iterator[tuple[int, int]]:
        """The outputs that have no place or have lost it, each with the argument that it became."""
        for index, output in sources.items():
            if output not in self.restored or sources.get(self.restored[output], output) != output:
                yield output, index

    def swap_in(self, sources: Mapping[int, int]) -> tuple[int, int, int] | None:
        """An output whose place the step gave to another, that place, and the one that it got."""
        for output, index in self.news_in(sources):
            if (own := self.restored.get(output)) is not None:
                other = sources[own]
                # If the step returns two arguments in their order, it is the job that swaps them.
                if self.restored.get(other) != own and (output < other) != (own < index):
                    return output, own, index
        return None


class Carries:
    def __init__(self) -> None:
        self._recent: collections.deque[Returned] = collections.deque(maxlen=_MAX_CALLS)

    def note(self, call: Call, outputs: Iterable[int]) -> None:
        new = call.new
        arrays = {
            id(new[o]): (o, weakref.ref(new[o])) for o in outputs if isinstance(new[o], jax.Array)
        }
        structure, bad = hash(call.new_structure), frozenset(call.bad_outputs)
        self._recent.append(
            Returned(arrays, structure, call.form, call.plan.restored, bad, call.dropped)
        )

    def into(self, call: Call) -> Iterator[tuple[Returned, dict[int, int]]]:
        """Yields earlier calls, each with a map from this call's arguments to its outputs."""
        given, structure = call.given, hash(call.new_structure)
        ids = set(map(id, given))
        for earlier in self._recent:
            if earlier.structure == structure and not ids.isdisjoint(earlier.arrays):
                found = ((i, earlier.arrays.get(id(x))) for i, x in enumerate(given))
                yield earlier, {i: x[0] for i, x in found if x and x[1]() is given[i]}
