"""I want every activation during inference, without rebuilding TensorFlow."""

import keras
import numpy as np
import tensorflow as tf

import summaryd

x = np.ones((2, 4), np.float32)
hidden, head = keras.layers.Dense(8, "relu", name="hidden"), keras.layers.Dense(3, name="head")
model = keras.Sequential([keras.Input((4,)), hidden, head])

with summaryd.capture(model) as activations:
    model.predict(x, verbose=0)
print({name: value.shape for name, value in activations.items()})

with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    features = tf.compat.v1.placeholder(tf.float32, (None, 4))
    total = tf.reduce_sum(tf.nn.relu(features - 2, name="low") + tf.nn.relu(features, name="high"))
    with summaryd.capture(session, types="Relu") as activations:
        session.run(total, {features: x})
print({name: float(value.sum()) for name, value in activations.items()})
