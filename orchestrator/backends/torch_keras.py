"""A Keras 3 job as a PyTorch job. Under Keras's torch backend a model is a `torch.nn.Module`."""

from typing import Any

import torch

from orchestrator.backends.session import DEFAULT_LEARNING_RATE
from orchestrator.errors import Unsupported
from orchestrator.job import KerasJob, TorchJob


def as_torch_job(job: KerasJob) -> TorchJob:
    """Compile a Keras 3 job's model and wrap it as a `TorchJob`. Raise `Unsupported` if it needs TensorFlow."""
    if not isinstance(job.model, torch.nn.Module):
        raise Unsupported("this Keras model is tied to TensorFlow. Only a Keras 3 model runs under PyTorch.")
    if hasattr(job.data, "as_numpy_iterator"):
        raise Unsupported("a tf.data.Dataset needs TensorFlow. Feed the job from Python to run it under PyTorch too.")
    import keras

    model = job.model
    model.compile(
        optimizer=job.optimizer or keras.optimizers.SGD(DEFAULT_LEARNING_RATE), loss=job.loss, auto_scale_loss=False
    )

    def loss(model: Any, batch: Any) -> Any:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        return model.compute_loss(x, y, model(x, training=True), sample_weight)

    return TorchJob(model, job.data, loss, lambda _: _Optimizer(model), count=job.count, unit=job.unit)


class _Optimizer:
    """Adapts a Keras model's optimizer to the parts of `torch.optim.Optimizer` that a step and a scaler use."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._variables = model.trainable_weights
        self.param_groups = [{"params": [variable.value for variable in self._variables]}]

    def step(self) -> None:
        with torch.no_grad():
            self._model.optimizer.apply([variable.value.grad for variable in self._variables], self._variables)

    def zero_grad(self) -> None:
        for variable in self._variables:
            variable.value.grad = None
