"""Builds the jobs of the table with Keras, and adds those that are about Keras alone."""

import sys

import keras
import numpy as np
from keras import layers, ops

from support import jobs
from support.jobs import BATCH, DIM, STEPS, Fault, Spec, labels, normal, with_row

softmax = ops.softmax


class Job(Spec):
    def fit(self, callbacks, **options):
        self.model.compile(self.optimizer, self.loss, **options)
        x, y = (part.reshape(-1, *part.shape[2:]) for part in (self.x, self.targets()))
        return self.model.fit(x, y, BATCH, shuffle=False, verbose=0, callbacks=callbacks)


def build(name):
    keras.utils.set_random_seed(0)
    job = Job(*(FAULTY[name].make if name in FAULTY else HEALTHY[name])(sys.modules[__name__]))
    if job.optimizer != "scaled":
        return job
    return job._replace(
        optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0**20, 2)
    )


def dense(name, units, fill=None, half=False, activation=None):
    kernel = "glorot_uniform" if fill is None else keras.initializers.Constant(fill)
    dtype = "mixed_float16" if half else None
    return layers.Dense(units, activation, name=name, kernel_initializer=kernel, dtype=dtype)


def layer(name, function):
    return layers.Lambda(function, name=name)


def block(name, *parts):
    return keras.Sequential(list(parts), name=name)


def chain(*first, outputs=1, half=False):
    return block(
        None, *first, dense("fc", 16, None, half, "relu"), dense("head", outputs, None, half)
    )


def norm(name):
    return layers.BatchNormalization(name=name)


class Bias(layers.Layer):
    def __init__(self, mask):
        super().__init__()
        self.mask = self.add_weight(mask.shape, lambda *_, **__: mask, trainable=False)

    def call(self, scores):
        return scores + self.mask


bias = Bias


class Vae(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = layers.Dense(16, name="encoder")
        self.sampler = layer("sampler", lambda h: h[:, :8] + ops.sqrt(ops.exp(h[:, 8:])))
        self.decoder = layers.Dense(1, name="decoder")

    def call(self, x):
        return self.decoder(self.sampler(self.encoder(x)))


def subclassed(_):
    return Spec(Vae(), with_row(1e4, normal(DIM)))


def shared_tensor(_):
    """Two layers take the tensor, and only one is to blame."""
    pairs = keras.Input((2, DIM))
    embedded = layers.Dense(DIM, name="embed")(pairs)
    distance = layer(
        "distance", lambda p: ops.sqrt(ops.sum(ops.square(p[:, 0] - p[:, 1]), -1, True))
    )
    total = distance(embedded) + layer("spread", lambda p: ops.mean(p, (1, 2))[:, None])(embedded)
    return Spec(keras.Model(pairs, total), with_row(0, normal(2, DIM)))


def padded_sequences(_):
    """A Keras mask has to get through, and the recurrent layer is a loop."""
    tokens = keras.Input((6,), dtype="int32")
    x = layers.Embedding(9, DIM, mask_zero=True)(tokens)
    x = layers.MultiHeadAttention(1, 2)(x, x, use_causal_mask=True)
    x = layers.Dense(3, "softmax")(layers.SimpleRNN(DIM)(layers.Dropout(0.1)(x)))
    data = np.random.randint(1, 9, (STEPS, BATCH, 6))
    data[..., -2:] = 0
    return Spec(keras.Model(tokens, x), data, labels(3), "sparse_categorical_crossentropy", "adam")


FAULTY = jobs.FAULTY | {
    "subclassed": Fault(subclassed, "forward", "sampler", "exp"),
    "shared_tensor": Fault(shared_tensor, "backward", "distance", "sqrt"),
}
HEALTHY = jobs.HEALTHY | {"padded_sequences": padded_sequences}
