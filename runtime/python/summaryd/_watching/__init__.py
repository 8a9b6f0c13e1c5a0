"""`watch`, `tap` and `capture` for PyTorch. These modules gather; C++ judges."""
