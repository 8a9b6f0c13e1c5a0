"""I want a tensor in my custom layer that doesn't feed its output."""

from typing import Any

import keras
import numpy as np

import summaryd

writer = summaryd.SummaryWriter("runs/unused_tensor")


class Gate(keras.layers.Layer):  # type: ignore[misc]
    def call(self, x: Any) -> Any:
        summaryd.tap(keras.ops.argmax(x, axis=-1), "gate/choice", histogram=True, print=True)
        return keras.ops.softmax(x)


model = keras.Sequential([keras.Input((3,)), Gate(), keras.layers.Dense(1)])
model.compile("sgd", "mse")
x, y = np.eye(3, dtype=np.float32)[[2, 0, 1, 1]], np.ones((4, 1), np.float32)
callback = summaryd.keras.Callback(writer)
model.fit(x, y, batch_size=2, shuffle=False, verbose=0, callbacks=[callback])
