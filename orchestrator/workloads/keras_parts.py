"""What the Keras built-ins share. `torch_parts` is its twin."""

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from orchestrator.job import KerasJob
from orchestrator.workloads.batches import Batches, Pool
from orchestrator.workloads.params import Settings


def feed(batches: Batches, settings: Settings) -> Iterable[Any]:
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
    example = batches[0]

    def load(step: tf.Tensor) -> tuple[tf.Tensor, ...]:
        arrays = tf.numpy_function(batches.__getitem__, [step], [part.dtype for part in example], stateful=False)
        return tuple(tf.ensure_shape(array, part.shape) for array, part in zip(arrays, example, strict=True))

    return tf.data.Dataset.range(len(batches)).map(load, num_parallel_calls=threads or None)


def sgd() -> keras.optimizers.Optimizer:
    return keras.optimizers.SGD(learning_rate=0.02)


def class_loss() -> keras.losses.Loss:
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def image_job(model: keras.Model, batches: Batches, settings: Settings) -> KerasJob:
    loss = keras.losses.BinaryCrossentropy(from_logits=True) if settings.multi_label else class_loss()
    return KerasJob(model, feed(batches, settings), loss, optimizer=sgd())


def convolution(x: Any, channels: int, kernel: int, stride: int, padding: int, **options: Any) -> Any:
    """Pads evenly, as PyTorch does. With a stride, Keras's `same` pads one side more than the other."""
    same = stride == 1 and padding == kernel // 2
    if padding and not same:
        x = keras.layers.ZeroPadding2D(padding)(x)
    return keras.layers.Conv2D(channels, kernel, stride, "same" if same else "valid", **options)(x)
