"""What works on every Keras backend."""
