"""Keras jobs whose right answers are known."""

import keras
import numpy as np
from plants import FEATURES, Plants

from orchestrator import KerasJob


def net(library, ballast=0):
    class Ballast(library.layers.Layer):
        def build(self, _):
            self.values = self.add_weight(name="values", shape=(ballast,), initializer="zeros")

        def call(self, x):
            return x + self.values[0]

    layers = [library.Input((FEATURES,)), library.layers.Dense(6, "tanh"), library.layers.Dense(1)]
    return library.Sequential(layers + [Ballast()] * bool(ballast))


def planted(ctx, library=keras):
    import tensorflow as tf

    plants = Plants(ctx)

    def nap(_):
        plants.step()
        return np.float32(0)

    def loss(y_true, y_pred):  # A plain function, which Keras does not divide by the number of replicas.
        napped = tf.numpy_function(nap, [tf.stop_gradient(y_pred)], tf.float32, stateful=False)
        error, zero = tf.reduce_mean(tf.square(tf.cast(y_pred, tf.float32) - y_true), -1), tf.reshape(napped, ())
        # Added, the nap can overlap the exchange. As a factor, the gradients wait for it as for real compute.
        return error * (1 + zero) if plants.get("serial") else error + zero

    data = plants
    if plants.get("dataset"):
        spec = tuple(tf.TensorSpec((None, width)) for width in (FEATURES, 1))
        data = tf.data.Dataset.from_generator(plants.__iter__, output_signature=spec).prefetch(16)
    model = net(library, int(plants.get("gradient_mb") * 250_000))
    if plants.get("least"):
        model = library.Sequential([library.Input((FEATURES,)), library.layers.Dense(1, use_bias=False)])
    return KerasJob(model, data, loss, library.optimizers.SGD(0.05))


def beside_a_gpu(ctx):
    """Keras is made to see one, and so to choose as it would there."""
    import tensorflow as tf

    listed = tf.config.list_physical_devices
    tf.config.list_physical_devices = lambda *kind: listed(*kind) if kind else [tf.config.PhysicalDevice("", "GPU")]
    print("TF32", tf.config.experimental.tensor_float_32_execution_enabled())

    def loss(y_true, y_pred):
        print("XLA", tf.__internal__.get_enclosing_xla_context() is not None)
        return tf.square(y_pred - y_true)

    return planted(ctx) if ctx.params.get("calls_python") else KerasJob(net(keras), Plants(ctx), loss)


def keeps_the_gpu_busy(ctx):
    """Small batches, which the model repeats into much work."""
    wide = [keras.layers.Dense(4096) for _ in range(8)]
    layers = [keras.layers.RepeatVector(2048), *wide, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
    return KerasJob(keras.Sequential([keras.Input((FEATURES,)), *layers]), Plants(ctx), "mse")


def tells_its_collective(ctx):
    import tensorflow as tf

    print("COLLECTIVE", type(tf.distribute.get_strategy().extended._cross_device_ops).__name__)
    return planted(ctx)


def legacy(ctx):
    import tf_keras

    return planted(ctx, tf_keras)


def portable(ctx):
    """Keras 3 alone, and so for either framework."""
    model = net(keras)
    random = np.random.default_rng(1)
    model.set_weights([random.normal(size=weight.shape) / 2 for weight in model.weights])
    return KerasJob(model, Plants(ctx), "mse", keras.optimizers.SGD(0.05))
