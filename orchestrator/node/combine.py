"""From what each process reported to what the trial found."""

import json
import math
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, takewhile
from typing import TypeVar

import numpy as np

from orchestrator.backends import BACKENDS
from orchestrator.measure.pauses import pauses, without
from orchestrator.profiling.pricing import one_timeline, priced
from orchestrator.spec.hardware import Disturbance
from orchestrator.spec.report import Ending, Report, Step
from orchestrator.spec.result import LinkRow, Measurements, StepRow, TrialResult, WindowRow
from orchestrator.trial.trial import Trial
from orchestrator.tuning import tasks as tuned

Number = TypeVar("Number", int, float)

# What a rank says when another has died: an echo, not a cause.
_ECHO = re.compile(
    r"connection (reset|closed|refused)|socket closed|broken ?pipe|EOFError|UnavailableError|collective ops is aborted"
    r"|remote process exited|read error|failed to recv",
    re.IGNORECASE,
)


def combine(trial: Trial, endings: Sequence[Ending]) -> TrialResult:
    reports = [each.report for each in endings]
    return replace(
        _combine(trial, endings),
        disturbance=_disturbance(endings),
        start_again=next((report.start_again for report in reports if report.start_again), None),
        held_back=tuple(dict.fromkeys(sentence for report in reports for sentence in report.held_back)),
        read=frozenset(path for report in reports for path in report.read),
        secrets=tuple({secret for report in reports for secret in report.secrets}),
    )


def _combine(trial: Trial, endings: Sequence[Ending]) -> TrialResult:
    log = "".join(f"--- {each.process.name} on {each.process.node}\n{each.log}\n" for each in endings if each.log)
    ranks = sorted((each for each in endings if not each.process.serves), key=lambda each: each.process.rank)
    if any(each.report.status != "ok" for each in ranks):
        culprit = min((each for each in endings if each.report.status != "ok"), key=_innocence)
        status, error = culprit.report.status or "failed", culprit.report.error or "was stopped"
        if len(endings) > 1 and status != "skipped":
            error = f"{culprit.process.name} on {culprit.process.node}: {error}"
        return TrialResult(status, error, log=log)
    if ranks[0].report.all_reduce_s:
        warnings = tuple(warning for each in ranks for warning in each.report.warnings)
        return TrialResult("ok", links=_links(trial, ranks[0]), link_warnings=warnings, log=log)
    if trial.layouts:
        return TrialResult("ok", footprints=ranks[0].report.footprints, log=log)
    peak = _highest(each.report.peak_memory_bytes for each in ranks) or 0
    if trial.memory_bytes and peak > trial.memory_bytes and not trial.watch:
        error = f"a worker took {peak / 1e6:,.1f} MB, and memory_per_worker is {trial.memory_bytes / 1e6:,.1f} MB"
        return TrialResult("oom", error, log=log)
    if watched := [each.report.watched for each in ranks if each.report.watched]:
        if watched[0].trace:
            return TrialResult("ok", trace=one_timeline(watched), log=log)
        whole_run, sites = priced(watched) or (None, [])
        if not trial.tuning:
            return TrialResult("ok", whole_run=whole_run, sites=sites, log=log)
        timed = _combine(replace(trial, steps=trial.steps or 0), [tuned.as_timed(each) for each in endings])
        return tuned.result(trial, replace(timed, whole_run=whole_run, sites=sites), ranks)
    if not BACKENDS[trial.backend].asynchronous and _replicas_differ(ranks):
        error = "the replicas ended with different weights, so their gradients were not synced rightly"
        return TrialResult("failed", error, log=log)
    repeats = ([_in_repeat(each, repeat) for each in ranks] for repeat in range(trial.repeats))
    first, *more = (
        _timed(trial, its)
        for its in takewhile(lambda its: all("train" in each.report.windows for each in its), repeats)
    )
    return replace(first, log=log, more=more)


def _disturbance(endings: Sequence[Ending]) -> tuple[Disturbance, ...]:
    found = {
        replace(one, extent=f"{one.extent}, node {each.process.node}") if each.process.nodes > 1 else one
        for each in endings
        for one in each.disturbance
    }
    return tuple(sorted(found, key=lambda one: (one.share, str(one))))


def _in_repeat(ending: Ending, repeat: int) -> Ending:
    """With that repeat's windows alone. They are named `train` in the first, and `train 1` in the next."""
    names = (key.partition(" ") for key in ending.report.windows)
    windows = {name: ending.report.windows[name + gap + n] for name, gap, n in names if int(n or 0) == repeat}
    return replace(
        ending, report=replace(ending.report, windows=windows, warmup=[] if repeat else ending.report.warmup)
    )


def _timed(trial: Trial, ranks: Sequence[Ending]) -> TrialResult:
    paused = _paused(trial, ranks, "train")
    diagnostics = _diagnostics(trial, ranks, paused) if trial.explain else []
    return TrialResult("ok", None, _measured(trial, ranks, paused), _steps(ranks, paused), diagnostics)


def _innocence(ending: Ending) -> tuple[bool, bool, bool, float]:
    report = ending.report
    echo = bool(_ECHO.search((report.error or "").partition("\n")[0]))
    return report.status is None, ending.stopped or echo, report.status != "oom", report.failed_at


def _replicas_differ(ranks: Sequence[Ending]) -> bool:
    replicas = [weights for each in ranks for weights in each.report.trained.weights]
    return any(
        len(other) != len(replicas[0]) or not np.allclose(other, replicas[0], rtol=1e-5, atol=1e-7, equal_nan=True)
        for other in replicas[1:]
    )


def _measured(trial: Trial, ranks: Sequence[Ending], paused: set[int]) -> Measurements:
    reports = [each.report for each in ranks]
    trained = [report.trained for report in reports]
    first = trained[0]
    timed = [without(report.windows["train"], paused) for report in reports]
    wall_s, steps = max(timing.wall_s for timing in timed), len(timed[0].steps)
    samples: float = sum(step.samples for timing in timed for step in timing.steps)
    tokens = sum(step.tokens for timing in timed for step in timing.steps) / first.tensor_parallel
    if trial.rehearsal:  # One rank stands for all.
        samples, tokens = samples * trial.workers, tokens * trial.workers
    sharing = first.tensor_parallel * first.pipeline_parallel  # ranks that each counted the same batch
    samples = tokens if first.unit == "tokens" and tokens else samples / sharing
    tokens = tokens or samples * (first.tokens_per_sample or 0)
    digests = [each.first_batches for each in trained if each.first_batches]
    warnings = [warning for report in reports for warning in (*report.warnings, *report.held_back)]
    if any(each.loss is not None and not math.isfinite(each.loss) for each in trained):
        warnings.append("The loss is not finite, and arithmetic on such values can run at another speed.")
    same_samples = len(set(digests)) < len(digests) and sharing == 1
    if same_samples:
        warnings.append("Ranks read the same samples, so more workers add no new data. Shard the data by rank.")
    if trial.steps is None and not (trial.explain or trial.keeps_pauses):  # With `explain`, a watch prices these.
        warnings += _unsteady(reports[0], paused, timed[0].steps)
    cores = [report.cpu_cores_used for report in reports if report.cpu_cores_used is not None]
    gpus = [round(use, 3) for report in reports for use in report.gpu_utilization]
    if first.precision and trial.precision not in ("fp32", first.precision):
        warnings.append(
            f"The sweep says {trial.precision}, but the script computed in {first.precision}, and is labelled so. "
            "Pass the precision to the script's own flag, with {precision}."
        )
    return Measurements(
        precision=first.precision,
        backend=first.backend,
        tokens_per_s=tokens / wall_s or None,
        replicas=trial.workers // sharing,
        tensor_parallel=first.tensor_parallel,
        pipeline_parallel=first.pipeline_parallel,
        counted_batch=_highest(each.batch for each in trained),
        counted_accumulation=first.accumulation,
        warnings=_lines(warnings),
        notes=_lines(note for report in reports for note in report.notes if not _ECHO.search(note)),
        unit=first.unit,
        samples_per_s=samples / wall_s,
        step_time_s=wall_s / steps,
        data_wait_s=_mean_wait_s([step for timing in timed for step in timing.steps]),
        steps=steps,
        samples_per_step=samples / steps,
        setup_s=_highest(report.setup_s for report in reports),
        warmup_s=reports[0].warmup_s,
        parameters=first.parameters,
        gradient_bytes=first.gradient_bytes,
        loss=first.loss,
        same_samples=same_samples,
        distinct_share=len(set(digests)) / len(digests) if same_samples else 1,
        transport=None if trial.rehearsal else first.transport,
        link_error=reports[0].link_error if trial.rehearsal else None,
        traffic=json.dumps(first.traffic) if first.traffic else None,
        peak_memory_bytes=_highest(report.peak_memory_bytes for report in reports),
        # A coordinator's own use says nothing of its workers'.
        cpu_cores_used=sum(cores) / (1 if trial.rehearsal else trial.workers)
        if cores and not _has_servers(trial)
        else None,
        gpu_utilization=json.dumps(gpus) if gpus else None,
    )


def _unsteady(report: Report, paused: set[int], steps: Sequence[Step]) -> Iterator[str]:
    if paused or (report.warmup[3:] and pauses([report.warmup[2:] + list(steps)])):
        yield "Training pauses now and then, which the figures leave out. `explain` would add that to the whole run."
    if (third := len(steps) // 3) >= 4 and sum(step.time_s for step in steps) > 0.9:  # Any machine wanders in less.
        thirds = [sorted(step.time_s for step in steps[n * third :][:third]) for n in range(3)]
        early, _, late = map(statistics.median, thirds)
        lower, upper = (thirds[0], thirds[2]) if early < late else (thirds[2], thirds[0])
        # Steadily, and not as a noisy machine does.
        quarters = [
            each[third * 3 // 4] < following[third // 4] for each, following in pairwise([lower, thirds[1], upper])
        ]
        unbroken = lower[-1] < thirds[1][0] and thirds[1][-1] < upper[0]
        if all(quarters) and max(early, late) > (1.04 if unbroken else 1.1) * min(early, late):
            yield "The step time was still changing while it was timed. `explain` would watch for longer, and wait."


def _paused(trial: Trial, ranks: Sequence[Ending], window: str) -> set[int]:
    return set() if trial.keeps_pauses else pauses([each.report.windows[window].steps for each in ranks])


def _steps(ranks: Sequence[Ending], paused: set[int]) -> list[StepRow]:
    return [
        StepRow(each.process.rank, index, later < 0 or later in paused, step.time_s, step.wait_s, step.samples)
        for each in ranks
        for index, step in enumerate(each.report.warmup + each.report.windows["train"].steps)
        for later in [index - len(each.report.warmup)]
    ]


def _links(trial: Trial, first: Ending) -> list[LinkRow]:
    shares = 2 * (trial.workers - 1) / trial.workers
    link = (trial.device, first.report.trained.transport, trial.workers, first.process.nodes)
    return [LinkRow(*link, size, time_s, size * shares / time_s) for size, time_s in first.report.all_reduce_s.items()]


def _diagnostics(trial: Trial, ranks: Sequence[Ending], train_paused: set[int]) -> list[WindowRow]:
    rows = []
    for window in ranks[0].report.windows:
        members = ranks[:1] if window == "solo" else ranks
        if any(window not in each.report.windows for each in members):
            continue
        paused = train_paused if window == "train" else _paused(trial, members, window)
        timings = [without(each.report.windows[window], paused) for each in members]
        together = zip(*(timing.steps for timing in timings), strict=True)
        slowest_s = statistics.fmean(max(step.time_s for step in steps) for steps in together)
        means_s = [timing.wall_s / len(timing.steps) for timing in timings]
        for each, timing, mean_s in zip(members, timings, means_s, strict=True):
            place = (window, each.process.rank, each.process.node)
            rows.append(
                WindowRow(*place, len(timing.steps), mean_s, _mean_wait_s(timing.steps), max(slowest_s, *means_s))
            )
    if trial.rehearsal:  # Its one rank is alone anyway.
        rows += [row._replace(window="solo") for row in rows if row.window == "apart_replay"]
    return rows


def _has_servers(trial: Trial) -> bool:
    return BACKENDS[trial.backend].servers(trial.workers, trial.options) > 0


def _mean_wait_s(steps: Sequence[Step]) -> float | None:
    waits = [step.wait_s for step in steps if step.wait_s is not None]
    return statistics.fmean(waits) if waits else None


def _highest(values: Iterable[Number | None]) -> Number | None:
    return max((value for value in values if value is not None), default=None)


def _lines(texts: Iterable[str]) -> str | None:
    return "\n".join(dict.fromkeys(texts)) or None
