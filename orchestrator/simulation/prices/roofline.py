"""The seconds of work on a GPU: the longer of its arithmetic and its memory traffic, with the corner rounded.

The rates are the vendor's peaks, times the share of them that this GPU sustains, over the slowdown of the kind of
kernel. `constants.json` has the shares and the slowdowns, and says what they were fitted to.
"""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.simulated_gpu.gpus import GPUS
from orchestrator.simulation.prices.calls import Call, Unit, Work
from orchestrator.simulation.prices.work import UNPRICED, work_of
from orchestrator.spec.peaks import peak_flops

SHIPPED = Path(__file__).with_name("constants.json")
VARIABLE = "ORCHESTRATOR_SIMULATED_GPU_CONSTANTS"
"""It names another file of constants, by which the benchmarks try a fit that has left a source out."""

KERNEL_S = 2.5e-6
"""What even the smallest kernel takes of the device's time."""
LAUNCH_S, LIBRARY_S = 4e-6, 12e-6
"""The host's time in the driver for each launch, and in cuBLAS or cuDNN for each call. The stand-ins take none."""
LANES = 64
"""A multiprocessor carries out so many of its threads' integer instructions in a cycle."""
CORNER = 3
UNPRICED_ERROR = 1.0
"""A guessed time may well be off by a factor of three."""
_IN_LIBRARIES = ("mm", "convolution", "cudnn")


class Price(NamedTuple):
    device_s: float
    host_s: float
    unpriced: bool = False
    """No rule knows the operator, so `device_s` is a guess."""
    unit: Unit = "lanes"
    """That of its longest kernel."""
    convolves: bool = False
    """cuDNN chooses among many kernels for a convolution, so its time is less sure."""


def read_constants() -> dict[str, Any]:
    return dict(json.loads(Path(os.environ.get(VARIABLE) or SHIPPED).read_text()))


def roofline_s(arithmetic_s: Any, memory_s: Any) -> Any:
    """Combine a kernel's two times, which overlap all but fully. They may be arrays."""
    return (arithmetic_s**CORNER + memory_s**CORNER) ** (1 / CORNER)


def peak_rate(gpu_type: str, unit: Unit) -> float:
    """Return the operations a second that the vendor gives for the unit."""
    gpu = GPUS[gpu_type]
    if unit == "lanes":
        return LANES * gpu.multiprocessors * gpu.clock_mhz * 1e6
    precision = {"tf32": "tf32", "fp32": "fp32", "fp64": "fp32"}.get(unit, "fp16")
    peak = peak_flops(gpu.name, precision)
    assert peak
    if unit == "fp64":  # Only the chips that are made for computing have more than a few such cores.
        return peak / (2 if gpu.capability[1] == 0 else 64)
    return 2 * peak if unit == "fp8" else peak


def share_of(unit: Unit) -> str:
    """Name the GPU's constant that says how much of the unit's peak it sustains."""
    return {"fp64": "fp32", "fp32": "fp32", "attention": "attention", "lanes": "lanes"}.get(unit, "matmul")


@dataclass(frozen=True)
class Roofline:
    """Prices calls on one type of GPU."""

    gpu_type: str
    constants: dict[str, Any]

    def price(self, call: Call) -> Price:
        work = work_of(call, GPUS[self.gpu_type])
        launches = kernels_of(call, work)
        in_library = any(part in call.name for part in _IN_LIBRARIES)
        return Price(
            device_s=launches * KERNEL_S + sum(map(self.seconds, work)),
            host_s=launches * LAUNCH_S + in_library * len(work) * LIBRARY_S,
            unpriced=any(kernel.kind == UNPRICED for kernel in work),
            unit=max(work, key=self.seconds).unit if work else "lanes",
            convolves=call.name.startswith("convolution"),
        )

    def seconds(self, work: Work) -> float:
        shares = self.constants["gpus"][self.gpu_type]
        slowdown = self.constants["kinds"][work.kind]
        rate = peak_rate(self.gpu_type, work.unit) * shares[share_of(work.unit)]
        bandwidth = GPUS[self.gpu_type].memory_gb_per_s * 1e9 * shares["memory"]
        arithmetic_s = slowdown["arithmetic"] * work.operations / rate
        return float(roofline_s(arithmetic_s, slowdown["memory"] * work.bytes / bandwidth))

    def error(self, price: Price) -> float:
        """Return the standard deviation of the logarithm of a step's device time, if it were all spent on such calls.

        It is that of steps which were left out of the fit. It is larger unless both whole steps and this unit were
        timed on this GPU.
        """
        if price.unpriced:
            return UNPRICED_ERROR
        unit = price.unit
        errors = self.constants["errors"]
        timed = self.constants["gpus"][self.gpu_type]["timed"]
        share = "memory" if unit == "lanes" else share_of(unit)
        is_timed = {share, "steps"} <= set(timed) and unit not in ("fp8", "fp64", "tf32")
        return math.hypot(errors["convolution" if price.convolves else "other"], 0 if is_timed else errors["assumed"])


def kernels_of(call: Call, work: list[Work]) -> int:
    """Count a call's kernels. Our stand-in for cuDNN launches one where the real library launches several."""
    return max(call.launches, len(work))
