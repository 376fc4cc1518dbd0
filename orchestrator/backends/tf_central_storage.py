"""`tf-central-storage`: one process, with the one copy of the variables on the CPU or on GPU 0."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from orchestrator.backends.tf_session import TensorFlowSession
from orchestrator.errors import Unsupported


class CentralStorage(TensorFlowSession):
    def make_strategy(self) -> Any:
        if self.setup.precision == "fp16":
            raise Unsupported("Keras cannot update its loss scale under central storage. Use precision: bf16.")
        home = "/GPU:0" if self.setup.options.get("variables") == "gpu" else "/CPU:0"
        self.transport = f"copies to {home.strip('/')}"
        return tf.distribute.experimental.CentralStorageStrategy(self.local_devices(), home)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Enter the strategy's scope, in which a variable with no aggregation takes the first replica's update.

        Keras 3 sets no aggregation for BatchNorm's statistics.
        """

        def create(make: Callable[..., Any], **settings: Any) -> Any:
            if self.distributed and settings.get("aggregation") in (None, tf.VariableAggregation.NONE):
                settings["aggregation"] = tf.VariableAggregation.ONLY_FIRST_REPLICA
            return make(**settings)

        with self.strategy.scope(), tf.variable_creator_scope(create):
            yield

    def check_placement(self) -> None:
        if not self.distributed or self.setup.options.get("variables") == "gpu":
            super().check_placement()
