"""Imports our larger modules on first use, since NumPy alone takes longer than all the rest."""

from __future__ import annotations

import functools
import importlib
import os
import threading
from typing import Any

# A child that was forked in the middle of another thread's import would wait on it for ever.
importing = threading.RLock()
os.register_at_fork(
    before=importing.acquire,
    after_in_parent=importing.release,
    after_in_child=importing.release,
)


@functools.cache
def load(name: str) -> Any:
    """The module summaryd._`name`."""
    with importing:
        return importlib.import_module(f"summaryd._{name}")
