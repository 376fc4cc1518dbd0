"""Samples the training thread's stack, and sums the samples by line over windows of steps.

A window closes only once it has enough steps to pay for its rows, so the samples take a few bytes a step however slow
the steps are. Early windows are shorter, so that a short run shows when it changed.
"""

import linecache
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from orchestrator.profiling import stacks
from orchestrator.profiling.samples import MOST_REMEMBERED_STACKS, SampleReader
from orchestrator.recording import format
from orchestrator.secrets import Listing
from orchestrator.spec.call_tree import Frame, Stack
from orchestrator.spec.profile import CONTEXT_LINES, LONGEST_LINE, Kind, Place
from orchestrator.trial.frames import PACKAGE, is_users, short_name
from orchestrator.trial.hangs import can_wait

SHORTEST_WINDOW_S = 0.5
STEPS_FOR_A_ROW = 2
MOST_STACKS_IN_TREE = 300
LEAST_SHARE = 0.01
"""The source of a line with less of a window is not copied."""


class _Charge(NamedTuple):
    """What a sample of one stack counts towards."""

    lines: tuple[int, ...]
    waits: bool
    saves: bool
    path: int | None
    """Its index among the call tree's paths."""


class Sampler:
    def __init__(self, folder: Path, validating: Callable[[], bool]) -> None:
        """Name the user's files from `folder`. `validating` says whether the job is validating just now."""
        self.loop: Collection[CodeType] = ()
        self.reader = SampleReader(folder)
        self.keeps_tree = True
        self.wanted_lines: deque[Place] = deque()
        """The costly lines whose source has yet to be copied."""
        self._folder = folder
        self._validating = validating
        self._charges: dict[int, tuple[_Charge, list[CodeType]]] = {}
        """By a hash of a stack's instructions. Its code is held, so that the ids in that hash stay its own."""
        self._lines: dict[tuple[Place, Kind, str | None], int] = {}
        self._places: list[Place] = []
        self._new_lines: list[format.LineRow] = []
        self._places_seen: set[Place] = set()
        self._asked_for: set[Place] = set()
        self._copied: set[Place] = set()
        self._listings: dict[str, Listing] = {}
        self._paths: list[Stack] = []
        self._path_s: dict[int, float] = defaultdict(float)
        self._tree_due_at_step = 8

        self._unfinished: dict[int, dict[_Charge, list[float]]] = {}
        """For each step that has not been filed, the count and the seconds of its samples."""
        self._ready: list[bytes] = []
        self._begin_window(0, 0.0)

    def sample(self, thread: int, step: int, seconds: float) -> None:
        frames = stacks.frames_of(thread)
        if frames:
            totals = self._unfinished.setdefault(step, {}).setdefault(self._charge(frames), [0, 0.0])
            totals[0] += 1
            totals[1] += seconds

    def step_ended(self, step: int, is_plain: bool, end_s: float) -> float:
        """Add a step's samples to the window, and return the seconds that they show it to have spent on saving."""
        samples = self._unfinished.pop(step, {})
        checkpoint_s = sum(seconds for charge, (_, seconds) in samples.items() if charge.saves)
        is_plain = is_plain and not checkpoint_s
        for charge, (count, seconds) in samples.items():
            self._add(charge, is_plain, int(count), seconds)
        self._steps += 1
        self._plain_steps += is_plain
        enough_steps = min(step / 20, STEPS_FOR_A_ROW * (len(self._seconds) + 4))
        if self._steps >= enough_steps and end_s - self._began_s >= SHORTEST_WINDOW_S:
            self._close_window()
            self._begin_window(step + 1, end_s)
            if step >= self._tree_due_at_step:
                self._tree_due_at_step = 2 * step
                self._add_tree()
        return checkpoint_s

    def end_of_run(self, step: int) -> dict[str, float]:
        """Close the last window, and return the seconds after the last step that were spent saving, and in the loop.

        The job is still in its loop while it runs lines that were also seen between steps.
        """
        seconds_in = {"checkpoint_s": 0.0, "pause_s": 0.0}
        validating = {index for (_, kind, _), index in self._lines.items() if kind == "validation"}
        loop_lines = set(self._places_seen)
        for charge, (count, seconds) in self._unfinished.pop(step, {}).items():
            if charge.saves:
                seconds_in["checkpoint_s"] += seconds
            elif validating.isdisjoint(charge.lines):
                if not charge.lines or not loop_lines.issuperset(self._places[line] for line in charge.lines):
                    continue
                seconds_in["pause_s"] += seconds
            self._add(charge, False, int(count), seconds)
        self._close_window()
        self._add_tree()
        return seconds_in

    def take_frames(self) -> list[bytes]:
        ready = self._ready
        self._ready = []
        return ready

    def source(self) -> list[tuple[str, int, str]]:
        """Return the wanted lines and those around them, without secrets, unless they were returned before."""
        copied = []
        for _ in range(len(self.wanted_lines)):
            file, line = self.wanted_lines.popleft()
            for number in range(line - CONTEXT_LINES, line + CONTEXT_LINES + 1):
                if (file, number) not in self._copied and linecache.getline(file, number):
                    self._copied.add((file, number))
                    copied.append((self.named(file), number, self._code(file, number)))
        return copied

    def whereabouts(self, thread: int, with_code: bool) -> dict[str, Any]:
        """Return the user's line that a thread is at, or else a library's, and whether it may wait for another rank."""
        frames = _not_ours(stacks.frames_of(thread))
        if not frames:
            return {"file": None, "line": None, "code": None, "waiting": False}
        file, line = self.reader.blamed_line(frames)
        waiting = can_wait(frames[0].f_code.co_filename)
        if not file:
            file, line = frames[0].f_code.co_filename, frames[0].f_lineno
        del frames
        code = self._code(file, line).strip() if with_code and linecache.getline(file, line) else None
        return {"file": self.named(file), "line": line, "code": code, "waiting": waiting}

    def _charge(self, frames: list[FrameType]) -> _Charge:
        """Classify a stack. Training runs through the same few again and again, so the answers are remembered."""
        validating = self._validating()
        key = hash((validating, self.reader.context, *[id(frame.f_code) + 7919 * frame.f_lasti for frame in frames]))
        if key in self._charges:
            return self._charges[key][0]
        has_room = len(self._charges) < MOST_REMEMBERED_STACKS
        sample = self.reader.read(frames, 0, validating, self.loop)
        own_line = self.reader.blamed_line(frames)
        lines = [self._index(place, kind, sample.stage, place == own_line) for place, kind in sample.lines]
        path = None
        if has_room and self.keeps_tree:
            path = len(self._paths)
            self._paths.append(Stack(sample.path, sample.phase, 0))
        charge = _Charge(
            lines=tuple(index for index in lines if index is not None),
            waits=any(can_wait(frame.f_code.co_filename) for frame in _not_ours(frames)[:1]),
            saves=any(kind == "checkpoint" for _, kind in sample.lines),
            path=path,
        )
        if has_room:
            self._charges[key] = (charge, [frame.f_code for frame in frames])
        return charge

    def _index(self, place: Place, kind: Kind, stage: str | None, is_innermost: bool) -> int | None:
        key = (place, kind, stage)
        if key not in self._lines and place != stacks.NOWHERE and len(self._lines) < format.MOST_LINES:
            self._lines[key] = len(self._places)
            self._places.append(place)
            file, line = place
            self._new_lines.append(
                format.LineRow(self.named(file), line, kind, stage, is_innermost, not is_users(file))
            )
        return self._lines.get(key)

    def _begin_window(self, first_step: int, began_s: float) -> None:
        self._first_step = first_step
        self._began_s = began_s
        self._steps = self._plain_steps = self._samples = 0
        self._sampled_s = self._waiting_s = 0.0
        self._seconds: dict[tuple[int, bool], float] = defaultdict(float)

    def _add(self, charge: _Charge, is_plain: bool, count: int, seconds: float) -> None:
        for line in charge.lines:
            self._seconds[line, is_plain] += seconds
            self._places_seen.add(self._places[line])
        if is_plain:
            self._samples += count
            self._sampled_s += seconds
            self._waiting_s += seconds * charge.waits
            if charge.path is not None:
                self._path_s[charge.path] += seconds

    def _close_window(self) -> None:
        if self._new_lines:
            self._ready.append(format.facts_frame({"lines": self._new_lines}))
            self._new_lines = []
        counts = (self._first_step, self._steps, self._plain_steps, self._samples)
        rows = [format.WINDOW.pack(*counts, self._sampled_s, self._waiting_s)]
        for (line, is_plain), seconds in self._seconds.items():
            rows.append(format.SAMPLED.pack(line, is_plain, seconds))
            if seconds >= LEAST_SHARE * self._sampled_s and self._places[line] not in self._asked_for:
                self._asked_for.add(self._places[line])
                self.wanted_lines.append(self._places[line])
        self._ready.append(format.frame(format.SAMPLES, b"".join(rows)))

    def _add_tree(self) -> None:
        """Write the call tree so far, in place of the last: each distinct frame once, and the paths through them."""
        if not self.keeps_tree or not self._path_s:
            return
        numbers: dict[Frame, int] = {}
        paths = []
        for index in sorted(self._path_s, key=self._path_s.__getitem__, reverse=True)[:MOST_STACKS_IN_TREE]:
            stack = self._paths[index]
            path = [numbers.setdefault(frame, len(numbers)) for frame in stack.frames]
            paths.append((path, stack.phase, self._path_s[index]))
        phases_s: dict[str, float] = defaultdict(float)
        for index, seconds in self._path_s.items():
            phases_s[self._paths[index].phase] += seconds
        self._ready.append(format.facts_frame({"tree": {"frames": list(numbers), "paths": paths, "phases": phases_s}}))

    def _code(self, file: str, line: int) -> str:
        if file not in self._listings:
            self._listings[file] = Listing("".join(linecache.getlines(file)))
        listing = self._listings[file]
        return listing.line(line).rstrip()[:LONGEST_LINE] if line <= len(listing) else ""

    def named(self, file: str) -> str:
        return short_name(file, self._folder)


def _not_ours(frames: list[FrameType]) -> list[FrameType]:
    return [frame for frame in frames if not frame.f_code.co_filename.startswith(PACKAGE)]
