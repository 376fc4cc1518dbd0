"""A job of your own, in Keras. It holds nothing about parallelism."""

import keras
from digits_data import batches
from keras.layers import Dense

from orchestrator import Context, KerasJob


def build(ctx: Context) -> KerasJob:
    width = ctx.model_size or 128
    return KerasJob(
        model=keras.Sequential([keras.Input((64,)), Dense(width, "relu"), Dense(width, "relu"), Dense(10)]),
        data=batches(ctx),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        optimizer=keras.optimizers.SGD(learning_rate=0.1),
    )
