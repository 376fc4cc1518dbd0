"""`tf-mirrored`: one process, with a copy of the variables on each device."""

from typing import Any

import tensorflow as tf

from orchestrator.backends.tf_session import TensorFlowSession
from orchestrator.frameworks.tensorflow import private

COLLECTIVES = {
    "nccl": tf.distribute.NcclAllReduce,
    "hierarchical": tf.distribute.HierarchicalCopyAllReduce,
    "reduce_to_one": tf.distribute.ReductionToOneDevice,
}


class Mirrored(TensorFlowSession):
    def make_strategy(self) -> Any:
        collective = self.setup.options.get("collective")
        self.transport = collective or ("nccl" if self.setup.gpu else "ring")  # TensorFlow's own collective operations
        self.windows = ("replay", "apart_replay", "apart")
        return tf.distribute.MirroredStrategy(self.local_devices(), COLLECTIVES[collective]() if collective else None)

    def unexchanged(self, gradients: list[Any]) -> list[Any]:
        """Wrap each replica's gradients as `Mirrored` without reducing them: the strategy applies no other kind."""

        def relabel(strategy: Any, *values: Any) -> list[Any]:
            return [private.Mirrored(strategy.experimental_local_results(value)) for value in values]

        return list(tf.distribute.get_replica_context().merge_call(relabel, tuple(gradients)))
