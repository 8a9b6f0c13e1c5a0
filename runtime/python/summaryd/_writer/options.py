"""Converts a writer's arguments to the forms that C++ takes."""

from __future__ import annotations

import operator
import os
import re
import sys
from typing import Any

from summaryd import _native


def local_folder(log_dir: Any) -> str | None:
    """The folder that `log_dir` means, with "~" and "file://" resolved. None for another URL."""
    path = _native.local_path(os.fsencode(restore_url(log_dir)))
    return None if path is None else os.fsdecode(path)


def restore_url(log_dir: Any) -> Any:
    """`Path("s3://bucket")` has lost one of its slashes."""
    if isinstance(log_dir, os.PathLike):
        return re.sub(r"^(?!file:)([a-z][a-z0-9+]+:/)(?!/)", r"\1/", os.fsdecode(log_dir))
    return log_dir


def jax_rank() -> int | None:
    """JAX may find its peers with no variable that shows it. Its public API starts a device."""
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if state is None or (getattr(state, "num_processes", None) or 1) < 2:
        return None
    os.environ["_SUMMARYD_COORDINATOR"] = str(getattr(state, "coordinator_address", ""))
    return int(state.process_id)


def to_bytes(name: str, value: str | os.PathLike[str] | None) -> bytes:
    try:
        return b"" if value is None else os.fsencode(value)
    except TypeError:
        raise TypeError(f"{name} must be a str, not {type(value).__name__}") from None


def to_int(name: str, value: int | None) -> int | None:
    if value is None:
        return None
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{name} is not a 64-bit integer")
    return number
