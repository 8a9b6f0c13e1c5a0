"""A pruned trial and a Ctrl-C end Keras's fit early. The model is then compiled anew, and used."""

import contextlib
import os

import _marks
import numpy as np

os.environ["KERAS_BACKEND"] = "jax"

import keras


class Pruned(Exception):
    pass


class Interrupt(keras.callbacks.Callback):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def on_epoch_end(self, epoch, logs=None):
        if epoch == 1:
            raise self.error


def trial(error, x, y):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with contextlib.suppress(error):
        model.fit(x, y, batch_size=8, epochs=5, verbose=0, callbacks=[Interrupt(error)])
    _marks.phase(f"ended by {error.__name__}")
    model.compile("adam", "mae")
    _marks.result("error", model.evaluate(x, y, verbose=0))
    _marks.result("weights", model.get_weights())


keras.utils.set_random_seed(0)
x = np.random.randn(32, 4).astype("float32")
for error in (Pruned, KeyboardInterrupt):
    trial(error, x, x[:, :1])
_marks.phase("dropped")
