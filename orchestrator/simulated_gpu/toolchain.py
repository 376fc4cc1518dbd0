"""Find what the simulated GPU is compiled with and against, without importing torch."""

import importlib.metadata
import importlib.util
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import OrchestratorError

OLDEST_TORCH = (2, 11)
CUDA_MAJOR = "13"
_NEEDS_TORCH = (
    "The simulated GPU needs torch 2.11 or newer, built for CUDA 13, as PyPI's for Linux is: pip install 'torch>=2.11'"
)


@dataclass(frozen=True)
class Toolchain:
    compiler: tuple[str, ...]
    torch_folder: Path
    torch_version: str
    cuda_headers: Path
    cudnn_version: int
    nccl_version: int
    """This and cuDNN's are the versions that torch was built with, as each library numbers them."""


def find_toolchain() -> Toolchain:
    """Return the installed tools, or raise an error that says which one to install."""
    if sys.platform != "linux":
        raise OrchestratorError("The simulated GPU runs only on Linux.")
    torch_folder, torch_version = _cuda_torch()
    return Toolchain(
        compiler=_compiler(),
        torch_folder=torch_folder,
        torch_version=torch_version,
        cuda_headers=_cuda_headers(),
        cudnn_version=_required_version("nvidia-cudnn", otherwise=91900),
        nccl_version=_required_version("nvidia-nccl", otherwise=22809),
    )


def run_tool(*command: str | Path) -> str:
    """Run the compiler or one of binutils, and return what it prints."""
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"LC_ALL": "C"})
    if done.returncode:
        raise OrchestratorError(f"The simulated GPU did not compile. {command[0]} said:\n{done.stderr[-3000:]}")
    return done.stdout


def _cuda_torch() -> tuple[Path, str]:
    spec = importlib.util.find_spec("torch")
    if not spec or not spec.origin:
        raise OrchestratorError(f"{_NEEDS_TORCH}.")
    folder = Path(spec.origin).parent
    about = runpy.run_path(str(folder / "version.py"))
    version = about["__version__"]
    release = tuple(int(number) for number in version.split(".")[:2])
    cuda_major = (about["cuda"] or "").partition(".")[0]
    if release < OLDEST_TORCH or cuda_major != CUDA_MAJOR:
        # An upgrade would keep a CPU build, and would break the pins of the `gpu` extra.
        raise OrchestratorError(
            f"{_NEEDS_TORCH} scaling-orchestrator, in a new environment without the `gpu` extra, since this one has "
            f"torch {version}."
        )
    return folder, version


def _compiler() -> tuple[str, ...]:
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    if not all(shutil.which(tool) for tool in (compiler[0], "nm", "readelf")):
        raise OrchestratorError(
            f"The simulated GPU needs a C++ compiler ({compiler[0]}) and binutils: apt install g++."
        )
    return tuple(compiler)


def _cuda_headers() -> Path:
    for entry in sys.path:
        folder = Path(entry, "nvidia", f"cu{CUDA_MAJOR}", "include")
        if (folder / "cuda_runtime_api.h").exists():
            return folder.absolute()
    raise OrchestratorError(
        f"The simulated GPU needs CUDA's headers: pip install 'nvidia-cuda-runtime=={CUDA_MAJOR}.*'."
    )


def _required_version(package: str, otherwise: int) -> int:
    """Return the version of a library that torch's wheel asks for, with 9.19.0 as 91900."""
    for requirement in importlib.metadata.requires("torch") or []:
        pin = re.match(rf"{package}\S*==(\d+)\.(\d+)\.(\d+)", requirement)
        if pin:
            major, minor, patch = map(int, pin.groups())
            return major * 10000 + minor * 100 + patch
    return otherwise
