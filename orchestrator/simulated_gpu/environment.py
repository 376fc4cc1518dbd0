"""The environment variables that put a process, and all that it starts, on simulated GPUs."""

import os
import tempfile
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.simulated_gpu import build, gpus
from orchestrator.simulated_gpu.toolchain import find_toolchain

OPERATORS_VARIABLE = f"{gpus.VARIABLE}_OPERATORS"
"""In a process that may price its operators, it holds the path of the library that runs inside torch."""


def variables(gpu_type: str, count: int = 1) -> dict[str, str]:
    """Return the variables to add to this process's own. The first call for a torch compiles the libraries."""
    gpu_type = gpus.type_named(gpu_type)
    gpu = gpus.GPUS[gpu_type]
    if not 1 <= count <= gpus.MAX_COUNT:
        raise InputError(f"The count of simulated GPUs must be from 1 to {gpus.MAX_COUNT}, not {count}.")
    tools = find_toolchain()
    if set(str(build.cache_folder())) & set(' :,"'):  # The loader and the linker would split the path there.
        raise InputError(f"Set {build.CACHE_VARIABLE} to a folder whose path has no space, colon, comma or quote.")
    folder = build.build(tools)

    libraries = [folder / build.CORE, *sorted(folder.glob("*.stand-in"))]
    preloaded = [*map(str, libraries), os.environ.get("LD_PRELOAD", "")]
    return {
        gpus.VARIABLE: gpu_type,
        f"{gpus.VARIABLE}_DESCRIPTION": gpu.describe(count),
        "LD_PRELOAD": ":".join(filter(None, preloaded)),
        "TRITON_LIBCUDA_PATH": str(folder),
        # A real GPU must never find our empty kernels in a cache, nor the configurations that were "fastest" here.
        "USE_PYTORCH_KERNEL_CACHE": "0",
        "TORCHINDUCTOR_CACHE_DIR": _inductor_cache(),
    }


def priced_variables(gpu_type: str) -> dict[str, str]:
    """Return the variables of a process that will price its operators, on one GPU with a real job's overhead."""
    return variables(gpu_type) | {
        f"{gpus.VARIABLE}_DESCRIPTION": gpus.GPUS[gpu_type].describe(1, gpus.OVERHEAD_BYTES),
        OPERATORS_VARIABLE: str(build.operators_library(find_toolchain())),
        "TORCHINDUCTOR_CACHE_DIR": f"{_inductor_cache()}-priced",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # No kernel is compiled, so the workers would only take memory.
        # Triton's templates have no prices to be tuned by.
        "TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS": "ATEN",
        "TORCHINDUCTOR_MAX_AUTOTUNE_CONV_BACKENDS": "ATEN",
    }


def _inductor_cache() -> str:
    usual = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or Path(tempfile.gettempdir(), f"torchinductor_{os.getuid()}")
    return str(Path(usual, "simulated-gpu"))
