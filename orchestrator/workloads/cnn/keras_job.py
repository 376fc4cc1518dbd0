"""The small convolutional network in Keras."""

import keras
from keras import layers

from orchestrator.job import Context, KerasJob
from orchestrator.workloads import images, settings_for
from orchestrator.workloads.keras_parts import image_job


def build(ctx: Context) -> KerasJob:
    settings = settings_for("cnn", ctx)
    data, width = images.load(settings, ctx, channels=1, channels_first=False), settings.size
    x = inputs = keras.Input((settings.image_size, settings.image_size, 1))
    for layer in range(settings.depth):
        padding = "same" if layer >= 2 else "valid"  # Added layers keep the image's size.
        x = layers.Conv2D(width * min(layer + 1, 2), 3, padding=padding, activation="relu")(x)
    x = layers.Flatten()(layers.MaxPooling2D(2)(x))
    x = layers.Dense(4 * width, activation="relu")(x)
    return image_job(keras.Model(inputs, layers.Dense(data.classes)(x)), data.batches, settings)
