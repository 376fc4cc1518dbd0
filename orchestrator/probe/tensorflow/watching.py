"""In a watch, Keras's `fit` gets short epochs and short validation passes, and tells how long they really are."""

import inspect
import math
import time
from typing import Any

import tensorflow as tf

from orchestrator.patching import around
from orchestrator.profiling.journal import Journal

MOST_VALIDATION_BATCHES = 20


def install(journal: Journal, keras: Any) -> None:
    def fit(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        given = bound.arguments
        batch, split = given.get("batch_size") or 32, given.get("validation_split") or 0
        steps = given.get("steps_per_epoch") or _batches(given.get("x"), batch, 1 - split)
        batch = given.get("validation_batch_size") or batch
        held_out = _batches(given.get("x"), batch, split) if split else _batches(given.get("validation_data"), batch, 1)
        held_out = given.get("validation_steps") or held_out
        if steps:
            journal.found.epoch_steps = steps / journal.schedule.accumulation
            if steps > journal.schedule.epoch_batches:
                given.update(steps_per_epoch=journal.schedule.epoch_batches, epochs=max(given.get("epochs", 1), 4))
        if cut := max(0, (held_out or 0) - MOST_VALIDATION_BATCHES):
            given["validation_steps"] = MOST_VALIDATION_BATCHES
        ends: list[float] = []

        def validated(_: Any) -> None:
            journal.step.left_out_s += cut * (ends[-1] - ends[0]) / (len(ends) - 1) if ends[1:] else 0
            ends.clear()

        timer = keras.callbacks.LambdaCallback(
            on_test_batch_end=lambda *_, **__: ends.append(time.perf_counter()), on_test_end=validated
        )
        for callback in given.get("callbacks") or ():
            if isinstance(callback, keras.callbacks.ModelCheckpoint) and isinstance(callback.save_freq, int):
                callback.save_freq = journal.declared("checkpoint", callback.save_freq)
        given["callbacks"] = [*(given.get("callbacks") or ()), timer]
        journal.setting("validation", "validation_data", "validation_split")
        return original(*bound.args, **bound.kwargs)

    def checkpoints(original: Any, /, *args: Any, **kwargs: Any) -> None:
        journal.setting("checkpoint", "save_freq")
        original(*args, **kwargs)

    around(keras.Model, "fit", fit)
    around(keras.callbacks.ModelCheckpoint, "__init__", checkpoints)


def _batches(data: Any, batch: int, share: float) -> int | None:
    """None where the data do not tell."""
    if isinstance(data, tf.data.Dataset):
        return max(0, int(data.cardinality())) or None
    first = tf.nest.flatten(data)[0]
    if hasattr(first, "shape"):
        return math.ceil(first.shape[0] * share / batch)
    return len(first) if hasattr(first, "__len__") else None
