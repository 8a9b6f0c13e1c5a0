"""The oldest release of each framework that `watch`, `tap` and `capture` work with.

The writer works with any release.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Iterator

from summaryd._process.import_lock import importing

FLOORS = {
    "torch": (2, 5),
    "tensorflow": (2, 16),
    "keras": (3, 4),
    "jax": (0, 6, 2),  # Earlier ones drop the callbacks of a scan that is differentiated.
    "lightning": (2, 2),
    "pytorch_lightning": (2, 2),
    "transformers": (4, 57),
}


def require(*packages: str) -> None:
    """Raises RuntimeError if one of the packages has been imported, and is too old."""
    for package in packages:
        _check(package, str(getattr(sys.modules.get(package), "__version__", "")))


@functools.cache  # An eager tap asks at each call.
def _check(package: str, version: str) -> None:
    numbers = tuple(map(int, re.findall(r"\d+", version)))
    if numbers and numbers < FLOORS[package]:
        floor = ".".join(map(str, FLOORS[package]))
        raise RuntimeError(
            f"summaryd needs {package} {floor} or later to watch, tap or capture, and this is "
            f"{version}. SummaryWriter works with any release"
        )


@contextlib.contextmanager
def importing_for(*packages: str) -> Iterator[None]:
    """For the import of a backend, which looks up the private APIs that it cannot do without."""
    require(*packages)
    with importing:
        try:
            yield
        except (AttributeError, ImportError) as error:
            raise RuntimeError(
                f"summaryd cannot watch, tap or capture with this release of {packages[0]}: {error}"
            ) from error
