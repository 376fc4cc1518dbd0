"""What the TensorFlow backends share. With one worker it trains the plain model, under no strategy."""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from orchestrator.backends import tf_keras_loops
from orchestrator.backends.session import DEFAULT_LEARNING_RATE, Loop, Session, Setup, not_a_job
from orchestrator.errors import Unsupported
from orchestrator.frameworks.tensorflow import devices, private
from orchestrator.frameworks.tensorflow.devices import GpuClock, local_gpus, on_gpu, replica_devices, weigh
from orchestrator.job import Context, KerasJob, TorchJob
from orchestrator.spec.note import Note
from orchestrator.spec.report import Trained

POLICIES = {"fp16": "mixed_float16", "bf16": "mixed_bfloat16"}
DTYPES = {"fp16": tf.float16, "bf16": tf.bfloat16}


def configure(setup: Setup, gpus: slice, replicas: int) -> None:
    """Set this process's threads and visible GPUs, which TensorFlow accepts only before its first operation."""
    tf.config.threading.set_intra_op_parallelism_threads(devices.intra_op_threads(setup.threads, replicas))
    if setup.tf32 is not None:
        tf.config.experimental.enable_tensor_float_32_execution(setup.tf32)
    if not setup.gpu:
        tf.config.threading.set_inter_op_parallelism_threads(replicas)
        return
    visible = tf.config.list_physical_devices("GPU")[gpus]
    tf.config.set_visible_devices(visible, "GPU")
    for device in visible:
        tf.config.experimental.set_memory_growth(device, True)


class TensorFlowSession(Session):
    job: KerasJob

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if setup.gpu:
            self.clock = GpuClock()
        self.configure()
        self.distributed = setup.context.workers > 1
        self.strategy = self.make_strategy() if self.distributed else tf.distribute.get_strategy()
        self.loop = setup.options.get("loop", "step")
        self.last_loss: Any = float("nan")
        self._steps: dict[bool, Any] = {}

    def configure(self) -> None:
        configure(self.setup, slice(self.setup.local_rank, self.setup.local_rank + self.replicas), self.replicas)

    def make_strategy(self) -> Any:
        """Make the backend's strategy. It is called only with several workers."""
        return tf.distribute.get_strategy()

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which variables must be made."""
        scope: contextlib.AbstractContextManager[Any] = self.strategy.scope()
        return scope

    def local_devices(self) -> list[str]:
        """Name a device for each replica of a strategy that runs in one process."""
        return replica_devices(self.setup.gpu, self.replicas)

    def build(self, build: Callable[[Context], Any]) -> None:
        if self.setup.gpu and not tf.config.get_visible_devices("GPU"):
            raise RuntimeError("TensorFlow sees no GPU. Install its CUDA libraries: pip install 'tensorflow[and-cuda]'")
        if self.setup.gpu:
            self.check_precision(devices.has_tf32())
        policy = POLICIES.get(self.setup.precision)
        for library in filter(None, (keras, sys.modules.get("tf_keras"))):
            library.utils.set_random_seed(self.setup.rank_seed)
            if policy:
                library.mixed_precision.set_global_policy(policy)
        with self.scope():
            job = build(self.setup.context)
        if isinstance(job, TorchJob):
            raise Unsupported("a TorchJob cannot run under TensorFlow.")
        if not isinstance(job, KerasJob):
            raise not_a_job(job)
        self.job, self.data = job, _with_own_threads(job.data)
        self.keras = keras if isinstance(job.model, keras.Model) else sys.modules["tf_keras"]
        if policy and self.keras.mixed_precision.global_policy().name != policy:
            raise Unsupported("to sweep precision, import tf_keras at the top of the job's file.")

    def prepare(self, first_batch: Any) -> None:
        model = self.job.model
        self.first_batch = self.tensors(first_batch)
        with self.scope():
            if not model.built or not model.trainable_variables:
                model(self.keras.utils.unpack_x_y_sample_weight(self.first_batch)[0])
            self._compile_model()
        if not model.trainable_variables:
            raise ValueError("the job's model has no trainable parameter.")
        self.check_placement()
        self._step_gradients = tf.autograph.experimental.do_not_convert(self._gradients)
        if self.setup.precision == "fp32" and devices.uses_tf32():
            self.notes.append(Note("trial.tf32"))
        if self.loop != "step":
            self.windows = ("replay",)
            tf_keras_loops.prepare(self)
        elif self.keras is keras:
            private.stop_all_reducing(model.optimizer)  # The step does that itself.
        if self.loop == "step" and self.setup.options.get("compile", model.jit_compile):
            self._use_xla()

    def _compile_model(self) -> None:
        model, options = self.job.model, self.setup.options
        optimizer = self.job.optimizer or self.keras.optimizers.SGD(DEFAULT_LEARNING_RATE)
        if self.keras is keras:
            loss = tf.nest.map_structure(_averaged, self.job.loss)
            model.compile(optimizer=optimizer, loss=loss, jit_compile=options.get("compile", "auto"))
            model.optimizer.build(model.trainable_variables)
        else:  # Keras 2
            model.compile(optimizer=optimizer, loss=self.job.loss, jit_compile=options.get("compile", False))

    def _use_xla(self) -> None:
        """Compile the forward and backward pass with XLA. If that was only Keras's default, do without on failure."""
        compiled = tf.function(self._step_gradients, jit_compile=True)
        if "compile" not in self.setup.options:
            try:  # Keras has chosen by the model's layers alone, and the loss or the batch may be beyond XLA.
                compiled(self.first_batch)
            except tf.errors.ResourceExhaustedError:
                raise
            except (tf.errors.OpError, ValueError, TypeError):
                self.notes.append(Note("trial.xla_failed"))
                return
            self.notes.append(Note("trial.xla_on_one_gpu"))
        self._step_gradients = compiled

    def check_placement(self) -> None:
        if self.setup.gpu and not on_gpu(self.job.model.trainable_variables):
            raise RuntimeError("this is a GPU trial, but the model's weights are not on a GPU.")

    def tensors(self, batch: Any) -> Any:
        """Convert a batch's arrays to tensors, on the CPU if this process drives several GPUs."""
        batch = tuple(batch) if isinstance(batch, list) else batch
        # Left to itself TensorFlow would send every replica's batch through GPU 0.
        with tf.device("/CPU:0") if self.setup.gpu and self.replicas > 1 else contextlib.nullcontext():
            return tf.nest.map_structure(lambda value: value if tf.is_tensor(value) else tf.constant(value), batch)

    def keep(self, batches: list[Any]) -> list[Any]:
        places = self.strategy.extended.worker_devices if self.distributed else [None]
        kept = []
        for number, batch in enumerate(batches):
            with tf.device(places[number % len(places)]):
                kept.append(tf.nest.map_structure(tf.identity, self.tensors(batch)))
        return kept

    def spread(self, batches: list[Any]) -> Any:
        """Join one batch for each replica of this process into one value for `strategy.run`."""
        if self.replicas == 1:
            return self.tensors(batches[0])
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: self.tensors(batches[context.replica_id_in_sync_group])
        )

    def train(self, loop: Loop) -> None:
        if self.loop == "fit":
            tf_keras_loops.fit(self, loop)
        else:
            super().train(loop)

    def step(self, batches: list[Any], exchange: bool) -> None:
        if self.loop == "train_on_batch":
            tf_keras_loops.train_on_batch(self, batches)
            return
        spread = [self.spread(batches[at : at + self.replicas]) for at in range(0, len(batches), self.replicas)]
        self.last_loss = self.compiled_step(exchange)(spread)[0]

    def compiled_step(self, exchange: bool) -> Any:
        """Return the traced step with or without gradient sync. It returns each replica's loss."""
        if exchange not in self._steps:
            # The user's own functions are converted by AutoGraph; converting these as well would only cost time.
            plain = tf.autograph.experimental.do_not_convert
            on_replica = plain(lambda batches: self._replica_step(batches, self._step_gradients, exchange))

            def step(batches: list[Any]) -> Any:
                # Every loss is returned, or TensorFlow would prune work that a real loop does.
                return self.strategy.experimental_local_results(self.strategy.run(on_replica, (batches,)))

            self._steps[exchange] = tf.function(plain(step), reduce_retracing=True)
        return self._steps[exchange]

    def _gradients(self, batch: Any) -> tuple[Any, list[Any]]:
        """Return one batch's loss, divided by the number of accumulated batches, and its gradients."""
        model = self.job.model
        x, y, sample_weight = self.keras.utils.unpack_x_y_sample_weight(batch)
        scale = getattr(model.optimizer, "scale_loss", None) or getattr(model.optimizer, "get_scaled_loss", None)
        with tf.GradientTape() as tape:
            loss = model.compute_loss(x, y, model(x, training=True), sample_weight)
            share = loss / self.setup.grad_accumulation
            scaled = scale(share) if scale else share
        gradients = tape.gradient(scaled, model.trainable_variables)
        if hasattr(model.optimizer, "get_unscaled_gradients"):
            gradients = model.optimizer.get_unscaled_gradients(gradients)
        return share * self.strategy.num_replicas_in_sync, gradients

    def _replica_step(self, batches: list[Any], gradients_of: Any, exchange: bool) -> Any:
        """Accumulate the batches' gradients on one replica, sync and apply them, and return the loss."""
        model = self.job.model
        loss, total = gradients_of(batches[0])
        for batch in batches[1:]:
            # One batch after another, or accumulating would save no memory.
            with tf.control_dependencies([gradient for gradient in total if isinstance(gradient, tf.Tensor)]):
                more, gradients = gradients_of(tf.nest.map_structure(tf.identity, batch))
            loss += more
            total = [a if a is None else tf.add(a, b) for a, b in zip(total, gradients, strict=True)]
        variables = [v for v, gradient in zip(model.trainable_variables, total, strict=True) if gradient is not None]
        total = [gradient for gradient in total if gradient is not None]
        if self.distributed:
            total = self.exchanged(total) if exchange else self.unexchanged(total)
        settings = {} if self.keras is keras else {"experimental_aggregate_gradients": False}
        model.optimizer.apply_gradients(zip(total, variables, strict=True), **settings)
        return loss

    def exchanged(self, gradients: list[Any]) -> list[Any]:
        """Sum the gradients over the replicas. The loss is already divided by their number."""
        replica = tf.distribute.get_replica_context()
        dtype = DTYPES.get(self.setup.options.get("compression", "none"))
        if dtype is None:
            return list(replica.all_reduce("SUM", gradients))
        summed = replica.all_reduce("SUM", [tf.cast(gradient, dtype) for gradient in gradients])
        return [tf.cast(total, gradient.dtype) for total, gradient in zip(summed, gradients, strict=True)]

    def unexchanged(self, gradients: list[Any]) -> list[Any]:
        """Return the gradients as the optimizer needs them in a window without gradient sync."""
        return gradients

    def inspect(self) -> Trained:
        return replace(weigh(self.job.model.trainable_variables), loss=float(self.last_loss), transport=self.transport)

    @staticmethod
    def touch_gpu() -> None:
        for device in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(device, True)
        with tf.device(local_gpus()[0]):
            tf.add(tf.ones(1), 1).numpy()


def _averaged(loss: Any) -> Any:
    """Wrap a plain loss function in a Keras `Loss`, which divides by the number of replicas as a function does not."""
    function = keras.losses.get(loss)
    if function is None or isinstance(function, keras.losses.Loss):
        return function

    class Averaged(keras.losses.Loss):
        def call(self, y_true: Any, y_pred: Any) -> Any:
            return function(y_true, y_pred)

    return Averaged(name=getattr(function, "__name__", "loss").strip("<>"))


def _with_own_threads(data: Any) -> Any:
    """Give a `tf.data` pipeline its own threads, so that our limit on the compute threads does not slow it."""
    if not isinstance(data, tf.data.Dataset) or data.options().threading.private_threadpool_size is not None:
        return data
    options = tf.data.Options()
    options.threading.private_threadpool_size = 0  # as many as there are cores
    return data.with_options(options)
