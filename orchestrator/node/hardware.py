"""What a node is made of, read without importing a framework or touching CUDA."""

import contextlib
import functools
import importlib.util
import os
import platform
import socket
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import psutil
import pynvml

from orchestrator import __version__
from orchestrator.guard import entry as guard
from orchestrator.simulated_gpu.gpus import simulated_type
from orchestrator.spec.hardware import Hardware

PACKAGES = ("ray", "torch", "tensorflow", "keras", "tf-keras", "numpy")
ROOT = Path("/")
NVIDIA = "0x10de"  # on the PCI bus
CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # cgroup v1
}


def describe() -> Hardware:
    gpus, driver, peers, gpu_bytes, errors = [], None, [], None, list[pynvml.NVMLError]()
    with nvml(errors):
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        gpus = [pynvml.nvmlDeviceGetName(handle) for handle in handles]
        driver = pynvml.nvmlSystemGetDriverVersion()
        with contextlib.suppress(pynvml.NVMLError):  # Not every GPU can tell.
            peers = ["".join("Y" if a is b or _can_read(a, b) else "N" for b in handles) for a in handles]
        with contextlib.suppress(pynvml.NVMLError):
            gpu_bytes = min((pynvml.nvmlDeviceGetMemoryInfo(handle).total for handle in handles), default=None)
    return Hardware(
        hostname=socket.gethostname(),
        system=platform.platform(),
        cpu=_processor(),
        cores=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        memory_bytes=memory().total_bytes,
        versions={"python": platform.python_version(), "scaling-orchestrator": __version__}
        | {package: version_of(package) for package in PACKAGES},
        gpus=gpus,
        gpu_memory_bytes=gpu_bytes,
        gpu_driver=driver,
        gpu_error=str(errors[0]) if errors and not _means_no_gpu(errors[0]) else None,
        simulated_gpu=simulated_type(),
        peer_to_peer=peers,
        file_guard=guard.exists(),
    )


@contextlib.contextmanager
def nvml(errors: list[pynvml.NVMLError] | None = None) -> Iterator[None]:
    """An NVML call that fails, as all do where there is no NVIDIA driver, ends this block and is added to `errors`."""
    errors = [] if errors is None else errors
    try:
        _start_nvml()
    except pynvml.NVMLError as error:
        errors.append(error)
    try:
        yield
    except pynvml.NVMLError as error:
        errors.append(error)


@functools.cache
def _start_nvml() -> None:
    """Once in a process, and never shut down: starting it can take a second, and holds the driver's lock."""
    pynvml.nvmlInit()


def gpu_handle(name: str) -> object:
    """`name` is as in `CUDA_VISIBLE_DEVICES`."""
    return pynvml.nvmlDeviceGetHandleByIndex(int(name)) if name.isdigit() else pynvml.nvmlDeviceGetHandleByUUID(name)


def _means_no_gpu(error: pynvml.NVMLError) -> bool:
    """A container without GPUs may see the host's on the bus, or have the library, but not both."""
    if any(ROOT.glob("dev/nvidia[0-9]*")):
        return False
    if error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED:
        return all(file.read_text().strip() != NVIDIA for file in ROOT.glob("sys/bus/pci/devices/*/vendor"))
    return bool(error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)


class Memory(NamedTuple):
    total_bytes: int
    share_used: float


def memory() -> Memory:
    """Under a container's or a job's limit, that and its own use alone. Cached files do not count, as in Ray."""
    machine = psutil.virtual_memory()
    with contextlib.suppress(OSError, ValueError):
        limit, usage, prefix = min(_memory_limits(ROOT))
        if limit < machine.total:
            stat = dict(map(str.split, usage.with_name("memory.stat").read_text().splitlines()))
            cached = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
            return Memory(limit, (int(usage.read_text()) - cached) / limit)
    return Memory(machine.total, machine.percent / 100)


@functools.cache
def _memory_limits(root: Path) -> list[tuple[int, Path, str]]:
    """Of this process's cgroup and those above: the limit, the file of its use, and its statistics' prefix."""
    found = []
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller in CGROUP_FILES:
            limit, usage, prefix = CGROUP_FILES[controller]
            for group in (own := Path(path.lstrip("/")), *own.parents):
                folder = root / "sys/fs/cgroup" / controller / group
                with contextlib.suppress(OSError, ValueError):  # With no limit it is absent, or reads `max`.
                    found.append((int((folder / limit).read_text()), folder / usage, prefix))
    return found


def version_of(package: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    if not importlib.util.find_spec(package.replace("-", "_")):
        return None
    # Installed under another name, such as tensorflow-cpu or tf-nightly. Finding which is slow.
    return next(map(metadata.version, metadata.packages_distributions().get(package, ())), "unknown")


def cpu_quota() -> int | None:
    """The whole CPUs that a container's limit allows."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files).split())
            return max(1, quota // period) if quota > 0 else None
    return None


def interface_of(address: str) -> str | None:
    """The network interface that holds `address`."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in addresses):
            return name
    return None


def _can_read(a: object, b: object) -> bool:
    read = 0  # NVML_P2P_CAPS_INDEX_READ, which some releases of the bindings define as a tuple
    return bool(pynvml.nvmlDeviceGetP2PStatus(a, b, read) == pynvml.NVML_P2P_STATUS_OK)


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
