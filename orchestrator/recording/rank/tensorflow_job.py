"""The recorder's TensorFlow side."""

import gc
import json
import os
from typing import Any

import keras
import tensorflow as tf

from orchestrator.hooks import events
from orchestrator.hooks.tensorflow.steps import TensorFlowObserver
from orchestrator.recording.rank.recorder import Recorder, Side

_BACKENDS = {
    "CollectiveAllReduceStrategy": "tf-multiworker",
    "MultiWorkerMirroredStrategy": "tf-multiworker",
    "CentralStorageStrategy": "tf-central-storage",
}


class TensorFlowSide(Side):
    def __init__(self, recorder: Recorder) -> None:
        self._observer = TensorFlowObserver() if keras.backend.backend() == "tensorflow" else None
        self._workers = 1
        self._processes = 1
        self._rank = 0
        self._model_facts: dict[str, Any] = {}
        events.subscribe(events.ReplicasSeen, self._replicas_seen)
        events.subscribe(events.WeightsUpdated, self._weights_seen)

    def is_training(self) -> bool:
        return bool(self._observer and self._observer.strategy) or bool(self._model_facts)

    def facts(self) -> dict[str, Any]:
        if not self._observer:
            return {}
        return self._model_facts | {
            "rank": self._rank,
            "processes": self._processes,
            "workers": self._workers,
            "backend": _BACKENDS.get(self._observer.strategy or "", "tf-mirrored"),
            "precision": self._observer.precision,
        }

    def catch_up(self) -> None:
        if self._observer:
            has_optimizer = any(issubclass(type(thing), keras.optimizers.Optimizer) for thing in gc.get_objects())
            self._observer.start_over(has_optimizer)

    def _replicas_seen(self, event: events.ReplicasSeen) -> None:
        assert self._observer
        self._workers = event.replicas
        if _BACKENDS.get(self._observer.strategy or "") == "tf-multiworker":
            self._rank, self._processes = _place_in_cluster()
        self._observer.replicas = max(1, self._workers // self._processes)

    def _weights_seen(self, event: events.WeightsUpdated) -> None:
        if self._model_facts or not event.weights:
            return
        sizes = [(weight.shape.num_elements(), tf.as_dtype(weight.dtype).size) for weight in event.weights]
        self._model_facts = {
            "parameters": sum(count for count, _ in sizes),
            "gradient_bytes": sum(count * width for count, width in sizes),
        }
        gpus = tf.config.get_visible_devices("GPU")
        if gpus:
            self._model_facts["gpu"] = tf.config.experimental.get_device_details(gpus[0]).get("device_name", "GPU")


def _place_in_cluster() -> tuple[int, int]:
    """Return this process's rank, and the number of processes that train, from TF_CONFIG."""
    config = json.loads(os.environ.get("TF_CONFIG") or "{}")
    cluster, task = config.get("cluster", {}), config.get("task", {})
    chiefs = len(cluster.get("chief", ()))
    rank = int(task.get("index", 0)) + (0 if task.get("type") == "chief" else chiefs)
    return rank, max(1, chiefs + len(cluster.get("worker", ())))
