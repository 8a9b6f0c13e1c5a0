"""Works out which argument each output of a step replaces. Both go by the index of their leaf.

The flow of data decides: an output replaces the argument that it holds, element by element. A
container only settles the leaves that the flow leaves open, such as one that a step overwrites.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from summaryd._backends.jax import sums
from summaryd._backends.jax.flow import Flows, Pass, Share

_MOST = 0.85  # With this factor, an output holds an argument and little else.
_MAX_SEARCHED = 12  # With more arguments in question than this, only a container can settle them.
_CERTAIN, _UNCHANGED = 1000, 15  # Scores, beside those of `_score`.


class Tree:
    """All that a step takes, or all that it gives."""

    def __init__(self, leaves: Sequence[Any], structure: Any) -> None:
        self.leaves, self.structure = leaves, structure
        self.shapes = [x.shape if sums.is_array(x) else () for x in leaves]
        self.kinds = list(map(_kind_of, leaves))


class _Part(NamedTuple):
    """A container, or a single leaf."""

    structure: Any
    start: int = 0

    @property
    def indexes(self) -> range:
        return range(self.start, self.start + self.structure.num_leaves)

    @property
    def kind(self) -> type | None:
        """The container's class. None for a leaf."""
        data = self.structure.node_data()
        return data[0] if data else None

    @property
    def is_leaf(self) -> bool:
        return self.kind is None

    def children(self) -> Iterator[_Part]:
        start = self.start
        for child in self.structure.children():
            if child.num_leaves:
                yield _Part(child, start)
            start += child.num_leaves

    def descendants(self) -> Iterator[_Part]:
        for child in self.children():
            yield child
            yield from child.descendants()


def _kind_of(leaf: Any) -> str:
    if not (sums.is_array(leaf) or type(leaf) in (bool, int, float)):
        return ""
    dtype = leaf.dtype if sums.is_array(leaf) else np.dtype(type(leaf))
    kinds = {"float": jnp.inexact, "int": jnp.integer, "key": jax.dtypes.prng_key}
    return next((name for name, kind in kinds.items() if jnp.issubdtype(dtype, kind)), "other")


def guess(inputs: Tree, outputs: Tree, known: Mapping[int, int]) -> dict[int, int]:
    """Pairs by structure alone, for a step whose flow is not known. It is good only for names."""
    old, arguments = dict(known), list(_Part(inputs.structure).children())

    def match(part: _Part) -> None:
        # A bare array may be a prediction with the shape of the targets, which seldom come first.
        for argument in arguments[:1] if part.is_leaf else arguments:
            is_bare_scalar = part.is_leaf and not outputs.shapes[part.start]
            shapes = [inputs.shapes[i] for i in argument.indexes]
            is_alike = shapes == [outputs.shapes[o] for o in part.indexes] and not is_bare_scalar
            is_free = set(argument.indexes).isdisjoint(old.values())
            if is_alike and is_free and argument.structure == part.structure:
                old.update(zip(part.indexes, argument.indexes, strict=True))
                return
        for child in part.children():
            match(child)

    match(_Part(outputs.structure.children()[0]))
    return old | dict(known)


class Pairing:
    def __init__(self, inputs: Tree, outputs: Tree, flows: Flows, known: Mapping[int, int]) -> None:
        """`known` has the variables of NNX objects, which the step changes in place."""
        self._inputs, self._outputs, self._flows, self._known = inputs, outputs, flows, known
        self.old = dict(known)  # From an output to the argument that it replaces.
        # For each output that could replace any of several arguments, those arguments.
        self.ambiguous: dict[int, list[int]] = {}
        # The outputs that are copies of another output or of an argument, with that argument.
        self._copies: dict[int, int] = {}
        self._returned: set[int] = set()  # The arguments that the step returns unchanged.
        self._trained = {
            i
            for o, flow in enumerate(flows.outputs)
            for i, share in flow.shares.items()
            if flow.made_in is Pass.LATER and share.factor > 0.5 and self._fits(o, i)
        }
        self._pair_by_flow()
        self._taken = {i for o, i in self.old.items() if not self._is_unchanged(o)}
        self._containers: dict[Any, list[_Part]] = collections.defaultdict(list)
        for part in _Part(inputs.structure).descendants():
            self._containers[tuple(inputs.shapes[i] for i in part.indexes)].append(part)
        for part in _Part(outputs.structure).children():
            # The tuple of a `return a, b` is no container of the job's.
            for container in part.children() if part.kind is tuple else [part]:
                self._pair_by_container(container)
        self._settle_the_rest()

    # By the flow of data.

    def _pair_by_flow(self) -> None:
        by_value = collections.defaultdict(list)
        for o, flow in enumerate(self._flows.outputs):
            if self._outputs.kinds[o] and flow.shares:
                by_value[flow, self._outputs.shapes[o]].append(o)
        groups = list(by_value.values())  # The outputs that are copies or casts of one value.
        choices = _best_choices(list(map(self._scores_for, groups)))
        takers = collections.defaultdict(list)  # For each argument, the first output of each group.
        for group, options in zip(groups, choices, strict=True):
            if len(options) == 1:
                takers[min(options)].append(group[0])
        unreplaced = self._unreplaced_weights(set().union(*choices))
        for group, options in zip(groups, choices, strict=True):
            first, is_known = group[0], not self._known.keys().isdisjoint(group)
            is_new_value = not is_known and not self._is_unchanged(first)
            if self._is_unchanged(first):
                options = set(self._flows.outputs[first].shares)
            elif is_new_value and len(options) == 1:
                index, flow = min(options), self._flows.outputs[first]
                is_contested = len(takers[index]) > 1 and flow.shares[index].factor <= 0.5
                if is_contested and self._outputs.shapes[first]:
                    continue
                options |= self._rivals(first, index, takers)
                if flow.made_in:
                    options.update(i for i in unreplaced if self._fits(first, i))
            self._take([o for o in group if o not in self._known], options, is_new_value)

    def _take(self, group: list[int], options: set[int], is_new_value: bool) -> None:
        if len(options) > 1:
            self.ambiguous.update(dict.fromkeys(group, sorted(options)))
        elif options:
            index = min(options)
            group = [o for o in group if self._fits(o, index)]
            own = group if len(group) == 1 else [o for o in group if self._has_type(o, index)]
            self._copies.update(dict.fromkeys(group, index))
            if len(own) == 1 and is_new_value:
                self.old[own[0]] = self._copies.pop(own[0])

    def _unreplaced_weights(self, taken: set[int]) -> list[int]:
        """The arrays that the loss reads, if no array of their shape that it reads is replaced.

        New weights may be computed from other state alone, as in dual averaging. But an array of
        another type is a cast of the weights that are replaced.
        """
        inputs, read = self._inputs, collections.defaultdict(list)
        for i, shape in enumerate(inputs.shapes):
            if shape and inputs.kinds[i] == "float" and self._flows.read_by_loss >> i & 1:
                read[shape].append(i)
        types = {(inputs.shapes[i], getattr(inputs.leaves[i], "dtype", None)) for i in taken}
        return [
            index
            for shape, alike in read.items()
            if taken.isdisjoint(alike)
            and all((shape, inputs.leaves[i].dtype) in types for i in alike)
            for index in alike
        ]

    def _scores_for(self, group: list[int]) -> dict[int, int]:
        first = group[0]
        shares = self._flows.outputs[first].shares
        if self._is_unchanged(first):
            return dict.fromkeys(shares, _UNCHANGED)
        if known := [self._known[o] for o in group if o in self._known]:
            return {known[0]: _CERTAIN}
        held = self._held_by(first)
        linear = [i for i in held if shares[i].is_linear]
        return {i: _score(shares[i]) for i in linear or held}

    def _held_by(self, output: int) -> list[int]:
        """The arguments of which the output may be the new value."""
        flow = self._flows.outputs[output]
        shares = {i: x for i, x in flow.shares.items() if self._fits(output, i)}
        if self._outputs.kinds[output] != "float":
            return list(shares)
        held = [i for i, share in shares.items() if _is_held(share)]
        if not self._trained.isdisjoint(held):
            return held
        if self._may_be_trained(output):
            # With weight decay an update holds the weights too, by the learning rate alone.
            return [
                i for i in held if shares[i].factor > 0 or not self._flows.read_by_loss >> i & 1
            ]
        return [i for i in held if self._is_statistic(i, shares[i])]

    def _is_statistic(self, index: int, share: Share) -> bool:
        """Tells a running mean or total from a prediction or an error that holds its batch."""
        if self._inputs.shapes[index] and not share.is_mixed:
            return False
        decays = 0.5 < share.factor < 1
        if not share.is_linear:
            return decays
        is_total = share.factor > 0 and not self._flows.read_by_backward >> index & 1
        return decays or share.is_vague or is_total

    def _rivals(self, output: int, chosen: int, takers: Mapping[int, list[int]]) -> set[int]:
        """The other arguments in an output that no output replaces, and that it may replace too."""
        flow = self._flows.outputs[output]
        own = flow.shares[chosen]

        def is_free(index: int) -> bool:
            """Weights that are returned unchanged may be there as the previous step's."""
            is_weight = (
                flow.shares[index].factor > 0.5 and self._flows.read_by_backward >> index & 1
            )
            is_only_returned = all(map(self._is_unchanged, takers.get(index, ())))
            return index not in takers or bool(is_only_returned and is_weight and flow.made_in)

        def is_minor(other: Share) -> bool:
            if own.factor < _MOST or not own.is_linear:
                return False
            is_term_of_update = not other.factor and not own.is_vague
            return is_term_of_update or not other.is_linear or flow.made_in is Pass.FORWARD

        rivals = {i for i in self._held_by(output) if is_free(i) and not is_minor(flow.shares[i])}
        # Only one value can replace an argument. The others may replace whatever any of them holds.
        values = [o for o in takers[chosen] if not self._is_unchanged(o)]
        if len(values) > 1:
            held = (i for o in values for i in self._flows.outputs[o].shares)
            rivals.update(i for i in held if i not in takers and self._fits(output, i))
        return rivals

    # By containers.

    def _pair_by_container(self, part: _Part) -> None:
        if part.is_leaf or all(map(self._is_unchanged, part.indexes)):
            return
        shapes = tuple(self._outputs.shapes[o] for o in part.indexes)
        alike = [x for x in self._containers.get(shapes, ()) if x.structure == part.structure]
        pairings = [dict(zip(part.indexes, x.indexes, strict=True)) for x in alike]
        pairings = [x for x in pairings if all(self._allows(*pair) for pair in x.items())]
        if not self._is_anchored(part):
            pairings = [x for x in pairings if self._is_suggested(part, x, len(alike) == 1)]
        if len(pairings) == 1:
            self.old |= pairings[0]
            self._taken.update(pairings[0].values())
        elif pairings:
            changed = (o for o in part.indexes if not self._is_unchanged(o))
            self.ambiguous |= {o: [pairing[o] for pairing in pairings] for o in changed}
        else:
            for child in part.children():
                self._pair_by_container(child)

    def _is_anchored(self, part: _Part) -> bool:
        """The flow has paired one of its leaves, and so says which argument the container is."""
        return any(o in self.old and not self._is_unchanged(o) for o in part.indexes)

    def _allows(self, output: int, index: int) -> bool:
        if output in self.old:
            return self.old[output] == index
        if (
            self._outputs.kinds[output] != self._inputs.kinds[index]
            and self._outputs.shapes[output]
        ):
            return False
        options = self.ambiguous.get(output, [index])
        return index in options and index not in self._taken

    def _is_suggested(self, part: _Part, pairing: dict[int, int], is_only: bool) -> bool:
        """For a container of which the flow has paired no leaf. `is_only`: no other looks alike."""
        flows = self._flows.outputs
        changed = [o for o in pairing if not self._is_unchanged(o) and self._outputs.kinds[o]]
        if any(self._may_be_trained(o) for o in changed if self._outputs.shapes[o]):
            # Gradients and updates look like weights. And a plain tuple may come in any order.
            own = set(pairing.values())
            is_open = (o in self.ambiguous or self._copies.get(o) in own for o in changed)
            is_of_optimizer = is_only and not any(self._flows.read_by_loss >> i & 1 for i in own)
            return part.kind not in (tuple, list) and (is_of_optimizer or any(is_open))
        return any(flows[o].reads >> i & 1 for o in changed for i in pairing.values())

    def _settle_the_rest(self) -> None:
        self.ambiguous = {o: x for o, x in self.ambiguous.items() if o not in self.old}
        for o, options in list(self.ambiguous.items()):
            if len(free := [i for i in options if i not in self._taken]) < 2:
                del self.ambiguous[o]
                self.old.update(dict.fromkeys([o], *free) if free else {})
        self._returned = {i for o, i in self._copies.items() if self._is_unchanged(o)}
        for o, index in self._copies.items():
            is_passed_on = self._is_unchanged(o) and index not in self._taken
            if o in self.old or is_passed_on:
                continue
            # A copy of the weights may be meant to replace an earlier copy, which is an argument.
            others = [i for i in self._spare_for(o) if i != index and self._has_type(o, i)]
            if others and self._has_type(o, index) and self._outputs.shapes[o]:
                self.ambiguous[o] = [index, *others]
            elif not self._is_unchanged(o):
                self.old[o] = index

    # What follows from the pairs.

    def unpaired(self) -> Iterator[tuple[int, list[int]]]:
        """The outputs that may be trained state, each with the arguments that it may come from."""
        flows, inputs = self._flows.outputs, self._inputs
        state = [flows[o] for o in self.old if self._may_be_trained(o)]
        for o, flow in enumerate(flows):
            is_array = self._outputs.kinds[o] == "float" and self._outputs.shapes[o]
            if (
                o in self.old
                or not is_array
                or not self._may_be_trained(o)
                or self._is_unchanged(o)
            ):
                continue
            sources = self._spare_for(o)
            if flow.made_in is Pass.BACKWARD:  # A gradient is state if an update holds an old one.
                sources = [i for i in sources if not state or any(i in x.shares for x in state)]
            else:
                sources = [
                    i for i in sources if flow.reads >> i & 1 or any(i in x.shares for x in state)
                ]
                held = (i for i, x in flow.shares.items() if x.factor > 0.5 and x.is_mixed)
                sources += [i for i in held if inputs.kinds[i] == "float" and i not in sources]
            if sources:
                yield o, sources

    def loose(self) -> list[int]:
        """The new values to which the flow gives no argument of their own."""
        counts = collections.Counter(self.old.values())
        return [
            o
            for o, kind in enumerate(self._outputs.kinds)
            if kind and o not in self._known and not self._is_unchanged(o)
            if o not in self.old or counts[self.old[o]] > 1
        ]

    def completed_by(self, carried: Mapping[int, int]) -> dict[int, int]:
        """Of the pairs that the job was seen to make, those that fill a gap. Keys are left out."""
        return {
            o: carried[o]
            for o in self.loose()
            if o in carried
            and carried[o] not in self._taken
            and self._fits(o, carried[o])
            and self._outputs.kinds[o] != "key"
            and (self._outputs.kinds[o] == "float" or not self._flows.seeds >> carried[o] & 1)
        }

    def random_state(self) -> set[int]:
        """The outputs that are random keys, or counters that serve only to make keys."""
        flows, outputs = self._flows.outputs, self._outputs
        seeds = self._flows.seeds
        for flow, kind in zip(flows, outputs.kinds, strict=True):
            if kind == "float":
                seeds &= ~flow.reads_directly

        def is_raw_key(o: int) -> bool:
            is_made_of_seeds = flows[o].reads and not flows[o].reads_directly & ~seeds
            is_raw = getattr(outputs.leaves[o], "dtype", None) == np.uint32
            return is_raw and bool(seeds >> self.old[o] & 1 or is_made_of_seeds)

        return {o for o in self.old if outputs.kinds[o] == "key" or is_raw_key(o)}

    def _spare_for(self, output: int) -> list[int]:
        """The arguments with the output's shape that the step neither replaces nor returns."""
        spare = set(range(len(self._inputs.leaves))) - self._taken - self._returned
        return [i for i in sorted(spare) if self._fits(output, i)]

    def _fits(self, output: int, index: int) -> bool:
        new, old = self._outputs, self._inputs
        return new.shapes[output] == old.shapes[index] and new.kinds[output] == old.kinds[index]

    def _has_type(self, output: int, index: int) -> bool:
        new, old = self._outputs.leaves[output], self._inputs.leaves[index]
        return bool(getattr(new, "dtype", None) == getattr(old, "dtype", None))

    def _is_unchanged(self, output: int) -> bool:
        flow = self._flows.outputs[output]
        return len(flow.shares) == 1 and flow is self._flows.given[min(flow.shares)]

    def _may_be_trained(self, output: int) -> bool:
        return bool(self._flows.outputs[output].made_in) or not self._flows.has_backward


def _is_held(share: Share) -> bool:
    if share.is_linear:
        return share.factor >= 0 or share.is_vague  # With 0, an update has cancelled it.
    return share.factor > 0 and share.is_mixed


def _score(share: Share) -> int:
    is_main = share.factor > 0.5
    return 30 + 10 * is_main if share.is_linear else 20 + is_main


def _best_choices(scores: Sequence[Mapping[int, int]]) -> list[set[int]]:
    """Gives each argument to at most one value, so that the sum of the scores is the highest.

    Returns, for each value, the arguments that it gets in any of the best ways to do that.
    """
    wanted_by = collections.defaultdict(list)
    for value, own in enumerate(scores):
        for index in own:
            wanted_by[index].append(value)
    choices: dict[int, set[int]] = {}
    for first in range(len(scores)):
        if first not in choices:
            linked = [first]  # The values that compete with each other.
            for value in linked:
                others = (x for index in scores[value] for x in wanted_by.pop(index, ()))
                linked += [x for x in dict.fromkeys(others) if x not in linked]
            choices.update(zip(linked, _search([scores[x] for x in linked]), strict=True))
    return [choices[value] for value in range(len(scores))]


def _search(scores: Sequence[Mapping[int, int]]) -> list[set[int]]:
    if max(len(scores) // 4, len(set().union(*scores))) > _MAX_SEARCHED:
        return [set(own) for own in scores]

    def moves(value: int, used: frozenset[int]) -> Iterator[tuple[int, frozenset[int]]]:
        yield best(value + 1, used), used
        for index in scores[value].keys() - used:
            yield scores[value][index] + best(value + 1, used | {index}), used | {index}

    @functools.cache
    def best(value: int, used: frozenset[int]) -> int:
        return max(score for score, _ in moves(value, used)) if value < len(scores) else 0

    choices: list[set[int]] = []
    states: set[frozenset[int]] = {frozenset()}
    for value in range(len(scores)):
        steps = [
            (used, after)
            for used in states
            for score, after in moves(value, used)
            if score == best(value, used)
        ]
        choices.append({index for used, after in steps for index in after - used})
        states = {after for _, after in steps}
    return choices
