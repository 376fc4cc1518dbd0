"""In a profile, Keras's `fit` gets short epochs and short validation passes, and tells how long they really are."""

import math
import sys
import time
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from orchestrator.entry_points import Layer
from orchestrator.hooks import builders
from orchestrator.profiling.journal import Journal

MOST_VALIDATION_BATCHES = 20
FEWEST_EPOCHS = 4
KERAS_DEFAULT_BATCH = 32


def install(journal: Journal) -> None:
    """Patch Keras's `fit` to run short epochs and validation passes, and to tell the journal their real lengths."""

    def checkpoint_built(callback: builders.Construction) -> None:
        journal.setting("checkpoint", callback.origin.place, "save_freq")

    builders.KERAS_FIT.before(Layer.PROFILE, partial(_shorten_fit, journal))
    builders.KERAS_CHECKPOINT.before(Layer.PROFILE, checkpoint_built)


def _shorten_fit(journal: Journal, fit: builders.Construction) -> None:
    library = keras if isinstance(fit.instance, keras.Model) else sys.modules["tf_keras"]
    journal.setting("validation", fit.origin.place, "validation_data", "validation_split")
    with fit.by_name() as arguments:
        _shorten_epochs(journal, arguments)
        batches_cut = _shorten_validation(arguments)
        if isinstance(arguments.get("validation_freq"), int) and arguments["validation_freq"] > 1:
            journal.profile.periods_in_epochs["validation"] = arguments["validation_freq"]
            arguments["validation_freq"] = 1
        callbacks = list(arguments.get("callbacks") or ())
        for callback in callbacks:
            if isinstance(callback, library.callbacks.ModelCheckpoint) and isinstance(callback.save_freq, int):
                callback.save_freq = journal.declared("checkpoint", callback.save_freq)
        arguments["callbacks"] = [*callbacks, _validation_timer(journal, library, batches_cut)]


def _shorten_epochs(journal: Journal, arguments: dict[str, Any]) -> None:
    batch = arguments.get("batch_size") or KERAS_DEFAULT_BATCH
    training_share = 1 - (arguments.get("validation_split") or 0)
    batches = arguments.get("steps_per_epoch") or _batches(arguments.get("x"), batch, training_share)
    if not batches:
        return
    journal.profile.epoch_steps = batches / journal.schedule.accumulation
    if batches > journal.schedule.epoch_batches:
        arguments["steps_per_epoch"] = journal.schedule.epoch_batches
        arguments["epochs"] = max(arguments.get("epochs", 1), FEWEST_EPOCHS)


def _shorten_validation(arguments: dict[str, Any]) -> int:
    """Cut a long validation pass, and return the number of batches that it loses."""
    batch = arguments.get("validation_batch_size") or arguments.get("batch_size") or KERAS_DEFAULT_BATCH
    if arguments.get("validation_steps"):
        batches = arguments["validation_steps"]
    elif arguments.get("validation_split"):
        batches = _batches(arguments.get("x"), batch, arguments["validation_split"])
    else:
        batches = _batches(arguments.get("validation_data"), batch, 1)
    if batches <= MOST_VALIDATION_BATCHES:
        return 0
    arguments["validation_steps"] = MOST_VALIDATION_BATCHES
    return int(batches - MOST_VALIDATION_BATCHES)


def _validation_timer(journal: Journal, library: Any, batches_cut: int) -> Any:
    """Make a Keras callback that estimates the time of the skipped validation batches from those that ran."""
    ends: list[float] = []

    def batch_ended(*_: Any, **__: Any) -> None:
        ends.append(time.perf_counter())

    def pass_ended(_: Any) -> None:
        if len(ends) > 1:
            batch_s = (ends[-1] - ends[0]) / (len(ends) - 1)
            journal.step.left_out_s += batches_cut * batch_s
        ends.clear()

    return library.callbacks.LambdaCallback(on_test_batch_end=batch_ended, on_test_end=pass_ended)


def _batches(data: Any, batch: int, share: float) -> int:
    """Count the batches in a share of what `fit` was given. Return 0 if the data do not tell."""
    if isinstance(data, tf.data.Dataset):
        return max(0, int(data.cardinality()))
    first = tf.nest.flatten(data)[0]
    if hasattr(first, "shape"):
        return math.ceil(first.shape[0] * share / batch)
    return len(first) if hasattr(first, "__len__") else 0
