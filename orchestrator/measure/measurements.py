"""From each rank's timings to a trial's throughput and its rows of steps and windows.

Every list here that goes beside `ranks` has one entry for each of them, in the same order.
"""

import json
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from orchestrator.backends import BACKENDS
from orchestrator.measure.cycles import partial_cycles
from orchestrator.measure.meter import TimeReport
from orchestrator.measure.pauses import pauses, without
from orchestrator.node.combine import is_echo
from orchestrator.spec.note import Note
from orchestrator.spec.report import Report, Step, Timing, Trained
from orchestrator.spec.result import Measurements, StepRow, WindowRow
from orchestrator.trial.trial import Outcome, Trial

Number = TypeVar("Number", int, float)

REPLICAS_DIFFER = "the replicas ended with different weights, so their gradients were not synced rightly"


def replicas_differ(trial: Trial[Any], ranks: Sequence[Outcome]) -> bool:
    """Return whether replicas that should hold the same weights do not."""
    if BACKENDS[trial.target.backend].asynchronous or trial.resources.simulated:
        return False
    replicas = [weights for rank in ranks for weights in rank.report.trained.weights]
    for other in replicas[1:]:
        if len(other) != len(replicas[0]):
            return True
        if not np.allclose(other, replicas[0], rtol=1e-5, atol=1e-7, equal_nan=True):
            return True
    return False


def paused_steps(trial: Trial[Any], timings: Sequence[Timing]) -> set[int]:
    """Return the indices of the unusually long steps, which are left out of a window's figures.

    A Ray Train script has none left out, since it gets no profile that would account for them.
    """
    if trial.target.starts_own_workers:
        return set()
    return pauses([timing.steps for timing in timings])


def left_out_steps(trial: Trial[Any], timings: Sequence[Timing]) -> set[int]:
    """Return the indices of a window's steps that its figures leave out: pauses, and parts of cycles."""
    paused = paused_steps(trial, timings)
    return paused | partial_cycles(timings[0].steps, paused)


def throughput(
    trial: Trial[Any], ranks: Sequence[Outcome], timings: Sequence[Timing], paused: set[int], warnings: Sequence[Note]
) -> Measurements:
    """Measure the timed window: the samples of all ranks over the slowest rank's time, less the paused steps."""
    reports: list[Report] = [rank.report for rank in ranks]
    trained = reports[0].trained
    timings = [without(timing, paused) for timing in timings]
    all_steps = [step for timing in timings for step in timing.steps]
    wall_s = max(timing.wall_s for timing in timings)
    step_count = len(timings[0].steps)
    samples, tokens = _samples_and_tokens(trial, trained, all_steps)
    distinct_share = _distinct_share(reports)
    replicas = trial.resources.workers // trained.ranks_per_replica
    return Measurements(
        unit=trained.unit,
        samples_per_s=samples / wall_s,
        tokens_per_s=tokens / wall_s or None,
        step_time_s=wall_s / step_count,
        data_wait_s=_mean_wait_s(all_steps),
        steps=step_count,
        samples_per_step=samples / step_count,
        setup_s=_highest(report.setup_s for report in reports),
        precision=trained.precision,
        backend=trained.backend,
        replicas=replicas,
        tensor_parallel=trained.tensor_parallel,
        pipeline_parallel=trained.pipeline_parallel,
        counted_batch=_highest(report.trained.batch for report in reports),
        counted_accumulation=trained.accumulation,
        threads_per_worker=trained.threads,
        parameters=trained.parameters,
        gradient_bytes=trained.gradient_bytes,
        loss=trained.loss,
        same_samples=distinct_share < 1,
        distinct_share=1 / replicas if trained.shares_data else distinct_share,
        transport=None if trial.resources.rehearsal else trained.transport,
        traffic=json.dumps(trained.traffic) if trained.traffic else None,
        peak_memory_bytes=_highest(report.peak_memory_bytes for report in reports),
        warnings=tuple(dict.fromkeys(_warnings(trial, reports, warnings))),
        notes=_remarks(reports),
    )


def with_usage(measured: Measurements, trial: Trial[Any], reports: Sequence[TimeReport]) -> Measurements:
    """Return `measured` with the warm-up time, the CPU and GPU use, and a rehearsal's link error filled in."""
    resources = trial.resources
    cores = [report.cpu_cores_used for report in reports if report.cpu_cores_used is not None]
    # A coordinator's own use says nothing of its workers'.
    has_servers = BACKENDS[trial.target.backend].servers(resources.workers, trial.target.options) > 0
    real_workers = 1 if resources.rehearsal else resources.workers
    gpus = [round(use, 3) for report in reports for use in report.gpu_utilization]
    return replace(
        measured,
        warmup_s=reports[0].warmup_s,
        link_error=reports[0].link_error if resources.rehearsal else None,
        cpu_cores_used=sum(cores) / real_workers if cores and not has_servers else None,
        gpu_utilization=json.dumps(gpus) if gpus else None,
    )


def step_rows(
    ranks: Sequence[Outcome], warmups: Sequence[Sequence[Step]], timings: Sequence[Timing], paused: set[int]
) -> list[StepRow]:
    """List every step of every rank. A paused step is marked as warm-up, since the figures leave out both."""
    rows = []
    for rank, warmup, timing in zip(ranks, warmups, timings, strict=True):
        for index, step in enumerate([*warmup, *timing.steps]):
            index_in_window = index - len(warmup)
            left_out = index_in_window < 0 or index_in_window in paused
            rows.append(StepRow(rank.process.rank, index, left_out, step.time_s, step.wait_s, step.samples))
    return rows


def window_rows(
    trial: Trial[Any], ranks: Sequence[Outcome], windows: Sequence[Mapping[str, Timing]]
) -> list[WindowRow]:
    """Give a row for each rank in each window that all its ranks finished."""
    rows = []
    for name in windows[0]:
        members = 1 if name == "solo" else len(ranks)
        if all(name in own for own in windows[:members]):
            rows += _rows_of_window(trial, name, ranks[:members], [own[name] for own in windows[:members]])
    if trial.resources.rehearsal:  # Its one rank is alone anyway.
        rows += [row._replace(window="solo") for row in rows if row.window == "apart_replay"]
    return rows


def _rows_of_window(
    trial: Trial[Any], name: str, ranks: Sequence[Outcome], timings: Sequence[Timing]
) -> list[WindowRow]:
    left_out = left_out_steps(trial, timings)
    timings = [without(timing, left_out) for timing in timings]
    means_s = [timing.wall_s / len(timing.steps) for timing in timings]
    # Ranks that sync would wait in each step for whichever is slowest in that step.
    by_step = zip(*(timing.steps for timing in timings), strict=True)
    slowest_s = max(statistics.fmean(max(step.time_s for step in steps) for steps in by_step), *means_s)
    return [
        WindowRow(
            name, rank.process.rank, rank.process.node, len(timing.steps), mean_s, _mean_wait_s(timing.steps), slowest_s
        )
        for rank, timing, mean_s in zip(ranks, timings, means_s, strict=True)
    ]


def _samples_and_tokens(trial: Trial[Any], trained: Trained, steps: Sequence[Step]) -> tuple[float, float]:
    """Return the samples and the tokens in all ranks' steps, counting once a batch that ranks of a replica share."""
    ranks_stood_for = trial.resources.workers if trial.resources.rehearsal else 1
    samples = ranks_stood_for * sum(step.samples for step in steps) / trained.ranks_per_replica
    tokens = ranks_stood_for * sum(step.tokens for step in steps) / trained.tensor_parallel
    if not tokens:
        return samples, samples * (trained.tokens_per_sample or 0)
    return tokens if trained.unit == "tokens" else samples, tokens


def _distinct_share(reports: Sequence[Report]) -> float:
    """Return the number of distinct first batches over the number of ranks. Below 1, ranks read the same data."""
    digests = [report.trained.first_batches for report in reports if report.trained.first_batches]
    if not digests or reports[0].trained.ranks_per_replica > 1:
        return 1
    return len(set(digests)) / len(digests)


def _warnings(trial: Trial[Any], reports: Sequence[Report], of_window: Sequence[Note]) -> list[Note]:
    warnings = [warning for report in reports for warning in (*report.warnings, *report.held_back)]
    losses = [report.trained.loss for report in reports if report.trained.loss is not None]
    if not all(map(math.isfinite, losses)):
        warnings.append(Note("trial.loss_not_finite"))
    if _distinct_share(reports) < 1:
        warnings.append(Note("trial.same_samples"))
    warnings += of_window
    asked, observed = trial.target.precision, reports[0].trained.precision
    if observed and asked not in ("fp32", observed):
        warnings.append(Note("trial.other_precision", asked=asked, observed=observed))
    return warnings


def _mean_wait_s(steps: Sequence[Step]) -> float | None:
    waits_s = [step.wait_s for step in steps if step.wait_s is not None]
    return statistics.fmean(waits_s) if waits_s else None


def _highest(values: Iterable[Number | None]) -> Number | None:
    return max((value for value in values if value is not None), default=None)


def _remarks(reports: Sequence[Report]) -> tuple[Note, ...]:
    """Return each of the ranks' remarks once, less the errors that only follow from another rank's."""
    notes = dict.fromkeys(note for report in reports for note in report.notes)
    return tuple(note for note in notes if not is_echo(note.values.get("error", "")))
