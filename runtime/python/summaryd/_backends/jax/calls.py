"""The job's step function, and one call of it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from summaryd._backends.jax import copies, internals, modules, sums, trees
from summaryd._backends.jax.tape import Tape
from summaryd._watch.checks import Check
from summaryd._watch.step import Step

_copies_of = jax.jit(lambda arrays: [jnp.copy(x) for x in arrays])
_MAX_FORMS = 64
_NUMBERS = (bool, int, float)


def _size_of(leaves: Iterable[Any]) -> int:
    return sum(x.nbytes for x in leaves if isinstance(x, jax.Array))


def is_jitted(function: Any) -> bool:
    """Whether JAX has traced all of the function, whose Python code then runs only once."""
    while isinstance(function, functools.partial) or inspect.ismethod(function):
        function = function.__func__ if inspect.ismethod(function) else function.func
    return hasattr(function, "lower")


@dataclasses.dataclass
class Traits:
    """What has been learned of a function. It holds nothing of the job's."""

    serial: int = dataclasses.field(default_factory=itertools.count().__next__)
    names: list[str] | None = None  # Of its positional parameters.
    # What it donates: indexes in `Call.old`, by the form of the call.
    donated: dict[int, set[int]] = dataclasses.field(default_factory=dict)


def _names_of(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]


class Function:
    """Holds the job's function. The watch itself must not, or the job could never drop it."""

    def __init__(
        self,
        original: Callable[..., Any],
        cap: float,
        sums_of: Callable[[Any], Any] | None = None,
        traits: Traits | None = None,
        tape: Tape | None = None,
    ) -> None:
        """It keeps what the function donates, if that is no more than `cap` bytes.

        `sums_of` takes the traced result, and returns it with its sums, or else None. A
        function that `run --watch` found has none, so the very program that the job compiled runs.
        """
        self.original, self.cap, self.is_found = original, cap, sums_of is None
        self.tape = tape
        self.is_jitted, self.jit_options = is_jitted(original), internals.jit_options(original)
        traits = traits or Traits()
        if traits.names is None:
            traits.names = _names_of(original)
        self._names, self.donated, self.serial = traits.names, traits.donated, traits.serial

        # The function with its sums, by whether it donates what the job's function does.
        self.with_sums: dict[bool, Any] = {}
        if sums_of and (options := self.jit_options):

            def summed(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                return sums_of(result) or (result, None)

            kept = {name: value for name, value in options.items() if "donate" not in name}
            self.with_sums = {True: jax.jit(summed, **options), False: jax.jit(summed, **kept)}

    def names_for(self, count: int) -> list[str]:
        return [*self._names[:count], *(f"arg{i}" for i in range(len(self._names), count))]

    def names_in(self, option: str, count: int) -> set[str]:
        """The arguments that `jax.jit` was told are "static", or to "donate"."""
        if not self.jit_options:
            return set()
        numbers, names = (self.jit_options[f"{option}_arg{x}"] for x in ("nums", "names"))
        given = self.names_for(count) if numbers else []
        return {*names, *(given[i] for i in numbers if -count <= i < count)}

    def uncompiled(self) -> Callable[..., Any]:
        """Unlike the jitted function, this runs its Python code at each trace."""
        package = type(self.original).__module__.partition(".")[0]
        is_wrapper = self.jit_options is not None or package in ("flax", "equinox")
        return getattr(self.original, "__wrapped__", self.original) if is_wrapper else self.original

    def has_raised(self, error: BaseException) -> bool:
        """Whether the error came out of the function's own Python code."""
        code = getattr(inspect.unwrap(self.original), "__code__", None)
        return any(frame.f_code is code for frame, _ in traceback.walk_tb(error.__traceback__))


class _Static:
    """Hides a static argument from the walk through pytrees."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Call(Step):
    """One call of the function, which is one step.

    `old` has the leaves of the arguments, and then those of their NNX variables. `new` has the
    leaves of the result, and then those of the same variables.
    """

    def __init__(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.function, self._count = function, len(args)
        self.names = [*function.names_for(len(args)), *kwargs]
        self.arguments = [*args, *kwargs.values()]
        static = function.names_in("static", len(args))
        pairs = zip(self.names, self.arguments, strict=True)
        self._values = [_Static(value) if name in static else value for name, value in pairs]
        # `jax.jit` itself walks all of its arguments, and does not change an NNX object.
        self._is_leaf = None if function.jit_options else modules.leaf_test()
        self.old, self._structure = jax.tree.flatten(self._values, self._is_leaf)
        self._nodes = modules.nodes_in(self.old) if self._is_leaf else {}
        self.variables = modules.variables_of(self._nodes)
        variables, self._variables_structure = jax.tree.flatten(self.variables)
        self.old += variables
        self.given = self.old.copy()  # In `old`, a copy takes the place of what is donated.
        self.variable_count = len(variables)
        # Equal structures have equal hashes. Unlike a structure, a hash holds nothing of the job's.
        self.form = hash((function.serial, *self.names, self._structure, self._variables_structure))
        self._kept: dict[int, Any] = {}  # Copies of what the function may donate.
        self.bad_at_start: dict[int, tuple[Check, Any]] = {}  # By the index in `old`.

        # The rest is known once the function has run.
        self.returned: Any = None
        self.new: list[Any] = []
        self.new_structure: Any = None
        self.sums: Any = None  # Of each float array in `new`.
        self.plan: Any = None
        self.bad_outputs: list[int] = []

    def keep_arguments(self) -> Any:
        """Sees to it that what is donated survives, if it fits.

        Returns the function with its sums, or None if the job's own function is to be called.
        """
        function = self.function
        indexes: Iterable[int]
        if function.jit_options:
            names = function.names_in("donate", self._count)
            donated = [x for name, x in zip(self.names, self._values, strict=True) if name in names]
            leaves = jax.tree.leaves(donated)
            if function.with_sums:
                return function.with_sums[_size_of(leaves) > function.cap]
            ids = set(map(id, leaves))
            indexes = [i for i, x in enumerate(self.old) if id(x) in ids] if ids else ()
        else:  # Another library's jit shows what it donates only by deleting it.
            indexes = function.donated.get(self._typed_form(), range(len(self.old)))
        arrays = {i: self.old[i] for i in indexes if _is_alive(self.old[i])}
        if arrays and _size_of(arrays.values()) <= function.cap:
            self._kept = dict(zip(arrays, _copies_of(list(arrays.values())), strict=True))
        return None

    def _typed_form(self) -> int:
        """State may begin as a number or a NumPy array, and be donated only from the next call."""
        return hash((self.form, *map(type, self.given)))

    def take_result(self, result: Any, summed: Any) -> bool:
        """False if the job's program has failed. The job learns of that when it reads a result."""
        try:
            with jax.transfer_guard("allow"):  # The job's setting is for its own transfers.
                self._take_result(result, summed)
            jax.effects_barrier()  # The step's taps belong to it.
        except jax.errors.JaxRuntimeError:
            if _has_failed(self.new):
                return False
            raise
        return True

    def _take_result(self, result: Any, summed: Any) -> None:
        self.returned = result
        self.new, self.new_structure = self._flatten_outputs(result, self._nodes, self.variables)
        if not self.function.with_sums:
            deleted = {i for i, x in enumerate(self.old) if sums.is_deleted(x)}
            donated, form = self.function.donated, self._typed_form()
            remember(donated, form, deleted.union(donated.get(form, ())))
            for index in deleted & self._kept.keys():
                self.old[index] = self._kept[index]
            self._kept = {}
            summed = sums.compiled_sums_of([x for x in self.new if sums.is_float(x)])
        self.sums = np.asarray(summed)

    def _output_leaf_test(self, nodes: dict[int, Any]) -> Any:
        own = set(map(id, nodes.values()))
        return self._is_leaf and (lambda x: id(x) in own or trees.is_bulk(x))

    def _flatten_outputs(self, result: Any, nodes: dict[int, Any], variables: Any) -> Any:
        leaves, structure = jax.tree.flatten(result, self._output_leaf_test(nodes))
        rest, rest_structure = jax.tree.flatten(variables)
        return leaves + rest, jax.tree_util.treedef_tuple([structure, rest_structure])

    def replace_outputs(self, leaves: dict[int, Any]) -> None:
        new = [leaves.get(index, leaf) for index, leaf in enumerate(self.new)]
        result, variables = self.new_structure.unflatten(new)
        modules.assign(self.variables, variables)
        self.new, self.returned = new, result

    def forget_the_job(self) -> None:
        """A step may wait to be judged, and needs only its checks and its evidence for that."""
        self.function, self.returned, self.new_structure = cast(Any, None), None, None
        self._structure = self._variables_structure = None
        self.arguments, self._values, self.given, self.old, self.new = [], [], [], [], []
        self._nodes, self.variables, self._kept = {}, [], {}

    # What a plan is made of.

    def structure(self) -> Any:
        """Of `old`: a tuple of each argument, and of the variables."""
        parts = [*self._structure.children(), self._variables_structure]
        return jax.tree_util.treedef_tuple(parts)

    def input_names(self) -> list[str]:
        names = [
            f"{name}/{trees.name_of(path)}".rstrip("/")
            for name, value in zip(self.names, self._values, strict=True)
            for path, _ in jax.tree_util.tree_leaves_with_path(value, self._is_leaf)
        ]
        paths = {
            key: f"{names[index]}/{path}".rstrip("/")
            for index, node in reversed(self._nodes.items())
            for key, path in modules.paths_in(node).items()
        }
        names += [
            f"{paths.get(id(variable), 'variable')}/{trees.name_of(path)}"
            for variable in self.variables
            for path, _ in jax.tree_util.tree_leaves_with_path(variable)
        ]
        # An NNX variable, and a linen box, has one leaf with the name "value".
        return [name.removesuffix("/value") for name in names]

    def output_names(self) -> list[str]:
        """Of the leaves of the result."""
        is_leaf = self._output_leaf_test(self._nodes)
        return [
            trees.name_of(path)
            for path, _ in jax.tree_util.tree_leaves_with_path(self.returned, is_leaf)
        ]

    def settings(self) -> int:
        """A hash of the arguments that are no arrays, and so may choose what the function does."""
        if self.function.jit_options:
            return hash(tuple(x.value for x in self.old if type(x) is _Static))
        others = (x for x in self.old if not sums.is_array(x))
        return hash(tuple(repr(x) if type(x) in (*_NUMBERS, str) else type(x) for x in others))

    def array_indexes(self, with_numbers: bool = False) -> list[int]:
        """Of the leaves in `old` that can be traced."""
        return [
            index
            for index, x in enumerate(self.old)
            if (sums.is_array(x) and not _is_text(x)) or (with_numbers and type(x) in _NUMBERS)
        ]

    def as_pure(self, function: Any, indexes: Sequence[int]) -> Callable[[list[Any]], list[Any]]:
        """From those leaves of `old` to the leaves of `new`, with 0 for one that is no array.

        It works on copies of the job's objects.
        """
        count = len(self.old) - self.variable_count

        def pure(arrays: list[Any]) -> list[Any]:
            nodes, run = modules.clone(self._nodes), function
            given = dict(zip(indexes, arrays, strict=True)) | nodes
            others = {i: _unwrapped(x) for i, x in enumerate(self.old) if i not in given}
            if not is_jitted(function):
                copier = copies.Copier()
                run, others = copier.copy_step(function), copier.copy(others)
            leaves = [leaf for _, leaf in sorted((given | others).items())]
            variables = modules.variables_of(nodes)
            modules.assign(variables, self._variables_structure.unflatten(leaves[count:]))
            values = self._structure.unflatten(leaves[:count])
            keywords = dict(zip(self.names[self._count :], values[self._count :], strict=True))
            result = run(*values[: self._count], **keywords)
            outputs = self._flatten_outputs(result, nodes, variables)[0]
            if self.new and len(outputs) != len(self.new):
                raise ValueError("the step returned another structure when it was traced")
            return [x if sums.is_array(x) and not _is_text(x) else 0 for x in outputs]

        return pure


def remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    """The structure of the arguments may be new at every call, so the oldest entry makes room."""
    cache[key] = value
    if len(cache) > _MAX_FORMS:
        cache.pop(next(iter(cache)), None)


def _has_failed(outputs: list[Any]) -> bool:
    try:
        jax.block_until_ready([x for x in outputs if isinstance(x, jax.Array)])
        jax.effects_barrier()
    except jax.errors.JaxRuntimeError:
        return True
    return False


def _unwrapped(leaf: Any) -> Any:
    return leaf.value if type(leaf) is _Static else leaf


def _is_alive(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not leaf.is_deleted()


def _is_text(array: Any) -> bool:
    return not isinstance(array, jax.Array) and array.dtype.kind in "OSUMm"
