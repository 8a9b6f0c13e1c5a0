"""Fast TensorBoard summaries that survive a crash and raise an alert on NaN."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from summaryd import _lazy
from summaryd._errors import NonFiniteError, Stopped
from summaryd._native import VERSION as __version__
from summaryd._tap import tap
from summaryd._writer import SummaryWriter

__all__ = ["NonFiniteError", "Stopped", "SummaryWriter", "__version__", "tap"]

if _TYPE_CHECKING:
    from summaryd._watching.capture import capture as capture
    from summaryd._watching.watch import watch as watch
else:

    def __getattr__(name: str) -> object:
        """What needs a framework is imported when it is first named."""
        if name in ("watch", "capture"):
            return getattr(_lazy.load(f"watching.{name}"), name)
        if name in ("lightning", "transformers"):
            return __import__(f"summaryd.{name}", fromlist=[name])
        raise AttributeError(f"module 'summaryd' has no attribute {name!r}")
