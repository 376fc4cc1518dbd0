"""Writes traces with known answers, by playing a host that queues work on a device. Times are in microseconds."""

import contextlib
import gzip
import json
from itertools import count

LAUNCH_US = 10
MS = 1000
_OLD_CATEGORIES = {
    "kernel": "Kernel",
    "gpu_memcpy": "Memcpy",
    "cuda_runtime": "Runtime",
    "cpu_op": "Operator",
    "user_annotation": "Operator",
}


class Process:
    """One rank. `host` is its host's time, and `free` when its device has done all that is queued."""

    def __init__(self, rank=None, world_size=None, api="cuda", clock_us=0, device=0, gpu="A Made-up GPU"):
        self.events = []
        self.host = self.free = 1_000_000.0
        self.device = device
        self.header = {"schemaVersion": 1, "deviceProperties": [{"id": device, "name": gpu}] if gpu else []}
        if rank is not None:
            self.header["distributedInfo"] = {"backend": "nccl", "rank": rank, "world_size": world_size}
        self._api = api
        self._clock_us = clock_us
        self._ids = count(2)
        self._steps = count(1)

    def add(self, category, name, start, end, tid=1, **args):
        event = {"ph": "X", "cat": category, "name": name, "pid": 7, "tid": tid, "args": args}
        self.events.append(event | {"ts": start + self._clock_us, "dur": end - start})

    @contextlib.contextmanager
    def inside(self, name, category="cpu_op", **args):
        start = self.host
        self.host += 1
        yield
        self.host += 1
        self.add(category, name, start, self.host, **args)

    def step(self):
        return self.inside(f"ProfilerStep#{next(self._steps)}", "user_annotation")

    def call(self, name, lasting_us=LAUNCH_US):
        correlation = next(self._ids)
        self.add("cuda_runtime", self._api + name, self.host, self.host + lasting_us, correlation=correlation)
        self.host += lasting_us
        return correlation

    def queue(self, name, lasting_us, correlation, category="kernel", **args):
        start = max(self.host, self.free)
        self.free = start + lasting_us
        self.add(category, name, start, self.free, device=self.device, correlation=correlation, **args)

    def kernel(self, lasting_us, operator="aten::mm", name="gemm", **args):
        with self.inside(operator, **args):
            self.queue(name, lasting_us, self.call("LaunchKernel"))

    def item(self, **args):
        with self.inside("aten::item", **args):
            self.call("StreamSynchronize", max(self.free - self.host, 5))

    def load(self, lasting_us, **args):
        with self.inside("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", "user_annotation", **args):
            self.host += lasting_us

    def text(self, old=False):
        events = self.events
        if old:
            events = [event | {"cat": _OLD_CATEGORIES[event["cat"]], "tid": str(event["tid"])} for event in events]
        return json.dumps(self.header | {"traceEvents": events, "traceName": "made up"}, indent=1)

    def write(self, path, old=False):
        path.parent.mkdir(parents=True, exist_ok=True)
        data = self.text(old).encode()
        path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
        return path


def trained(step, steps=6, **settings):
    """Return a process that has called `step(process)` in each of so many marked steps."""
    process = Process(**settings)
    for _ in range(steps):
        with process.step():
            step(process)
    return process


def all_reduce(processes, transfer_us, name="ncclDevKernel_AllReduce"):
    """Let each rank's kernel run from its own arrival until the transfer that follows the last one's has ended."""
    correlations = []
    for process in processes:
        with process.inside("c10d::allreduce_"), process.inside("record_param_comms"):
            correlations.append(process.call("LaunchKernel"))
    end = max(max(process.host, process.free) for process in processes) + transfer_us
    for process, correlation in zip(processes, correlations, strict=True):
        process.queue(name, end - max(process.host, process.free), correlation)


def data_parallel(before_sync, ranks=4, steps=8, transfer_us=2 * MS, clocks_us=None, **collective):
    """Return ranks that each call `before_sync(process, rank, step)`, all-reduce, and read the loss, in each step."""
    processes = [Process(rank, ranks, clock_us=clocks_us[rank] if clocks_us else 0) for rank in range(ranks)]
    for step in range(steps):
        with contextlib.ExitStack() as stack:
            for rank, process in enumerate(processes):
                stack.enter_context(process.step())
                before_sync(process, rank, step)
            all_reduce(processes, transfer_us, **collective)
            for process in processes:
                process.item()
    return processes


def write_all(processes, folder):
    return [process.write(folder / f"rank{index}.json") for index, process in enumerate(processes)]
