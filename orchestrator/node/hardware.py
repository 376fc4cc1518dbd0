"""What a node is made of, read without importing a framework or starting the GPUs' runtime."""

import contextlib
import functools
import importlib.util
import os
import platform
import socket
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import psutil

from orchestrator import __version__
from orchestrator.accelerators import ACCELERATOR
from orchestrator.guard import entry as guard
from orchestrator.simulated_gpu.gpus import simulated_type
from orchestrator.spec.hardware import Hardware

PACKAGES = ("ray", "torch", "tensorflow", "keras", "tf-keras", "numpy")
ROOT = Path("/")
CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # cgroup v1
}


def describe() -> Hardware:
    """Describe the node with the GPUs that this process may use."""
    return describe_with(ACCELERATOR.visible_ids())


def describe_with(visible_gpus: Sequence[str] | None) -> Hardware:
    gpus = ACCELERATOR.inventory(visible_gpus)
    versions: dict[str, str | None] = {"python": platform.python_version(), "scaling-orchestrator": __version__}
    versions |= {package: version_of(package) for package in PACKAGES}
    return Hardware(
        hostname=socket.gethostname(),
        system=platform.platform(),
        cpu=_processor(),
        cores=_cores(),
        memory_bytes=memory().total_bytes,
        versions=versions,
        gpus=gpus.names,
        gpu_memory_bytes=gpus.memory_bytes,
        gpu_driver=gpus.driver,
        gpu_error=gpus.error,
        simulated_gpu=simulated_type(),
        peer_to_peer=gpus.peer_to_peer,
        file_guard=guard.exists(),
    )


class NodeMemory(NamedTuple):
    total_bytes: int
    share_used: float


class _MemoryLimit(NamedTuple):
    """A cgroup's limit, and where to read how much of it is used."""

    limit_bytes: int
    usage_file: Path
    statistics_prefix: str


def memory() -> NodeMemory:
    """Return the total memory and the fraction used, of the machine or of its cgroup if that has a lower limit.

    What the kernel caches of files and folders does not count as used.
    """
    machine = psutil.virtual_memory()
    with contextlib.suppress(OSError, ValueError):
        tightest = min(_memory_limits(ROOT))
        if tightest.limit_bytes < machine.total:
            return NodeMemory(tightest.limit_bytes, _used_bytes(tightest) / tightest.limit_bytes)
    return NodeMemory(machine.total, machine.percent / 100)


def _used_bytes(cgroup: _MemoryLimit) -> int:
    lines = cgroup.usage_file.with_name("memory.stat").read_text().splitlines()
    statistics = dict(map(str.split, lines))
    cached = sum(int(statistics.get(f"{cgroup.statistics_prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    cached += int(statistics.get("slab_reclaimable", 0))  # the inodes and names of files that were opened
    with contextlib.suppress(OSError):  # cgroup v1 has only the total of the kernel's memory, which is mostly those.
        cached += int(cgroup.usage_file.with_name("memory.kmem.usage_in_bytes").read_text())
    return int(cgroup.usage_file.read_text()) - cached


@functools.cache
def _memory_limits(root: Path) -> list[_MemoryLimit]:
    """Return the limits of this process's cgroup, and of those above it."""
    limits = []
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in CGROUP_FILES:
            continue
        limit_name, usage_name, prefix = CGROUP_FILES[controller]
        innermost = Path(path.lstrip("/"))
        for group in (innermost, *innermost.parents):
            folder = root / "sys/fs/cgroup" / controller / group
            with contextlib.suppress(OSError, ValueError):  # With no limit it is absent, or reads `max`.
                limits.append(_MemoryLimit(int((folder / limit_name).read_text()), folder / usage_name, prefix))
    return limits


def version_of(package: str) -> str | None:
    """Return a package's installed version without importing it, or None if it is not installed."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    if not importlib.util.find_spec(package.replace("-", "_")):
        return None
    # Installed under another name, such as tensorflow-cpu or tf-nightly. Finding which is slow.
    return next(map(metadata.version, metadata.packages_distributions().get(package, ())), "unknown")


def usable_cpus() -> int:
    """Count the CPUs that this process may use: the cores that it is bound to, or its container's limit."""
    return min(_cores(), _cpu_quota() or _cores())


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cpu_quota() -> int | None:
    """Return the whole CPUs that a container's limit allows."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files).split())
            return max(1, quota // period) if quota > 0 else None
    return None


def interface_of(address: str) -> str | None:
    """Return the name of the network interface that holds `address`."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in addresses):
            return name
    return None


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
