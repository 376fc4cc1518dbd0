"""Gives a TensorFlow script its trial's devices and `TF_CONFIG`."""

import json
import os
from typing import Any

import tensorflow as tf

from orchestrator.backends import BACKENDS
from orchestrator.backends.tf_devices import intra_op_threads, replica_devices
from orchestrator.patching import around
from orchestrator.probe.steps import Probe

ESTIMATE = (
    "The script has no strategy, so copies of it ran with their weights averaged after each step. This estimates a "
    "port to a mirrored strategy, which would all-reduce as many bytes of gradients, and also shard the data."
)


def install(probe: Probe) -> None:
    process = probe.process
    replicas, gpu = probe.resources.workers // process.world_size, probe.resources.device == "gpu"
    # Inter-op threads stay as they are, since the script's input pipeline runs on them.
    os.environ["TF_NUM_INTRAOP_THREADS"] = str(intra_op_threads(probe.resources.threads, replicas))
    if not BACKENDS[probe.script.backend].one_process:
        alone = {
            "cluster": {"worker": [f"127.0.0.1:{os.environ['MASTER_PORT']}"]},
            "task": {"type": "worker", "index": 0},
        }
        os.environ.setdefault("TF_CONFIG", json.dumps(alone))
        if gpu:
            tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[process.local_rank :][:1], "GPU")
        if probe.script.start == "copies":
            _connect_copies(probe)
        return
    ours = replica_devices(gpu, replicas)

    def on_our_devices(original: Any, strategy: Any, devices: Any = None, *args: Any, **kwargs: Any) -> None:
        if devices or kwargs.pop("compute_devices", None):
            probe.note("The strategy's devices were replaced by the trial's.")
        original(strategy, ours, *args, **kwargs)

    around(tf.distribute.MirroredStrategy, "__init__", on_our_devices)
    around(tf.distribute.experimental.CentralStorageStrategy, "__init__", on_our_devices)


def _connect_copies(probe: Probe) -> None:
    """Through a strategy of the probe's own, outside the script's step, which may be compiled by XLA."""
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    del os.environ["TF_CONFIG"]
    as_written = tf.autograph.experimental.do_not_convert

    @as_written
    def mean(weights: list[Any]) -> Any:
        return tf.distribute.get_replica_context().all_reduce("MEAN", [tf.identity(weight) for weight in weights])

    def average(weights: list[Any]) -> None:
        means = strategy.run(as_written(lambda: mean(weights)))
        for weight, value in zip(weights, means, strict=True):
            weight.assign(strategy.experimental_local_results(value)[0])

    hooks: Any = probe.subject
    hooks.average = tf.function(as_written(average))
    probe.note(ESTIMATE)
