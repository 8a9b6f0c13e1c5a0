"""The writer's larger modules, each imported at its first use, as in `lazy.arrays`.

NumPy alone takes longer to import than all of summaryd.
"""

import importlib
from typing import TYPE_CHECKING

from summaryd._process.import_lock import importing

if TYPE_CHECKING:
    from summaryd._backends.torch import device as device
    from summaryd._writer import arrays as arrays
    from summaryd._writer import drawing as drawing
    from summaryd._writer import file_writer as file_writer
    from summaryd._writer import plugins as plugins
    from summaryd._writer import projector as projector
else:

    def __getattr__(name: str) -> object:
        if name not in ("arrays", "device", "drawing", "file_writer", "plugins", "projector"):
            raise AttributeError(name)
        package = "_backends.torch" if name == "device" else "_writer"
        with importing:
            module = globals()[name] = importlib.import_module(f"summaryd.{package}.{name}")
        return module
