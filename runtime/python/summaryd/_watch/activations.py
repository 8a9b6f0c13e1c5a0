"""The result of `summaryd.capture`."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from summaryd._watch import nested
from summaryd._writer import port
from summaryd._writer.writer import SummaryWriter


class Activations(dict[str, Any]):
    """Each output by the name of its module, layer or op, in the order in which they were made.

    Later calls of the same module are `name#2`, `name#3` and so on.
    """

    def __init__(self) -> None:
        self._calls: collections.Counter[str] = collections.Counter()

    def tensors(self) -> dict[str, Any]:
        """The same with tuples and dicts taken apart, as `name[0]` and `name.key`."""
        flat = (leaf for name, value in self.items() for leaf in nested.leaves(value, name, object))
        return {name: value for name, value in flat if isinstance(value, (np.ndarray, np.generic))}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves `tensors()`, for `numpy.load(path)`."""
        with open(path, "wb") as file:
            save_arrays(file, self.tensors())

    def log(
        self,
        writer: SummaryWriter | None = None,
        step: Any = None,
        prefix: str = "activations/",
    ) -> None:
        """Logs a histogram of each. Default: the newest open writer, at its latest step."""
        writer = writer or port.find()
        if writer is None:
            raise ValueError("there is no open writer to log the activations to")
        for name, tensor in self.tensors().items():
            if (values := self._numbers_of(tensor)) is not None:
                writer.add_histogram(
                    prefix + name,
                    values,
                    port.Port(writer).current_step() if step is None else step,
                )

    def _numbers_of(self, tensor: Any) -> Any:
        return None if tensor.dtype.kind in "OSUc" else tensor

    def _add(self, name: str, output: Any) -> None:
        self._calls[name] += 1
        self[name if self._calls[name] == 1 else f"{name}#{self._calls[name]}"] = output


def save_arrays(file: Any, arrays: Mapping[str, Any]) -> None:
    """Like `numpy.savez`, but takes any names, and stores no type that needs pickle or a plugin."""
    import zipfile

    with zipfile.ZipFile(file, "w") as archive:
        for name, value in arrays.items():
            array = np.asarray(value)
            if array.dtype.kind == "O" or array.dtype.isbuiltin == 2:
                array = array.astype(bytes if array.dtype.kind == "O" else np.float32)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)


def matcher(names: str | Sequence[str] | None) -> Callable[[str], object]:
    globs = [names] if isinstance(names, str) else ["*"] if names is None else names
    patterns = (re.escape(glob).replace(r"\*", ".*").replace(r"\?", ".") for glob in globs)
    return re.compile("|".join(patterns)).fullmatch


class Filter:
    """The `names` and `types` of a capture. With no types it takes every instance of `base`."""

    def __init__(self, names: str | Sequence[str] | None, types: Any, base: type = object) -> None:
        self._matches = matcher(names)
        self._kinds = base if types is None else types if isinstance(types, type) else tuple(types)

    def wants(self, name: str, module: Any) -> bool:
        return bool(self._matches(name)) and isinstance(module, self._kinds)

    def refuse(self, names: Sequence[str], what: str = "module") -> NoReturn:
        """For a filter that wants none of the model's `names`."""
        some = ", ".join(names[:5])
        raise ValueError(f"no {what} matches those names and types; the model's begin with {some}")
