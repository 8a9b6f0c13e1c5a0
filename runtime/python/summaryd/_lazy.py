"""Imports the array code on first use, since NumPy takes longer to import than all the rest."""

from __future__ import annotations

import functools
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
def arrays() -> Any:
    with importing:
        from summaryd import _arrays

    return _arrays
