"""Defaults that public signatures show. `options.py` is too slow to import with the package."""

from typing import Final

REPLAY = True
LAYERS_EVERY = None
OPS = False
ON_NONFINITE: Final = "alert"
SKIP_SPIKES = False
LOG_EVERY = 100
EVIDENCE_MB = 64
