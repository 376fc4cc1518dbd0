"""Compile the simulated GPU for the installed torch, once, into a cache.

Three things come of it. `libsimulated_gpu.so` holds every function of NVIDIA's that torch calls. Beside it lies an
empty library under the name of each of NVIDIA's: once those are loaded, the loader looks for no real one.
`liboperators.so` runs inside torch. It takes longest to compile, and so is cached apart.
"""

import fcntl
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from orchestrator.errors import OrchestratorError
from orchestrator.simulated_gpu.toolchain import Toolchain, run_tool

CACHE_VARIABLE = "ORCHESTRATOR_SIMULATED_GPU_CACHE"
NATIVE = Path(__file__).parent / "native"
CORE = "libsimulated_gpu.so"
DRIVER = "libcuda.so.1"
_OPERATORS = "liboperators.so"
_LOADED_BY_NAME = {DRIVER, "libnvidia-ml.so.1"}
_NVIDIA_LIBRARY = re.compile(r"\(NEEDED\).*\[(lib(?:cu|nv|nccl)[^\]]*)\]")
_NVIDIA_SYMBOL = re.compile(r" U ((?:__cuda|cu(?!serid)|nccl|nv)\w+)(?:@(\S+))?")
_EXPORTS = "{ global: __cuda*; cu*; nccl*; nv*; simulated_gpu_*; local: *; };"

_STATUS_OF_UNWRITTEN = {
    # Torch reads no answer from these, so they may succeed at doing nothing.
    "cublas": 0,
    "cupti": 0,
    "nvrtc": 0,
    "nvshmem": 0,
    # The others fail, each with its library's code for "not supported", rather than leave an answer unset.
    "cudnn": 3000,
    "cufft": 16,
    "cusolver": 9,
    "cusparse": 10,
    "nccl": 5,
    "": 801,
}
"""What a function that `native/` does not define returns, by how its name begins."""


def build(tools: Toolchain) -> Path:
    """Return the folder that holds the stand-in libraries, after compiling them if the cache has none."""
    operators = operators_library(tools).parent
    digest = _digest(tools, "cuda", str(operators))
    return _cached("libraries", digest, lambda folder: _compile_libraries(tools, operators, folder))


def operators_library(tools: Toolchain) -> Path:
    """Return the library that runs inside torch, after compiling it if the cache has none."""
    digest = _digest(tools, "torch")
    return _cached("operators", digest, lambda folder: _compile_operators(tools, folder)) / _OPERATORS


def cache_folder() -> Path:
    if os.environ.get(CACHE_VARIABLE):
        return Path(os.environ[CACHE_VARIABLE]).absolute()
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return caches.absolute() / "scaling-orchestrator" / "simulated-gpu"


def _digest(tools: Toolchain, part: str, *extras: str) -> str:
    """Return a name for all that a part's binary depends on."""
    sources = sorted([*(NATIVE / part).iterdir(), *(NATIVE / "include").rglob("*.h")])
    texts = [repr(tools), *extras, *(source.read_text() for source in (Path(__file__), *sources))]
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


def _cached(name: str, digest: str, make: Callable[[Path], None]) -> Path:
    """Return a folder of the cache, which `make` fills if it is not there.

    Of several first uses one compiles, and the others wait for its lock. The folder gets its name only when it is
    whole, so an interrupted build is never used.
    """
    folder = cache_folder() / f"{name}-{digest}"
    if folder.exists():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = folder.with_suffix(".lock").open("w")
    except OSError as error:
        raise OrchestratorError(f"The simulated GPU cannot write its cache: {error}. Set {CACHE_VARIABLE}.") from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            print(f"Compiling the simulated GPU's {name}, once.", file=sys.stderr)
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            make(partial)
            partial.rename(folder)
    return folder


def _compile(tools: Toolchain, output: Path, *arguments: str | Path) -> None:
    headers = ("-I", NATIVE / "include", "-isystem", tools.cuda_headers)
    run_tool(*tools.compiler, "-std=c++20", "-O1", "-shared", "-fPIC", *headers, *arguments, "-o", output)


def _sources(part: str) -> list[Path]:
    return sorted((NATIVE / part).glob("*.cpp"))


def _compile_operators(tools: Toolchain, folder: Path) -> None:
    """Compile `native/torch/` as one file, since reading torch's headers is what takes the time."""
    whole = folder / "operators.cpp"
    whole.write_text("".join(f'#include "{source}"\n' for source in _sources("torch")))
    headers = ("-isystem", tools.torch_folder / "include", "-DAT_PER_OPERATOR_HEADERS")
    libraries = ("-L", tools.torch_folder / "lib", "-lc10", "-lc10_cuda", "-ltorch_cpu")
    _compile(tools, folder / _OPERATORS, whole, *headers, *libraries)


def _compile_libraries(tools: Toolchain, operators: Path, folder: Path) -> None:
    torch_libraries = sorted((tools.torch_folder / "lib").glob("*.so"))
    imports = _NVIDIA_SYMBOL.findall(run_tool("nm", "--dynamic", "--undefined-only", *torch_libraries))
    names = set(_NVIDIA_LIBRARY.findall(run_tool("readelf", "--dynamic", *torch_libraries)))

    _compile_core(tools, operators, folder, {function for function, _ in imports})
    versions = {version for _, version in imports if version}
    _link_stand_ins(tools, folder, names | _LOADED_BY_NAME, versions)


def _compile_core(tools: Toolchain, operators: Path, folder: Path, functions: set[str]) -> None:
    """Compile `native/cuda/`, with a weak definition of every function that torch imports, which ours override."""
    unwritten = folder / "unwritten.cpp"
    unwritten.write_text("".join(_weak_definition(function) for function in sorted(functions)))
    exports = folder / "exports.map"
    exports.write_text(_EXPORTS)
    constants = (
        f'-DOPERATORS_LIBRARY="{operators / _OPERATORS}"',
        f'-DTORCH_CUDA_LIBRARY="{tools.torch_folder / "lib" / "libtorch_cuda.so"}"',
        f"-DCUDNN_VERSION={tools.cudnn_version}",
        f"-DNCCL_VERSION={tools.nccl_version}",
    )
    # It is loaded first into every process, so it must not force the system's C++ library on one that has its own.
    linking = ("-static-libstdc++", "-pthread", "-ldl", f"-Wl,-soname,{CORE},-Bsymbolic,--version-script={exports}")
    _compile(tools, folder / CORE, *_sources("cuda"), unwritten, *constants, *linking)


def _weak_definition(function: str) -> str:
    status = next(status for prefix, status in _STATUS_OF_UNWRITTEN.items() if function.startswith(prefix))
    return f'extern "C" __attribute__((weak)) int {function}() {{ return {status}; }}\n'


def _link_stand_ins(tools: Toolchain, folder: Path, names: set[str], versions: set[str]) -> None:
    """Link an empty library under each name. It has the symbol versions that torch asks for, and leads to the core."""
    script = folder / "versions.map"
    script.write_text("".join(f"{version} {{}};\n" for version in sorted(versions)))
    for name in names:
        # Torch loads NVIDIA's own libraries if it finds a file named libcudart.so among those that are loaded.
        output = folder / f"{name.removeprefix('lib')}.stand-in"
        options = f"-Wl,-soname,{name},--version-script={script},--no-as-needed,-rpath,$ORIGIN"
        run_tool(*tools.compiler, "-shared", "-nostdlib", options, folder / CORE, "-o", output)
    for name in (DRIVER, "libcuda.so"):  # Triton links its launchers against one of these files.
        (folder / name).symlink_to("cuda.so.1.stand-in")
