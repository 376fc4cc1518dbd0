"""The MLP in Keras."""

import keras
from keras import layers

from orchestrator.job import Context, KerasJob
from orchestrator.workloads import settings_for
from orchestrator.workloads.keras_parts import class_loss, feed, sgd
from orchestrator.workloads.mlp.data import load


def build(ctx: Context) -> KerasJob:
    settings = settings_for("mlp", ctx)
    task = load(settings, ctx)
    hidden = [layers.Dense(settings.size, activation="relu") for _ in range(settings.depth)]
    return KerasJob(
        model=keras.Sequential([keras.Input((task.features,)), *hidden, layers.Dense(task.outputs)]),
        data=feed(task.batches, settings),
        loss=class_loss() if task.outputs > 1 else keras.losses.Huber(),
        optimizer=sgd(),
    )
