"""Tells the user's own source files from those of libraries."""

import functools
import os
import sys

OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


@functools.cache
def is_library(path: str) -> bool:
    return (
        path.startswith((OURS, _STANDARD_LIBRARY, "<frozen"))
        or not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))
        or os.path.dirname(path) == os.path.dirname(sys.executable)  # A package's entry script.
    )
