"""Fast TensorBoard summaries that survive a crash and raise an alert on NaN."""

from summaryd._errors import Stopped
from summaryd._native import VERSION as __version__
from summaryd._writer import SummaryWriter

__all__ = ["Stopped", "SummaryWriter", "__version__"]
