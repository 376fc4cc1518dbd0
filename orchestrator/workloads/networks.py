"""The layers and constants on which the PyTorch and the Keras form of each built-in must agree."""

from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.workloads.params import Settings

SGD_LEARNING_RATE = 0.02
ADAM_LEARNING_RATE = 3e-4
EMBEDDING_STD = 0.02
_BLOCKS_PER_STAGE = {
    10: (1, 1, 1, 1),
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


class Convolution(NamedTuple):
    channels: int
    kernel: int
    stride: int = 1
    padding: int = 0
    pool: int = 0
    """The window of the max-pooling that follows it, whose stride is 2."""


Stack = tuple[list[Convolution], list[int]]
"""A plain network: its convolutions, then the widths of its hidden dense layers."""


def cnn(settings: Settings) -> Stack:
    """A small network for MNIST-like images, which leaves a GPU mostly idle."""
    # Layers after the second keep the image's size.
    layers = [Convolution(settings.size * min(i + 1, 2), 3, padding=int(i >= 2)) for i in range(settings.depth)]
    return [*layers[:-1], layers[-1]._replace(pool=2)], [4 * settings.size]


def alexnet(settings: Settings) -> Stack:
    """As in Krizhevsky's "One weird trick" (2014): many parameters for its arithmetic, so gradient sync costs most."""
    return [
        Convolution(settings.size, 11, stride=4, padding=2, pool=3),
        Convolution(3 * settings.size, 5, padding=2, pool=3),
        Convolution(6 * settings.size, 3, padding=1),
        Convolution(4 * settings.size, 3, padding=1),
        Convolution(4 * settings.size, 3, padding=1, pool=3),
    ], [64 * settings.size] * 2


STACKS = {"cnn": cnn, "alexnet": alexnet}


def resnet_stem(settings: Settings) -> Convolution:
    """Small images keep their pixels through the first layer, as in the networks for CIFAR."""
    return Convolution(settings.size, 7, 2, pool=3) if settings.image_size >= 64 else Convolution(settings.size, 3)


def resnet_blocks(settings: Settings) -> Iterator[tuple[list[Convolution], Convolution | None]]:
    """Each residual block's convolutions, and its shortcut's where the shape changes. All pad by half their kernel.

    As in He et al. (2015), with a bottleneck's stride on its 3x3 convolution. Much arithmetic for its parameters, so
    it scales well.
    """
    inputs = settings.size
    for stage, count in enumerate(_BLOCKS_PER_STAGE[settings.depth]):
        for block in range(count):
            channels, stride = settings.size * 2**stage, 2 if stage and not block else 1
            if settings.depth < 50:
                path = [Convolution(channels, 3, stride), Convolution(channels, 3)]
            else:
                path = [Convolution(channels, 1), Convolution(channels, 3, stride), Convolution(4 * channels, 1)]
            outputs = path[-1].channels
            yield path, Convolution(outputs, 1, stride) if stride > 1 or inputs != outputs else None
            inputs = outputs


def heads(width: int) -> int:
    """Heads of 64 channels where the width allows it, else the most that are wider."""
    return max(count for count in range(1, max(1, width // 64) + 1) if width % count == 0)
