"""Keras's fit on a small CNN."""

import keras
import numpy as np
from clock import Clock
from keras import layers

clock = Clock()


class Timer(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.model.stop_training = clock.tick(64)


convolutions = [layers.Conv2D(16, 3, activation="relu"), layers.MaxPool2D(), layers.Conv2D(32, 3, activation="relu")]
model = keras.Sequential([keras.Input((32, 32, 3)), *convolutions, layers.Flatten(), layers.Dense(10, "softmax")])
model.compile("sgd", "sparse_categorical_crossentropy")
images, labels = np.random.rand(4096, 32, 32, 3).astype("float32"), np.random.randint(10, size=4096)
model.fit(images, labels, batch_size=64, epochs=100_000, callbacks=[Timer()], verbose=0)
