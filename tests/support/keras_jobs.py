"""Tiny Keras jobs with one known fault each, and healthy ones that look like them."""

from typing import NamedTuple

import keras
import numpy as np
from keras import layers, ops

STEPS, BAD, BATCH, DIM = 10, 5, 8, 4
FAULTY, HEALTHY = {}, {}


class Job(NamedTuple):
    model: object
    x: object
    y: object = None
    loss: object = "mse"
    optimizer: object = "sgd"

    def targets(self):
        return normal(1) if self.y is None else self.y

    def fit(self, callbacks, **options):
        self.model.compile(self.optimizer, self.loss, **options)
        x, y = (part.reshape(-1, *part.shape[2:]) for part in (self.x, self.targets()))
        return self.model.fit(x, y, BATCH, shuffle=False, verbose=0, callbacks=callbacks)


def build(name):
    keras.utils.set_random_seed(0)
    return (FAULTY[name][0] if name in FAULTY else HEALTHY[name])()


def faulty(phase, name, op, step=BAD, severity="critical"):
    """`op` is None for bad data."""
    return lambda make: FAULTY.setdefault(make.__name__, (make, (severity, step, phase, name), op))


def healthy(make):
    HEALTHY[make.__name__] = make


def normal(*shape):
    return np.random.normal(size=(STEPS, BATCH, *shape)).astype(np.float32)


def labels(classes):
    return np.random.randint(classes, size=(STEPS, BATCH))


def chain(*first, outputs=1, **options):
    fc = layers.Dense(16, "relu", name="fc", **options)
    return keras.Sequential([*first, fc, layers.Dense(outputs, name="head", **options)])


def layer(name, function):
    return layers.Lambda(function, name=name)


@faulty("input", "x", None)
def nan_input_row():
    x = normal(DIM)
    x[BAD, 3, 1] = np.nan
    return Job(chain(), x)


@faulty("input", "y", None)
def inf_target():
    y = normal(1)
    y[BAD, 2] = np.inf
    return Job(chain(), normal(DIM), y)


@faulty("loss", "loss", "Log")
def log_zero_loss():
    x = normal(DIM)
    x[BAD, 0] *= 1e5
    y = np.eye(3, dtype=np.float32)[labels(3)]
    return Job(chain(outputs=3), x, y, lambda y, z: -ops.sum(y * ops.log(ops.softmax(z)), -1))


@faulty("backward", "distance", "Sqrt")
def sqrt_zero_grad():
    x = normal(2, DIM)
    x[BAD, 4] = 0
    pairs = keras.Input((2, DIM))
    embedded = layers.Dense(DIM, name="embed")(pairs)
    distance = layer(
        "distance", lambda p: ops.sqrt(ops.sum(ops.square(p[:, 0] - p[:, 1]), -1, True))
    )
    # Two layers take the tensor, and only one is to blame.
    total = distance(embedded) + layer("spread", lambda p: ops.mean(p, (1, 2))[:, None])(embedded)
    return Job(keras.Model(pairs, total), x)


@faulty("forward", "attn", "Sub")
def fully_masked_row():
    def attend(x):
        scores = ops.where(ops.all(x == 0, -1)[:, None], -np.inf, x @ ops.swapaxes(x, 1, 2))
        weights = ops.exp(scores - ops.max(scores, -1, True))
        return ops.mean(weights / ops.sum(weights, -1, True) @ x, 1)

    x = normal(6, DIM)
    x[:, :, -2:] = 0
    x[BAD, 6] = 0
    return Job(chain(layer("attn", attend)), x)


class Vae(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = layers.Dense(16, name="encoder")
        self.sampler = layer("sampler", lambda h: h[:, :8] + ops.sqrt(ops.exp(h[:, 8:])))
        self.decoder = layers.Dense(1, name="decoder")

    def call(self, x):
        return self.decoder(self.sampler(self.encoder(x)))


@faulty("forward", "sampler", "Exp")
def vae_exp_overflow():
    x = normal(DIM)
    x[BAD, 0] *= 1e4
    return Job(Vae(), x)


@faulty("forward", "up", "MatMul")
def fp16_activation_overflow():
    x = normal(DIM) / 100
    x[BAD, 0] = 1e4
    up = layers.Dense(
        16, name="up", kernel_initializer=keras.initializers.Constant(10), dtype="mixed_float16"
    )
    return Job(chain(up), x)


@faulty("forward", "block/standardize", "RealDiv")
def zero_std():
    x = normal(DIM)
    x[BAD, 7] = 1
    standardize = layer("standardize", lambda x: (x - ops.mean(x, -1, True)) / ops.std(x, -1, True))
    return Job(chain(keras.Sequential([standardize], name="block")), x)


@faulty("forward", "features", "Log", severity="warning")
def scrubbed_nan():
    x = abs(normal(DIM)) + 0.5
    x[BAD, 0, 0] = -1
    return Job(chain(layer("features", ops.log), layer("scrub", ops.nan_to_num)), x)


@faulty("forward", "norm/moving_variance", None)
def batchnorm_poisoned():
    x = normal(DIM)
    x[BAD, 0, 0] = 1e20
    return Job(chain(layers.BatchNormalization(name="norm")), x)


@faulty("update", "net_head_kernel_velocity", "Square")
def adam_state_overflow():
    x = normal(DIM)
    x[BAD, 0] = 1e12
    model = keras.Sequential([layers.Dense(1, name="head")], name="net")
    return Job(model, x, optimizer="adam")


@healthy
def loss_scaler_skips():
    """The scale starts too high, so gradients overflow until it has come down."""
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0**20, 2)
    return Job(chain(dtype="mixed_float16"), normal(DIM), optimizer=optimizer)


@healthy
def masked_logits():
    x = normal(DIM)
    x[:, :, 0] = np.arange(STEPS)[:, None] >= BAD
    inputs = keras.Input((DIM,))
    illegal = (inputs[:, :1] > 0) & (np.arange(4) == 3)
    mask = layer("mask", lambda pair: ops.where(pair[1], -np.inf, pair[0]))
    model = keras.Model(inputs, layers.Softmax()(mask([chain(outputs=4)(inputs), illegal])))
    return Job(model, x, labels(3), "sparse_categorical_crossentropy")


class Bias(layers.Layer):
    def __init__(self, fill):
        super().__init__()
        mask = np.triu(np.full((DIM, DIM), fill, np.float32), 1)
        self.mask = self.add_weight((DIM, DIM), lambda *_, **__: mask, trainable=False)

    def call(self, scores):
        return scores + self.mask


def biased(fill):
    first = layers.Dense(DIM), Bias(fill), layers.Softmax(), layers.Flatten()
    return Job(chain(*first), normal(DIM, DIM))


@healthy
def mask_weight():
    return biased(-np.inf)


@healthy
def huge_finite_values():
    return biased(np.finfo(np.float32).min)


@healthy
def nan_as_missing_target():
    y = normal(1)
    y[BAD:, ::3] = np.nan
    return Job(chain(), normal(DIM), y, lambda y, z: ops.square(z - ops.where(ops.isnan(y), z, y)))


@healthy
def padded_sequences():
    """A Keras mask has to get through, and the recurrent layer is a loop."""
    tokens = keras.Input((6,), dtype="int32")
    x = layers.Embedding(9, DIM, mask_zero=True)(tokens)
    x = layers.MultiHeadAttention(1, 2)(x, x, use_causal_mask=True)
    x = layers.Dense(3, "softmax")(layers.SimpleRNN(DIM)(layers.Dropout(0.1)(x)))
    data = np.random.randint(1, 9, (STEPS, BATCH, 6))
    data[..., -2:] = 0
    return Job(keras.Model(tokens, x), data, labels(3), "sparse_categorical_crossentropy", "adam")
