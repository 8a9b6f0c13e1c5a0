"""What the Keras callback adds to a step, beside TensorFlow's own tools."""

from verdicts import compare_in_turns

# Each tool has a process of its own, since TensorFlow's apply to all that is traced after them.
JOB = """
import time, keras, numpy as np, tensorflow as tf
from keras import layers

def mlp():
    hidden = [layers.Dense(512, "relu") for _ in range(6)]
    return keras.Sequential([keras.Input((512,)), *hidden, layers.Dense(1)]), (256, 512)

def large_batch():
    return mlp()[0], (2048, 512)

def convolutions():
    blocks = [[layers.Conv2D(32, 3), layers.BatchNormalization(), layers.ReLU()] for _ in range(3)]
    end = layers.GlobalAveragePooling2D(), layers.Dense(1)
    return keras.Sequential([keras.Input((24, 24, 3)), *sum(blocks, []), *end]), (32, 24, 24, 3)

def prepare(tool, make, xla):
    global model, data, callbacks
    if tool == "enable_check_numerics":
        tf.debugging.enable_check_numerics()
    elif tool == "Debugger V2":
        tf.debugging.experimental.enable_dump_debug_info("dump", "FULL_HEALTH", 1000)
    model, shape = make()
    model.compile("adam", "mse", jit_compile=xla)
    batch = np.random.rand(*shape).astype("float32"), np.ones(shape[0], "float32")
    data = tf.data.Dataset.from_tensors(batch).repeat()
    callbacks = [summaryd.keras.Callback(w)] if tool == "summaryd" else []

class Turns(keras.callbacks.Callback):
    '''Answers each line of stdin with the time of a step. On JAX only an epoch's end waits.'''

    def on_epoch_begin(self, epoch, logs=None):
        sys.stdin.readline() or sys.exit()
        self.times = []

    def on_train_batch_begin(self, batch, logs=None):
        self.times.append(time.perf_counter())

    def on_epoch_end(self, epoch, logs=None):
        mean, median = (time.perf_counter() - self.times[0]) / 12, np.median(np.diff(self.times))
        print(mean if keras.backend.backend() == "jax" else median, flush=True)

w = summaryd.SummaryWriter("run")
prepare(os.environ["TOOL"], globals()[os.environ["MODEL"]], os.environ["XLA"] == "True")
model.fit(data, steps_per_epoch=12, epochs=1000, verbose=0, callbacks=[Turns(), *callbacks])
"""


def keras(box):
    for model in ("mlp", "large_batch", "convolutions"):
        for backend, xla in (
            ("tensorflow", False),
            ("tensorflow", True),
            ("jax", True),
            ("torch", False),
        ):
            # TensorFlow's own tools do not compile under XLA.
            peers = ["enable_check_numerics", "Debugger V2"] * (backend == "tensorflow" and not xla)
            env = {"MODEL": model, "XLA": str(xla), "KERAS_BACKEND": backend}
            compare_in_turns(
                box, f"{model} on {backend}{', with XLA' * xla}", JOB, env, peers, 0.08
            )
