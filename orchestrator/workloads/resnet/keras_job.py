"""ResNet in Keras."""

from typing import Any

import keras
from keras import layers

from orchestrator.job import Context, KerasJob
from orchestrator.workloads import images, settings_for
from orchestrator.workloads.keras_parts import convolution, image_job
from orchestrator.workloads.resnet.layout import Convolution, blocks, shrinks_first, stem


def normalised(x: Any, conv: Convolution, scale: str = "ones") -> Any:
    x = convolution(x, conv.channels, conv.kernel, conv.stride, conv.kernel // 2, use_bias=False)
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, gamma_initializer=scale)(x)


def block(inputs: Any, path: list[Convolution], shortcut: Convolution | None) -> Any:
    x = inputs
    for conv in path[:-1]:
        x = layers.ReLU()(normalised(x, conv))
    x = normalised(x, path[-1], scale="zeros")  # Each block starts as its shortcut, so that any depth trains.
    return layers.ReLU()(layers.Add()([x, normalised(inputs, shortcut) if shortcut else inputs]))


def build(ctx: Context) -> KerasJob:
    settings = settings_for("resnet", ctx)
    data = images.load(settings, ctx, channels=3, channels_first=False)
    inputs = keras.Input((settings.image_size, settings.image_size, 3))
    x = layers.ReLU()(normalised(inputs, stem(settings.size, settings.image_size)))
    if shrinks_first(settings.image_size):
        x = layers.MaxPooling2D(3, strides=2)(layers.ZeroPadding2D(1)(x))
    for path, shortcut in blocks(settings.size, settings.depth):
        x = block(x, path, shortcut)
    x = layers.GlobalAveragePooling2D()(x)
    return image_job(keras.Model(inputs, layers.Dense(data.classes)(x)), data.batches, settings)
