"""What is worth knowing about a curve beyond its speed-ups, from runs that were made anyway."""

from collections.abc import Iterator, Mapping

from orchestrator.analysis.answers import Curve, Finding
from orchestrator.analysis.words import counted, duration, figure, placed
from orchestrator.diagnosis.windows import Ladder

Place = tuple[int, int | None]
"""Workers and nodes."""

_NOTABLE_INPUT = 0.25
_WORTH_SEPARATING = 1.25
_LEAST_EXTRA_START_S = 0.5
_LEAST_PAYBACK_S = 5


def findings(
    curve: Curve, ladders: Mapping[Place, Ladder], same_samples: Place | None, noun: str
) -> tuple[Finding, ...]:
    found = list(_waits_for_data(curve, noun))
    if same_samples:
        text = (
            "Ranks read the same samples, so the added workers repeat work and the speed-up overstates the progress. "
            "Shard the data by rank, as a DistributedSampler does."
        )
        found.append(Finding("same_samples", text, *same_samples))
    return (*found, *_start_up(curve, noun), *_separate_experiments(curve, ladders, noun))


def _waits_for_data(curve: Curve, noun: str) -> Iterator[Finding]:
    for point in filter(None, (curve.recommended, curve.baseline)):
        input_s, step_s = (point.step_breakdown_s or {}).get("input", 0), point.step_time_s
        if step_s and input_s > step_s / 2:
            limit = step_s / max(step_s - input_s, step_s / 1000)
            gain = f" With data at hand it could run up to {figure(limit)}x as fast." if limit < 100 else ""
            text = (
                f"The job mostly waits for data: loading takes {duration(input_s)} of each {duration(step_s)} step on "
                f"{placed(point.workers, point.nodes, noun)}.{gain} Mend that before adding {noun}s."
            )
            yield Finding("waits_for_data", text, point.workers, point.nodes)
            return
    if (chosen := curve.recommended) and chosen.step_time_s:
        share = (chosen.step_breakdown_s or {}).get("input", 0) / chosen.step_time_s
        if share > _NOTABLE_INPUT:
            text = (
                f"Data loading takes {share:.0%} of a step on {placed(chosen.workers, chosen.nodes, noun)}. Loading "
                f"ahead on spare cores (num_workers, prefetch) could make it up to {figure(1 / (1 - share))}x as fast."
            )
            yield Finding("slow_input", text, chosen.workers, chosen.nodes)


def _start_up(curve: Curve, noun: str) -> Iterator[Finding]:
    baseline = curve.baseline
    point = next((p for p in (curve.recommended, curve.fastest) if p and p.verdict == "faster"), None)
    if not (baseline and point and point.speedup) or point.assumes or point.setup_s is None or baseline.setup_s is None:
        return
    extra_s = point.setup_s + (point.warmup_s or 0) - baseline.setup_s - (baseline.warmup_s or 0)
    payback_s = extra_s / (1 - 1 / point.speedup)
    if extra_s >= _LEAST_EXTRA_START_S and payback_s >= _LEAST_PAYBACK_S:
        text = (
            f"{placed(point.workers, point.nodes, noun)} take {duration(extra_s)} longer to start. A job that trains "
            f"for under {duration(payback_s)} on {counted(baseline.workers, noun)} "
            f"({figure(payback_s * (baseline.samples_per_s or 0))} {curve.unit}) finishes sooner there."
        )
        yield Finding("start_up", text, point.workers, point.nodes)


def _separate_experiments(curve: Curve, ladders: Mapping[Place, Ladder], noun: str) -> Iterator[Finding]:
    base = curve.baseline_workers or 1
    point = max(curve.measured, key=lambda point: (point.workers, point.speedup or 0))
    copies = point.workers // base
    if copies < 2 or not point.speedup or copies / (point.speedup_high or point.speedup) < _WORTH_SEPARATING:
        return
    ladder = ladders.get((point.workers, point.nodes))
    measured = bool(
        ladder and "apart" in ladder.windows and not point.assumes and curve.scaling == "weak" and base == 1
    )
    if ladder and measured:
        gain = float((ladder.rungs["train"][:, None] / ladder.by_rank("apart")).mean())
        claim = f"trained {figure(gain)}x as many {curve.unit} a second"
    elif point.cause not in ("input", "contention"):  # Separate jobs would share the same thing.
        gain = copies / point.speedup
        claim = f"could train up to {figure(gain)}x as many {curve.unit} a second"
    else:
        return
    if gain >= _WORTH_SEPARATING:
        text = (
            f"If you have several experiments, run them side by side: {copies:,} jobs of {counted(base, noun)} {claim} "
            f"as one job on {counted(point.workers, noun)}{'' if measured else ' (not measured)'}."
        )
        yield Finding("separate_experiments", text, point.workers, point.nodes)
