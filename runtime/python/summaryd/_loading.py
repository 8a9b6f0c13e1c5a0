"""Loads the extension module, and says what to install if a library that it needs is gone."""

from __future__ import annotations

import importlib

# A build from source links these from the system, whereas a wheel carries them.
_PACKAGES = {"libabsl": "libabsl-dev", "libhwy": "libhwy-dev", "libisal": "libisal-dev"}

try:
    importlib.import_module("summaryd._native")
except ImportError as error:
    missing = [package for name, package in _PACKAGES.items() if name in str(error)]
    if not missing:
        raise
    raise ImportError(
        f"summaryd needs a system library that is missing ({error}). On Debian, run: "
        f"sudo apt-get install {missing[0]}"
    ) from None
