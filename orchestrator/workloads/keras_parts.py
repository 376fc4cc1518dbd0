"""What the Keras built-ins share. `torch_parts` is its twin."""

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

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
