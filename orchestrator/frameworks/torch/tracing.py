"""Takes a trace with PyTorch's profiler."""

import contextlib
import io
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from orchestrator.frameworks.torch.devices import DEVICE_TYPE


@contextlib.contextmanager
def traced(gpu: bool) -> Iterator[io.StringIO]:
    """Profile a block. The buffer that is yielded holds the trace, in Chrome's format, once the block is left."""
    activities = [ProfilerActivity.CPU]
    if gpu:
        activities.append(getattr(ProfilerActivity, DEVICE_TYPE.upper()))
    trace = io.StringIO()
    # No Python stacks: their tracer slows the host, and stays hooked into every thread meanwhile.
    with torch.profiler.profile(activities=activities) as profiler:
        yield trace
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        trace.write(path.read_text(errors="replace"))
