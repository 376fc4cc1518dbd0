"""`tf-parameter-server`: a coordinator hands steps to workers, which update variables on servers without waiting.

A step here is one update for each worker. The coordinator reads the data and sends each batch with its step.
"""

from collections import deque
from typing import Any

import tensorflow as tf

from orchestrator.backends.session import Setup
from orchestrator.backends.tf_session import TensorFlowSession, configure
from orchestrator.frameworks.clocks import Clock

SERVER_INTER_OP_THREADS = 4  # With one, a remote call waits for the thread that its own operations need.


class ParameterServer(TensorFlowSession):
    def configure(self) -> None:
        # A Python function inside a step runs here, for all the workers at once.
        configure(self.setup, slice(0, 1), 2 * self.replicas if self.replicas > 1 else 1)

    def make_strategy(self) -> Any:
        self.transport = "grpc"
        strategy = tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        self._scheduled: deque[Any] = deque()
        self.clock = _Updates(self)
        return strategy

    def check_placement(self) -> None:
        if not self.distributed:  # Servers keep the variables on their CPUs.
            super().check_placement()

    def keep(self, batches: list[Any]) -> list[Any]:
        return [self.tensors(batch) for batch in batches] if self.distributed else super().keep(batches)

    def exchanged(self, gradients: list[Any]) -> list[Any]:
        return gradients

    def step(self, batches: list[Any], exchange: bool) -> None:
        if not self.distributed:
            super().step(batches, exchange)
            return
        size = self.setup.grad_accumulation
        for at in range(0, len(batches), size):
            update = [self.tensors(batch) for batch in batches[at : at + size]]
            self._scheduled.append(self._coordinator.schedule(self.compiled_step(True), (update,)))
        self.finish(leaving=self.replicas)  # One update stays queued for each worker, so that none falls idle.

    def finish(self, leaving: int) -> None:
        """Wait for the oldest scheduled updates, until at most `leaving` are still pending."""
        while len(self._scheduled) > leaving:
            self.last_loss = self._scheduled.popleft().fetch()[0]

    @classmethod
    def serve(cls, setup: Setup) -> None:
        configure(setup, slice(0, 1), SERVER_INTER_OP_THREADS)
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        threads = tf.compat.v1.ConfigProto(
            intra_op_parallelism_threads=setup.threads,
            inter_op_parallelism_threads=0 if setup.gpu else SERVER_INTER_OP_THREADS,
            gpu_options=tf.compat.v1.GPUOptions(allow_growth=True),
        )
        tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, resolver.task_id, "grpc", threads).join()


class _Updates(Clock):
    def __init__(self, session: ParameterServer) -> None:
        self._session = session

    def synchronize(self) -> None:
        """Wait for every scheduled update, since a window ends only when all that it counts are done."""
        self._session.finish(leaving=0)

    def peak_memory_bytes(self) -> int | None:
        return None if self._session.setup.gpu else super().peak_memory_bytes()
