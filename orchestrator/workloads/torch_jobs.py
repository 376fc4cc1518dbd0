"""The built-in workloads in PyTorch, a function each. `keras_jobs` has the same ones in Keras."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.nn import functional
from torch.utils.data import DataLoader

from orchestrator.job import Context, TorchJob
from orchestrator.workloads import images, networks, settings_for, table
from orchestrator.workloads.batches import Batches, Points, count_tokens, sequences
from orchestrator.workloads.networks import EMBEDDING_STD, Convolution, heads
from orchestrator.workloads.params import Settings

# No momentum: a dead unit's would decay into denormal numbers, which slow a CPU down in the middle of a trial.
sgd = partial(torch.optim.SGD, lr=networks.SGD_LEARNING_RATE)


def feed(batches: Batches, settings: Settings, ctx: Context) -> Iterable[Any]:
    """Wrap the batches in a DataLoader, unless `feed` is `generator`."""
    if settings.feed == "generator":
        return batches
    return DataLoader(
        batches,
        batch_size=None,
        num_workers=settings.loader_workers,
        persistent_workers=settings.loader_workers > 0,
        pin_memory=ctx.device.startswith("cuda"),
    )


def glorot(module: nn.Module) -> None:
    """Initialise a layer as Keras does, so that one learning rate suits every width."""
    if isinstance(module, nn.Linear | nn.Conv2d):
        nn.init.xavier_uniform_(module.weight)
        if module.bias is not None:
            nn.init.zeros_(module.bias)


def supervised(loss: Callable[[Tensor, Tensor], Tensor]) -> Callable[[nn.Module, Any], Tensor]:
    """Turn `loss(outputs, targets)` into the `loss(model, batch)` that a TorchJob takes."""
    return lambda model, batch: loss(model(batch[0]), batch[1])


def image_job(model: nn.Module, batches: Batches, settings: Settings, ctx: Context, shard: list[type]) -> TorchJob:
    loss = supervised(functional.binary_cross_entropy_with_logits if settings.multi_label else functional.cross_entropy)
    return TorchJob(model.apply(glorot), feed(batches, settings, ctx), loss, optimizer=sgd, shard=shard)


class Polynomial(nn.Module):
    """A polynomial with `size` trained coefficients, evaluated by Horner's rule."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.coefficients = nn.Parameter(torch.zeros(size))

    def forward(self, x: Tensor) -> Tensor:
        y = torch.zeros_like(x)
        for coefficient in self.coefficients.unbind():
            y = y * x + coefficient
        return y


def polynomial(ctx: Context) -> TorchJob:
    """Build a job with next to no parameters, and a very large batch that is made on the host in each step."""
    settings = settings_for("polynomial", ctx)
    data = feed(Points(ctx), settings, ctx)
    return TorchJob(Polynomial(settings.size), data, supervised(functional.mse_loss), optimizer=sgd, shard=[Polynomial])


class Hidden(nn.Sequential):
    """One hidden layer of the MLP. It is a class so that `shard` can name it."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__(nn.Linear(inputs, width), nn.ReLU())


def mlp(ctx: Context) -> TorchJob:
    settings = settings_for("mlp", ctx)
    batches, outputs = table.load(settings, ctx)
    width = settings.size
    hidden = [Hidden(batches.inputs.shape[-1], width)]
    hidden += [Hidden(width, width) for _ in range(settings.depth - 1)]
    model = nn.Sequential(*hidden, nn.Linear(width, outputs)).apply(glorot)
    loss = supervised(functional.cross_entropy if outputs > 1 else functional.huber_loss)
    return TorchJob(model, feed(batches, settings, ctx), loss, optimizer=sgd, shard=[Hidden])


def stacked(name: str, ctx: Context, channels: int, shard: list[type]) -> TorchJob:
    """Build the job of a plain convolutional network, from its description in `networks.STACKS`."""
    settings = settings_for(name, ctx)
    batches, classes = images.load(settings, ctx, channels=channels, channels_first=True)
    convolutions, hidden = networks.STACKS[name](settings)
    model = nn.Sequential()
    side = settings.image_size
    for conv in convolutions:
        model.extend([nn.Conv2d(channels, conv.channels, conv.kernel, conv.stride, conv.padding), nn.ReLU()])
        channels = conv.channels
        side = (side + 2 * conv.padding - conv.kernel) // conv.stride + 1
        window = min(conv.pool, side)  # A small image runs out of pixels before the last pooling.
        if window:
            model.append(nn.MaxPool2d(window, stride=2))
            side = (side - window) // 2 + 1
    model.append(nn.Flatten())
    for inputs, outputs in pairwise([channels * side**2, *hidden]):
        model.extend([nn.Linear(inputs, outputs), nn.ReLU()])
    model.append(nn.Linear(hidden[-1], classes))
    return image_job(model, batches, settings, ctx, shard)


cnn = partial(stacked, "cnn", channels=1, shard=[nn.Conv2d, nn.Linear])
alexnet = partial(stacked, "alexnet", channels=3, shard=[nn.Linear])


def normalised(inputs: int, conv: Convolution) -> nn.Sequential:
    """Make a convolution that is followed by batch normalisation."""
    return nn.Sequential(
        nn.Conv2d(inputs, conv.channels, conv.kernel, conv.stride, conv.kernel // 2, bias=False),
        nn.BatchNorm2d(conv.channels),
    )


class Residual(nn.Module):
    def __init__(self, inputs: int, path: list[Convolution], shortcut: Convolution | None) -> None:
        super().__init__()
        self.path = nn.Sequential()
        channels = inputs
        for conv in path[:-1]:
            self.path.extend([normalised(channels, conv), nn.ReLU()])
            channels = conv.channels
        self.path.append(normalised(channels, path[-1]))
        nn.init.zeros_(self.path[-1][1].weight)  # Each block starts as its shortcut, so that any depth trains.
        self.shortcut = normalised(inputs, shortcut) if shortcut else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.path(x) + self.shortcut(x)).relu()


def resnet(ctx: Context) -> TorchJob:
    settings = settings_for("resnet", ctx)
    batches, classes = images.load(settings, ctx, channels=3, channels_first=True)
    stem = networks.resnet_stem(settings)
    channels = settings.size
    model = nn.Sequential(normalised(3, stem), nn.ReLU())
    if stem.pool:
        model.append(nn.MaxPool2d(stem.pool, stride=2, padding=1))
    for path, shortcut in networks.resnet_blocks(settings):
        model.append(Residual(channels, path, shortcut))
        channels = path[-1].channels
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)])
    return image_job(model, batches, settings, ctx, shard=[Residual])


class Block(nn.Module):
    """One pre-norm transformer block."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.head_dim = width // heads(width)
        self.norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        # Head by head, so that tensor parallelism gives each worker whole ones.
        by_head = self.query_key_value(self.norm(x)).unflatten(-1, (-1, 3, self.head_dim))
        query, key, value = by_head.permute(3, 0, 2, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Decoder(nn.Module):
    """A language model of GPT-2's shape, whose token table also gives the logits."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(settings.vocabulary, settings.size) * EMBEDDING_STD)
        self.positions = nn.Parameter(torch.randn(settings.sequence_length, settings.size) * EMBEDDING_STD)
        self.blocks = nn.Sequential(*(Block(settings.size) for _ in range(settings.depth)))
        self.norm = nn.LayerNorm(settings.size)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.blocks(functional.embedding(tokens, self.tokens) + self.positions)
        return functional.linear(self.norm(x), self.tokens)


def next_token_loss(model: nn.Module, batch: Any) -> Tensor:
    return functional.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def transformer(ctx: Context) -> TorchJob:
    settings = settings_for("transformer", ctx)
    return TorchJob(
        model=Decoder(settings).apply(glorot),
        data=feed(sequences(settings.sequence_length, settings.vocabulary, ctx), settings, ctx),
        loss=next_token_loss,
        optimizer=partial(torch.optim.Adam, lr=networks.ADAM_LEARNING_RATE, eps=1e-8),
        shard=[Block],
        count=count_tokens,
        unit="tokens",
        tensor_plan={
            "blocks.*.query_key_value": ColwiseParallel(),
            "blocks.*.project": RowwiseParallel(),
            "blocks.*.mlp.1": ColwiseParallel(),
            "blocks.*.mlp.3": RowwiseParallel(),
        },
    )
