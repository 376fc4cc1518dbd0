"""Reads a stack's path in the call tree, and the phase of the step that it is in. Frames come innermost first."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import FrameType

from orchestrator.profiling.stacks import can_be_blamed, waits_for_probe
from orchestrator.spec.call_tree import Frame, Stack
from orchestrator.trial.frames import PACKAGE, is_installed, is_users, short_name

CallPath = tuple[Frame, ...]

MOST_STACKS = 2000
_PROBES_SYNC = Frame("(the probe's own sync)", "", 0, True)
_PHASE_OF_FILE = {
    "torch/utils/data/": "data",
    "measure/feed.py": "data",
    "tensorflow/python/data/": "data",
    "tensorflow/python/distribute/input_lib.py": "data",
    "accelerate/data_loader.py": "data",
    "/loops/fetchers.py": "data",
    "torch/distributed/distributed_c10d.py": "sync",
    "torch/distributed/_functional_collectives.py": "sync",
    "DistributedDataParallel._sync_module_buffers": "sync",
    "torch/autograd/__init__.py": "backward",
    "tensorflow/python/eager/imperative_grad.py": "backward",
    "torch/optim/": "optimizer",
    "torch/nn/utils/clip_grad.py": "optimizer",
    "torch/amp/grad_scaler.py": "optimizer",
    "keras/src/optimizers/": "optimizer",
    "torch/nn/modules/module.py:Module._call_impl": "forward",
    "keras/src/layers/layer.py": "forward",
    # From outside, a compiled step or a strategy's replicas cannot be split.
    "tensorflow/python/eager/polymorphic_function/": "forward",
    "tensorflow/python/distribute/mirrored_run.py": "forward",
}
"""By a part of a frame's `file:function`."""
_PHASE_OF_FUNCTION = {
    "forward": "forward",
    "training_step": "forward",
    "compute_loss": "forward",
    "generate": "generation",
}
_BOOKKEEPING = (
    *("/logging/", "/json/", "/copy.py", "/pickle.py", "/logger_connector/"),
    *("/wandb/", "/mlflow/", "/tensorboard", "/torchmetrics/", "/sklearn/", "/matplotlib/"),
)
"""Parts of the names of files that do no training, even where a forward pass calls them."""
_OUTRANKING = ("sync", "data", "generation", "backward")
"""A model may run inside each of these phases, and the time is still theirs."""


def path_of(frames: Sequence[FrameType], folder: Path) -> CallPath:
    """Return the frames from the program's first one inward, without this tool's. `folder` names the user's files."""
    path: list[Frame] = []
    for frame in reversed(frames):
        file = frame.f_code.co_filename
        if not file.startswith(PACKAGE) and (path or is_users(file) or is_installed(file)):
            path.append(_frame(frame.f_code.co_qualname, file, frame.f_lineno or 0, folder))
    return (*path, _PROBES_SYNC) if waits_for_probe(frames) else tuple(path)


def phase_of(frames: Sequence[FrameType], elsewhere: str = "other") -> str:
    """Return the phase that a stack shows, or `elsewhere` if it shows none."""
    if waits_for_probe(frames):
        return "sync"
    phases = [_phase(frame.f_code.co_filename, frame.f_code.co_qualname) for frame in frames]
    outranking = [phase for phase in _OUTRANKING if phase in phases]
    if not outranking and _keeps_books(frames):
        return "other"
    return next(filter(None, [*outranking, *phases]), elsewhere)


def as_stacks(seconds: Mapping[tuple[CallPath, str], float]) -> list[Stack]:
    """Return the stacks for these seconds by path and phase. Of too many, the least keep only their innermost frame."""
    merged: dict[tuple[CallPath, str], float] = defaultdict(float)
    for index, ((path, phase), time_s) in enumerate(sorted(seconds.items(), key=lambda item: -item[1])):
        merged[path if index < MOST_STACKS else path[-1:], phase] += time_s
    return [Stack(path, phase, time_s) for (path, phase), time_s in merged.items() if time_s > 0]


def _keeps_books(frames: Sequence[FrameType]) -> bool:
    """Return whether the innermost frames are bookkeeping. Outer ones say nothing, as a tracker may wrap the loop."""
    for frame in frames:
        file = frame.f_code.co_filename
        if not is_users(file) and any(part in file for part in _BOOKKEEPING):
            return True
        if can_be_blamed(file):
            break
    return False


@functools.cache
def _frame(function: str, file: str, line: int, folder: Path) -> Frame:
    return Frame(function, short_name(file, folder), line, not is_users(file))


@functools.cache
def _phase(file: str, function: str) -> str | None:
    if not is_users(file):
        for part, phase in _PHASE_OF_FILE.items():
            if part in f"{file}:{function}":
                return phase
    return None if file.startswith(PACKAGE) else _PHASE_OF_FUNCTION.get(function.rpartition(".")[2])
