"""Taps and watches for TensorFlow. docs/architecture.md says how they get values out of graphs."""
