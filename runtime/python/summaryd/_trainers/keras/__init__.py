"""All that knows Keras: its layers and variables, `fit` on each backend, and the tape loop."""
