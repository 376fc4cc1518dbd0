"""What a node is made of, read without importing a framework or touching CUDA."""

import contextlib
import importlib.util
import os
import platform
import socket
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import psutil
import pynvml

from orchestrator import __version__
from orchestrator.node import guard
from orchestrator.spec.hardware import Hardware

PACKAGES = ("ray", "torch", "tensorflow", "keras", "tf-keras", "numpy")


def describe() -> Hardware:
    gpus, driver, peers = [], None, []
    with nvml():
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        gpus = [pynvml.nvmlDeviceGetName(handle) for handle in handles]
        driver = pynvml.nvmlSystemGetDriverVersion()
        peers = ["".join("Y" if a is b or _can_read(a, b) else "N" for b in handles) for a in handles]
    return Hardware(
        hostname=socket.gethostname(),
        system=platform.platform(),
        cpu=_processor(),
        cores=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        memory_bytes=psutil.virtual_memory().total,
        versions={"python": platform.python_version(), "scaling-orchestrator": __version__}
        | {package: version_of(package) for package in PACKAGES},
        gpus=gpus,
        gpu_driver=driver,
        peer_to_peer=peers,
        file_guard=guard.exists(),
    )


@contextlib.contextmanager
def nvml() -> Iterator[None]:
    """NVML calls in this block are cut short, silently, on a machine with no NVIDIA driver."""
    with contextlib.suppress(pynvml.NVMLError):
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
        yield
        pynvml.nvmlShutdown()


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
