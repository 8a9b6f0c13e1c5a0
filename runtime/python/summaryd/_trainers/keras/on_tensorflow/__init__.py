"""Keras models on TensorFlow, in `fit` and in a GradientTape loop."""
