"""Turns the sampler's stacks into `Sample`s, with what only the running program can tell about them."""

import contextlib
import functools
import linecache
import threading
import time
from collections.abc import Collection, Sequence
from operator import attrgetter
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from orchestrator.hooks import events
from orchestrator.profiling import stacks
from orchestrator.profiling.call_tree import path_of, phase_of
from orchestrator.spec.profile import Place, Sample
from orchestrator.trial.frames import users_frames

_STAGE_OF_FRAME = {
    "torch/_dynamo/convert_frame.py:_compile": "compiling",
    "polymorphic_function/tracing_compilation.py:_create_concrete_function": "compiling",
    "DistributedDataParallel._sync_module_buffers": "buffers",
    "distribute/mirrored_run.py:_call_for_each_replica": "replicas_in_turn",
    "_BaseDataLoaderIter._next_index": "sampler",
    "_MultiProcessingDataLoaderIter._get_data": "workers",
}
"""By a part of a frame's `file:function`. The first that is on a stack decides."""
_FETCHER = "torch/utils/data/_utils/fetch.py"
MOST_REMEMBERED_STACKS = 2000
_CODE, _INSTRUCTION, _LINE = attrgetter("f_code"), attrgetter("f_lasti"), attrgetter("f_lineno")


class _FrameCopy(NamedTuple):
    """What is read of a frame. Each read of a real frame's code calls every audit hook of the process."""

    f_code: CodeType
    f_lineno: int | None


class SampleReader:
    """Reads the samples of the thread that makes it. The user's files are named from `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._busy = BusyClock()
        self._elsewhere = "forward"
        """The phase of code that shows none itself, such as a loss: it goes by where the step has got to."""
        self._sees_forward = False
        self._in_backward = False
        self._generating = False
        self._calls_at_pass: set[tuple[int, int]] = set()
        self._handover: Place | None = None
        self._loop: Collection[CodeType] = ()
        self._known: dict[tuple[Any, ...], tuple[Sample, list[CodeType]]] = {}
        """By a stack's instructions. Its code is held, so that the ids in the key stay its own."""
        events.subscribe(events.BackwardBegan, self._backward_began)
        events.subscribe(events.TrainingPass, self._pass_began)
        events.subscribe(events.GenerationBegan, self._generation_began)

    def read(
        self, frames: list[FrameType], seconds: float, validating: bool = False, loop: Collection[CodeType] = ()
    ) -> Sample:
        """Return the sample for a stack. `loop` is as in `stacks.charged`.

        The sampled thread mostly has to wait meanwhile, so what a stack means is worked out once and then remembered.
        """
        codes = list(map(_CODE, frames))
        if loop is not self._loop and loop != self._loop:
            self._known.clear()
        self._loop = loop
        instructions = list(map(_INSTRUCTION, frames))
        key = (validating, self.context, *map(id, codes), *instructions)
        if key in self._known:
            sample, _ = self._known[key]
        else:
            copies: list[Any] = list(map(_FrameCopy, codes, map(_LINE, frames)))
            sample = self._classified(copies, validating, loop)
            stood_still = key[1] == self.context and instructions == list(map(_INSTRUCTION, frames))
            if stood_still and len(self._known) < MOST_REMEMBERED_STACKS:
                self._known[key] = (sample, codes)
        # The queue is read last and only where it matters, since the thread runs on meanwhile.
        busy_s = self._busy.lap_s(with_queue=sample.stage == "fetching")
        return Sample(sample.lines, sample.stage, sample.path, sample.phase, seconds, busy_s)

    def _classified(self, frames: list[FrameType], validating: bool, loop: Collection[CodeType]) -> Sample:
        lines = tuple(sorted(stacks.charged(frames, validating, loop, self._handover)))
        phase = "other" if validating else phase_of(frames, self._elsewhere)
        if self._generating and not validating:
            phase = "generation"
        stage = _stage(frames) or ("overhead" if phase == "other" else None)
        return Sample(lines, stage, path_of(frames, self._folder), phase, 0, 0)

    @property
    def context(self) -> tuple[str, Place | None, bool]:
        """All that a sample's lines, stage and phase depend on, beside its stack."""
        return self._elsewhere, self._handover, self._generating

    def blamed_line(self, frames: Sequence[FrameType]) -> Place:
        return stacks.blamed_line(frames, self._handover)

    def step_ended(self) -> None:
        """Note, in the training thread, whether one call of the user's held both the step's passes and its end.

        A library then runs the loop, and that line of the user's only hands over to it.
        """
        callers = users_frames()
        hands_over = bool(callers) and _call_of(callers[0]) in self._calls_at_pass
        self._handover = stacks.users_line(callers) if hands_over else None
        self._calls_at_pass = set()
        self._left_forward()

    def _generation_began(self, _: events.GenerationBegan) -> None:
        self._generating = True

    def _pass_began(self, _: events.TrainingPass) -> None:
        self._generating = False
        if self._in_backward:  # A backward pass is announced as a training pass too.
            self._in_backward = False
        else:
            self._sees_forward = True
            self._elsewhere = "forward"
        if not self._calls_at_pass:
            self._calls_at_pass = set(map(_call_of, users_frames()))

    def _backward_began(self, _: events.BackwardBegan) -> None:
        self._in_backward = True
        self._left_forward()

    def _left_forward(self) -> None:
        # Where no forward pass is announced, as for a model of plain functions, any code may be one.
        self._elsewhere = "other" if self._sees_forward else "forward"


class BusyClock:
    """Times how long the thread that makes it runs, or is ready to and has no core. The rest is spent blocked."""

    def __init__(self) -> None:
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._statistics = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
        self._ran_s = time.thread_time()
        self._queued_s: float | None = None

    def lap_s(self, with_queue: bool) -> float:
        """Return the seconds that it ran since the last call, and that it queued if both calls are `with_queue`."""
        ran_before_s, queued_before_s = self._ran_s, self._queued_s
        self._queued_s = None
        with contextlib.suppress(OSError, IndexError):  # The thread may have ended, and not every kernel has the file.
            self._ran_s = time.clock_gettime(self._cpu_clock)
            if with_queue:
                self._queued_s = int(self._statistics.read_bytes().split()[1]) / 1e9
        if self._queued_s is None or queued_before_s is None:
            return self._ran_s - ran_before_s
        return self._ran_s - ran_before_s + self._queued_s - queued_before_s


def inside_fetch(frames: list[FrameType]) -> list[FrameType]:
    """Return a loader worker's frames as far out as its fetcher. Those beyond are left over from the fork."""
    fetchers = [index for index, frame in enumerate(frames) if is_fetcher(frame.f_code)]
    return frames[: fetchers[-1] + 1] if fetchers else []


def is_fetcher(code: CodeType) -> bool:
    return code.co_name == "fetch" and code.co_filename.endswith(_FETCHER)


def _stage(frames: Sequence[FrameType]) -> str | None:
    """Return what a stack is doing, where that decides the advice. See `Sample.stage`."""
    parts = {_part_of(frame.f_code.co_filename, frame.f_code.co_qualname) for frame in frames}
    for part, stage in _STAGE_OF_FRAME.items():
        if part in parts:
            return stage
    for frame in frames:
        if is_fetcher(frame.f_code):
            collates = "collate_fn" in linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
            return "collating" if collates else "fetching"
    return None


@functools.cache
def _part_of(file: str, function: str) -> str | None:
    return next((part for part in _STAGE_OF_FRAME if part in f"{file}:{function}"), None)


def _call_of(frame: FrameType) -> tuple[int, int]:
    return id(frame.f_code), frame.f_lasti
