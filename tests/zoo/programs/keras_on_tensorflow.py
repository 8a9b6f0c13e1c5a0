"""Keras on TensorFlow fits a model with two inputs from tf.data, saves it, and loads it again."""

import os

import _marks
import numpy as np

os.environ["KERAS_BACKEND"] = "tensorflow"

import keras
import tensorflow as tf
from keras import layers


def make_model():
    words, prices = keras.Input((5,), dtype="int32", name="words"), keras.Input((2,), name="prices")
    text = layers.GlobalAveragePooling1D()(layers.Embedding(20, 4, mask_zero=True)(words))
    hidden = layers.Dense(8, "relu", kernel_regularizer="l2")(layers.concatenate([text, prices]))
    return keras.Model({"words": words, "prices": prices}, layers.Dense(1, "sigmoid")(hidden))


def main():
    inputs = {
        "words": np.random.randint(20, size=(48, 5), dtype="int32"),
        "prices": np.random.randn(48, 2).astype("float32"),
    }
    labels = (inputs["prices"][:, :1] > 0).astype("float32")
    data = tf.data.Dataset.from_tensor_slices((inputs, labels)).shuffle(48, seed=0).batch(8)
    model = make_model()
    model.compile(keras.optimizers.Adam(0.01, clipnorm=1.0), "binary_crossentropy")
    stop = keras.callbacks.EarlyStopping("loss", restore_best_weights=True)
    history = model.fit(data, epochs=3, shuffle=False, callbacks=[stop], verbose=0)
    _marks.result("history", history.history)
    _marks.phase("fitted")
    model.save("model.keras")
    _marks.result("chances", keras.saving.load_model("model.keras")(inputs))
    _marks.phase("loaded")


if _marks.EAGER:
    tf.config.run_functions_eagerly(True)
keras.utils.set_random_seed(0)
tf.config.experimental.enable_op_determinism()
main()
keras.backend.clear_session()
_marks.phase("dropped")
