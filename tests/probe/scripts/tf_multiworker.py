"""A compiled loop under MultiWorkerMirroredStrategy, which fetches its batches inside the graph."""

import json
import os
import sys

import keras
import tensorflow as tf

workers = len(json.loads(os.environ["TF_CONFIG"])["cluster"]["worker"])
batch_size = int(sys.argv[-1])
strategy = tf.distribute.MultiWorkerMirroredStrategy()


def dataset(context):
    x = tf.random.uniform((1024, 16), seed=context.input_pipeline_id)
    return tf.data.Dataset.from_tensor_slices((x, tf.reduce_sum(x, 1, keepdims=True))).repeat().batch(batch_size)


with strategy.scope():
    model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1)])
    optimizer = keras.optimizers.SGD(0.001)


@tf.function
def train_step(iterator):
    def on_replica(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(model(x, training=True) - y)) / (batch_size * workers)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return strategy.reduce("SUM", strategy.run(on_replica, next(iterator)), axis=None)


iterator = iter(strategy.distribute_datasets_from_function(dataset))
for _ in range(10_000_000):
    train_step(iterator)
