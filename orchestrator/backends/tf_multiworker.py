"""`tf-multiworker`: one process for each worker, under `MultiWorkerMirroredStrategy`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from orchestrator.backends.session import ALL_WINDOWS
from orchestrator.backends.tf_session import TensorFlowSession
from orchestrator.spec.note import Note


class MultiWorker(TensorFlowSession):
    def make_strategy(self) -> Any:
        options = self.setup.options
        collective = options.get("collective", "auto")
        self.transport = "nccl" if collective == "nccl" else "ring"
        if self.setup.gpu and collective == "auto":
            self.notes.append(Note("trial.grpc_ring"))
        self.windows = ALL_WINDOWS
        communication = tf.distribute.experimental.CommunicationOptions(
            bytes_per_pack=int(options.get("bucket_mb", 0) * 2**20),
            implementation=tf.distribute.experimental.CommunicationImplementation[collective.upper()],
        )
        return tf.distribute.MultiWorkerMirroredStrategy(communication_options=communication)

    def all_reduce(self, message_bytes: int) -> Callable[[], None]:
        message = tf.zeros(message_bytes // 4)

        def on_replica(value: Any) -> Any:
            return tf.distribute.get_replica_context().all_reduce("SUM", tf.identity(value))  # onto its device

        plain = tf.autograph.experimental.do_not_convert
        run = tf.function(plain(lambda value: self.strategy.run(plain(on_replica), (value,))))
        return lambda: run(message)
