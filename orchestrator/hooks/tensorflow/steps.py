"""Finds a TensorFlow program's steps: in Keras's `fit` and `train_on_batch`, and in custom loops, compiled or not."""

import contextlib
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from orchestrator.frameworks.tensorflow import private
from orchestrator.frameworks.tensorflow.devices import plain
from orchestrator.hooks import events
from orchestrator.hooks.tensorflow.loaders import FetchObserver
from orchestrator.hooks.tensorflow.tally import Tally, Totals
from orchestrator.patching import around, on_import

PRECISIONS = {"float16": "fp16", "bfloat16": "bf16"}


class _Replica(threading.local):
    """Where one replica is in its step. Each is traced in a thread of its own."""

    open_tapes = 0
    in_model = False
    in_update = False
    counted = False
    """Whether the batch of its present gradients has been counted."""


class TensorFlowObserver:
    """Emits the events of `hooks.events` from the moment it is made. A process can have only one.

    Python runs a compiled step only to trace it. So the hooks on layers and optimizers put additions to a tally into
    the graph, and the tally is read each time that control is back in the program's loop. Samples are those of the
    first model that runs under a tape. A step is an update by the first optimizer, or else each `tape.gradient`.
    """

    def __init__(self, replicas: int = 1, count_tokens: bool = False) -> None:
        """Install the hooks. `replicas` is the number in this process; `count_tokens` forces counting tokens."""
        self.fetches = FetchObserver()
        self.weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """All that have had gradients and are still alive, by their ids."""
        self.precision: str | None = None
        self.strategy: str | None = None
        """The name of the class under which it trains."""
        self.replicas = replicas
        self._count_tokens = count_tokens
        self._replica = _Replica()
        self._tally = Tally()
        self._busy = False
        self._model: Any = None
        self._ran_model = False
        self._functions_with_models: set[int] = set()
        self._has_optimizer = False
        self._optimizer: Any = None
        self._accumulation = 1
        self._steps = 0
        self._at_last_step = Totals()
        self._samples_read = 0

        around(private.Function, "__call__", self._outermost)
        around(private.StrategyBase, "run", self._outermost)
        around(tf.GradientTape, "__enter__", self._tape_entered)
        around(tf.GradientTape, "__exit__", self._tape_left)
        around(tf.GradientTape, "gradient", self._gradient)
        self._hook_keras(keras, [private.BaseOptimizer], "apply")
        on_import("tf_keras", self._hook_tf_keras)

    def start_over(self, has_optimizer: bool) -> None:
        """Follow whichever model and optimizer train next, and keep none of the earlier ones alive."""
        self._has_optimizer |= has_optimizer
        self._model = self._optimizer = None

    def _hook_tf_keras(self, tf_keras: Any) -> None:
        optimizers = [tf_keras.optimizers.Optimizer, tf_keras.optimizers.legacy.Optimizer]
        self._hook_keras(tf_keras, optimizers, "apply_gradients")

    def _hook_keras(self, library: Any, optimizers: list[Any], update_method: str) -> None:
        around(library.callbacks.CallbackList, "on_epoch_begin", self._epoch_begins)
        around(library.layers.Layer, "__call__", self._layer)
        around(library.Model, "evaluate", self._evaluate)
        around(library.Model, "test_on_batch", self._evaluate)
        private.around_choice_to_validate(library, self._should_evaluate)
        for optimizer in optimizers:
            around(optimizer, "__init__", self._optimizer_built)
            around(optimizer, update_method, self._update_called)

    # The program's loop

    def _in_loop(self) -> bool:
        """Return whether the present call comes straight from the program's or Keras's Python loop."""
        if self._busy or self.fetches.busy or self._replica.open_tapes or self._replica.in_model:
            return False
        return self.fetches.in_programs_loop()

    @contextlib.contextmanager
    def _out_of_loop(self) -> Iterator[None]:
        was_busy = self._busy
        self._busy = True
        try:
            yield
        finally:
            self._busy = was_busy

    def _outermost(self, original: Any, called: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a call that may train. If the Python loop made it, emit events for the passes and steps it ran."""
        if not self._in_loop():
            return original(called, *args, **kwargs)
        began = time.perf_counter()
        self._ran_model = False
        with self._out_of_loop():
            result = original(called, *args, **kwargs)
        if self._ran_model:  # That shows only while it is traced, so it must be remembered.
            self._functions_with_models.add(id(called))

        totals = self._tally.read()
        new_steps = totals.updates // (self._accumulation * self.replicas) - self._steps
        if totals.samples > self._samples_read or new_steps > 0:
            events.emit(events.TrainingPass(began))
        elif id(called) in self._functions_with_models:
            events.emit(events.InferencePass(id(called), began))
        self._samples_read = totals.samples
        if new_steps > 0:
            self._end_steps(new_steps, totals)
        return result

    def _end_steps(self, steps: int, totals: Totals) -> None:
        before = self._at_last_step
        count = events.Count(totals.samples - before.samples, totals.tokens - before.tokens, self._accumulation)
        self._at_last_step = totals
        self._steps += steps
        with self._out_of_loop():
            events.emit(events.WeightsUpdated(list(self.weights.values())))
        events.emit(events.Stepped(count, steps))

    def _epoch_begins(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        events.emit(events.EpochBegan())
        original(*args, **kwargs)

    def _should_evaluate(self, original: Any, model: Any, /, *args: Any, **kwargs: Any) -> bool:
        """Emit `InferencePass` as soon as `fit` decides to validate, since it prepares data before `evaluate`."""
        will_evaluate = bool(original(model, *args, **kwargs))
        if will_evaluate:
            events.emit(events.InferencePass(id(model), time.perf_counter(), evaluating=True))
        return will_evaluate

    def _evaluate(self, original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        events.emit(events.InferencePass(id(model), time.perf_counter(), evaluating=True))
        try:
            with self._out_of_loop():
                return original(model, *args, **kwargs)
        finally:
            events.emit(events.EvaluationEnded())

    # Inside a step, which may be only traced

    def _tape_entered(self, original: Any, tape: Any) -> Any:
        if self._in_loop():
            events.emit(events.TrainingPass(time.perf_counter()))
        self._replica.open_tapes += 1
        return original(tape)

    def _tape_left(self, original: Any, *args: Any) -> Any:
        self._replica.open_tapes -= 1
        return original(*args)

    def _layer(self, original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a layer. If it is the outermost, and so a model, count its batch under a tape, or note inference."""
        replica = self._replica
        if replica.in_model:
            return original(layer, *args, **kwargs)
        began = time.perf_counter()
        in_loop = self._in_loop()
        replica.in_model = True
        try:
            output = original(layer, *args, **kwargs)
        finally:
            replica.in_model = False

        first_input = _first_input(args, kwargs)
        if first_input is None or not layer.trainable_weights:
            return output
        if not replica.open_tapes:
            self._ran_model = True
            if in_loop:
                events.emit(events.InferencePass(id(layer), began))
        elif not replica.counted and self._model in (None, layer):
            self._model = layer
            replica.counted = True
            self.precision = PRECISIONS.get(layer.compute_dtype, "fp32")
            self._tally.add_batch(first_input, self._count_tokens or _is_language_model(first_input, output))
        return output

    def _gradient(self, original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        gradients = original(tape, target, sources, *args, **kwargs)
        weights = [source for source in map(plain, tf.nest.flatten(sources)) if isinstance(source, tf.Variable)]
        if weights:  # and not an input, as for a gradient penalty
            self._replica.counted = False
            self.weights |= {id(weight): weight for weight in weights}
            if not self._has_optimizer:
                self._outermost(self._count_update, tape)
        return gradients

    def _optimizer_built(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        self._has_optimizer = True
        if self._steps:  # The program may be compiling anew. Saving a model builds an optimizer too.
            self.start_over(has_optimizer=True)
        original(*args, **kwargs)

    def _update_called(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run an optimizer's update through `_outermost`, so that a step of an eager loop is seen to end."""
        return self._outermost(self._update, original, *args, **kwargs)

    def _update(self, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run an optimizer's update, and count it if this is the first optimizer that the program used."""
        replica = self._replica
        if replica.in_update:  # A loss-scale optimizer calls its inner one.
            return original(optimizer, *args, **kwargs)
        replica.in_update = True
        try:
            result = original(optimizer, *args, **kwargs)
        finally:
            replica.in_update = False
        if self._optimizer in (None, optimizer):
            self._optimizer = optimizer
            self._count_update(optimizer)
        return result

    def _count_update(self, optimizer: Any) -> None:
        strategy = tf.distribute.get_strategy()
        self.strategy = type(strategy).__name__
        events.emit(events.ReplicasSeen(strategy.num_replicas_in_sync, tf.distribute.has_strategy()))
        self._accumulation = getattr(optimizer, "gradient_accumulation_steps", None) or 1
        self._tally.add_update()


def _first_input(args: Any, kwargs: Any) -> Any:
    """Return a layer's first input that has a dimension, or None if there is none or a model is only being defined."""
    for value in tf.nest.flatten([args, kwargs]):
        if len(getattr(value, "shape", None) or ()):
            return None if "KerasTensor" in type(value).__name__ else value
    return None


def _is_language_model(first_input: Any, output: Any) -> bool:
    """Return whether the model takes a row of whole numbers for each sample, and gives a vector for each number."""
    takes_ids = len(first_input.shape) == 2 and tf.as_dtype(first_input.dtype).is_integer
    return takes_ids and len(getattr(tf.nest.flatten(output)[0], "shape", ())) == 3
