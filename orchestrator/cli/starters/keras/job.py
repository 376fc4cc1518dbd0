"""A Keras job. Put your own model, data and loss here; the sweep adds the parallelism."""

import keras
import numpy as np
import tensorflow as tf

from orchestrator import Context, KerasJob


def build(ctx: Context) -> KerasJob:
    """Runs once in every training process, under the strategy's scope. `ctx` holds the values of one point."""
    width = ctx.model_size or 256
    hidden = [keras.layers.Dense(width, activation="relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10)])

    # Use your real input pipeline: it is often what keeps a job from scaling. Each process reads its own share.
    random = np.random.default_rng([ctx.seed, ctx.rank])
    samples = 32 * ctx.batch_per_worker
    arrays = random.standard_normal((samples, 64), dtype="float32"), random.integers(10, size=samples)
    data = tf.data.Dataset.from_tensor_slices(arrays).batch(ctx.batch_per_worker, drop_remainder=True)

    return KerasJob(
        model=model,
        data=data,
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        optimizer=keras.optimizers.SGD(ctx.params.get("lr", 0.01)),
    )
