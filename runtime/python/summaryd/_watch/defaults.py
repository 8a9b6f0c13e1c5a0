"""Defaults that public signatures show. `options.py` is too slow to import with the package."""

LOG_EVERY = 100
EVIDENCE_MB = 64
