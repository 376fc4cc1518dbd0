"""The one place that names a vendor's GPUs and tools. Code elsewhere asks `ACCELERATOR`."""

from orchestrator.accelerators.base import Accelerator
from orchestrator.accelerators.nvidia import Nvidia

ACCELERATOR: Accelerator = Nvidia()
