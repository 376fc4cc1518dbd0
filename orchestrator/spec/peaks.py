"""The vendors' dense peaks with fp32 accumulation, for MFU.

Each was read in one of these: Stas Bekman's ml-engineering, NVIDIA's aiconfigurator, torchtitan, Lightning and llm.c.
"""

_PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
_TFLOPS: dict[str, tuple[float | None, ...]] = {
    "Tesla V100-SXM2-16GB, Tesla V100-SXM2-32GB": (15.7, None, None, 125),
    "Tesla V100-PCIE-32GB": (14, None, None, 112),
    "Tesla T4": (8.1, None, None, 65),
    "A100-SXM4-40GB, A100-SXM4-80GB, A100-PCIE-40GB, A100 80GB PCIe": (19.5, 156, 312, 312),
    "A10": (31.2, 62.5, 125, 125),
    "RTX A6000": (38.7, 77.4, 154.8, 154.8),
    "GeForce RTX 3090": (35.6, 35.6, 71.2, 71.2),
    "GeForce RTX 4090": (82.6, 82.6, 165.2, 165.2),
    "L4": (30.3, 60, 121, 121),
    "L40S": (91.6, 183, 362, 362),
    "H100 PCIe": (51.2, 378, 756, 756),
    "H100 80GB HBM3, H200": (67, 494.5, 989, 989),
    "H20": (None, None, 148, 148),
    "RTX PRO 6000 Blackwell Server Edition": (None, None, 467.8, 467.8),
    "B200, B300 SXM6 AC": (80, 1125, 2250, 2250),
    "GB200, GB300": (80, 1250, 2500, 2500),
}


def peak_flops(gpu: str, precision: str) -> float | None:
    """Return the GPU's peak in FLOP/s at this precision, or None if that is not known."""
    model = gpu.removeprefix("NVIDIA ")  # Older drivers leave it out.
    for names, peaks in _TFLOPS.items():
        if model in names.split(", "):  # The whole name must match, since `L4` is inside `L40S`.
            tflops = peaks[_PRECISIONS.index(precision)]
            return tflops * 1e12 if tflops else None
    return None
