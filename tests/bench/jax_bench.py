"""What a watch adds to a Flax step, beside JAX's own tools."""

from verdicts import compare_in_turns

JOB = """
import time, flax.linen as nn, jax, numpy as np, optax
from flax.training.train_state import TrainState
from jax.experimental import checkify

class Mlp(nn.Module):
    shape = 384, 512

    @nn.compact
    def __call__(self, x):
        for _ in range(6):
            x = nn.relu(nn.Dense(512)(x))
        return x

class Transformer(nn.Module):
    shape = 32, 64, 128

    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
            x += nn.Dense(128)(nn.gelu(nn.Dense(512)(nn.LayerNorm()(x))))
        return x

def train_step(state, x):
    loss, grads = jax.value_and_grad(lambda w: (state.apply_fn(w, x) ** 2).mean())(state.params)
    return state.apply_gradients(grads=grads), loss

def checked(*args, step=jax.jit(checkify.checkify(train_step, checkify.float_checks))):
    error, result = step(*args)
    error.throw()
    return result

tool, model = os.environ["TOOL"], globals()[os.environ["MODEL"]]()
jax.config.update("jax_debug_nans", tool == "jax_debug_nans")
x = jax.random.normal(jax.random.key(0), model.shape)
params = model.init(jax.random.key(0), x)
state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-5))
step = checked if tool == "checkify" else jax.jit(train_step)
if tool == "summaryd":
    step = summaryd.jax.watch(step, writer=summaryd.SummaryWriter("run"))
for _ in sys.stdin:
    started = time.perf_counter()
    for _ in range(10):
        state, loss = step(state, x)
    loss.block_until_ready()
    print((time.perf_counter() - started) / 10, flush=True)
"""


def jax(box):
    for model in ("Mlp", "Transformer"):
        compare_in_turns(box, model, JOB, {"MODEL": model}, ["jax_debug_nans", "checkify"], 0.05)
