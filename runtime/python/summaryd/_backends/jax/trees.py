"""Flattens the job's pytrees at a cost that follows their arrays, and names their leaves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from summaryd._watch import nested

_LONG = 32
_ARRAYS = (jax.Array, jax.core.Tracer, np.ndarray)


def is_bulk(value: Any) -> bool:
    """A long container with no arrays, such as a batch of texts. It is taken as one leaf."""
    is_long = isinstance(value, (list, tuple, dict)) and len(value) > _LONG
    return is_long and not nested.find(value, _ARRAYS, objects=True)


def name_of(path: Sequence[Any]) -> str:
    return str(jax.tree_util.keystr(tuple(path), simple=True, separator="/"))
