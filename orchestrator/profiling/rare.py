"""The profiler of a sweep, which also looks for rare work."""

import faulthandler
import statistics
from dataclasses import dataclass

from orchestrator.measure.pauses import pauses
from orchestrator.profiling.branches import Branches, Offer, Round
from orchestrator.profiling.journal import Journal
from orchestrator.profiling.profiler import Profiler, ProfileReport
from orchestrator.profiling.timeline import FIRST_STEPS, Timeline
from orchestrator.settings.watch import SettingsWatch
from orchestrator.spec.report import Step, Timing
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.trial import Process

STANDARD_ERROR = 2  # A script may have replaced `sys.stderr`.
STEPS_BETWEEN_ROUNDS = 3
LONGEST = 4
"""A profile that waits for rare work lasts up to this many times as long as it would have."""


@dataclass
class RareWorkReport(ProfileReport):
    forcing: tuple[str, ...] = ()
    """The keys of the counters that are being made to come due. If the profile fails meanwhile, they are why."""


class RareWorkProfiler(Profiler):
    """A profiler that makes rare branches run, one round at a time, and waits for what it has seen once to recur."""

    def __init__(
        self,
        process: Process,
        reporter: Reporter,
        journal: Journal,
        branches: Branches,
        patience_s: float,
        settings: SettingsWatch | None = None,
    ) -> None:
        """A forced branch that takes over `patience_s` ends the process, since the ranks may be deadlocked."""
        super().__init__(process, reporter, journal, settings)
        journal.branches = self._branches = branches
        self._report: RareWorkReport = reporter.report
        self._patience_s = patience_s
        self._round: Round | None = None
        self._was_calm: bool | None = None

    def ended_early(self, steps_so_far: Timing | None) -> bool:
        faulthandler.cancel_dump_traceback_later()
        if any(counter.mark.counts != "epochs" for counter in self._branches.forced_now()):
            self._report.status = "failed"
            self._report.error = "a branch that was made to run left the training loop."
            self._reporter.save()
            return True
        return super().ended_early(steps_so_far)

    def _all_have_enough(self, elapsed_s: float) -> bool:
        """Agree with the other ranks on whether to stop and, if not, on the next branches to force."""
        branches, steps = self._branches, self.journal.profile.steps
        forced = branches.forced_steps
        elapsed_s -= sum(steps[index].wall_s for index in forced if index < len(steps))
        enough = self._has_enough(elapsed_s) and not self._awaits_second_sighting()
        busy = branches.is_waiting() or len(steps) < max([1, *forced]) + STEPS_BETWEEN_ROUNDS
        said = self._peers.gather((enough, self._is_overdue(elapsed_s), busy, branches.offers()))
        enough, overdue, busy = all(one[0] for one in said), all(one[1] for one in said), any(one[2] for one in said)

        if not busy:
            self._begin_round(branches.next_round([Offer(*offer) for one in said for offer in one[3]]))
        finished = overdue or (enough and not (self._round and self._round.needed))
        if self._round and not finished:
            stretch_s = 4 * statistics.median(step.wall_s for step in steps[-20:])
            faulthandler.dump_traceback_later(self._patience_s + stretch_s, file=STANDARD_ERROR, exit=True)
        elif self._round:
            self._begin_round(None)
        return finished

    def _has_lasted(self, elapsed_s: float) -> bool:
        calm, steps = self.journal.schedule.calm, len(self.journal.profile.steps)
        if self._was_calm is None and calm and elapsed_s > calm.seconds and steps >= calm.steps:
            self._was_calm = self._is_calm()
        return self._was_calm or super()._has_lasted(elapsed_s)

    def _is_calm(self) -> bool:
        """Return whether the steps are even and settled, and a longer look could add no work to what is known."""
        profile = self.journal.profile
        timeline = Timeline([profile], marked=self._branches.explained_steps())
        if timeline.settled or timeline.drift or timeline.uneven:
            return False
        return not self._branches.has_untaken() and not any(self._unexplained().values())

    def _begin_round(self, next_round: Round | None) -> None:
        if self._round:
            faulthandler.cancel_dump_traceback_later()
        if self._round or next_round:
            self._branches.force(next_round.keys if next_round else ())
            self._report.forcing = next_round.causes if next_round else ()
            self._reporter.save()
        self._round = next_round

    def _is_overdue(self, elapsed_s: float) -> bool:
        schedule = self.journal.schedule
        most_steps = max(LONGEST * schedule.epoch_steps + 2, schedule.least_steps)
        return elapsed_s > LONGEST * schedule.seconds and len(self.journal.profile.steps) > most_steps

    def _awaits_second_sighting(self) -> bool:
        """Return whether some work that no branch explains has happened once, and is not yet due a second time."""
        lone = [seen[0] for seen in self._unexplained().values() if len(seen) == 1]
        return any(len(self.journal.profile.steps) < 2.1 * index + FIRST_STEPS for index in lone)

    def _unexplained(self) -> dict[str, list[int]]:
        """Return, by kind, the steps with work whose period no branch, epoch or trainer's setting gives."""
        profile = self.journal.profile
        steps = profile.steps
        explained = self._branches.explained_steps().union(profile.counted_epochs)
        loose = [
            index for index in range(FIRST_STEPS, len(steps)) if not (steps[index].new_epoch or index in explained)
        ]
        paused = pauses([[Step(step.wall_s - step.validation_s, step.wait_s, step.samples) for step in steps]])
        sightings = {
            "validation": [index for index in loose if steps[index].validation_s],
            "checkpoint": [index for index in loose if steps[index].spent_s("checkpoint")],
            "pause": [index for index in loose if index in paused and not profile.periods],
        }
        return {kind: seen for kind, seen in sightings.items() if kind not in profile.periods}
