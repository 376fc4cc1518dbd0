"""Ray Train's TensorflowTrainer, with Keras's fit."""

import os
import sys

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # Keras 3's fit fails on several workers.

import numpy as np
import tensorflow as tf
from ray.train import ScalingConfig
from ray.train.tensorflow import TensorflowTrainer


def train(config):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    x = np.random.rand(1024, 16).astype("float32")
    data = tf.data.Dataset.from_tensor_slices((x, x.sum(1))).repeat()
    with strategy.scope():
        layers = tf.keras.layers
        model = tf.keras.Sequential([tf.keras.Input((16,)), layers.Dense(32, "relu"), layers.Dense(1)])
        model.compile("sgd", "mse")
    model.fit(
        data.batch(config["batch_size"] * strategy.num_replicas_in_sync), steps_per_epoch=100, epochs=100_000, verbose=0
    )


TensorflowTrainer(
    train, train_loop_config={"batch_size": int(sys.argv[-1])}, scaling_config=ScalingConfig(num_workers=4)
).fit()
