"""What is assumed before any timing is looked at. A constant that no timing informs keeps this value."""

SHARES = {"matmul": 0.78, "attention": 0.7, "fp32": 0.7, "memory": 0.87, "lanes": 1.0}
"""Of a GPU's peaks."""
_THROTTLED = {"matmul": 0.5, "attention": 0.45, "fp32": 0.5, "lanes": 0.75}
_HALF_RATE = {"matmul": 0.98, "attention": 0.95}
OWN_SHARES = {
    # At 70 to 150 W these cannot hold the clock at which their peaks are given.
    "T4": _THROTTLED | {"matmul": 0.42},
    "L4": _THROTTLED,
    "A10": _THROTTLED | {"matmul": 0.6, "attention": 0.55, "lanes": 0.85},
    "H100-PCIe": {"matmul": 0.62, "attention": 0.55},
    # GeForce cards add in fp32 at half rate, so power and bandwidth are to spare, and they boost past the stated clock.
    "3090": _HALF_RATE,
    "4090": _HALF_RATE,
}
SAME_CHIP = {
    "A100-40GB": ["A100-80GB", "A100-80GB-PCIe"],
    "A100-80GB": ["A100-80GB-PCIe"],
    "V100-32GB": ["V100-16GB"],
    "V100-16GB": ["V100-32GB"],
}
"""Whose shares stand in for those of a GPU that nobody timed."""

KINDS = {
    "matmul": (1, 1),
    "unaligned_matmul": (2.3, 1.5),
    "convolution": (1.1, 1.1),
    "convolution_weights": (1.25, 1.2),
    "grouped_convolution": (1.5, 1.5),
    "grouped_convolution_weights": (2, 2),
    "transpose": (1, 1),
    "transpose_pointwise": (1, 0.6),
    "depthwise": (3, 1.3),
    "depthwise_weights": (5, 2),
    "depthwise_channels_first": (5, 1.5),
    "depthwise_channels_first_weights": (8, 2),
    "attention": (1, 1),
    "attention_backward": (1.15, 1),
    "efficient_attention": (1.7, 1),
    "efficient_attention_backward": (2.3, 1),
    "pointwise": (6, 1),
    "strided": (40, 1.1),
    "reduction": (10, 1.15),
    "batch_norm": (15, 1.1),
    "batch_norm_channels_first": (15, 1.2),
    "native_batch_norm": (30, 1.3),
    "native_batch_norm_channels_first": (30, 1.3),
    "layer_norm": (30, 1.1),
    "softmax": (30, 1.1),
    "pooling": (50, 1.2),
    "pooling_backward": (120, 1.5),
    "indexing": (40, 1.3),
    "many_tensors": (1, 1.15),
    "fused": (8, 1.05),
    "unpriced": (60, 3),
}
"""Each kind's slowdown in arithmetic and in memory. For threads' work the first is instructions an element."""

KIND_SPREAD, SHARE_SPREAD = 0.2, 0.1
"""The standard deviations of the logarithms."""
ANCHORED = ("matmul", "attention", "pointwise")
"""The kinds that the GPUs' shares were timed on. Whole steps may move them only a little."""
ANCHORED_SPREAD = 0.03
LEAST_ERROR = 0.04
"""Two cards of one type differ by about so much, with their cooling and their limit on power."""
