"""The exceptions that summaryd defines, and its warnings."""

import functools

from summaryd import _native

warn_once = functools.cache(_native.warn)


class Stopped(RuntimeError):
    """A rule with `stop = true` asks the job to end.

    One logging call raises it for each such incident, after it has logged its summary.

    Attributes:
        incident: The id that `summaryd explain` takes.
    """

    __module__ = "summaryd"

    def __init__(self, message: str, incident: str = "") -> None:
        super().__init__(message)
        self.incident = incident


class NonFiniteError(FloatingPointError):
    """A watch with `on_nonfinite="raise"` found damage. Its incident is already recorded."""

    __module__ = "summaryd"


class Refused(ValueError):
    """The watch cannot do what it was asked to. The guard lets this error through to the job."""
