"""One long look at a point as it is: what it builds, where its time goes, and how to time its whole run."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, TypeAdapter

from orchestrator.diagnosis.device import LEAST_IDLE
from orchestrator.errors import OrchestratorError
from orchestrator.measure.tasks import TimeTask
from orchestrator.remedies.case import Case
from orchestrator.results.rows import TrialRow
from orchestrator.runner.device_trace import trace_device
from orchestrator.runner.dispatcher import Dispatcher
from orchestrator.runner.profiles import schedule_for
from orchestrator.runner.progress import Progress
from orchestrator.spec.causes import RECURRING, SAMPLED
from orchestrator.spec.note import Note
from orchestrator.spec.point import Point
from orchestrator.spec.profile import Schedule
from orchestrator.spec.tuning import Survey, digest
from orchestrator.sweep.model import Sweep
from orchestrator.tuning.records import TuneRecords
from orchestrator.tuning.tasks import SurveyTask, TuningResult

FILE = "survey.json"
RARE_WORK = 0.05
"""If more than this share of the run goes to rare pauses, every trial must be long enough to see them."""
_GUESSED_SHARES = {"communication": 0.05, "contention": 0.5, "compute": 0.01}
"""For the causes that one profile cannot measure. They only decide which remedies are tried first."""


@dataclass(frozen=True)
class Diagnosis:
    """What a survey tells the search."""

    survey: Survey
    shares: dict[str, float]
    """Each cause's share of the whole run, by its name in `spec.causes`."""
    schedule: Annotated[Schedule, Field(alias="watch")]
    """The profile that each timed trial takes."""
    step_time_s: float
    precision: str

    def case(self, point: Point) -> Case:
        return Case(point, self.survey, self.precision, self.step_time_s)


_STORED = TypeAdapter(Diagnosis)


def diagnose(
    sweep: Sweep, point: Point, dispatcher: Dispatcher, records: TuneRecords, progress: Progress, budget_s: float
) -> Diagnosis:
    """Return the folder's diagnosis if it is still good. Else time the point, survey it, and store the diagnosis."""
    if records.folder.exists(FILE):
        stored = _STORED.validate_json(records.folder.read(FILE))
        if _files_are_unchanged(sweep, stored.survey):
            return stored

    first = dispatcher.time(point, TimeTask(seconds=sweep.seconds))
    _record(first, "first", records)
    steady = first.result.measured
    assert steady

    trial_s = sweep.watch or sweep.seconds or min(max(1.0, budget_s / 100), 5.0)
    survey_s = max(trial_s, min(15.0, budget_s / 30))
    schedule = schedule_for(survey_s, steady.step_time_s, steady.counted_accumulation or point.grad_accumulation)
    surveyed = dispatcher.time(point, SurveyTask(schedule))
    _record(surveyed, "survey", records)
    assert isinstance(surveyed.result, TuningResult)

    diagnosis = _diagnosis(point, surveyed.result, schedule, trial_s)
    diagnosis.shares.update(_idle_shares(point, surveyed.result, dispatcher, progress))
    records.folder.write(FILE, _STORED.dump_json(diagnosis, indent=2, by_alias=True))
    return diagnosis


def diagnose_briefly(point: Point, dispatcher: Dispatcher, schedule: Schedule) -> Diagnosis | None:
    """Survey a point that has been timed already, and store nothing. Return None if it cannot be profiled."""
    surveyed = dispatcher.run(point, SurveyTask(schedule))
    return _diagnosis(point, surveyed, schedule, schedule.seconds) if surveyed.survey else None


def _idle_shares(point: Point, surveyed: TuningResult, dispatcher: Dispatcher, progress: Progress) -> dict[str, float]:
    """On GPUs, return the shares of a step lost to host syncs and to launches, and tell the lines that cost much."""
    watched = surveyed.whole_run
    assert watched
    traced = trace_device(point, watched.step_time_s, watched.settled_steps, dispatcher, progress)
    if not traced:
        return {}
    if not traced.has_kernels:
        progress.say(Note("trace.clocked"))
    shares = {"host_sync": 0.0, "launch": 0.0}
    for site in traced.sites:
        if site.kind in shares:
            shares[site.kind] += site.saves_s / watched.step_time_s
        if site.saves_s > LEAST_IDLE * watched.step_time_s:
            progress.say(Note("trace.found", place=site.place, what=site.what, fix=site.fix))
    return shares


def _files_are_unchanged(sweep: Sweep, survey: Survey) -> bool:
    """Tell whether the surveyed files are as they were. Even a new comment would move their lines."""
    for file, surveyed_digest in survey.digests.items():
        path = sweep.base_dir / survey.folder / file
        if path.is_file() and digest(path.read_bytes()) != surveyed_digest:
            return False
    return True


def _record(trial: TrialRow, stage: str, records: TuneRecords) -> None:
    """Store a trial of the unchanged job, and raise `OrchestratorError` if it failed."""
    row = records.add(trial, stage)
    if trial.result.measured:
        return
    message = f"The job cannot be tuned: {row['error']}"
    if trial.result.log:
        message += f"\nIts output is in {records.folder}/logs/{row['trial_id']}.log"
    raise OrchestratorError(message)


def _diagnosis(point: Point, surveyed: TuningResult, survey_schedule: Schedule, trial_s: float) -> Diagnosis:
    """Build a diagnosis from a survey's result, with a schedule of `trial_s` seconds for later trials.

    They keep the survey's longer schedule if the job has rare pauses, a long warm-up or uneven steps.
    """
    assert surveyed.whole_run and surveyed.measured and surveyed.survey
    steady = surveyed.measured
    shares = _shares(point, surveyed)
    if shares["pause"] > RARE_WORK or surveyed.whole_run.settled_steps or surveyed.whole_run.uneven:
        schedule = survey_schedule
    else:
        schedule = schedule_for(trial_s, steady.step_time_s, survey_schedule.accumulation)
    return Diagnosis(surveyed.survey, shares, schedule, steady.step_time_s, steady.precision or point.precision)


def _shares(point: Point, surveyed: TuningResult) -> dict[str, float]:
    """Estimate each cause's share of the whole run, from the survey's profile."""
    whole_run = surveyed.whole_run
    assert whole_run and surveyed.measured and surveyed.survey
    whole_s = whole_run.step_time_s + whole_run.recurring_s
    by_site_kind: dict[str, float] = defaultdict(float)
    for site in surveyed.sites:
        by_site_kind[site.kind] += site.time_s / whole_s
    setups = surveyed.survey.of("setup")
    process = setups[0].facts if setups else {}

    shares = {
        "input": (surveyed.measured.data_wait_s or 0) / whole_s,
        "gc": process.get("gc_share", 0.0),
        "compute": _GUESSED_SHARES["compute"],
    }
    if process.get("threads", 0) > process.get("cores", 1):
        shares["contention"] = _GUESSED_SHARES["contention"]
    if point.workers > 1 and surveyed.sites:  # The gradient sync hides in the backward pass, so half of that counts.
        shares["communication"] = by_site_kind["sync"] + by_site_kind["backward"] / 2
    elif point.workers > 1:  # A built-in workload has no lines of the user's to time.
        shares["communication"] = _GUESSED_SHARES["communication"]
    for cause in RECURRING:
        shares[cause.name] = getattr(whole_run, f"{cause.part}_s") / whole_s
    for cause in SAMPLED:
        shares[cause.name] = by_site_kind[cause.name]
    return shares
