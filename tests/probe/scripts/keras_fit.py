"""Keras's fit under MirroredStrategy."""

import argparse

import keras
import numpy as np
import tensorflow as tf

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--steps-per-execution", type=int, default=1)
args = parser.parse_args()

strategy = tf.distribute.MirroredStrategy()
x = np.random.rand(512, 16).astype("float32")
with strategy.scope():
    model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1)])
    model.compile("adam", "mse", steps_per_execution=args.steps_per_execution)
model.fit(
    x,
    x.sum(1),
    batch_size=args.batch_size * strategy.num_replicas_in_sync,
    epochs=100_000,
    validation_data=(x[:20], x[:20].sum(1)),
    callbacks=[keras.callbacks.ModelCheckpoint("model.keras")],
    verbose=0,
)
