"""How busy a process keeps its CPUs and GPUs."""

import contextlib
import os
import statistics
import threading
import time

import psutil

from orchestrator.accelerators import ACCELERATOR
from orchestrator.trial.trial import OWN_GPUS

GPU_SAMPLE_EVERY_S = 0.1


class Usage:
    """Measures from the moment it is made until `stop`, over this process and its loader processes."""

    def __init__(self, gpu: bool) -> None:
        # Finding the loader processes reads all of /proc, so it is done once, before the window.
        self._loaders = psutil.Process().children(recursive=True)
        self._loaders_s = {loader.pid: _cpu_s(loader) for loader in self._loaders}
        self._began = time.perf_counter()
        self._cpu_s = time.process_time()
        self._stopped = threading.Event()
        self._samples: list[list[float]] = []
        self._sampler = threading.Thread(target=self._sample_gpus, daemon=True) if gpu else None
        if self._sampler:
            self._sampler.start()

    def stop(self) -> tuple[float, list[float]]:
        """Return the cores used, and for each GPU the share of the time in which any kernel ran."""
        wall_s = time.perf_counter() - self._began
        cpu_s = time.process_time() - self._cpu_s
        for loader in self._loaders:
            cpu_s += max(0.0, _cpu_s(loader) - self._loaders_s[loader.pid])
        self._stopped.set()
        if self._sampler:
            self._sampler.join()
        return cpu_s / wall_s, [statistics.fmean(readings) for readings in zip(*self._samples, strict=True)]

    def _sample_gpus(self) -> None:
        """Read the utilisation until stopped. The last reading is at the window's end, so even a short one has one."""
        gpu_ids = [gpu_id for gpu_id in os.environ.get(OWN_GPUS, "").split(",") if gpu_id]
        if ACCELERATOR.utilization(gpu_ids) is None:  # This also starts the vendor's library, which can be slow.
            return
        wait_s = ACCELERATOR.utilization_period_s  # An earlier reading would show the warm-up.
        stopped = False
        while not stopped:
            stopped = self._stopped.wait(wait_s)
            wait_s = GPU_SAMPLE_EVERY_S
            reading = ACCELERATOR.utilization(gpu_ids)
            if reading is None:
                return
            self._samples.append(reading)


def _cpu_s(process: psutil.Process) -> float:
    with contextlib.suppress(psutil.Error):
        return sum(process.cpu_times()[:2])
    return 0.0
