"""Keeps what the hooks and the stack sampler learn during a profile."""

import ast
import contextlib
import linecache
import os
import pickle
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import psutil

from orchestrator.hooks import events
from orchestrator.profiling import stacks
from orchestrator.secrets import Listing
from orchestrator.spec.profile import Kind, Lines, Place, ProfiledStep, RankProfile, Schedule
from orchestrator.trial.frames import current_stack

CONTEXT_LINES = 2
LONGEST_LINE = 300
LOADERS_SAVE_EVERY_S = 0.25


class Journal:
    """Fills in one rank's profile. Make it before the job is built, so that it samples the job's loader processes."""

    def __init__(self, schedule: Schedule, scratch: Path, folder: Path) -> None:
        """Start an empty profile. Loader processes write to `scratch`; the user's files are named from `folder`."""
        self.schedule = schedule
        self.profile = RankProfile()
        self.step = ProfiledStep()
        """The step that is under way."""
        self.validating: Callable[[], bool] = lambda: False
        self.steps_at_once = 1
        """One compiled call can hold several, which are profiled as one."""
        self._scratch = scratch
        self._folder = folder
        self._pid = os.getpid()
        self._training_thread = threading.get_ident()
        self._loop: set[CodeType] = set()
        self._bytes_written = 0
        self._shuffles: Counter[Place] = Counter()
        os.register_at_fork(after_in_child=self._sample_loader_process)
        events.subscribe(events.CollectiveCalled, self._collective_called)

    def start(self) -> None:
        """Start to sample this thread's stack."""
        self.step = ProfiledStep()
        self._bytes_written = _bytes_written()
        stacks.sample_thread(self._charge)

    def setting(self, kind: str, call: Place, *keywords: str) -> None:
        """Record the user's line that controls this `kind` of cost, unless one is recorded already.

        That is the line of the first of `keywords` that the call passes, or else the call's own.
        """
        file, line = call
        if file and kind not in self.profile.settings:
            lines = _keyword_lines(file, line)
            self.profile.settings[kind] = (file, next((lines[name] for name in keywords if name in lines), line))

    def declared(self, kind: Kind, period: int) -> int:
        """Record that a trainer validates or saves every `period` steps. Return a period that fits in a cut epoch."""
        self.profile.periods[kind] = period
        return min(period, self.schedule.epoch_steps - 1)

    def shuffling(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a library's shuffle, and count the call if the user's own code made it after training began."""
        this_hook_and_its_callers = list(islice(current_stack(), 3))
        line = stacks.users_line(this_hook_and_its_callers)
        if self.profile.steps and line != stacks.NOWHERE:
            self._shuffles[line] += 1
        return original(*args, **kwargs)

    def end_step(self, wall_s: float) -> ProfiledStep:
        """Return the step that has just ended, and begin the next."""
        step = self.step
        self.step = ProfiledStep()
        step.wall_s = wall_s
        step.lines = dict(step.lines)  # The sampling thread may still be adding to the original.
        self._training_thread = threading.get_ident()
        self._loop = {frame.f_code for frame in current_stack()}
        if any(kind == "checkpoint" for _, kind in step.lines):
            total = _bytes_written()
            self.profile.checkpoint_bytes = max(self.profile.checkpoint_bytes, total - self._bytes_written)
            self._bytes_written = total
        return step

    def closed(self) -> RankProfile:
        """Finish the profile and return it, with loader times, relative file names and redacted source lines."""
        profile = self.profile
        if profile.epoch_steps:
            profile.epoch_steps /= self.steps_at_once
        for line, calls in self._shuffles.items():
            if calls < len(profile.steps) / 4:  # A rare shuffle orders an epoch. A frequent one augments the data.
                self.setting("order", line)
        for path in self._scratch.glob("loader-*.pickle"):
            for key, seconds in pickle.loads(path.read_bytes()).items():
                _add(profile.in_loaders, [key], seconds)
        self._name_files()
        return profile

    def _name_files(self) -> None:
        """Copy the source around each line that the profile names, and make the files' names relative."""
        profile = self.profile
        tables: list[dict[Any, Any]] = [profile.in_loaders, profile.collectives]
        tables += [step.lines for step in (*profile.steps, profile.after_last) if step]
        places = {place for table in tables for place, _ in table} | set(profile.settings.values())
        relative = {(file, line): (self._relative(file), line) for file, line in places}
        self._copy_source(places)
        for table in tables:
            renamed = {(relative[place], kind): value for (place, kind), value in table.items()}
            table.clear()
            table.update(renamed)
        profile.settings = {kind: relative[place] for kind, place in profile.settings.items()}

    def _copy_source(self, places: set[Place]) -> None:
        files = {file for file, _ in places}
        listings = {file: Listing("".join(linecache.getlines(file))) for file in files}
        for file, line in places:
            for number in range(line - CONTEXT_LINES, line + CONTEXT_LINES + 1):
                if linecache.getline(file, number):
                    text = listings[file].line(number).rstrip()
                    self.profile.source[self._relative(file), number] = text[:LONGEST_LINE]

    def _relative(self, file: str) -> str:
        return os.path.relpath(file, self._folder) if file else ""

    def _collective_called(self, event: events.CollectiveCalled) -> None:
        if self.profile.steps and not self.validating():
            key = (self._calling_line(), event.operation)
            calls, size_bytes = self.profile.collectives.get(key, (0, 0))
            self.profile.collectives[key] = (calls + 1, size_bytes + event.size_bytes)

    def _calling_line(self) -> Place:
        """Return the user's line that caused this call.

        A GPU's backward pass runs in a thread of autograd's, while the training thread waits at the line that began it.
        """
        line = stacks.users_line(list(current_stack()))
        if line == stacks.NOWHERE:
            return stacks.users_line(stacks.frames_of(self._training_thread))
        return line

    def _charge(self, frames: list[FrameType], seconds: float) -> None:
        _add(self.step.lines, stacks.charged(frames, self.validating(), self._loop), seconds)

    def _sample_loader_process(self) -> None:
        """Sample a process that this one has forked. If it is a loader's worker, its times are left in a file."""
        if os.getppid() != self._pid:
            return
        lines: Lines = {}
        path = self._scratch / f"loader-{os.getpid()}"
        saved_at = time.monotonic()

        def charge(frames: list[FrameType], seconds: float) -> None:
            nonlocal saved_at
            fetching = _inside_fetch(frames)
            if stacks.users_line(fetching) != stacks.NOWHERE:
                _add(lines, stacks.charged(fetching, False, ()), seconds)
            if lines and time.monotonic() > saved_at + LOADERS_SAVE_EVERY_S:  # It may be killed at any moment.
                path.write_bytes(pickle.dumps(lines))
                path.replace(path.with_suffix(".pickle"))
                saved_at = time.monotonic()

        stacks.sample_thread(charge)


def _add(lines: Lines, keys: Iterable[tuple[Place, Kind]], seconds: float) -> None:
    for key in keys:
        lines[key] = lines.get(key, 0) + seconds


def _inside_fetch(frames: list[FrameType]) -> list[FrameType]:
    """Return a loader worker's frames as far out as its fetcher. Those beyond are left over from the fork."""
    fetchers = [index for index, frame in enumerate(frames) if frame.f_code.co_filename.endswith("_utils/fetch.py")]
    return frames[: fetchers[-1] + 1] if fetchers else []


def _keyword_lines(file: str, line: int) -> dict[str | None, int]:
    """Return the line of each keyword argument in the calls that start at this line."""
    lines = {}
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            if isinstance(node, ast.Call) and node.lineno == line:
                lines.update({keyword.arg: keyword.lineno for keyword in node.keywords})
    return lines


def _bytes_written() -> int:
    with contextlib.suppress(AttributeError, OSError, psutil.Error):
        return int(psutil.Process().io_counters().write_chars)
    return 0
