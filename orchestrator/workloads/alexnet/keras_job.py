"""AlexNet in Keras."""

import keras
from keras import layers

from orchestrator.job import Context, KerasJob
from orchestrator.workloads import images, settings_for
from orchestrator.workloads.alexnet.layout import CONVOLUTIONS, DENSE_WIDTHS, pool_window
from orchestrator.workloads.keras_parts import convolution, image_job


def build(ctx: Context) -> KerasJob:
    settings = settings_for("alexnet", ctx)
    data, width = images.load(settings, ctx, channels=3, channels_first=False), settings.size
    x = inputs = keras.Input((settings.image_size, settings.image_size, 3))
    for conv in CONVOLUTIONS:
        x = convolution(x, conv.widths * width, conv.kernel, conv.stride, conv.padding, activation="relu")
        if conv.pooled:
            x = layers.MaxPooling2D(pool_window(x.shape[1]), strides=2)(x)
    x = layers.Flatten()(x)
    for _ in range(2):
        x = layers.Dense(DENSE_WIDTHS * width, activation="relu")(x)
    return image_job(keras.Model(inputs, layers.Dense(data.classes)(x)), data.batches, settings)
