"""The watch, the taps and `capture` for JAX."""
