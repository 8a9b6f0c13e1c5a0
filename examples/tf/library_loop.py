"""The library owns the training loop, and I want each batch's images, and a variable by its name.

It trains with TF-Slim, or with --hook in a MonitoredTrainingSession.
"""

import sys

import tensorflow as tf

import summaryd

v1 = tf.compat.v1
v1.disable_eager_execution()  # Or Slim's threads may take themselves for eager.
writer = summaryd.SummaryWriter("runs/library_loop")

with tf.Graph().as_default():
    # Each batch is brighter than the last.
    batches = tf.data.Dataset.range(100).map(
        lambda i: tf.fill([2, 4, 4, 1], (tf.cast(i, tf.float32) + 0.5) / 255)
    )
    images = tf.identity(v1.data.make_one_shot_iterator(batches).get_next(), name="input")
    gain = v1.get_variable("model/gain", initializer=1.0)
    loss = tf.reduce_mean(tf.square(gain * images - 1))
    v1.summary.scalar("brightness", tf.floor(tf.reduce_mean(images) * 255))
    optimizer = v1.train.GradientDescentOptimizer(0.1)

    if "--hook" in sys.argv:
        train_op = optimizer.minimize(loss, v1.train.get_or_create_global_step())
        hook = summaryd.tensorflow.Hook(writer, images=["input"], tensors=["model/gain"])
        with v1.train.MonitoredTrainingSession(hooks=[hook]) as session:
            for _ in range(5):
                session.run(train_op)
    else:
        import tf_slim

        train_op = tf_slim.learning.create_train_op(loss, optimizer)
        train_op = summaryd.tensorflow.wrap_train_op(
            train_op, writer, images=["input"], tensors=["model/gain"]
        )
        tf_slim.learning.train(train_op, "checkpoints", number_of_steps=5)
