"""Taps for JAX."""
