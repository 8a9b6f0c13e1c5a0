"""One table of tiny jobs for Flax and Keras: faulty ones, and healthy ones that look like them.

Each takes `fw`, the module that builds a framework's layers: `flax_jobs` or `keras_jobs`.
"""

import re
from typing import NamedTuple

import numpy as np

STEPS, BAD, BATCH, DIM = 10, 5, 8, 4
FAULTY, HEALTHY = {}, {}


class Spec(NamedTuple):
    model: object
    x: object
    y: object = None
    loss: object = "mse"
    optimizer: object = "sgd"

    def targets(self):
        return normal(1) if self.y is None else self.y


class Fault(NamedTuple):
    make: object
    phase: str
    name: str  # A pattern, as is `op`, since frameworks spell them differently.
    op: str | None  # None for bad data.

    def misses(self, incident, with_op=True):
        """What the incident has wrong."""
        first = incident["first"]
        wanted = {"step": str(BAD), "phase": self.phase, "name": self.name}
        if self.op and with_op:
            wanted |= {"op": self.op, "source": r".*tests/(support/\w*jobs|tf/tape_test)\.py:\d+"}
        found = {key: str((first | {"step": incident["step"]}).get(key)) for key in wanted}
        return {key: x for key, x in found.items() if not re.fullmatch(wanted[key], x, re.I)}


def faulty(*truth):
    return lambda make: FAULTY.setdefault(make.__name__, Fault(make, *truth))


def healthy(make):
    HEALTHY[make.__name__] = make


def normal(*shape):
    return np.random.normal(size=(STEPS, BATCH, *shape)).astype(np.float32)


def labels(classes):
    return np.random.randint(classes, size=(STEPS, BATCH))


def with_row(value, x):
    x[BAD, 3] = value
    return x


@faulty("input", "x", None)
def nan_input_row(fw):
    return Spec(fw.chain(), with_row(np.nan, normal(DIM)))


@faulty("input", "y", None)
def inf_target(fw):
    return Spec(fw.chain(), normal(DIM), with_row(np.inf, normal(1)))


@faulty("loss", "loss", "log")
def log_zero_loss(fw):
    def loss(y, z):
        return -fw.ops.sum(y * fw.ops.log(fw.softmax(z)), -1)

    y = np.eye(3, dtype=np.float32)[labels(3)]
    return Spec(fw.chain(outputs=3), with_row(1e5, normal(DIM)), y, loss)


@faulty("backward", "distance", "sqrt")
def sqrt_zero_grad(fw):
    def distance(p):
        return fw.ops.sqrt(fw.ops.sum(fw.ops.square(p[:, 0] - p[:, 1]), -1, keepdims=True))

    model = fw.chain(fw.dense("embed", DIM), fw.layer("distance", distance))
    return Spec(model, with_row(0, normal(2, DIM)))


@faulty("forward", "root", "pow")
def where_hides_nan(fw):
    root = fw.layer("root", lambda x: fw.ops.where(x > 0, fw.ops.power(x, 0.5), 0.0))
    return Spec(fw.chain(fw.dense("gain", DIM, fill=1), root), with_row(-9, abs(normal(DIM)) + 1))


@faulty("forward", "attn", "sub")
def fully_masked_row(fw):
    def attend(x, ops=fw.ops):
        scores = ops.where(ops.all(x == 0, -1)[:, None], -np.inf, x @ ops.swapaxes(x, 1, 2))
        weights = ops.exp(scores - ops.max(scores, -1, keepdims=True))
        return ops.mean(weights / ops.sum(weights, -1, keepdims=True) @ x, 1)

    x = normal(6, DIM)
    x[:, :, -2:] = 0
    return Spec(fw.chain(fw.layer("attn", attend)), with_row(0, x))


@faulty("forward", "sampler", "exp")
def vae_exp_overflow(fw):
    sampler = fw.layer("sampler", lambda h: h[:, :8] + fw.ops.sqrt(fw.ops.exp(h[:, 8:])))
    return Spec(fw.chain(fw.dense("encoder", 16), sampler), with_row(1e4, normal(DIM)))


@faulty("forward", "up", "matmul|dot_general|_to_copy")  # On PyTorch, Keras casts a wider product.
def fp16_activation_overflow(fw):
    return Spec(fw.chain(fw.dense("up", 16, fill=10, half=True)), with_row(1e4, normal(DIM) / 100))


@faulty("forward", "block/standardize", "(real)?div")
def zero_std(fw):
    def standardize(x):
        return (x - fw.ops.mean(x, -1, keepdims=True)) / fw.ops.std(x, -1, keepdims=True)

    block = fw.block("block", fw.layer("standardize", standardize))
    return Spec(fw.chain(block), with_row(1, normal(DIM)))


@faulty("forward", "angle", "acos")
def acos_out_of_range(fw):
    return Spec(
        fw.chain(fw.layer("angle", lambda x: fw.ops.arccos(x))), with_row(1.2, np.tanh(normal(DIM)))
    )


@faulty("forward", ".*norm/(moving_variance|var)", ".*(square|pow|mul|var|batch_norm).*")
def batchnorm_poisoned(fw):
    x = normal(DIM)
    x[BAD, 0, 0] = 1e20
    return Spec(fw.chain(fw.norm("norm")), x)


@faulty("update", ".*(head_kernel_velocity|nu/head/kernel)", "square|(integer_)?pow|mul")
def adam_state_overflow(fw):
    return Spec(fw.block("net", fw.dense("head", 1)), with_row(1e12, normal(DIM)), optimizer="adam")


@healthy
def loss_scaler_skips(fw):
    """The scale starts too high, so gradients overflow until it has come down."""
    return Spec(fw.chain(half=True), normal(DIM), optimizer="scaled")


@healthy
def masked_logits(fw):
    def mask(z):
        return fw.ops.where(np.arange(4) == 3, -np.inf, z)

    model = fw.block("net", fw.dense("fc", 4), fw.layer("mask", mask), fw.layer("p", fw.softmax))
    return Spec(model, normal(DIM), labels(3), "sparse_categorical_crossentropy")


def biased(fw, fill):
    bias = fw.bias(np.triu(np.full((DIM, DIM), fill, np.float32), 1))
    pool = fw.layer("pool", lambda x: fw.softmax(x)[:, -1])
    return Spec(fw.chain(fw.dense("scores", DIM), bias, pool), normal(DIM, DIM))


@healthy
def mask_weight(fw):
    return biased(fw, -np.inf)


@healthy
def huge_finite_values(fw):
    return biased(fw, np.finfo(np.float32).min)


@healthy
def nan_as_missing_target(fw):
    y = normal(1)
    y[BAD:, ::3] = np.nan
    return Spec(
        fw.chain(), normal(DIM), y, lambda y, z: (z - fw.ops.where(fw.ops.isnan(y), z, y)) ** 2
    )


@healthy
def batchnorm(fw):
    return Spec(fw.chain(fw.dense("wide", 8), fw.norm("norm")), normal(DIM) * 100, optimizer="adam")
