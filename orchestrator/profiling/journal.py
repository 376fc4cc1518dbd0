"""Keeps what the hooks and the stack sampler learn during a profile."""

import ast
import contextlib
import linecache
import os
import pickle
import sys
import time
from collections import Counter
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import psutil

from orchestrator.profiling import stacks
from orchestrator.secrets import Listing
from orchestrator.spec.profile import Kind, Lines, Place, ProfiledStep, RankProfile, Schedule

CONTEXT_LINES = 2
LONGEST_LINE = 300


class Journal:
    """What a profile learns from the hooks. Make it before the job is built, so that it sees who builds what."""

    def __init__(self, schedule: Schedule, scratch: Path, folder: Path) -> None:
        """The user's files are named relative to `folder`."""
        self.schedule, self.found, self.step = schedule, RankProfile(), ProfiledStep()
        self.validating: Callable[[], bool] = lambda: False
        self.steps_at_once = 1
        """One compiled call can hold several, which are watched as one."""
        self.loop: set[CodeType] = set()
        self._scratch, self._folder, self._pid = scratch, folder, os.getpid()
        self._written = 0
        self._shuffles: Counter[Place] = Counter()
        os.register_at_fork(after_in_child=self._sample_loader)

    def start(self) -> None:
        self.step, self._written = ProfiledStep(), _bytes_written()
        stacks.sample_thread(self._charge)

    def setting(self, kind: str, *keywords: str, at: Place | None = None) -> None:
        """The call that is being made, or the one `at`, answers for this kind of cost: at its first such keyword."""
        file, line = at or stacks.caller()
        if not file or kind in self.found.settings:
            return
        with contextlib.suppress(SyntaxError, ValueError):
            calls = [
                each for each in ast.walk(ast.parse("".join(linecache.getlines(file)))) if isinstance(each, ast.Call)
            ]
            lines = {word.arg: word.lineno for call in calls if call.lineno == line for word in call.keywords}
            line = next((lines[name] for name in keywords if name in lines), line)
        self.found.settings[kind] = (file, line)

    def collective(self, operation: str, size_bytes: int) -> None:
        if self.found.steps and not self.validating():
            calls, total = self.found.collectives.get(key := (stacks.caller(), operation), (0, 0))
            self.found.collectives[key] = (calls + 1, total + size_bytes)

    def shuffling(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A hook around a library's shuffle. One that the user calls between steps, and rarely, orders an epoch."""
        frames = [*islice(stacks.outward(sys._getframe()), 3)]  # noqa: SLF001 (documented)
        if self.found.steps and (own := stacks.own(frames)):
            self._shuffles[stacks.place(own)] += 1
        return original(*args, **kwargs)

    def declared(self, kind: Kind, period: int) -> int:
        """A trainer does this work every so many steps. Returns how often it should do so here."""
        self.found.periods[kind] = period
        return min(period, self.schedule.epoch_steps - 1)

    def end_step(self, wall_s: float) -> ProfiledStep:
        step, self.step = self.step, ProfiledStep()
        step.wall_s, step.lines, written = wall_s, dict(step.lines), self._written
        self.loop = {frame.f_code for frame in stacks.outward(sys._getframe())}  # noqa: SLF001 (documented)
        if any(kind == "checkpoint" for _, kind in step.lines):
            self._written = _bytes_written()
            self.found.checkpoint_bytes = max(self.found.checkpoint_bytes, self._written - written)
        return step

    def closed(self) -> RankProfile:
        """Return what was seen, with the user's source less its secrets, under the names that the user knows."""
        found = self.found
        found.epoch_steps = found.epoch_steps and found.epoch_steps / self.steps_at_once
        for place in (place for place, calls in self._shuffles.items() if calls < len(found.steps) / 4):
            self.setting("order", at=place)
        for path in self._scratch.glob("loader-*.pickle"):
            for key, seconds in pickle.loads(path.read_bytes()).items():
                found.in_loaders[key] = found.in_loaders.get(key, 0) + seconds
        every: list[dict[Any, Any]] = [found.in_loaders, found.collectives]
        every += [step.lines for step in (*found.steps, found.after_last) if step]
        places = {place for keyed in every for place, _ in keyed} | {*found.settings.values()}
        names = {place: (place[0] and os.path.relpath(place[0], self._folder), place[1]) for place in places}
        listings = {file: Listing("".join(linecache.getlines(file))) for file in {file for file, _ in names}}
        for (file, line), (name, _) in names.items():
            for number in range(line - CONTEXT_LINES, line + CONTEXT_LINES + 1):
                if linecache.getline(file, number):
                    found.source[name, number] = listings[file].line(number).rstrip()[:LONGEST_LINE]
        for keyed in every:
            renamed = {(names[place], kind): value for (place, kind), value in keyed.items()}
            keyed.clear()
            keyed.update(renamed)
        found.settings = {kind: names[place] for kind, place in found.settings.items()}
        return found

    def _charge(self, frames: list[FrameType], seconds: float) -> None:
        lines = self.step.lines
        for key in stacks.charged(frames, self.validating(), self.loop):
            lines[key] = lines.get(key, 0) + seconds

    def _sample_loader(self) -> None:
        """In a forked process. Only a DataLoader's worker ever has anything to leave."""
        lines: Lines = {}
        path, saved_at = self._scratch / f"loader-{os.getpid()}", time.monotonic()

        def charge(frames: list[FrameType], seconds: float) -> None:
            nonlocal saved_at
            fetching = [n for n, frame in enumerate(frames) if frame.f_code.co_filename.endswith("_utils/fetch.py")]
            if fetching and stacks.own(frames[: fetching[-1]]):
                for key in stacks.charged(frames[: fetching[-1] + 1], False, ()):
                    lines[key] = lines.get(key, 0) + seconds
            if lines and time.monotonic() > saved_at + 0.25:
                path.write_bytes(pickle.dumps(lines))
                path.replace(path.with_suffix(".pickle"))
                saved_at = time.monotonic()

        if os.getppid() == self._pid:
            stacks.sample_thread(charge)


def _bytes_written() -> int:
    with contextlib.suppress(AttributeError, OSError, psutil.Error):
        return int(psutil.Process().io_counters().write_chars)
    return 0
