"""Where did the NaN start? Pass --ops to learn the op and the line as well as the layer."""

import sys
from typing import Any

import keras
import numpy as np

import summaryd

writer = summaryd.SummaryWriter("runs/first_nan")


class Length(keras.layers.Layer):  # type: ignore[misc]
    def call(self, x: Any) -> Any:
        return keras.ops.sqrt(keras.ops.sum(x * x, axis=-1, keepdims=True))


x = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)
x[42] = 0  # The root's slope is infinite there, although the loss is finite.

embed = keras.layers.Dense(4, use_bias=False, name="embed")
model = keras.Sequential([keras.Input((4,)), embed, Length(name="length")])
model.compile("adam", "mse")
callback = summaryd.keras.Callback(writer, ops="--ops" in sys.argv)
model.fit(x, np.ones(64), batch_size=8, shuffle=False, verbose=0, callbacks=[callback])
