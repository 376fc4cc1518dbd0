"""The GPUs that can be simulated, and whether this process runs on one."""

import os
import re
from dataclasses import dataclass

from orchestrator.errors import InputError

VARIABLE = "ORCHESTRATOR_SIMULATED_GPU"
"""It holds the type of the GPU in every process that runs on a simulated one."""
MAX_COUNT = 64
CONTEXT_BYTES = 500 * 2**20
"""Roughly what a context with torch's kernels takes."""
OVERHEAD_BYTES = 1_500_000_000
"""What a real job cannot use of a GPU's memory: the context, the driver's own share, and NCCL's buffers."""


@dataclass(frozen=True)
class Gpu:
    """What a GPU says of itself, from NVIDIA's data sheets and its table of compute capabilities."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_memory_kib: int
    """Of one multiprocessor."""
    clock_mhz: int
    memory_mib: int
    memory_gb_per_s: int
    host_gb_per_s: int
    """To or from the host, over PCIe."""
    link_gb_per_s: int
    """To another GPU of the node, one way."""
    node_link: str
    link: str
    """The presets of the links that it usually has, inside a node and between nodes."""

    def describe(self, count: int, context_bytes: int = CONTEXT_BYTES) -> str:
        """Return the line that `read_machine` in runtime.cpp reads."""
        cores = (self.multiprocessors, self.threads_per_multiprocessor, self.shared_memory_kib, self.clock_mhz)
        rates = [rate * 10**9 for rate in (self.memory_gb_per_s, self.host_gb_per_s, self.link_gb_per_s)]
        fields = (count, *self.capability, *cores, self.memory_mib * 2**20, context_bytes, *rates, self.name)
        return " ".join(map(str, fields))


_PCIE = ("pcie4", "infiniband-100")
_DESKTOP = ("pcie4", "ethernet-10")
_VOLTA = ("nvlink2", "infiniband-100")
_AMPERE = ("nvlink3", "infiniband-1600")
_HOPPER = ("nvlink4", "efa-3200")
GPUS = {
    "T4": Gpu("Tesla T4", (7, 5), 40, 1024, 64, 1590, 15360, 320, 12, 12, *_PCIE),
    "V100-16GB": Gpu("Tesla V100-SXM2-16GB", (7, 0), 80, 2048, 96, 1530, 16384, 900, 12, 150, *_VOLTA),
    "V100-32GB": Gpu("Tesla V100-SXM2-32GB", (7, 0), 80, 2048, 96, 1530, 32768, 900, 12, 150, *_VOLTA),
    "A10": Gpu("NVIDIA A10", (8, 6), 72, 1536, 100, 1695, 23028, 600, 25, 25, *_PCIE),
    "A100-40GB": Gpu("NVIDIA A100-SXM4-40GB", (8, 0), 108, 2048, 164, 1410, 40960, 1555, 25, 300, *_AMPERE),
    "A100-80GB": Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 108, 2048, 164, 1410, 81920, 2039, 25, 300, *_AMPERE),
    "A100-80GB-PCIe": Gpu("NVIDIA A100 80GB PCIe", (8, 0), 108, 2048, 164, 1410, 81920, 1935, 25, 25, *_PCIE),
    "A6000": Gpu("NVIDIA RTX A6000", (8, 6), 84, 1536, 100, 1800, 49140, 768, 25, 25, *_DESKTOP),
    "3090": Gpu("NVIDIA GeForce RTX 3090", (8, 6), 82, 1536, 100, 1695, 24576, 936, 25, 25, *_DESKTOP),
    "4090": Gpu("NVIDIA GeForce RTX 4090", (8, 9), 128, 1536, 100, 2520, 24564, 1008, 25, 25, *_DESKTOP),
    "L4": Gpu("NVIDIA L4", (8, 9), 58, 1536, 100, 2040, 23034, 300, 25, 25, *_PCIE),
    "L40S": Gpu("NVIDIA L40S", (8, 9), 142, 1536, 100, 2520, 46068, 864, 25, 25, *_PCIE),
    "H100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132, 2048, 228, 1980, 81559, 3350, 50, 450, *_HOPPER),
    "H100-PCIe": Gpu("NVIDIA H100 PCIe", (9, 0), 114, 2048, 228, 1755, 81559, 2000, 50, 50, "pcie5", "infiniband-100"),
    "H200": Gpu("NVIDIA H200", (9, 0), 132, 2048, 228, 1980, 143771, 4800, 50, 450, *_HOPPER),
    "B200": Gpu("NVIDIA B200", (10, 0), 148, 2048, 228, 1965, 183359, 7700, 50, 900, "nvlink5", "efa-3200"),
}


def type_named(name: str) -> str:
    """Return the type that a short name or a GPU's whole CUDA name stands for, in any case."""
    wanted = _bare(name)
    for gpu_type, gpu in GPUS.items():
        if wanted in (_bare(gpu_type), _bare(gpu.name)):
            return gpu_type
    alike = [gpu_type for gpu_type in GPUS if wanted and _bare(gpu_type).startswith(wanted)]
    raise InputError(f"There is no simulated GPU named {name[:80]!r}. Use one of {', '.join(alike or GPUS)}.")


def _bare(name: str) -> str:
    """Return a name without the brands that people and older drivers leave out."""
    return re.sub(r"nvidia|tesla|geforce|rtx|[\s_-]", "", name.lower())


def simulated_type() -> str | None:
    """Return the type of the simulated GPU that this process runs on, or None if its GPUs, if any, are real."""
    return os.environ.get(VARIABLE) or None
