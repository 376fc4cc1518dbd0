"""The GPUs that can be simulated, and whether this process runs on one."""

import os
from dataclasses import dataclass

from orchestrator.errors import InputError

VARIABLE = "ORCHESTRATOR_SIMULATED_GPU"
"""It holds the type of the GPU in every process that runs on a simulated one."""
MAX_COUNT = 64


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

    def describe(self, count: int) -> str:
        """Return the line that `read_machine` in runtime.cpp reads."""
        cores = (self.multiprocessors, self.threads_per_multiprocessor, self.shared_memory_kib, self.clock_mhz)
        rates = [rate * 10**9 for rate in (self.memory_gb_per_s, self.host_gb_per_s, self.link_gb_per_s)]
        fields = (count, *self.capability, *cores, self.memory_mib * 2**20, *rates, self.name)
        return " ".join(map(str, fields))


GPUS = {
    "T4": Gpu("Tesla T4", (7, 5), 40, 1024, 64, 1590, 15360, 320, 12, 12),
    "A10": Gpu("NVIDIA A10", (8, 6), 72, 1536, 100, 1695, 23028, 600, 25, 25),
    "A100-40GB": Gpu("NVIDIA A100-SXM4-40GB", (8, 0), 108, 2048, 164, 1410, 40960, 1555, 25, 300),
    "A100-80GB": Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 108, 2048, 164, 1410, 81920, 2039, 25, 300),
    "L4": Gpu("NVIDIA L4", (8, 9), 58, 1536, 100, 2040, 23034, 300, 25, 25),
    "L40S": Gpu("NVIDIA L40S", (8, 9), 142, 1536, 100, 2520, 46068, 864, 25, 25),
    "H100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132, 2048, 228, 1980, 81559, 3350, 50, 450),
    "H200": Gpu("NVIDIA H200", (9, 0), 132, 2048, 228, 1980, 143771, 4800, 50, 450),
}


def gpu_of_type(gpu_type: str) -> Gpu:
    if gpu_type not in GPUS:
        raise InputError(f"There is no simulated GPU named {gpu_type!r}. Use one of {', '.join(GPUS)}.")
    return GPUS[gpu_type]


def simulated_type() -> str | None:
    """Return the type of the simulated GPU that this process runs on, or None if its GPUs, if any, are real."""
    return os.environ.get(VARIABLE) or None
