"""Builds every case in one framework, and pickles what it saw. A process of its own, since none imports both.

Usage: framework_probe.py torch|tensorflow FOLDER CASE... Weights and gradients are in Keras's layout, named by the kind
of layer and the order in which the layers were made. They are compared in float64: in float32 rounding flips a ReLU
here and there, which moves a ResNet's gradients by up to 1%.
"""

import itertools
import os
import pickle
import pkgutil
import sys
import zlib
from collections import Counter
from pathlib import Path

import numpy as np

from orchestrator.job import Context
from orchestrator.workloads import reference

CASES = {
    "polynomial": ("polynomial", None, {}),
    "mlp": ("mlp", 24, {"depth": 3, "features": 12, "loader_workers": 1}),
    "mlp-classes": ("mlp", 16, {"data": "table.csv", "label": "kind"}),
    "mlp-numbers": ("mlp", 16, {"data": "table.csv", "label": "price", "feed": "generator"}),
    "cnn": ("cnn", 4, {"depth": 3, "image_size": 17, "augment": 1}),
    "cnn-folder": ("cnn", 4, {"data": "images", "image_size": 16, "loader_workers": 1}),
    "alexnet": ("alexnet", 4, {"image_size": 96, "classes": 3}),
    "alexnet-small": ("alexnet", 4, {"image_size": 16, "classes": 3}),
    "resnet": ("resnet", 4, {"depth": 10, "image_size": 16, "data": "images"}),
    "resnet-tagger": ("resnet", 2, {"depth": 50, "image_size": 64, "multi_label": True, "classes": 40}),
    "transformer": ("transformer", 128, {"depth": 1, "sequence_length": 6, "vocabulary": 20}),
    "digits": ("digits", 16, {}),
}
TRAINING_STEPS = 40
NOT_TRAINED = ("resnet-tagger",)  # Tracing 50 layers is slow, and shows nothing that 10 don't.


def build(case, framework):
    name, size, params = CASES[case]
    digits = "torch_job:build" if framework == "torch" else "keras_job:build"
    function = pkgutil.resolve_name(digits if name == "digits" else reference(name, framework))
    return function(Context(model_size=size, batch_per_worker=8, params=params, seed=3))


def shared_weight(name, shape):
    """The same in both frameworks, and never zero, which would hide a whole branch."""
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) > 1:
        return values / np.sqrt(np.prod(shape[:-1]))
    return values / 10 + (name.startswith("norm") and name.endswith(".0"))


def first_in_float64(data):
    parts = [np.asarray(part) for part in next(iter(data))]
    return [part.astype(np.float64) if part.dtype == np.float32 else part for part in parts]


def steps(data):
    return itertools.islice(itertools.chain.from_iterable(itertools.repeat(data)), TRAINING_STEPS)


def torch_weights(model):
    """(name, parameter, where each value of the Keras weight lies in the flattened parameter)"""
    from torch import nn

    kinds = {nn.Conv2d: "conv", nn.Linear: "dense", nn.BatchNorm2d: "norm", nn.LayerNorm: "norm"}
    seen, channels = Counter(), 0
    for module in model.modules():
        own, kind = list(module.parameters(recurse=False)), kinds.get(type(module), "own")
        seen[kind] += bool(own)
        for role, parameter in enumerate(own):
            places = np.arange(parameter.numel()).reshape(parameter.shape)
            if kind == "conv" and role == 0:
                places, channels = places.transpose(2, 3, 1, 0), len(places)
            elif kind == "dense" and role == 0:
                if channels:  # PyTorch flattens an image channel by channel, Keras pixel by pixel.
                    places = places.reshape(len(places), channels, -1).transpose(0, 2, 1).reshape(places.shape)
                places, channels = places.T, 0
            yield f"{kind}{seen[kind]}.{role}", parameter, places


def probe_torch(case):
    import torch

    torch.manual_seed(0)
    job = build(case, "torch")
    optimizer, losses = job.optimizer(job.model.parameters()), []
    for batch in () if case in NOT_TRAINED else steps(job.data):
        loss = job.loss(job.model, [torch.as_tensor(part) for part in batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    weights = list(torch_weights(job.model.double()))
    for name, parameter, places in weights:
        parameter.data.view(-1)[places.ravel()] = torch.from_numpy(shared_weight(name, places.shape).ravel())
    batch = [torch.as_tensor(part) for part in first_in_float64(job.data)]
    optimizer.zero_grad()
    loss = job.loss(job.model, batch)
    loss.backward()
    settings = optimizer.defaults
    return {
        "parameters": sum(parameter.numel() for parameter in job.model.parameters() if parameter.requires_grad),
        "loss": loss.item(),
        "gradients": {name: parameter.grad.numpy().ravel()[places] for name, parameter, places in weights},
        "losses": losses,
        "optimizer": (type(optimizer).__name__, settings["lr"], settings.get("momentum"), settings.get("eps")),
        "count": (job.count(batch) if job.count else len(batch[0]), job.unit),
        "shards": sum(isinstance(module, tuple(job.shard)) for module in job.model.modules()),
    }


def keras_weights(model):
    kinds = {"Conv2D": "conv", "Dense": "dense", "BatchNormalization": "norm", "LayerNormalization": "norm"}
    seen = Counter()
    # Names end in a count, so this is the order of making, within each kind.
    for layer in sorted(model.layers, key=lambda layer: (len(layer.name), layer.name)):
        kind = kinds.get(type(layer).__name__, "own")
        seen[kind] += bool(layer.trainable_weights)
        for role, weight in enumerate(layer.trainable_weights):
            yield f"{kind}{seen[kind]}.{role}", weight


def probe_keras(case):
    import keras
    import tensorflow as tf

    def build_in(dtype):
        keras.config.set_floatx(dtype)
        keras.config.set_dtype_policy(dtype)
        keras.utils.set_random_seed(0)
        return build(case, "tensorflow")

    def gradients(job, weights, x, y):
        with tf.GradientTape() as tape:
            loss = job.loss(y, job.model(x, training=True))
        return loss, tape.gradient(loss, weights)

    losses = []
    if case not in NOT_TRAINED:
        trained = build_in("float32")

        @tf.function(autograph=False)
        def train(x, y):
            loss, slopes = gradients(trained, trained.model.trainable_weights, x, y)
            trained.optimizer.apply(slopes, trained.model.trainable_weights)
            return loss

        losses = [float(train(*batch)) for batch in steps(trained.data)]

    job = build_in("float64")
    weights = dict(keras_weights(job.model))
    for name, weight in weights.items():
        weight.assign(shared_weight(name, tuple(weight.shape)))
    batch = first_in_float64(job.data)
    loss, slopes = gradients(job, list(weights.values()), *batch)
    settings = job.optimizer.get_config()
    return {
        "parameters": sum(int(np.prod(weight.shape)) for weight in job.model.trainable_weights),
        "loss": float(loss),
        "gradients": {name: tf.convert_to_tensor(slope).numpy() for name, slope in zip(weights, slopes, strict=True)},
        "losses": losses,
        "optimizer": (
            type(job.optimizer).__name__,
            settings["learning_rate"],
            *map(settings.get, ("momentum", "epsilon")),
        ),
        "count": (job.count(batch) if job.count else len(batch[0]), job.unit),
    }


def classic_sizes():
    import torch

    image_net = {"image_size": 224, "classes": 1000}
    classics = {
        "cnn": ("cnn", 32, {}),
        "alexnet": ("alexnet", 64, image_net),
        "resnet-18": ("resnet", 64, image_net),
        "resnet-50": ("resnet", 64, image_net | {"depth": 50}),
        "gpt-2": ("transformer", 768, {"depth": 12, "sequence_length": 1024, "vocabulary": 50257}),
    }
    for classic, (name, size, params) in classics.items():
        function = pkgutil.resolve_name(reference(name, "torch"))
        with torch.device("meta"):
            model = function(Context(model_size=size, batch_per_worker=1, params=params)).model
        yield classic, sum(parameter.numel() for parameter in model.parameters())


if __name__ == "__main__":
    framework, folder, *cases = sys.argv[1:]
    sys.path.append(str(Path(__file__).parents[2] / "sweeps/digits"))
    os.chdir(folder)
    found = {case: (probe_torch if framework == "torch" else probe_keras)(case) for case in cases}
    found["classics"] = dict(classic_sizes()) if framework == "torch" else {}
    found["imported"] = {"torch", "tensorflow"} & set(sys.modules)
    Path(f"{framework}.pickle").write_bytes(pickle.dumps(found))
