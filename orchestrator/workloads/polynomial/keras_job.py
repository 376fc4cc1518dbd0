"""The polynomial in Keras."""

from typing import Any

import keras
from keras import ops

from orchestrator.job import Context, KerasJob
from orchestrator.workloads import settings_for
from orchestrator.workloads.keras_parts import feed, sgd
from orchestrator.workloads.polynomial.data import Points


class Polynomial(keras.Layer):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.coefficients = self.add_weight(shape=(size,), initializer="zeros")

    def call(self, x: Any) -> Any:
        y = ops.zeros_like(x)
        for coefficient in ops.unstack(ops.convert_to_tensor(self.coefficients)):
            y = y * x + coefficient
        return y


def build(ctx: Context) -> KerasJob:
    settings = settings_for("polynomial", ctx)
    return KerasJob(
        model=keras.Sequential([keras.Input((1,)), Polynomial(settings.size)]),
        data=feed(Points(ctx), settings),
        loss=keras.losses.MeanSquaredError(),
        optimizer=sgd(),
    )
