"""Keeps a replay from showing in the job's output, or in its random numbers."""

from __future__ import annotations

import builtins
import contextlib
import logging
import random
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from summaryd import _native
from summaryd._process import patches

_OUTPUTS = (builtins, "print"), (logging.Logger, "handle"), (warnings, "_showwarnmsg")


def _unless_replaying(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    return None if _native.is_replaying() else original(*args, **kwargs)


@contextlib.contextmanager
def quietly(*more_outputs: tuple[Any, str]) -> Iterator[None]:
    """Drops the replaying thread's lines and warnings, which the job has shown already.

    Afterwards Python's and NumPy's generators are as they were. `more_outputs` has functions of a
    framework that print, each as its owner and its name.
    """
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        for owner, name in (*_OUTPUTS, *more_outputs):
            undo.enter_context(patches.wrap(owner, name, _unless_replaying))
        yield
