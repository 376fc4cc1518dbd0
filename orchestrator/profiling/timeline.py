"""A profile's steps on all ranks side by side, sorted into plain steps and those that hold other work."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median, pstdev

from orchestrator.measure.pauses import PAUSE_S, pauses
from orchestrator.spec.profile import ProfiledStep, RankProfile
from orchestrator.spec.report import Step

FIRST_STEPS = 3  # They hold tracing, lazy set-up and the first start of the loaders.
WARM_UP, SETTLED, DRIFT = 1.25, 1.05, 1.12
"""Ratios of step times: a start this much slower is a warm-up, which is over at the second; the third is a drift."""
UNEVEN = 0.3
"""Step times whose standard deviation is more than this share of their mean show no trend that can be trusted."""


@dataclass(frozen=True)
class JointStep:
    """One step as each rank saw it. Its length is rank 0's, since that rank waits for all the others."""

    ranks: Sequence[ProfiledStep]

    @property
    def wall_s(self) -> float:
        return self.ranks[0].wall_s

    @property
    def new_epoch(self) -> bool:
        return any(step.new_epoch for step in self.ranks)

    @cached_property
    def checkpoint_s(self) -> float:
        return max(step.spent_s("checkpoint") for step in self.ranks)

    @property
    def stopped_clock_s(self) -> float:
        """The time that a timed window leaves out: from some rank's first evaluation until training goes on."""
        return min(max(step.validation_s for step in self.ranks), self.wall_s)

    @property
    def validation_s(self) -> float:
        """The time spent validating: the stopped clock's time, less any checkpoint saved while it was stopped."""
        return max(0.0, self.stopped_clock_s - self.checkpoint_s)

    @property
    def generation_s(self) -> float:
        return min(max(step.generation_s for step in self.ranks), self.wall_s)

    @property
    def training_s(self) -> float:
        """The step's time less validation, checkpoints and generation."""
        return self.wall_s - self.validation_s - self.checkpoint_s - self.generation_s

    @property
    def validates_or_saves(self) -> bool:
        return any(step.validation_s > 0 or step.spent_s("checkpoint") for step in self.ranks)


class Timeline:
    """Sorts a profile's steps by what they hold. Its lists and sets are of indices into `steps`.

    A plain step comes after the warm-up, and holds no pause, validation, checkpoint or start of an epoch. Plain steps
    give the usual step time, against which the excess of every other step is measured.
    """

    def __init__(self, ranks: Sequence[RankProfile], marked: Collection[int] = ()) -> None:
        """`marked` are the steps in which a rare branch of the loop ran. None is plain, nor is a forced one."""
        self.steps = [JointStep(steps) for steps in zip(*(rank.steps for rank in ranks), strict=False)]
        self.count = len(self.steps)
        """The number of steps that were taken. `steps` may gain one more, for what followed the last."""
        forced = (step for rank in ranks for branch in rank.branches for step in branch.forced)
        self.forced = {step for step in forced if step < self.count}
        """The steps in which the profile made a branch run."""
        marked = self.forced.union(marked)
        self.later = range(FIRST_STEPS, self.count)
        generating = [index for index, step in enumerate(self.steps) if step.generation_s]
        self.cycles = range(generating[0] + 1, generating[-1] + 1) if generating else range(0)
        """The steps of whole cycles of generating and learning."""
        self.generation_s = fmean([self.steps[index].generation_s for index in self.cycles] or [0.0])
        """What generation adds to each step. The trials time that too, so it is no recurring work."""
        self.paused = pauses([self._as_timed(rank) for rank in ranks])
        self.epoch_starts = [index for index in self.later if self.steps[index].new_epoch]
        self.has_loader_epochs = bool(self.epoch_starts or ranks[0].epoch_steps)
        if not self.has_loader_epochs:
            counted = {index for rank in ranks for index in rank.counted_epochs}
            self.epoch_starts = [index for index in self.later if index in counted]

        self.paused |= self._lone_stall(marked)
        candidates = self._uneventful(marked)
        self.settled, self.drift = _trend(candidates, [self.steps[index].training_s for index in candidates])
        self.plain = [index for index in candidates if index >= self.settled]
        plain_steps = [self.steps[index] for index in self.plain]
        self.usual_s = fmean(step.training_s for step in plain_steps)
        self.usual_wait_s = fmean(step.ranks[0].wait_s for step in plain_steps)
        self.uneven = pstdev(step.training_s for step in plain_steps) > UNEVEN * self.usual_s

        seen_epoch_steps = self.epoch_starts[-1] / len(self.epoch_starts) if self.epoch_starts else None
        if len(self.epoch_starts) > 1:  # Very short epochs also start within the first steps.
            seen_epoch_steps = (self.epoch_starts[-1] - self.epoch_starts[0]) / (len(self.epoch_starts) - 1)
        self.epoch_steps = ranks[0].epoch_steps or seen_epoch_steps
        """The true length of an epoch, if there are epochs."""
        self.epochs_were_cut = (self.epoch_steps or 0) > 1.1 * (seen_epoch_steps or 0)
        if (self.epoch_steps and not self.epoch_starts) or self.count in marked:
            self._add_ending(ranks)

    @property
    def stalls_s(self) -> float:
        """What the longest twentieth of the plain steps, and at least two, add to the mean of the others."""
        times_s = sorted(self.steps[index].training_s for index in self.plain)
        return self.usual_s - fmean(times_s[: -max(2, len(times_s) // 20)] or times_s[:1])

    def _as_timed(self, rank: RankProfile) -> list[Step]:
        """Return a rank's steps as a timed window would have seen them."""
        return [
            Step(
                step.wall_s - joint.stopped_clock_s,
                step.wait_s,
                step.samples,
                new_epoch=step.new_epoch,
                generation_s=step.generation_s,
            )
            for step, joint in zip(rank.steps, self.steps, strict=False)
        ]

    def _lone_stall(self, marked: Collection[int]) -> set[int]:
        """Return the step, if any, that is far longer than all others and yet no pause, since it waited for data."""
        others = [index for index in self.later if index not in self.paused and index not in marked]
        longest = sorted(others, key=lambda index: self.steps[index].training_s)[-2:]
        if len(longest) < 2 or self.steps[longest[1]].training_s < PAUSE_S + 3 * self.steps[longest[0]].training_s:
            return set()
        return {longest[1]}

    def _uneventful(self, marked: Collection[int]) -> list[int]:
        """Return the indices of the steps with no pause, epoch start, validation or checkpoint.

        If under a quarter are so, such work is part of the usual step, and only pauses are left out.
        """
        unpaused = [index for index in self.later if index not in self.paused]
        unpaused = [index for index in unpaused if index not in marked] or unpaused
        epoch_starts = set(self.epoch_starts)
        uneventful = [
            index for index in unpaused if not (index in epoch_starts or self.steps[index].validates_or_saves)
        ]
        return uneventful if len(uneventful) >= len(self.later) / 4 else unpaused

    def _add_ending(self, ranks: Sequence[RankProfile]) -> None:
        """Append the work after a script's last step as one more step, which starts an epoch if there are any."""
        endings = [rank.after_last for rank in ranks if rank.after_last]
        if len(endings) < len(ranks):
            return
        for ending in endings:
            ending.wall_s += self.usual_s
        if self.epoch_steps:
            self.epoch_starts.append(self.count)
        self.steps.append(JointStep(endings))


def _trend(indices: Sequence[int], times_s: Sequence[float]) -> tuple[int, float | None]:
    """Return the step at which warm-up was over, and the drift: the last third's time over the first third's.

    There is a drift only if the time changed in the same direction from each third to the next. There is a warm-up
    only if the first ten steps are clearly slower than the last third, and it ends in the first ten that are not.
    """
    third = len(times_s) // 3
    if third < 10 or pstdev(times_s[-third:]) > UNEVEN * fmean(times_s[-third:]):
        return 0, None
    early_s = median(times_s[:third])
    middle_s = median(times_s[third : 2 * third])
    late_s = median(times_s[-third:])
    changes = (middle_s / early_s, late_s / middle_s)
    drift = late_s / early_s if min(changes) > DRIFT or max(changes) < 1 / DRIFT else None

    if median(times_s[:10]) < WARM_UP * late_s:
        return 0, drift
    for start in range(0, 2 * third, 5):
        if median(times_s[start : start + 10]) < SETTLED * late_s:
            return indices[start + 5], drift
    return indices[2 * third + 5], drift
