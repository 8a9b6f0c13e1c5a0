"""What the Keras callback adds to a step, beside TensorFlow's own tools."""

import statistics

from verdicts import verdict

ROUNDS = 15

# Each tool has a process of its own, since TensorFlow's apply to all that is traced after them.
JOB = """
import time, keras, numpy as np, tensorflow as tf
from keras import layers

def mlp():
    hidden = [layers.Dense(512, "relu") for _ in range(6)]
    return keras.Sequential([keras.Input((512,)), *hidden, layers.Dense(1)]), (256, 512)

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
    '''Answers each line of stdin with the median time of an epoch's steps.'''

    def on_epoch_begin(self, epoch, logs=None):
        sys.stdin.readline()
        self.times = []

    def on_train_batch_begin(self, batch, logs=None):
        self.times.append(time.perf_counter())

    def on_epoch_end(self, epoch, logs=None):
        print(np.median(np.diff(self.times)), flush=True)

tool, make, xla, rounds = os.environ["CASE"].split(",")
w = summaryd.SummaryWriter("run")
prepare(tool, globals()[make], xla == "True")
model.fit(data, steps_per_epoch=12, epochs=int(rounds), verbose=0, callbacks=[Turns(), *callbacks])
"""


def epoch(child):
    print(file=child.process.stdin, flush=True)
    return float(child.read_line())


def keras(box):
    for make in ("mlp", "convolutions"):
        for xla in (False, True):
            # TensorFlow's own do not compile under XLA.
            tools = [
                "none",
                "control",
                "summaryd",
                *([] if xla else ["enable_check_numerics", "Debugger V2"]),
            ]
            children = {
                tool: box.start(JOB, {"CASE": f"{tool},{make},{xla},{ROUNDS + 1}"})
                for tool in tools
            }
            rounds = [
                {tool: epoch(child) for tool, child in children.items()} for _ in range(ROUNDS + 1)
            ][1:]
            plain = statistics.median(one["none"] for one in rounds)
            print(f"{make}{', with XLA' * xla}: a plain step takes {plain * 1e3:.1f} ms")
            for tool in tools[1:]:
                added = statistics.median(one[tool] / one["none"] for one in rounds) - 1
                goal = f" (goal 10%: {verdict(added <= 0.1)})" if tool == "summaryd" else ""
                print(f"  {tool:24} {added:+7.1%}{goal}", flush=True)
            for child in children.values():
                child.finish()
