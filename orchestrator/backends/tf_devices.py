"""TensorFlow's threads and devices, and the variables on them."""

from typing import Any

import tensorflow as tf

from orchestrator.backends.queue_clock import BacklogClock
from orchestrator.backends.session import AMPERE, WEIGHTS_SAMPLED, Setup
from orchestrator.backends.tf_private import KerasVariable
from orchestrator.spec.report import Trained


def intra_op_threads(threads_per_worker: int, replicas: int) -> int:
    """With one thread an operation runs in its caller, so each replica needs an inter-op thread of its own instead."""
    return threads_per_worker * replicas if threads_per_worker > 1 else 1


def replica_devices(gpu: bool, replicas: int) -> list[str]:
    """On CPUs it makes logical devices, so call it before TensorFlow's first operation."""
    if not gpu:
        logical = [tf.config.LogicalDeviceConfiguration()] * replicas
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)
    return [f"/{'GPU' if gpu else 'CPU'}:{index}" for index in range(replicas)]


def configure(setup: Setup, gpus: slice, replicas: int) -> None:
    """Threads and devices, which TensorFlow accepts only before its first operation."""
    tf.config.threading.set_intra_op_parallelism_threads(intra_op_threads(setup.threads, replicas))
    if setup.tf32 is not None:
        tf.config.experimental.enable_tensor_float_32_execution(setup.tf32)
    if not setup.gpu:
        tf.config.threading.set_inter_op_parallelism_threads(replicas)
        return
    visible = tf.config.list_physical_devices("GPU")[gpus]
    tf.config.set_visible_devices(visible, "GPU")
    for device in visible:
        tf.config.experimental.set_memory_growth(device, True)


def local_gpus() -> list[str]:
    """Under the multi-worker strategy the other ranks' devices are listed too, after this process's."""
    own = len(tf.config.get_visible_devices("GPU"))
    return [device.name for device in tf.config.list_logical_devices("GPU")[:own]]


def has_tf32() -> bool:
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return any(each.get("compute_capability", (0, 0)) >= AMPERE for each in details)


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
    return variable.value if isinstance(variable, KerasVariable) else variable


def copies(variables: list[Any]) -> list[Any]:
    """For each variable, its copy on each replica here."""
    return [getattr(variable, "values", [variable]) for variable in map(plain, variables)]


def on_gpu(variables: list[Any]) -> bool:
    return any("GPU" in copy.device for its_copies in copies(variables) for copy in its_copies)


def weigh(variables: list[Any]) -> Trained:
    def sample(copy: Any) -> list[float]:
        flat = copy.numpy().reshape(-1)
        return list(flat[:: 1 + len(flat) // WEIGHTS_SAMPLED].astype(float).tolist())

    sizes = [(each.shape.num_elements(), each.dtype.size) for each in map(plain, variables)]
    sampled = [
        [value for copy in replica for value in sample(copy)] for replica in zip(*copies(variables), strict=False)
    ]
    return Trained(
        sum(count for count, _ in sizes) or None, sum(count * size for count, size in sizes) or None, sampled
    )
