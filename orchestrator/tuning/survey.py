"""One long look at a point as it is: what it builds, where its time goes, and how to time its whole run."""

from collections import defaultdict
from dataclasses import dataclass

from orchestrator.remedies.remedy import Case
from orchestrator.runner.profiles import schedule_for
from orchestrator.spec.point import Point
from orchestrator.spec.profile import Schedule
from orchestrator.spec.tuning import Survey
from orchestrator.tuning.tasks import TuningResult

VERSION = 1
"""Of a stored diagnosis. An older one lacks some proofs, so the job is surveyed again."""
RARE_WORK = 0.05  # of the run. With more, every trial must be long enough to see it.


@dataclass(frozen=True)
class Diagnosis:
    survey: Survey
    shares: dict[str, float]
    """Of the run, by cause."""
    watch: Schedule
    """That each trial takes."""
    step_time_s: float
    precision: str
    version: int = 0

    def case(self, point: Point) -> Case:
        return Case(point, self.survey, self.precision, self.step_time_s)


def diagnosis(point: Point, surveyed: TuningResult, long: Schedule, trial_s: float) -> Diagnosis:
    run, measured, survey = surveyed.whole_run, surveyed.measured, surveyed.survey
    assert run and measured and survey
    whole_s = run.step_time_s + run.recurring_s
    by_kind: dict[str, float] = defaultdict(float)
    for site in surveyed.sites:
        by_kind[site.kind] += site.time_s / whole_s
    process = next((built.facts for built in survey.of("setup")), {})
    crowded = process.get("threads", 0) > process.get("cores", 1)
    shares = {
        "input": (measured.data_wait_s or 0) / whole_s,
        "loader_start": run.loader_start_s / whole_s,
        # The backward pass holds the gradient sync, and a built-in has no lines to tell.
        "communication": (by_kind["sync"] + by_kind["backward"] / 2 if by_kind else 0.05) * (point.workers > 1),
        "contention": 0.5 if crowded else 0.0,
        "gc": process.get("gc_share", 0.0),
        "compute": 0.01,
    }
    rare = run.other_s > RARE_WORK * whole_s or run.settled_steps or run.uneven
    watch = long if rare else schedule_for(trial_s, measured.step_time_s, long.accumulation)
    return Diagnosis(survey, shares, watch, measured.step_time_s, measured.precision or point.precision, VERSION)
