"""Costs and faults that a job can be given through its params, so that the right answer is known."""

import contextlib
import fcntl
import json
import os
import signal
import time
from pathlib import Path

import numpy as np

FEATURES = 4


class Plants:
    """Times are in milliseconds. What is planted `on_last` affects only the last of several ranks."""

    def __init__(self, ctx):
        params = ctx.params
        if "case" in params:  # So that one sweep can hold jobs that differ in every way.
            params = json.loads(Path("cases.json").read_text())[str(params["case"])]
        self.ctx, self.get = ctx, lambda name, default=0: params.get(name, default)
        self.last = ctx.world_size > 1 and ctx.rank == ctx.world_size - 1
        self.steps = 0
        time.sleep(self.get("build_ms") / 1000)
        if self.get("secret", None):
            print("logging in with", self.get("secret"), os.environ.get("HF_TOKEN"))
        if self.get("fill"):
            with contextlib.suppress(OSError):
                Path(self.get("fill")).write_bytes(bytes(2**24))
        if ctx.batch_per_worker > self.get("largest_batch", float("inf")):
            np.empty(2**50, np.uint8)

    def step(self):
        self.steps += 1
        if self.get("tell_time"):
            os.write(1, f"STEP {time.monotonic()}\n".encode())
        sleep_ms = self.get("step_ms") + self.get("sample_ms") * self.ctx.batch_per_worker
        sleep_ms += self.get("first_step_ms") * (self.steps == 1) + self.get("slow_rank_ms") * self.last
        time.sleep(sleep_ms / 1000)
        if self.get("shared_core_ms"):
            _spin_on_first_core(self.get("shared_core_ms") / 1000)
        if self.steps > 3 and (self.last or self.get("everywhere")):
            self.fail(self.get("fault", None))

    def fail(self, fault):
        if fault == "raise" or (fault == "raise_once" and not _marked(self.get("mark"))):
            raise ValueError("planted <b>failure</b>")
        if fault == "hang":
            time.sleep(3600)
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if fault == "oom":
            np.empty(2**50, np.uint8)

    def load(self):
        time.sleep((self.get("load_ms") + self.get("slow_loader_ms") * self.last) / 1000)
        if self.get("lock_ms"):
            with Path(self.get("lock")).open("a") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                time.sleep(self.get("lock_ms") / 1000)

    def __iter__(self):
        """One stream of samples, dealt out a batch at a time, so any split of a global batch sees the same ones."""
        size, world_size = self.ctx.batch_per_worker, self.ctx.world_size
        rank = 0 if self.get("unsharded") else self.ctx.rank
        x = np.random.default_rng(0).normal(size=(max(960, 12 * size * world_size), FEATURES)).astype("float32")
        y = x @ np.arange(FEATURES, dtype="float32")[:, None]
        for start in range(rank * size, len(x) - size + 1, size * world_size):
            self.load()
            yield x[start : start + size], y[start : start + size]


def _spin_on_first_core(seconds):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass
    os.sched_setaffinity(0, allowed)


def _marked(path):
    marked = Path(path).exists()
    Path(path).touch()
    return marked
