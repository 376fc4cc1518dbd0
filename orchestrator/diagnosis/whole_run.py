"""Each point's whole run: its steady steps, from all its trials, and the work that recurs, from its one watch."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from orchestrator.analysis import ratios
from orchestrator.analysis.answers import Curve, CurvePoint, Finding, WholeRun
from orchestrator.analysis.curves import CurveRows, numbers, start_numbers, succeeded
from orchestrator.analysis.scaling import choices
from orchestrator.analysis.words import counted, duration, figure, placed, size
from orchestrator.diagnosis.losses import FLOOR
from orchestrator.diagnosis.sites import Seen, sites
from orchestrator.results.tables import Tables

PARTS = {
    "validation": "Validation",
    "checkpoint": "Saving checkpoints",
    "loader_start": "Restarting the data loader",
    "other": "Pausing",
}
RECURRING_ERROR = 0.1
"""Work that recurs is timed only a few times, so this share of it is added to the intervals."""
REPEATED = 1.3  # passes over the data in an epoch


def with_whole_run(tables: Tables, rows: list[CurveRows], curves: list[Curve], min_efficiency: float) -> list[Curve]:
    """A curve whose baseline was not watched stays as it is."""
    if tables.whole_runs.empty:
        return curves
    known = tables.whole_runs.astype(object).where(tables.whole_runs.notna(), None)
    watches = {watch["point_id"]: watch for watch in known.to_dict("records")}
    lines = {point_id: own.to_dict("records") for point_id, own in tables.sites.groupby("point_id")}
    trials, ok = tables.trials, succeeded(tables.trials)
    names = ("samples_per_s", "step_time_s", "steps", "distinct_share", "repeat", "looks")
    rate, step_s, steps, distinct, rounds, looks = (numbers(trials, name) for name in names)
    starts = start_numbers(trials)

    def whole(own: CurveRows, curve: Curve) -> Curve:
        if not (curve.baseline and curve.baseline.point_id in watches):
            return curve
        timed = zip(curve.points, (found[ok[found]] for found in own.rows_by_point()), strict=True)
        seen, rates, used = [], [], []
        for point, its in ((point, its) for point, its in timed if len(its) and point.point_id in watches):
            watch, steady_s = watches[point.point_id], step_s[its]
            if watch["uneven"]:  # A window is a small sample of such steps, and a seeded script repeats the same one.
                sampled = (steps[its].mean(), watch["watched_steps"])
                pooled = np.average([steady_s.mean(), watch["step_time_s"]], weights=sampled)
                steady_s = steady_s * pooled / math.exp(np.log(steady_s).mean())
            whole_s = np.maximum(steady_s + watch["recurring_s"], steady_s / 2)
            per_step, share = rate[its] * step_s[its], float(np.nan_to_num(distinct[its], nan=1).mean())
            rates.append(per_step * share / whole_s)
            used.append(its)
            seen.append(
                Seen(point, watch, lines.get(point.point_id, []), float(whole_s.mean()), float(per_step.mean()), share)
            )
        every, index = np.concatenate(used), np.repeat(np.arange(len(used)), [len(its) for its in used])
        fit = ratios.fit(
            np.concatenate(rates), index, rounds[every], float(np.fmax.reduce(looks[every], initial=1)), starts[every]
        )
        made = {
            one.point.point_id: _point(one, seen[0], throughput, ratio)
            for one, throughput, ratio in zip(seen, fit.throughputs, fit.ratios, strict=True)
        }
        curve = replace(curve, points=tuple(made.get(point.point_id, point) for point in curve.points))
        findings = (*_repeated_data(curve), *curve.findings)
        chosen = choices([vars(point.overall) for point in curve.measured], min_efficiency)
        return replace(curve, **chosen, findings=findings, notes=(*curve.notes, *_drift(seen)))

    return [whole(own, curve) for own, curve in zip(rows, curves, strict=True)]


def _point(seen: Seen, base: Seen, rate: float, ratio: ratios.Ratio) -> CurvePoint:
    point, watch, is_base = seen.point, seen.watch, seen is base
    doubts = [RECURRING_ERROR * max(0, one.watch["recurring_s"]) / one.whole_s for one in (seen, base)]
    ratio = ratio.widened(*doubts, point.link_error or 0, base.point.link_error or 0)
    watched_s = watch["step_time_s"] + watch["recurring_s"]
    share = {name: watch[f"{name}_s"] / max(seen.whole_s, watched_s * 1e-9) for name in PARTS}
    scale = min(1, 0.999 / (sum(share.values()) or 1))
    share = {name: part * scale for name, part in share.items()}
    epochs = [one.watch["epoch_steps"] and one.watch["epoch_steps"] * one.per_step for one in (seen, base)]
    whole_run = WholeRun(
        samples_per_s=rate,
        speedup=ratio.value,
        speedup_low=ratio.low,
        speedup_high=ratio.high,
        verdict="baseline" if is_base else ratio.verdict,
        epoch_s=watch["epoch_steps"] and watch["epoch_steps"] * seen.whole_s,
        passes_per_epoch=round(epochs[0] / epochs[1] / base.distinct, 1) if all(epochs) else 1 / seen.distinct,
        watched_steps=watch["watched_steps"],
        share={"steps": 1 - sum(share.values())} | share,
    )
    point = replace(point, whole_run=whole_run, sites=sites(seen, base, whole_run.passes_per_epoch > REPEATED))
    return point if is_base else _with_causes(point, seen, base)


def _with_causes(point: CurvePoint, seen: Seen, base: Seen) -> CurvePoint:
    """Recurring work that does not shrink as workers are added stands beside the causes within a step."""
    lost = {name: (point.lost_s or {}).get(name, 0) for name in point.causes}
    said: dict[str, str] = {}
    for top in point.sites[:1] if seen.watch["uneven"] and point.cause != "straggler" else ():
        # The windows are too short for such steps, so the watch decides.
        if top.kind in ("compute", "uneven_batches", "pause") and top.lost_s > 2 * FLOOR * seen.whole_s:
            cause = "pause" if top.kind == "pause" else "straggler"
            point, lost = replace(point, causes=()), {cause: top.lost_s}
            said[cause] = f"Steps take unequal time, and waiting for the slowest rank adds {duration(top.lost_s)}."
    for name, doing in PARTS.items():
        cause, cost_s = "pause" if name == "other" else name, seen.watch[f"{name}_s"]
        if (loss_s := cost_s - seen.shrink(base) * base.watch[f"{name}_s"]) > FLOOR * seen.whole_s:
            lost[cause] = loss_s
            said[cause] = (
                f"{doing} takes {cost_s / seen.whole_s:.0%} of the run{_each_time(seen, name)}, "
                "and more workers do not shorten it enough."
            )
    if seen.distinct < base.distinct:
        lost["repeated_data"] = seen.whole_s * (1 - seen.distinct / base.distinct)
        said["repeated_data"] = "The ranks train on the same samples, so the added workers only repeat the work."
    evidence = point.evidence
    if (
        point.cause == "communication"
        and (site := next((s for s in point.sites if s.kind in ("sync", "no_sync")), None))
        and site is point.sites[0]
    ):
        # The step's own collectives, and not one all-reduce of the gradients, are what it pays for.
        evidence = (f"{site.file}:{site.line} {site.what}, which adds {duration(site.lost_s)} to each step.",)
    if not said:
        return replace(point, evidence=evidence)
    causes = tuple(sorted(lost, key=lambda name: -lost[name]))
    sentences = [said[name] for name in causes if name in said]
    evidence = (*sentences, *evidence * bool(point.causes)) if causes[0] in said else (*evidence, *sentences)
    return replace(point, cause=causes[0], causes=causes, evidence=evidence)


def _each_time(seen: Seen, name: str) -> str:
    watch: dict[str, Any] = seen.watch
    facts = [f"{duration(watch[f'{name}_s'] * watch['epoch_steps'])} an epoch"] if watch["epoch_steps"] else []
    if name == "checkpoint" and (watch["checkpoint_bytes"] or 0) > 10**5:
        facts.append(f"{size(watch['checkpoint_bytes'])} each, timed in scratch")
    return f" ({'; '.join(facts)})" if facts else ""


def _repeated_data(curve: Curve) -> Iterator[Finding]:
    for point in reversed(curve.measured):
        if (run := point.whole_run) and run.passes_per_epoch > REPEATED and "repeated_data" not in point.causes:
            text = (
                f"An epoch on {placed(point.workers, point.nodes)} has {figure(run.passes_per_epoch)} times the "
                "samples, so it takes no less time. If all ranks read the same data, use a DistributedSampler."
            )
            yield Finding("same_samples", text, point.workers, point.nodes)
            return


def _drift(seen: list[Seen]) -> Iterator[str]:
    for one in (one for one in seen if one.watch["drift"]):
        yield (
            f"On {counted(one.point.workers, 'worker')} the step time had not settled after "
            f"{one.watch['watched_steps']:,} steps: it changed {figure(one.watch['drift'])}x meanwhile. "
            "The figures hold only for the start of training."
        )
