"""Finds ranks that train on the same samples. It shows within a step, or as an epoch that does not get shorter."""

from orchestrator.analysis.answers import Curve, CurveFinding, Scale, WholeRun
from orchestrator.spec.note import Note

_MOST_PASSES = 1.3
"""An epoch that passes over the data more often than this repeats it."""


def repeats_data(run: WholeRun) -> bool:
    return run.passes_per_epoch > _MOST_PASSES


def lost_s(run: WholeRun, baseline: WholeRun) -> float:
    """Return the seconds of a step spent on samples that another rank has too, beyond the baseline's share of those."""
    return max(0.0, run.step_s * (1 - run.distinct_share / baseline.distinct_share))


def in_a_step(scale: Scale) -> CurveFinding:
    """Return the finding for a point whose ranks were seen to read the same batches."""
    return CurveFinding("same_samples", Note("repeated_data.in_a_step"), *scale)


def in_an_epoch(curve: Curve) -> list[CurveFinding]:
    """Return a finding for the largest point whose epoch repeats the data, unless that is already among its causes."""
    for point in reversed(curve.measured):
        if point.whole_run and repeats_data(point.whole_run) and "repeated_data" not in point.causes:
            note = Note("repeated_data.in_an_epoch", scale=point.scale, passes=point.whole_run.passes_per_epoch)
            return [CurveFinding("same_samples", note, *point.scale)]
    return []
