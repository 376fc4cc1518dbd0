"""The built-in workloads in Keras, a function each. `torch_jobs` has the same ones in PyTorch."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import keras
import tensorflow as tf
from keras import layers, ops

from orchestrator.job import Context, KerasJob
from orchestrator.workloads import images, networks, settings_for, table
from orchestrator.workloads.batches import Batches, Points, Pool, count_tokens, sequences
from orchestrator.workloads.networks import EMBEDDING_STD, Convolution, heads
from orchestrator.workloads.params import Settings

sgd = partial(keras.optimizers.SGD, learning_rate=networks.SGD_LEARNING_RATE)
class_loss = partial(keras.losses.SparseCategoricalCrossentropy, from_logits=True)


def feed(batches: Batches, settings: Settings) -> Iterable[Any]:
    """Wrap the batches in a `tf.data` pipeline that works as a DataLoader would, unless `feed` is `generator`."""
    if settings.feed == "generator":
        return batches
    if isinstance(batches, Pool):
        dataset = tf.data.Dataset.from_tensor_slices((batches.inputs, batches.targets))
        dataset = dataset.repeat(len(batches) // batches.distinct)
    else:
        dataset = _loaded_in_python(batches, settings.loader_workers)
    if settings.loader_workers:
        dataset = dataset.prefetch(2 * settings.loader_workers)  # As far ahead as a DataLoader reads.
    options = tf.data.Options()
    options.autotune.enabled = False  # It would add threads and prefetching that `loader_workers` didn't ask for.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.with_options(options)


def _loaded_in_python(batches: Batches, threads: int) -> tf.data.Dataset:
    """Make a dataset that calls back into Python for each batch, on this many threads."""
    example = batches[0]

    def load(step: tf.Tensor) -> tuple[tf.Tensor, ...]:
        arrays = tf.numpy_function(batches.__getitem__, [step], [part.dtype for part in example], stateful=False)
        return tuple(tf.ensure_shape(array, part.shape) for array, part in zip(arrays, example, strict=True))

    return tf.data.Dataset.range(len(batches)).map(load, num_parallel_calls=threads or None)


def image_job(model: keras.Model, batches: Batches, settings: Settings) -> KerasJob:
    loss = keras.losses.BinaryCrossentropy(from_logits=True) if settings.multi_label else class_loss()
    return KerasJob(model, feed(batches, settings), loss, optimizer=sgd())


def convolution(x: Any, channels: int, kernel: int, stride: int, padding: int, **options: Any) -> Any:
    """Apply a convolution that pads evenly, as PyTorch does. With a stride, Keras's `same` pads one side more."""
    same = stride == 1 and padding == kernel // 2
    if padding and not same:
        x = layers.ZeroPadding2D(padding)(x)
    return layers.Conv2D(channels, kernel, stride, "same" if same else "valid", **options)(x)


class Polynomial(keras.Layer):
    """A polynomial with `size` trained coefficients, evaluated by Horner's rule."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.coefficients = self.add_weight(shape=(size,), initializer="zeros")

    def call(self, x: Any) -> Any:
        y = ops.zeros_like(x)
        for coefficient in ops.unstack(ops.convert_to_tensor(self.coefficients)):
            y = y * x + coefficient
        return y


def polynomial(ctx: Context) -> KerasJob:
    settings = settings_for("polynomial", ctx)
    model = keras.Sequential([keras.Input((1,)), Polynomial(settings.size)])
    return KerasJob(model, feed(Points(ctx), settings), keras.losses.MeanSquaredError(), optimizer=sgd())


def mlp(ctx: Context) -> KerasJob:
    settings = settings_for("mlp", ctx)
    batches, outputs = table.load(settings, ctx)
    hidden = [layers.Dense(settings.size, activation="relu") for _ in range(settings.depth)]
    model = keras.Sequential([keras.Input(batches.inputs.shape[-1:]), *hidden, layers.Dense(outputs)])
    loss = class_loss() if outputs > 1 else keras.losses.Huber()
    return KerasJob(model, feed(batches, settings), loss, optimizer=sgd())


def stacked(name: str, ctx: Context, channels: int) -> KerasJob:
    """Build the job of a plain convolutional network, from its description in `networks.STACKS`."""
    settings = settings_for(name, ctx)
    batches, classes = images.load(settings, ctx, channels=channels, channels_first=False)
    convolutions, hidden = networks.STACKS[name](settings)
    x = inputs = keras.Input((settings.image_size, settings.image_size, channels))
    for conv in convolutions:
        x = convolution(x, conv.channels, conv.kernel, conv.stride, conv.padding, activation="relu")
        window = min(conv.pool, x.shape[1])  # A small image runs out of pixels before the last pooling.
        if window:
            x = layers.MaxPooling2D(window, strides=2)(x)
    x = layers.Flatten()(x)
    for width in hidden:
        x = layers.Dense(width, activation="relu")(x)
    return image_job(keras.Model(inputs, layers.Dense(classes)(x)), batches, settings)


cnn = partial(stacked, "cnn", channels=1)
alexnet = partial(stacked, "alexnet", channels=3)


def normalised(x: Any, conv: Convolution, scale: str = "ones") -> Any:
    """Apply a convolution and batch normalisation, with PyTorch's constants."""
    x = convolution(x, conv.channels, conv.kernel, conv.stride, conv.kernel // 2, use_bias=False)
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, gamma_initializer=scale)(x)


def residual(inputs: Any, path: list[Convolution], shortcut: Convolution | None) -> Any:
    x = inputs
    for conv in path[:-1]:
        x = layers.ReLU()(normalised(x, conv))
    x = normalised(x, path[-1], scale="zeros")  # Each block starts as its shortcut, so that any depth trains.
    skipped = normalised(inputs, shortcut) if shortcut else inputs
    return layers.ReLU()(layers.Add()([x, skipped]))


def resnet(ctx: Context) -> KerasJob:
    settings = settings_for("resnet", ctx)
    batches, classes = images.load(settings, ctx, channels=3, channels_first=False)
    stem = networks.resnet_stem(settings)
    inputs = keras.Input((settings.image_size, settings.image_size, 3))
    x = layers.ReLU()(normalised(inputs, stem))
    if stem.pool:
        x = layers.MaxPooling2D(stem.pool, strides=2)(layers.ZeroPadding2D(1)(x))
    for path, shortcut in networks.resnet_blocks(settings):
        x = residual(x, path, shortcut)
    x = layers.GlobalAveragePooling2D()(x)
    return image_job(keras.Model(inputs, layers.Dense(classes)(x)), batches, settings)


class Embeddings(keras.Layer):
    """Token and position embeddings. With `to_logits`, the same token table turns activations into logits."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        normal = partial(keras.initializers.RandomNormal, stddev=EMBEDDING_STD)
        self.tokens = self.add_weight((settings.vocabulary, settings.size), normal())
        self.positions = self.add_weight((settings.sequence_length, settings.size), normal())

    def call(self, x: Any, to_logits: bool = False) -> Any:
        if to_logits:
            return ops.einsum("bsw,vw->bsv", x, self.tokens)
        return ops.take(self.tokens, x, axis=0) + self.positions


class CausalAttention(keras.Layer):
    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.length = length
        self.width = width
        self.heads = heads(width)

    def call(self, x: Any) -> Any:
        parts = ops.reshape(x, (-1, self.length, self.heads, 3, self.width // self.heads))
        attended = ops.dot_product_attention(*ops.unstack(parts, axis=3), is_causal=True)
        return ops.reshape(attended, (-1, self.length, self.width))

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], self.width)


def norm(x: Any) -> Any:
    return layers.LayerNormalization(epsilon=1e-5)(x)


def block(x: Any, length: int, width: int) -> Any:
    """Apply one pre-norm transformer block."""
    query_key_value = layers.Dense(3 * width)(norm(x))
    attended = CausalAttention(length, width)(query_key_value)
    x = layers.Add()([x, layers.Dense(width)(attended)])
    hidden = layers.Dense(4 * width, activation="gelu")(norm(x))
    return layers.Add()([x, layers.Dense(width)(hidden)])


def transformer(ctx: Context) -> KerasJob:
    settings = settings_for("transformer", ctx)
    tokens = keras.Input((settings.sequence_length,), dtype="int64")
    embeddings = Embeddings(settings)
    x = embeddings(tokens)
    for _ in range(settings.depth):
        x = block(x, settings.sequence_length, settings.size)
    return KerasJob(
        model=keras.Model(tokens, embeddings(norm(x), to_logits=True)),
        data=feed(sequences(settings.sequence_length, settings.vocabulary, ctx), settings),
        loss=class_loss(),
        optimizer=keras.optimizers.Adam(networks.ADAM_LEARNING_RATE, epsilon=1e-8),
        count=count_tokens,
        unit="tokens",
    )
