"""Gives a TensorFlow script its trial's devices and `TF_CONFIG`."""

import json
import os
from typing import Any

import tensorflow as tf

from orchestrator.backends import BACKENDS
from orchestrator.frameworks.tensorflow.devices import intra_op_threads, replica_devices
from orchestrator.hooks import events
from orchestrator.patching import around
from orchestrator.probe.steps import Probe
from orchestrator.spec.note import Note


def install(probe: Probe) -> None:
    """Set a TensorFlow script's threads, devices and `TF_CONFIG` for this trial."""
    # Inter-op threads stay as they are, since the script's input pipeline runs on them.
    if not probe.resources.launcher_threads:
        os.environ["TF_NUM_INTRAOP_THREADS"] = str(intra_op_threads(probe.resources.threads, probe.workers_here))
    elif probe.script.start == "copies":  # The replicas of the port that they stand for would share one pool.
        os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(max(1, len(os.sched_getaffinity(0)) // probe.local_size)))
    if BACKENDS[probe.script.backend].one_process:
        _impose_devices(probe)
        return
    address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
    alone = {"cluster": {"worker": [address]}, "task": {"type": "worker", "index": 0}}
    os.environ.setdefault("TF_CONFIG", json.dumps(alone))
    if probe.resources.on_gpu:
        index = probe.process.local_rank
        tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[index : index + 1], "GPU")
    if probe.script.start == "copies":
        _connect_copies(probe)


def _impose_devices(probe: Probe) -> None:
    """Give the strategies that run in one process a device for each of the trial's workers."""
    ours = replica_devices(probe.resources.on_gpu, probe.workers_here)

    def on_our_devices(original: Any, strategy: Any, devices: Any = None, *args: Any, **kwargs: Any) -> None:
        if devices or kwargs.pop("compute_devices", None):
            probe.note(Note("probe.devices_replaced"))
        original(strategy, ours, *args, **kwargs)

    around(tf.distribute.MirroredStrategy, "__init__", on_our_devices)
    around(tf.distribute.experimental.CentralStorageStrategy, "__init__", on_our_devices)


def _connect_copies(probe: Probe) -> None:
    """Average the weights across processes after each step, for a script that has no distribution strategy.

    It happens outside the script's step, which XLA may compile.
    """
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    del os.environ["TF_CONFIG"]
    as_written = tf.autograph.experimental.do_not_convert

    @as_written
    def mean(weights: list[Any]) -> Any:
        return tf.distribute.get_replica_context().all_reduce("MEAN", [tf.identity(weight) for weight in weights])

    @tf.function
    @as_written
    def average(weights: list[Any]) -> None:
        means = strategy.run(as_written(lambda: mean(weights)))
        for weight, value in zip(weights, means, strict=True):
            weight.assign(strategy.experimental_local_results(value)[0])

    events.subscribe(events.WeightsUpdated, lambda event: average(event.weights))
    probe.note(Note("probe.estimates_mirrored"))
