"""AlexNet's layers, as in Krizhevsky's "One weird trick" (2014), in multiples of the first layer's channels."""

from typing import NamedTuple


class Convolution(NamedTuple):
    widths: int
    kernel: int
    stride: int
    padding: int
    pooled: bool


CONVOLUTIONS = (
    Convolution(widths=1, kernel=11, stride=4, padding=2, pooled=True),
    Convolution(widths=3, kernel=5, stride=1, padding=2, pooled=True),
    Convolution(widths=6, kernel=3, stride=1, padding=1, pooled=False),
    Convolution(widths=4, kernel=3, stride=1, padding=1, pooled=False),
    Convolution(widths=4, kernel=3, stride=1, padding=1, pooled=True),
)
DENSE_WIDTHS = 64


def pool_window(side: int) -> int:
    """A small image runs out of pixels before the last pooling."""
    return min(3, side)
