"""`watch`, `tap` and `capture` for PyTorch."""
