"""ResNet's layers (He et al., 2015), with a bottleneck's stride on its 3x3 convolution."""

from typing import NamedTuple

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


def shrinks_first(image_size: int) -> bool:
    """Small images keep their pixels through the first layer, as in the networks for CIFAR."""
    return image_size >= 64


def stem(width: int, image_size: int) -> Convolution:
    return Convolution(width, 7, 2) if shrinks_first(image_size) else Convolution(width, 3)


def blocks(width: int, depth: int) -> list[tuple[list[Convolution], Convolution | None]]:
    """Each residual block's convolutions, and its shortcut's where the shape changes."""
    found, inputs = [], width
    for stage, count in enumerate(_BLOCKS_PER_STAGE[depth]):
        for block in range(count):
            channels, stride = width * 2**stage, 2 if stage and not block else 1
            if depth < 50:
                path = [Convolution(channels, 3, stride), Convolution(channels, 3)]
            else:
                path = [Convolution(channels, 1), Convolution(channels, 3, stride), Convolution(4 * channels, 1)]
            outputs = path[-1].channels
            found.append((path, Convolution(outputs, 1, stride) if stride > 1 or inputs != outputs else None))
            inputs = outputs
    return found
