"""How busy a process keeps its CPUs and GPUs."""

import contextlib
import os
import statistics
import threading
import time

import psutil
import pynvml

from orchestrator.node.hardware import gpu_handle, nvml
from orchestrator.trial.trial import OWN_GPUS

NVML_PERIOD_S = 1.0  # A reading covers up to this much of the past, so an earlier one would show the warm-up.


class Usage:
    """From its making until `stop`."""

    def __init__(self, gpu: bool) -> None:
        # Finding the loader processes reads all of /proc, so it is done once, before the window.
        self._loaders = psutil.Process().children(recursive=True)
        self._loaders_s = {loader.pid: _cpu_s(loader) for loader in self._loaders}
        self._began, self._cpu_s = time.perf_counter(), time.process_time()
        self._stopped = threading.Event()
        self._samples: list[list[float]] = []
        self._sampler = threading.Thread(target=self._sample, daemon=True) if gpu else None
        if self._sampler:
            self._sampler.start()

    def stop(self) -> tuple[float, list[float]]:
        """Cores used, and for each GPU the share of the time in which any kernel ran."""
        wall_s, cpu_s = time.perf_counter() - self._began, time.process_time() - self._cpu_s
        cpu_s += sum(max(0.0, _cpu_s(loader) - self._loaders_s[loader.pid]) for loader in self._loaders)
        self._stopped.set()
        if self._sampler:
            self._sampler.join()
        return cpu_s / wall_s, [statistics.fmean(device) for device in zip(*self._samples, strict=True)]

    def _sample(self) -> None:
        with nvml():
            handles = [gpu_handle(gpu) for gpu in os.environ.get(OWN_GPUS, "").split(",") if gpu]
            over = False
            while not over:  # The last reading is at the window's end, so even a short one has one.
                over = self._stopped.wait(0.1 if self._samples else NVML_PERIOD_S)
                self._samples.append([pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100 for handle in handles])


def _cpu_s(process: psutil.Process) -> float:
    with contextlib.suppress(psutil.Error):
        return sum(process.cpu_times()[:2])
    return 0.0
