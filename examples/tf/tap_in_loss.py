"""My Keras loss returns NaN, and printing inside it shows nothing."""

from typing import Any

import keras
import numpy as np

import summaryd

writer = summaryd.SummaryWriter("runs/tap_in_loss")


def log_error(truth: Any, prediction: Any) -> Any:
    error = summaryd.tap(keras.ops.log(truth) - prediction, "error", print=True)
    return keras.ops.mean(keras.ops.square(error))


x, y = np.ones((8, 3), np.float32), np.ones((8, 1), np.float32)
y[5] = -1  # In the third batch.

model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
model.compile("sgd", log_error, jit_compile=True)
callback = summaryd.keras.Callback(writer)
model.fit(x, y, batch_size=2, shuffle=False, verbose=0, callbacks=[callback])
