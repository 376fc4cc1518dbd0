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


class Stack(NamedTuple):
    """A plain network: convolutions, then dense layers."""

    convolutions: list[Convolution]
    hidden_widths: list[int]


class ResidualBlock(NamedTuple):
    """One block of a ResNet. All its convolutions pad by half their kernel."""

    path: list[Convolution]
    shortcut: Convolution | None
    """The convolution on the shortcut, where the block changes the shape."""


def cnn(settings: Settings) -> Stack:
    """Describe a small network for MNIST-like images, which leaves a GPU mostly idle."""
    layers = []
    for index in range(settings.depth):
        channels = settings.size if index == 0 else 2 * settings.size
        padding = 0 if index < 2 else 1  # Layers after the second keep the image's size.
        layers.append(Convolution(channels, 3, padding=padding))
    layers[-1] = layers[-1]._replace(pool=2)
    return Stack(layers, hidden_widths=[4 * settings.size])


def alexnet(settings: Settings) -> Stack:
    """Describe AlexNet as in Krizhevsky's "One weird trick" (2014).

    It has many parameters for its arithmetic, so gradient sync is its largest cost.
    """
    layers = [
        Convolution(settings.size, 11, stride=4, padding=2, pool=3),
        Convolution(3 * settings.size, 5, padding=2, pool=3),
        Convolution(6 * settings.size, 3, padding=1),
        Convolution(4 * settings.size, 3, padding=1),
        Convolution(4 * settings.size, 3, padding=1, pool=3),
    ]
    return Stack(layers, hidden_widths=[64 * settings.size] * 2)


STACKS = {"cnn": cnn, "alexnet": alexnet}


def resnet_stem(settings: Settings) -> Convolution:
    """Describe ResNet's first layer. Small images keep all their pixels through it, as in the networks for CIFAR."""
    if settings.image_size < 64:
        return Convolution(settings.size, 3)
    return Convolution(settings.size, 7, stride=2, pool=3)


def resnet_blocks(settings: Settings) -> Iterator[ResidualBlock]:
    """Yield ResNet's blocks as in He et al. (2015), with a bottleneck's stride on its 3x3 convolution.

    It has much arithmetic for its parameters, so it scales well.
    """
    inputs = settings.size
    for stage, count in enumerate(_BLOCKS_PER_STAGE[settings.depth]):
        for block in range(count):
            channels = settings.size * 2**stage
            stride = 2 if stage > 0 and block == 0 else 1
            if settings.depth < 50:
                path = [Convolution(channels, 3, stride), Convolution(channels, 3)]
            else:
                path = [Convolution(channels, 1), Convolution(channels, 3, stride), Convolution(4 * channels, 1)]
            outputs = path[-1].channels
            changes_shape = stride > 1 or inputs != outputs
            shortcut = Convolution(outputs, 1, stride) if changes_shape else None
            yield ResidualBlock(path, shortcut)
            inputs = outputs


def heads(width: int) -> int:
    """Return the largest number of attention heads that divides the width and leaves each 64 channels, or 1."""
    most = max(1, width // 64)
    return max(count for count in range(1, most + 1) if width % count == 0)
