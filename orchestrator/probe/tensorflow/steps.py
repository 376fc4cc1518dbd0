"""Finds a TensorFlow script's steps: Keras's `fit` and `train_on_batch`, and custom loops, compiled or not.

Python runs a compiled step only to trace it. So the hooks put additions to a tally into the graph, and the tally is
read each time that control is back in the script.
"""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from orchestrator.backends import tf_private as private
from orchestrator.backends.tf_devices import GpuClock, on_gpu, plain, uses_tf32, weigh
from orchestrator.errors import InputError, Unsupported
from orchestrator.patching import around, on_import
from orchestrator.probe.steps import Count, Probe
from orchestrator.probe.tensorflow import watching
from orchestrator.probe.tensorflow.loader import Loaders
from orchestrator.probe.tensorflow.tally import Tally
from orchestrator.spec.report import Trained

PRECISIONS = {"float16": "fp16", "bfloat16": "bf16"}
STRATEGIES = {
    "tf-mirrored": "MirroredStrategy",
    "tf-multiworker": "MultiWorkerMirroredStrategy",
    "tf-central-storage": "CentralStorageStrategy",
}


class _Replica(threading.local):
    """Each replica is traced in a thread of its own."""

    tapes = 0
    in_model = in_update = counted = False


class Hooks:
    def __init__(self, probe: Probe) -> None:
        self._probe, self._gpu = probe, probe.resources.device == "gpu"
        self._thread, self._replica, self._tally = threading.get_ident(), _Replica(), Tally()
        self._loaders = Loaders(probe)
        self._busy = self._has_optimizer = self._ran_model = False
        self._model: Any = None
        self._precision: str | None = None
        self._optimizer: Any = None
        self._weights: dict[int, Any] = {}
        self._run_models: set[int] = set()
        self._samples = self._read_samples = self._tokens = self._steps = 0
        self._updates_per_step = self._accumulation = 1
        self._backend: str | None = None
        self.average: Callable[[list[Any]], None] | None = None
        """Set for copies of a script that has no strategy."""
        self._windows: Sequence[str] = ()
        if self._gpu:
            probe.stopwatch.device = GpuClock()
        around(private.Function, "__call__", self._outermost)
        around(private.StrategyBase, "run", self._outermost)
        around(tf.GradientTape, "__enter__", self._tape_entered)
        around(tf.GradientTape, "__exit__", self._tape_left)
        around(tf.GradientTape, "gradient", self._gradient)
        self._hook_keras(keras, [private.BaseOptimizer], "apply")
        on_import("tf_keras", self._hook_tf_keras)

    @property
    def windows(self) -> Sequence[str]:
        return self._windows

    def drain(self, step_time_s: float) -> None:
        self._loaders.drain(step_time_s)

    def inspect(self) -> Trained:
        probe, weights = self._probe, list(self._weights.values())
        if self._gpu and weights and probe.script.backend != "tf-central-storage" and not on_gpu(weights):
            raise InputError("this is a GPU trial, but the script's weights are not on a GPU.")
        if probe.resources.workers > 1 and not weights:
            probe.warn("The probe saw no gradients, so it could not check that the workers sync any.")
        if probe.instrument.replays:
            self._windows = ("replay",) if probe.feeders else ()
            hidden = "gradient sync" if probe.feeders else "gradient sync and data loading"
            if probe.resources.workers > 1 or not probe.feeders:
                probe.note(f"The probe cannot take {hidden} out of this script's step, so the explanation is partial.")
        precision = "tf32" if self._precision == "fp32" and uses_tf32() else self._precision
        return replace(weigh(weights), precision=precision, backend=self._backend)

    def _hook_tf_keras(self, keras: Any) -> None:
        self._hook_keras(keras, [keras.optimizers.Optimizer, keras.optimizers.legacy.Optimizer], "apply_gradients")

    def _hook_keras(self, keras: Any, optimizers: list[Any], update: str) -> None:
        if self._probe.journal:
            watching.install(self._probe.journal, keras)
        around(keras.callbacks.CallbackList, "on_epoch_begin", self._epoch_begins)
        around(keras.layers.Layer, "__call__", self._layer)
        for name in ("evaluate", "test_on_batch"):
            around(keras.Model, name, self._evaluate)
        private.around_choice_to_validate(keras, self._should_evaluate)
        for optimizer in optimizers:
            around(optimizer, "__init__", self._optimizer_made)
            around(optimizer, update, lambda *args, **kwargs: self._outermost(self._update, *args, **kwargs))

    def _epoch_begins(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        self._probe.new_epoch = True
        original(*args, **kwargs)

    def _in_script(self) -> bool:
        """Whether this call comes straight from the script's or Keras's Python loop."""
        idle = not (self._busy or self._loaders.busy or self._replica.tapes or self._replica.in_model)
        return idle and threading.get_ident() == self._thread and tf.executing_eagerly()

    def _outermost(self, original: Any, called: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._in_script():
            return original(called, *args, **kwargs)
        began, self._busy, self._ran_model = time.perf_counter(), True, False
        try:
            result = original(called, *args, **kwargs)
        finally:
            self._busy = False
        if self._ran_model:
            self._run_models.add(id(called))
        samples, updates, tokens = self._tally.read()
        steps = updates // self._updates_per_step
        if samples > self._read_samples or steps > self._steps:
            self._probe.training(began)
        elif id(called) in self._run_models:
            self._probe.not_training(id(called), began)
        self._read_samples = samples
        if steps > self._steps:
            count, new_steps = (
                Count(samples - self._samples, tokens - self._tokens, self._accumulation),
                steps - self._steps,
            )
            self._samples, self._tokens, self._steps = samples, tokens, steps
            if self.average:
                self._busy = True
                self.average(list(self._weights.values()))
                self._busy = False
            self._probe.step_seen(count, new_steps)
        return result

    def _should_evaluate(self, original: Any, model: Any, /, *args: Any, **kwargs: Any) -> bool:
        """`fit` prepares its validation data between this question and `evaluate`."""
        if answer := bool(original(model, *args, **kwargs)):
            self._probe.not_training(id(model), time.perf_counter(), evaluating=True)
        return answer

    def _evaluate(self, original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._probe.not_training(id(model), time.perf_counter(), evaluating=True)
        busy, self._busy = self._busy, True
        try:
            return original(model, *args, **kwargs)
        finally:
            self._busy = busy
            self._probe.evaluated()

    def _tape_entered(self, original: Any, tape: Any) -> Any:
        if self._in_script():
            self._probe.training(time.perf_counter())
        self._replica.tapes += 1
        return original(tape)

    def _tape_left(self, original: Any, *args: Any) -> Any:
        self._replica.tapes -= 1
        return original(*args)

    def _layer(self, original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        replica = self._replica
        if replica.in_model:
            return original(layer, *args, **kwargs)
        began, in_script = time.perf_counter(), self._in_script()
        replica.in_model = True
        try:
            output = original(layer, *args, **kwargs)
        finally:
            replica.in_model = False
        first = next(
            (each for each in tf.nest.flatten([args, kwargs]) if len(getattr(each, "shape", None) or ())), None
        )
        if first is None or "KerasTensor" in type(first).__name__ or not layer.trainable_weights:
            return output
        if not replica.tapes:
            self._ran_model = True
            if in_script:
                self._probe.not_training(id(layer), began)
        elif not replica.counted and self._model in (None, layer):
            self._model, replica.counted = layer, True
            self._precision = PRECISIONS.get(layer.compute_dtype, "fp32")
            self._count(first, output)
        return output

    def _count(self, first: Any, output: Any) -> None:
        """A language model takes a row of whole numbers for each sample, and gives a vector for each of those."""
        ids = len(first.shape) == 2 and tf.as_dtype(first.dtype).is_integer
        language = ids and len(getattr(tf.nest.flatten(output)[0], "shape", ())) == 3
        self._tally.add(first, tokens=language or self._probe.script.count == "tokens")

    def _gradient(self, original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        gradients = original(tape, target, sources, *args, **kwargs)
        weights = [plain(each) for each in tf.nest.flatten(sources)]
        weights = [weight for weight in weights if isinstance(weight, tf.Variable)]
        if weights:  # and not an input, as for a gradient penalty
            self._replica.counted = False
            self._weights |= {id(weight): weight for weight in weights}
            if not self._has_optimizer:
                self._outermost(self._count_update, tape)
        return gradients

    def _optimizer_made(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        self._has_optimizer = True
        original(*args, **kwargs)

    def _update(self, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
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
        script, resources = self._probe.script, self._probe.resources
        strategy = tf.distribute.get_strategy()
        names = {name: backend for backend, name in STRATEGIES.items()}
        self._backend = names.get(type(strategy).__name__.replace("CollectiveAllReduce", "MultiWorkerMirrored"))
        if not tf.distribute.has_strategy() and resources.workers > 1 and script.start == "typed":
            self._probe.start_again("copies")
        if strategy.num_replicas_in_sync != (1 if self.average else resources.workers):
            wanted = STRATEGIES[script.backend]
            self._probe.refuse(
                Unsupported(
                    f"the script trains {strategy.num_replicas_in_sync} connected replica(s), where this trial has "
                    f"{resources.workers}. Under {script.backend} it must build its model in the scope of a {wanted}."
                )
            )
        self._accumulation = getattr(optimizer, "gradient_accumulation_steps", None) or 1
        self._updates_per_step = self._accumulation * resources.workers // self._probe.process.world_size
        self._tally.add()
