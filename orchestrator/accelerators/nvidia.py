"""NVIDIA's GPUs, read through NVML."""

import contextlib
import functools
import os
import re
import time
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

import pynvml

from orchestrator.accelerators.base import NOTABLE_SHARE, Accelerator, GpuLoad, Inventory, Slowdown

ROOT = Path("/")
PCI_VENDOR = "0x10de"
SLOWDOWNS = {
    "thermal throttling": 0x20 | 0x40,
    "power throttling": 0x80,
    "a hardware slowdown": 0x08,
}
"""The bits of NVML's reasons for a lowered clock."""
POWER_CAP = 0x04
RELEASE_S = 0.5
"""How long the last trial's loader processes are given to let go of its memory."""


class Nvidia(Accelerator):
    visibility_variable = "CUDA_VISIBLE_DEVICES"
    collective_library = "nccl"
    torch_device_type = "cuda"
    first_with_tf32 = (8, 0)  # Ampere
    missing_error = re.compile(
        "not compiled with cuda|no cuda gpus|no nvidia driver|nccl|_cuda_setdevice|no supported gpu"
        "|device_ids and output",
        re.IGNORECASE,
    )
    utilization_period_s = 1.0

    def import_time_variables(self) -> dict[str, str]:
        return {
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Asking whether there is a GPU must not start CUDA before the fork.
            "CUDA_DEVICE_ORDER": os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),  # the order of Ray and NVML
        }

    def inventory(self, visible: Sequence[str] | None) -> Inventory:
        inventory = Inventory()
        with _nvml() as errors:
            all_ids = [str(index) for index in range(pynvml.nvmlDeviceGetCount())]
            handles = _slices_or_cards(visible or ()) or _slices_or_cards(all_ids)
            inventory.names = [pynvml.nvmlDeviceGetName(handle) for handle in handles]
            inventory.driver = pynvml.nvmlSystemGetDriverVersion()
            with contextlib.suppress(pynvml.NVMLError):  # Not every GPU can tell.
                inventory.peer_to_peer = [_readable_by(handle, handles) for handle in handles]
            with contextlib.suppress(pynvml.NVMLError):
                sizes = [pynvml.nvmlDeviceGetMemoryInfo(handle).total for handle in handles]
                inventory.memory_bytes = min(sizes, default=None)
        if errors and not _means_no_gpu(errors[0]):
            inventory.error = str(errors[0])
        elif not inventory.names and _set_up_for_amd():
            inventory.error = "they are AMD's, and only NVIDIA's are supported"
        return inventory

    def utilization(self, gpu_ids: Sequence[str]) -> list[float] | None:
        with _nvml():
            return [pynvml.nvmlDeviceGetUtilizationRates(_handle(gpu_id)).gpu / 100 for gpu_id in gpu_ids]
        return None

    def load(self, gpu_id: str) -> GpuLoad:
        return _NvmlLoad(gpu_id)


class _NvmlLoad(GpuLoad):
    def __init__(self, gpu_id: str) -> None:
        self.name = f"GPU {gpu_id}"
        self.held_share = 0.0
        self._id = gpu_id
        self._compute_share = 0.0
        """The part of `held_share` that is not a desktop's."""
        self._looked_us = _now_us()
        self._slowdowns = dict(SLOWDOWNS)
        self._earlier_pids: set[int] = set()
        """Whatever is on it before the trial starts is not the trial's, be it a rank that could not be killed."""
        with _nvml():
            handle = _handle(gpu_id)
            deadline = time.monotonic() + RELEASE_S
            self._read_holders(handle)
            while self._has_hidden_holders() and time.monotonic() < deadline:
                time.sleep(0.05)
                self._read_holders(handle)
            # Any heavy job runs into the usual power limit, in its real run too, so only a lower one counts.
            usual_limit = pynvml.nvmlDeviceGetPowerManagementDefaultLimit(handle)
            if pynvml.nvmlDeviceGetEnforcedPowerLimit(handle) < usual_limit:
                self._slowdowns["a lowered power limit"] = POWER_CAP

    def slowdowns(self, trial_pids: set[int]) -> list[tuple[Slowdown, float]]:
        shares = []
        with _nvml():
            handle = _handle(self._id)
            others = Slowdown("other processes on the GPUs", self.name)
            shares.append((others, self._used_by_others(handle, trial_pids)))
            reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
            shares += [(Slowdown(what, self.name), 1.0) for what, mask in self._slowdowns.items() if reasons & mask]
        return shares

    def _read_holders(self, handle: object) -> None:
        """Note who is on the GPU, and how much of its memory they hold."""
        try:
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
        except pynvml.NVMLError:  # Before driver 510 there is only the figure that includes the driver's own reserve.
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        self.held_share = memory.used / memory.total
        self._compute_share = self.held_share
        # Under an old driver the unversioned calls raise an error that is no NVMLError.
        self._earlier_pids = {process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses_v3(handle)}
        with contextlib.suppress(pynvml.NVMLError):
            for process in pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3(handle):
                if process.pid not in self._earlier_pids:
                    self._compute_share -= (process.usedGpuMemory or 0) / memory.total

    def _has_hidden_holders(self) -> bool:
        """Return whether memory is held by processes that NVML does not list, as when they are in another container."""
        return self._compute_share >= NOTABLE_SHARE and not self._earlier_pids

    def _used_by_others(self, handle: object, trial_pids: set[int]) -> float:
        """Return the share of the time since the last look for which processes outside the trial used the GPU."""
        since_us = self._looked_us
        self._looked_us = _now_us()
        if self._has_hidden_holders():  # They may well be working.
            return 1.0
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(handle, since_us)
        except pynvml.NVMLError as error:
            occupied = self._compute_share >= NOTABLE_SHARE
            nothing_ran = error.value == pynvml.NVML_ERROR_NOT_FOUND
            return 1.0 if occupied and not nothing_ran else 0.0
        use = {sample.pid: sample.smUtil / 100 for sample in samples}
        others = set(self._earlier_pids)
        if not trial_pids.isdisjoint(use):  # Otherwise NVML may be giving the host's pids, and not this container's.
            others |= use.keys() - trial_pids
        return float(sum(share for pid, share in use.items() if pid in others))


@contextlib.contextmanager
def _nvml() -> Iterator[list[pynvml.NVMLError]]:
    """Start NVML, and suppress any NVML error in the block. Yield a list that collects those errors."""
    errors = []
    try:
        _start_nvml()
    except pynvml.NVMLError as error:
        errors.append(error)
    try:
        yield errors
    except pynvml.NVMLError as error:
        errors.append(error)


@functools.cache
def _start_nvml() -> None:
    """Start NVML once in a process, and never shut it down: starting can take a second, and holds the driver's lock."""
    pynvml.nvmlInit()


def _handle(gpu_id: str) -> object:
    if gpu_id.isdigit():
        return pynvml.nvmlDeviceGetHandleByIndex(int(gpu_id))
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(gpu_id)
    except pynvml.NVMLError:  # CUDA also takes the start of a UUID, and NVML does not.
        for index in range(pynvml.nvmlDeviceGetCount()):
            card = pynvml.nvmlDeviceGetHandleByIndex(index)
            if pynvml.nvmlDeviceGetUUID(card).startswith(gpu_id):
                return card
        raise


def _slices_or_cards(gpu_ids: Sequence[str]) -> list[object]:
    """Return the devices that CUDA would use for these ids. It ignores all that follows an id which names no GPU."""
    handles = []
    for gpu_id in gpu_ids:
        try:
            handle = _handle(gpu_id)
        except pynvml.NVMLError as error:
            if error.value in (pynvml.NVML_ERROR_INVALID_ARGUMENT, pynvml.NVML_ERROR_NOT_FOUND):
                break
            raise
        with contextlib.suppress(pynvml.NVMLError):  # Of a card that MIG has divided, a process gets the first slice.
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, 0)
        handles.append(handle)
    return handles


def _readable_by(reader: object, handles: Sequence[object]) -> str:
    """Return a `Y` or `N` for each GPU in `handles`: whether the GPU `reader` can read its memory directly."""
    read = 0  # NVML_P2P_CAPS_INDEX_READ, which some releases of the bindings define as a tuple
    row = ""
    for other in handles:
        can_read = other is reader or pynvml.nvmlDeviceGetP2PStatus(reader, other, read) == pynvml.NVML_P2P_STATUS_OK
        row += "Y" if can_read else "N"
    return row


def _means_no_gpu(error: pynvml.NVMLError) -> bool:
    """Return whether the error only shows that this node has no GPUs, and not that something is broken.

    A container without GPUs may see the host's on the bus, or have the library, but not both.
    """
    if any(ROOT.glob("dev/nvidia[0-9]*")):
        return False
    if error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED:
        return all(file.read_text().strip() != PCI_VENDOR for file in ROOT.glob("sys/bus/pci/devices/*/vendor"))
    return bool(error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)


def _set_up_for_amd() -> bool:
    """Return whether this node computes on AMD's GPUs. Any laptop with AMD's graphics has the device file alone."""
    if not (ROOT / "dev/kfd").exists():
        return False
    with contextlib.suppress(metadata.PackageNotFoundError):
        if "rocm" in metadata.version("torch"):
            return True
    return (ROOT / "opt/rocm").exists()


def _now_us() -> int:
    return int(time.time() * 1e6)
