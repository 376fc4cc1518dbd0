"""Keras jobs with known answers."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator import Context, KerasJob


class _Batches:
    def __init__(self, x: Any, y: Any, stall_s: float = 0) -> None:
        self._batch, self._stall_s = (x, y), stall_s

    def __iter__(self) -> Iterator[Any]:
        while True:
            time.sleep(self._stall_s)
            yield self._batch


def averaged(ctx: Context, stall_s: float = 0) -> KerasJob:
    """Build a job in which rank r's gradient is -(r + 1), so that rank 0's second loss is the ranks' mean."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    ones = np.ones((ctx.batch_per_worker, 1), "float32")
    data = _Batches(ones, -(1 + ctx.rank) * ones, stall_s)
    return KerasJob(model, data, lambda target, output: tf.reduce_sum(target * output, -1), keras.optimizers.SGD(1.0))


def stalled(ctx: Context) -> KerasJob:
    """Build a job whose data loading sleeps for `params.planted_s` before each batch."""
    return averaged(ctx, ctx.params["planted_s"])


def mantissa_bits(ctx: Context) -> KerasJob:
    """Build a job whose loss is the number of mantissa bits that survive a matrix product."""
    model = keras.Sequential(
        [keras.Input((23,)), keras.layers.Dense(23, use_bias=False, kernel_initializer="identity")]
    )
    values = np.tile(1 + 0.5 ** np.arange(1, 24), (ctx.batch_per_worker, 1)).astype("float32")

    def loss(_: Any, output: Any) -> Any:
        output = tf.cast(output, "float32")
        return tf.reduce_sum(0 * output + tf.cast(output == values, "float32"), -1)

    return KerasJob(model, _Batches(values, values), loss)


def too_large(ctx: Context) -> KerasJob:
    """Build a job that runs out of memory in its first step."""

    def loss(_: Any, output: Any) -> Any:
        return output + tf.reduce_max(tf.random.uniform([2**24, 2**24]))

    return replace(averaged(ctx), loss=loss)
