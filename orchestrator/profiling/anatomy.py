"""What a plain step consists of: the samples on its critical path, with the loader's work in place of waits for it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, median

from orchestrator.profiling.call_tree import CallPath, as_stacks
from orchestrator.profiling.critical_path import critical_path
from orchestrator.profiling.stacks import NOWHERE
from orchestrator.profiling.timeline import JointStep, Timeline
from orchestrator.spec.call_tree import Stack
from orchestrator.spec.profile import Kind, Lines, Place, ProfiledStep, RankProfile, Sample, merged_samples

LATE_S, LATE_SHARE = 0.008, 0.1  # A rank is late if it works longer than rank 0 by more than both.
WAITING = ("sync", "backward")
"""The kinds of work in which a rank may be waiting for another."""
_HOST_SYNC = re.compile(r"\.(item|cpu|tolist|numpy|synchronize)\(")
"""On a GPU a collective returns at once, and the host waits for the other ranks at the next such call."""


class Anatomy:
    """The plain steps of a profile, as they held up the run."""

    def __init__(self, ranks: Sequence[RankProfile], timeline: Timeline) -> None:
        self._timeline = timeline
        sources = (rank.source.items() for rank in ranks)
        self._host_syncs = {place for source in sources for place, code in source if _HOST_SYNC.search(code)}
        self.lines_by_step: list[Lines] = []
        on_path: list[Sample] = []
        for index in timeline.plain:
            step = timeline.steps[index]
            samples = list(self._path(step))
            self.lines_by_step.append(lines_of(samples) if samples else step.ranks[self.last_rank(step)].lines)
            on_path += [sample.scaled(1 / len(timeline.plain)) for sample in samples]
        if timeline.cycles:  # The steps that generate need not be plain, and whole cycles must be averaged.
            on_path = [sample for sample in on_path if sample.phase != "generation"]
            for index in timeline.cycles:
                generating = (sample for sample in self._path(timeline.steps[index]) if sample.phase == "generation")
                on_path += [sample.scaled(1 / len(timeline.cycles)) for sample in generating]
        self.samples = list(_with_loaders_work(merged_samples(on_path), ranks))
        """Those of an average step."""

    def last_rank(self, step: JointStep) -> int:
        """Return the rank that worked longest outside collectives in a step, or 0 if none stands out."""
        busy_s = [rank.wall_s - sum(map(rank.spent_s, WAITING)) for rank in step.ranks]
        stands_out = max(busy_s) - busy_s[0] > max(LATE_S, LATE_SHARE * self._timeline.usual_s)
        return busy_s.index(max(busy_s)) if stands_out else 0

    def stacks(self) -> list[Stack]:
        seconds: dict[tuple[CallPath, str], float] = defaultdict(float)
        for sample in self.samples:
            seconds[sample.path, sample.phase] += sample.seconds
        return as_stacks(seconds)

    def stage(self, place: Place, kind: Kind) -> str | None:
        """Return the stage that most of a line's time of one kind is in. Fetching is `storage` if it mostly blocks."""
        samples = [sample for sample in self.samples if (place, kind) in sample.lines]
        by_stage: dict[str | None, float] = defaultdict(float)
        for sample in samples:
            by_stage[sample.stage] += sample.seconds
        stage = max(by_stage, key=by_stage.__getitem__, default=None)
        if stage != "fetching":
            return stage
        busy_s = sum(sample.busy_s for sample in samples if sample.stage == stage)
        return "decoding" if busy_s > by_stage[stage] / 2 else "storage"

    def lateness(self, place: Place) -> tuple[int | None, bool]:
        """Return the one rank that works far longer at a line than the others, or else whether they take turns."""
        by_step = []
        for step in self._timeline.steps[self._timeline.later.start :]:
            seconds = [_working_s(rank, place) for rank in step.ranks]
            if len(seconds) > 1 and max(seconds) > LATE_S:
                by_step.append(seconds)
        if len(by_step) < 2:
            return None, False
        by_rank = [sum(seconds) for seconds in zip(*by_step, strict=True)]
        late_rank = by_rank.index(max(by_rank))
        if by_rank[late_rank] > 2 * median(by_rank[:late_rank] + by_rank[late_rank + 1 :]):
            times_late = Counter(seconds.index(max(seconds)) for seconds in by_step)
            if times_late[late_rank] > 0.8 * len(by_step):
                return late_rank, False
        return None, sum(map(max, by_step)) > 1.5 * fmean(by_rank)

    def _path(self, step: JointStep) -> Iterator[Sample]:
        factors = [_factors(rank) for rank in step.ranks]
        by_rank = [rank.stack_samples for rank in step.ranks]
        for rank, sample in critical_path(by_rank, self.last_rank(step), self._waits):
            yield sample.scaled(factors[rank][sample.lines[0]])

    def _waits(self, sample: Sample) -> bool:
        return any(kind in WAITING or (kind == "compute" and place in self._host_syncs) for place, kind in sample.lines)


def lines_of(samples: Iterable[Sample]) -> Lines:
    lines: Lines = {}
    for sample in samples:
        for line in sample.lines:
            lines[line] = lines.get(line, 0) + sample.seconds
    return lines


def _factors(step: ProfiledStep) -> Lines:
    """Return each line's time over that of its samples. On a GPU, lines have been cut to what the device waited."""
    sampled = lines_of(step.stack_samples)
    return {line: step.lines.get(line, seconds) / seconds if seconds else 1 for line, seconds in sampled.items()}


def _working_s(step: ProfiledStep, place: Place) -> float:
    return sum(seconds for (line, kind), seconds in step.lines.items() if line == place and kind not in WAITING)


def _with_loaders_work(samples: Iterable[Sample], ranks: Sequence[RankProfile]) -> Iterator[Sample]:
    """Replace each wait for the loader's worker processes by what they were running meanwhile."""
    in_loaders = max((rank.in_loaders for rank in ranks), key=lambda work: sum(sample.seconds for sample in work))
    whole_s = sum(sample.seconds for sample in in_loaders)
    for sample in samples:
        if sample.stage != "workers" or sample.phase != "data" or not whole_s:
            yield sample
            continue
        for work in in_loaders:
            has_line = any(place != NOWHERE for place, _ in work.lines)
            share = work.scaled(sample.seconds / whole_s)
            yield share._replace(lines=work.lines if has_line else sample.lines, path=sample.path + work.path)
