"""Finds what is worth knowing about a curve's steady steps beyond their speed-ups, from runs that were made anyway."""

from collections.abc import Mapping

from orchestrator.analysis.answers import Curve, CurveFinding, CurvePoint, Scale
from orchestrator.diagnosis.windows import Ladder
from orchestrator.spec.note import Note

_NOTABLE_INPUT = 0.25
_WORTH_SEPARATING = 1.25
_LEAST_EXTRA_START_S = 0.5
_LEAST_PAYBACK_S = 5


def findings(
    curve: Curve, ladders: Mapping[Scale, Ladder], repeats_data: CurveFinding | None, noun: str
) -> tuple[CurveFinding, ...]:
    """Return a curve's findings, the most pressing first."""
    candidates = (
        _waits_for_data(curve, noun) or _slow_input(curve, noun),
        repeats_data,
        _start_up(curve, noun),
        _separate_experiments(curve, ladders, noun),
    )
    return tuple(filter(None, candidates))


def _input_s(point: CurvePoint) -> float:
    return (point.step_breakdown_s or {}).get("input", 0)


def _waits_for_data(curve: Curve, noun: str) -> CurveFinding | None:
    """Return a finding if data loading takes over half of the step on the recommended point or the baseline."""
    for point in (curve.recommended, curve.baseline):
        if point and point.step_time_s and _input_s(point) > point.step_time_s / 2:
            note = Note(
                "findings.waits_for_data",
                input_s=_input_s(point),
                step_s=point.step_time_s,
                scale=point.scale,
                noun=noun,
            )
            return CurveFinding("waits_for_data", note, *point.scale)
    return None


def _slow_input(curve: Curve, noun: str) -> CurveFinding | None:
    """Return a finding if data loading takes over a quarter of the recommended point's step."""
    point = curve.recommended
    if not (point and point.step_time_s):
        return None
    share = _input_s(point) / point.step_time_s
    if share <= _NOTABLE_INPUT:
        return None
    note = Note("findings.slow_input", share=share, scale=point.scale, noun=noun)
    return CurveFinding("slow_input", note, *point.scale)


def _start_up(curve: Curve, noun: str) -> CurveFinding | None:
    """Return a finding if a faster point takes so much longer to start that a short job ends sooner on the baseline."""
    baseline = curve.baseline
    faster = [point for point in (curve.recommended, curve.fastest) if point and point.verdict == "faster"]
    if not (baseline and faster):
        return None
    point = faster[0]
    if point.assumes or not point.speedup or point.setup_s is None or baseline.setup_s is None:
        return None
    extra_s = point.setup_s + (point.warmup_s or 0) - baseline.setup_s - (baseline.warmup_s or 0)
    payback_s = extra_s / (1 - 1 / point.speedup)
    if extra_s < _LEAST_EXTRA_START_S or payback_s < _LEAST_PAYBACK_S:
        return None
    note = Note(
        "findings.start_up",
        scale=point.scale,
        extra_s=extra_s,
        payback_s=payback_s,
        baseline_workers=baseline.workers,
        samples=payback_s * (baseline.samples_per_s or 0),
        unit=curve.unit,
        noun=noun,
    )
    return CurveFinding("start_up", note, *point.scale)


def _separate_experiments(curve: Curve, ladders: Mapping[Scale, Ladder], noun: str) -> CurveFinding | None:
    """Return a finding if the largest point's workers would train 25% more as independent copies of the baseline."""
    baseline_workers = curve.baseline_workers or 1
    point = max(curve.measured, key=lambda point: (point.workers, point.speedup or 0))
    copies = point.workers // baseline_workers
    if copies < 2 or not point.speedup or copies / (point.speedup_high or point.speedup) < _WORTH_SEPARATING:
        return None
    measured_gain = _gain_without_sync(curve, point, ladders.get(point.scale))
    if measured_gain is None and point.cause in ("input", "contention"):  # Separate jobs would share the same thing.
        return None
    gain = measured_gain or copies / point.speedup
    if gain < _WORTH_SEPARATING:
        return None
    note = Note(
        "findings.separate_experiments",
        copies=copies,
        baseline_workers=baseline_workers,
        workers=point.workers,
        gain=gain,
        measured=measured_gain is not None,
        unit=curve.unit,
        noun=noun,
    )
    return CurveFinding("separate_experiments", note, *point.scale)


def _gain_without_sync(curve: Curve, point: CurvePoint, ladder: Ladder | None) -> float | None:
    """Return the factor by which the ranks ran faster with gradient sync off, or None if that was not measured.

    It is None too unless each rank then does the baseline's work: weak scaling from one worker, and not rehearsed.
    """
    ranks_are_copies = curve.scaling == "weak" and curve.baseline_workers == 1 and not point.assumes
    if not (ranks_are_copies and ladder and "apart" in ladder.windows):
        return None
    return float((ladder.rungs["train"][:, None] / ladder.by_rank("apart")).mean())
