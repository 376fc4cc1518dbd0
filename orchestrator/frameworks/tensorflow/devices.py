"""TensorFlow's threads and devices, and the variables on them."""

from typing import Any

import tensorflow as tf

from orchestrator.accelerators import ACCELERATOR
from orchestrator.frameworks.clocks import BacklogClock
from orchestrator.frameworks.tensorflow.private import KerasVariable
from orchestrator.frameworks.weights import sampled
from orchestrator.spec.report import Trained


def intra_op_threads(threads_per_worker: int, replicas: int) -> int:
    """Return the size of TensorFlow's intra-op thread pool, which all the replicas of a process share.

    With a pool of one, an operation runs in its caller, and each replica uses an inter-op thread of its own instead.
    """
    return threads_per_worker * replicas if threads_per_worker > 1 else 1


def replica_devices(gpu: bool, replicas: int) -> list[str]:
    """Name a device for each replica. On CPUs this makes them, so call it before TensorFlow's first operation."""
    if not gpu:
        logical = [tf.config.LogicalDeviceConfiguration()] * replicas
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)
    return [f"/{'GPU' if gpu else 'CPU'}:{index}" for index in range(replicas)]


def local_gpus() -> list[str]:
    """Name this process's GPUs. The multi-worker strategy lists the other ranks' too, after these."""
    count = len(tf.config.get_visible_devices("GPU"))
    return [device.name for device in tf.config.list_logical_devices("GPU")[:count]]


def has_tf32() -> bool:
    for gpu in tf.config.get_visible_devices("GPU"):
        capability = tf.config.experimental.get_device_details(gpu).get("compute_capability", (0, 0))
        if capability >= ACCELERATOR.first_with_tf32:
            return True
    return False


def uses_tf32() -> bool:
    return bool(tf.config.experimental.tensor_float_32_execution_enabled()) and has_tf32()


class GpuClock(BacklogClock):
    def empty_queue(self) -> None:
        for name in local_gpus():
            with tf.device(name):
                tf.raw_ops.SyncDevice()

    def reset_peak_memory(self) -> None:
        for name in local_gpus():
            tf.config.experimental.reset_memory_stats(name)

    def peak_memory_bytes(self) -> int:
        return max(int(tf.config.experimental.get_memory_info(name)["peak"]) for name in local_gpus())


def plain(variable: Any) -> Any:
    """Return the `tf.Variable` inside a Keras variable, and anything else as it is."""
    return variable.value if isinstance(variable, KerasVariable) else variable


def on_gpu(variables: list[Any]) -> bool:
    """Return whether any copy of any of these variables is on a GPU."""
    return any("GPU" in copy.device for variable in variables for copy in _copies(variable))


def weigh(variables: list[Any]) -> Trained:
    """Count the weights and their bytes, and sample the values that each replica in this process holds."""
    parameters = size_bytes = 0
    for variable in map(plain, variables):
        count = variable.shape.num_elements()
        parameters += count
        size_bytes += count * variable.dtype.size
    by_replica = []
    for replicas_copies in zip(*map(_copies, variables), strict=False):
        values: list[float] = []
        for copy in replicas_copies:
            values += sampled(copy.numpy().reshape(-1)).astype(float).tolist()
        by_replica.append(values)
    return Trained(parameters or None, size_bytes or None, by_replica)


def _copies(variable: Any) -> Any:
    """Return the variable's copy on each replica in this process."""
    variable = plain(variable)
    return getattr(variable, "values", [variable])
