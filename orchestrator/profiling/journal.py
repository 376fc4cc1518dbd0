"""Keeps what the hooks and the stack sampler learn during a profile."""

import ast
import contextlib
import linecache
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from orchestrator.hooks import events
from orchestrator.profiling import stacks
from orchestrator.profiling.branches import Branches
from orchestrator.profiling.census import Census, Tensors
from orchestrator.profiling.checkpoints import CheckpointFiles
from orchestrator.profiling.loader_processes import LoaderProcesses
from orchestrator.profiling.samples import SampleReader
from orchestrator.secrets import Listing, redact
from orchestrator.spec.line_count import LineCount, leading_to
from orchestrator.spec.profile import (
    CONTEXT_LINES,
    LONGEST_LINE,
    Kind,
    Place,
    ProfiledStep,
    RankProfile,
    Sample,
    Schedule,
)
from orchestrator.spec.recurring import Branch
from orchestrator.trial.frames import current_stack, is_users, short_name

LONGEST_TEST = 100


class Journal:
    """Fills in one rank's profile. Make it before the job is built, so that it samples the job's loader processes."""

    def __init__(self, schedule: Schedule, scratch: Path, folder: Path, counts_lines: bool = False) -> None:
        """Start an empty profile. Loader processes write to `scratch`; the user's files are named from `folder`."""
        self.schedule = schedule
        self.profile = RankProfile()
        self.step = ProfiledStep()
        """The step that is under way."""
        self.validating: Callable[[], bool] = lambda: False
        self.steps_at_once = 1
        """One compiled call can hold several, which are profiled as one."""
        self.branches: Branches | None = None
        """Those of the training loop, in a profile that looks for rare work."""
        self.keeps_to_len = False
        """Whether the loop insists on as many batches as `len` gives, so that validation cannot be cut further."""
        self._folder = folder
        self._training_thread = threading.get_ident()
        self._loop: set[CodeType] = set()
        self._listed: set[str] = set()
        self._checkpoint_files = CheckpointFiles()
        self._shuffles: Counter[Place] = Counter()
        self._reader = SampleReader(folder)
        self._counts_lines = counts_lines
        self._tensors: Tensors | None = None
        self._census: Census | None = None
        self._loaders = LoaderProcesses(scratch, folder, self._census_for_loader)
        events.subscribe(events.CollectiveCalled, self._collective_called)

    def start(self) -> None:
        """Start to sample this thread's stack."""
        self.step = ProfiledStep()
        stacks.sample_thread(self._charge)

    def count_with(self, tensors: Tensors) -> None:
        """Take a census of the second step, if this profile is to have one."""
        if self._counts_lines:
            self._tensors = tensors
            self._census = Census(tensors)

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
        step.stack_samples = list(step.stack_samples)
        self._reader.step_ended()
        if self._census and self.profile.steps:
            self._census.stop()
        elif self._census:
            self._census.start()
        self._training_thread = threading.get_ident()
        self._loop = {frame.f_code for frame in current_stack()}
        self.profile.checkpoint_bytes = max(self.profile.checkpoint_bytes, self._checkpoint_files.end_step())
        return step

    def closed(self) -> RankProfile:
        """Finish the profile and return it, with loader times, relative file names and redacted source lines."""
        profile = self.profile
        if profile.epoch_steps:
            profile.epoch_steps /= self.steps_at_once
        for line, calls in self._shuffles.items():
            if calls < len(profile.steps) / 4:  # A rare shuffle orders an epoch. A frequent one augments the data.
                self.setting("order", line)
        profile.in_loaders = self._loaders.samples()
        profile.counts = self._counts()
        self._name_files()
        if self.branches:
            profile.branches = [self._as_shown(branch) for branch in self.branches.closed(bool(profile.after_last))]
        return profile

    def _census_for_loader(self) -> Census | None:
        """Return a census for a loader's worker, unless training has begun: it would slow the start of an epoch."""
        return Census(self._tensors) if self._tensors and not self.profile.steps else None

    def _counts(self) -> list[LineCount]:
        if not self._census:
            return []
        self._census.stop()
        batches = self.schedule.accumulation
        in_loaders = [replace(count, runs=count.runs * batches) for count in self._loaders.counts()]
        return list({count.place: count for count in (*in_loaders, *self._census.counts())}.values())

    def _as_shown(self, branch: Branch) -> Branch:
        """Return a branch with a relative file name, and with its test redacted and cut short."""
        if branch.file not in self._listed:
            self._listed.add(branch.file)
            Listing("".join(linecache.getlines(branch.file)))  # It remembers the file's secrets.
        return replace(branch, file=short_name(branch.file, self._folder), test=redact(branch.test)[:LONGEST_TEST])

    def _name_files(self) -> None:
        """Copy the source around each line that the profile names, and give the files their short names."""
        profile = self.profile
        steps = [step for step in (*profile.steps, profile.after_last) if step]
        tables: list[dict[Any, Any]] = [profile.collectives, *(step.lines for step in steps)]
        places = {place for table in tables for place, _ in table} | set(profile.settings.values())
        places |= {place for sample in profile.in_loaders for place, _ in sample.lines}
        self._copy_source(places | {count.place for count in leading_to(profile.counts, places)})
        files = {file for file, _ in places} | {count.place[0] for count in profile.counts}
        profile.libraries = {short_name(file, self._folder) for file in files if not is_users(file)}

        for table in tables:
            renamed = {(self._named(place), kind): value for (place, kind), value in table.items()}
            table.clear()
            table.update(renamed)
        for samples in (profile.in_loaders, *(step.stack_samples for step in steps)):
            samples[:] = map(self._with_names, samples)
        profile.settings = {kind: self._named(place) for kind, place in profile.settings.items()}
        profile.counts = [count.renamed(self._named) for count in profile.counts]

    def _copy_source(self, places: set[Place]) -> None:
        # A library's files are long and public. Like all lines, theirs are still redacted one by one when stored.
        files = {file for file, _ in places if is_users(file)}
        listings = {file: Listing("".join(linecache.getlines(file))) for file in files}
        for file, line in places:
            for number in range(line - CONTEXT_LINES, line + CONTEXT_LINES + 1):
                text = linecache.getline(file, number)
                if text:
                    text = listings[file].line(number) if file in listings else text
                    self.profile.source[self._named((file, number))] = text.rstrip()[:LONGEST_LINE]

    def _named(self, place: Place) -> Place:
        return short_name(place[0], self._folder), place[1]

    def _with_names(self, sample: Sample) -> Sample:
        return sample._replace(lines=tuple((self._named(place), kind) for place, kind in sample.lines))

    def _collective_called(self, event: events.CollectiveCalled) -> None:
        if self._census and "gather" in event.operation:
            self._census.gathering()
        if self.profile.steps and not self.validating():
            key = (self._calling_line(), event.operation)
            calls, size_bytes = self.profile.collectives.get(key, (0, 0))
            self.profile.collectives[key] = (calls + 1, size_bytes + event.size_bytes)

    def _calling_line(self) -> Place:
        """Return the user's line that caused this call.

        A GPU's backward pass runs in a thread of autograd's, while the training thread waits at the line that began it.
        """
        line = self._reader.blamed_line(list(current_stack()))
        if line == stacks.NOWHERE:
            return self._reader.blamed_line(stacks.frames_of(self._training_thread))
        return line

    def _charge(self, frames: list[FrameType], seconds: float) -> None:
        lines, samples = self.step.lines, self.step.stack_samples
        sample = self._reader.read(frames, seconds, self.validating(), self._loop)
        if any(kind == "checkpoint" for _, kind in sample.lines):
            self._checkpoint_files.saving(stacks.saving_frames(frames))
        for line in sample.lines:
            lines[line] = lines.get(line, 0) + seconds
        samples.append(sample)


def _keyword_lines(file: str, line: int) -> dict[str | None, int]:
    """Return the line of each keyword argument in the calls that start at this line."""
    lines = {}
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            if isinstance(node, ast.Call) and node.lineno == line:
                lines.update({keyword.arg: keyword.lineno for keyword in node.keywords})
    return lines
