"""GPUs behind the real bindings' names, constants and errors."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml

from orchestrator.accelerators import nvidia


@dataclass
class FakeGpu:
    used: float = 0.01
    """Of its memory."""
    processes: dict = field(default_factory=dict)
    """Each one's use, in percent, by its pid."""
    reasons: int = 0
    limit_w: int = 700
    use: object = lambda: 0
    meters_processes: bool = True
    lost: bool = False
    name: str = "NVIDIA H100"
    total: float = 80e9
    reserved: float = 0
    """The driver's own share of the memory, which is part of `used` in the older form of the call."""
    desktop: float = 0
    """The part of `used` that a graphics process holds."""
    uuid: str = ""
    slices: tuple = ()


def install(monkeypatch, gpus, start_error=None):
    def fail(code):
        raise pynvml.NVMLError(code)

    def by_index(index):
        if start_error:
            fail(pynvml.NVML_ERROR_UNINITIALIZED)
        if index >= len(gpus):
            fail(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return fail(pynvml.NVML_ERROR_GPU_IS_LOST) if gpus[index].lost else gpus[index]

    def by_uuid(uuid):
        for index, gpu in enumerate(gpus):
            for device in (gpu, *gpu.slices):
                if uuid == (device.uuid or f"GPU-{index}"):
                    return device
        return fail(pynvml.NVML_ERROR_NOT_FOUND)

    def memory(gpu, version=None):
        share = gpu.used if version else gpu.used + gpu.reserved
        return SimpleNamespace(used=share * gpu.total, total=gpu.total)

    def graphics(gpu):
        return [SimpleNamespace(pid=1, usedGpuMemory=gpu.desktop * gpu.total)] if gpu.desktop else []

    def mig_slice(gpu, index):
        return gpu.slices[index] if gpu.slices else fail(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def by_process(gpu, since_us):
        if not gpu.meters_processes:
            fail(pynvml.NVML_ERROR_NOT_SUPPORTED)
        samples = [SimpleNamespace(pid=pid, smUtil=use) for pid, use in gpu.processes.items() if use]
        return samples or fail(pynvml.NVML_ERROR_NOT_FOUND)

    calls = {
        "Init": lambda: start_error and fail(start_error),
        "SystemGetDriverVersion": lambda: "580.1",
        "DeviceGetCount": lambda: fail(pynvml.NVML_ERROR_UNINITIALIZED) if start_error else len(gpus),
        "DeviceGetHandleByIndex": by_index,
        "DeviceGetHandleByUUID": by_uuid,
        "DeviceGetUUID": lambda gpu: gpu.uuid,
        "DeviceGetMigDeviceHandleByIndex": mig_slice,
        "DeviceGetGraphicsRunningProcesses_v3": graphics,
        "DeviceGetName": lambda gpu: gpu.name,
        "DeviceGetP2PStatus": lambda *_: fail(pynvml.NVML_ERROR_NOT_SUPPORTED),
        "DeviceGetMemoryInfo": memory,
        "DeviceGetComputeRunningProcesses_v3": lambda gpu: [SimpleNamespace(pid=pid) for pid in gpu.processes],
        "DeviceGetProcessUtilization": by_process,
        "DeviceGetUtilizationRates": lambda gpu: SimpleNamespace(gpu=gpu.use()),
        "DeviceGetCurrentClocksEventReasons": lambda gpu: gpu.reasons,
        "DeviceGetPowerManagementDefaultLimit": lambda gpu: 700_000,
        "DeviceGetEnforcedPowerLimit": lambda gpu: gpu.limit_w * 1000,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", call)
    monkeypatch.setattr(nvidia, "_start_nvml", nvidia._start_nvml.__wrapped__)
