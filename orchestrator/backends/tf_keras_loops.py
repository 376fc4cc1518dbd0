"""Keras's own loops, for `options: {loop: ...}`."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from orchestrator.backends.session import Loop
from orchestrator.errors import Unsupported

if TYPE_CHECKING:
    from orchestrator.backends.tf_session import TensorFlowSession

ENDLESS = 2**31 - 1


def prepare(session: "TensorFlowSession") -> None:
    """Raise `Unsupported` for settings that `fit` or `train_on_batch` cannot run. Build Keras 3's loss if needed."""
    if session.setup.grad_accumulation > 1 or session.setup.options.get("compression", "none") != "none":
        raise Unsupported(f"Keras's {session.loop} can neither accumulate nor compress gradients. Use loop: step.")
    if session.setup.context.world_size > 1 and session.keras is keras:
        raise Unsupported(f"Keras 3's {session.loop} fails under the multi-worker strategy. Use loop: step.")
    if session.loop == "fit" and session.job.count:
        raise Unsupported("count= cannot see the batches inside Keras's fit. Use loop: step.")
    if session.loop == "train_on_batch" and session.setup.context.world_size > 1:
        raise Unsupported("tf-keras's train_on_batch splits one batch over all workers. Use loop: fit or step.")
    if session.loop == "train_on_batch" and session.keras is keras and session.distributed:
        with session.strategy.scope():  # Keras 3 cannot build its loss from a batch that is spread over replicas.
            session.job.model.test_on_batch(*session.first_batch)


def train_on_batch(session: "TensorFlowSession", batches: list[Any]) -> None:
    """Take one step with Keras's `train_on_batch`, given one batch for each replica."""
    if session.keras is keras:  # Keras 3 would hand the whole of a plain batch to every replica.
        batch = session.spread(batches)
    else:
        batch = tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *map(session.tensors, batches))
    session.last_loss = session.job.model.train_on_batch(*batch, return_dict=True)["loss"]


def fit(session: "TensorFlowSession", loop: Loop) -> None:
    """Train with Keras's `fit`, which is called again whenever a window switches between real and replayed batches.

    It fetches batches inside its graph, so the wait for data is not seen, and samples must be counted there too.
    """
    model = session.job.model
    with session.strategy.scope():
        seen = tf.Variable(
            0,
            dtype=tf.int64,
            trainable=False,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.SUM,
        )
    train_step = model.train_step

    def counting_step(batch: Any) -> Any:
        seen.assign_add(tf.shape(tf.nest.flatten(batch)[0], tf.int64)[0])
        return train_step(batch)

    object.__setattr__(model, "train_step", counting_step)

    class Timer(session.keras.callbacks.Callback):  # type: ignore[name-defined]
        counted = 0
        going_on = True
        replaying = False

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            total = sum(int(part) for part in getattr(seen, "values", [seen]))
            session.last_loss = logs["loss"]
            self.going_on = loop.step_done(total - self.counted)
            self.counted = total
            model.stop_training = not self.going_on or loop.replay != self.replaying

    timer = Timer()
    # Keras 3 otherwise calls back from a pool of threads, while training goes on.
    timer.async_safe = False
    while timer.going_on:
        timer.replaying = loop.replay
        dataset = _ring(session) if loop.replay else _real(session, loop.stream())
        distributed = session.strategy.distribute_datasets_from_function(lambda _, chosen=dataset: chosen)
        model.fit(
            distributed if session.distributed else dataset, steps_per_epoch=ENDLESS, callbacks=[timer], verbose=0
        )


def _real(session: "TensorFlowSession", stream: Iterator[Any]) -> Any:
    """Return the job's data as an endless `tf.data.Dataset`. Python data is read from `stream`."""
    if isinstance(session.data, tf.data.Dataset):
        return session.data.repeat()
    options = tf.data.Options()
    options.threading.private_threadpool_size = 0
    batches: Iterable[Any] = (tuple(batch) for batch in stream)
    dataset = tf.data.Dataset.from_generator(lambda: batches, output_signature=_signature(session))
    return dataset.prefetch(1).with_options(options)


def _ring(session: "TensorFlowSession") -> Any:
    """Return a data set that repeats the first batch for ever, for the windows that leave out data loading."""
    return tf.data.Dataset.from_tensors(session.first_batch).repeat()


def _signature(session: "TensorFlowSession") -> Any:
    return tf.nest.map_structure(lambda t: tf.TensorSpec([None, *t.shape[1:]], t.dtype), session.first_batch)
