"""Keras on JAX fits a convolutional classifier, and then only its head."""

import os

import _marks
import numpy as np

os.environ["KERAS_BACKEND"] = "jax"

import keras
from keras import layers


def main():
    images = np.random.rand(48, 6, 6, 1).astype("float32")
    labels = np.random.randint(3, size=48)
    base = keras.Sequential([layers.Conv2D(4, 3), layers.BatchNormalization(), layers.ReLU()])
    model = keras.Sequential(
        [keras.Input((6, 6, 1)), base, layers.Flatten(), layers.Dropout(0.2), layers.Dense(3)]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"])
    history = model.fit(images, labels, batch_size=12, epochs=2, validation_split=0.25, verbose=0)
    _marks.result("history", history.history)
    _marks.phase("fitted")
    base.trainable = False
    model.compile("sgd", loss)
    model.fit(images, labels, batch_size=12, verbose=0)
    _marks.result("weights", model.get_weights())
    _marks.result("logits", model.predict(images[:4], verbose=0))
    _marks.phase("tuned")


keras.utils.set_random_seed(0)
main()
keras.backend.clear_session()
_marks.phase("dropped")
