"""Fast TensorBoard summaries that survive a crash and raise an alert on NaN."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from summaryd._dispatch import capture, tap, watch
from summaryd._native import VERSION as __version__
from summaryd._process.errors import NonFiniteError, Stopped
from summaryd._writer.writer import SummaryWriter

__all__ = ["NonFiniteError", "Stopped", "SummaryWriter", "__version__", "capture", "tap", "watch"]

if _TYPE_CHECKING:
    from summaryd import jax as jax
    from summaryd import keras as keras
    from summaryd import lightning as lightning
    from summaryd import tensorflow as tensorflow
    from summaryd import transformers as transformers
else:

    def __getattr__(name: str) -> object:
        """Imports a module that needs a framework when it is first named."""
        if name in ("jax", "keras", "lightning", "tensorflow", "transformers"):
            return __import__(f"summaryd.{name}", fromlist=[name])
        raise AttributeError(f"module 'summaryd' has no attribute {name!r}")
