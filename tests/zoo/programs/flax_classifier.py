"""Flax and optax train a classifier with dropout, in a jitted step that donates its state."""

import functools

import _marks
import flax.linen as nn
import jax
import optax
from flax.training.train_state import TrainState


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        x = nn.Dropout(0.1, deterministic=not training)(nn.relu(nn.Dense(16)(x)))
        return nn.Dense(3)(x)


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state, key):
    data_key, dropout_key = jax.random.split(key)
    x = jax.random.normal(data_key, (16, 6))

    def loss_of(params):
        logits = state.apply_fn({"params": params}, x, True, rngs={"dropout": dropout_key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, x[:, :3].argmax(1)).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


def main():
    model = Classifier()
    params = model.init(jax.random.key(0), jax.numpy.ones((1, 6)), False)["params"]
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(0.01))
    for step in range(20):
        state, loss = train_step(state, jax.random.PRNGKey(step))
    _marks.result("loss", loss)
    _marks.result("weights", state.params)
    _marks.phase("trained")


main()
_marks.phase("dropped")
