"""The answer that the terminal and the page give, before it is put into words.

What to advise, how sure that is, and which points to dwell on are decided here, once. `glance.py` renders the answer
in a few lines, and `verdict.py` in full.
"""

from dataclasses import dataclass
from typing import Any

from orchestrator.analysis import labels
from orchestrator.analysis.answers import Curve, CurveFinding, CurvePoint, is_efficient
from orchestrator.analysis.cautions import DISTURBED, RETAKEN
from orchestrator.analysis.settled import could_pay, is_settled
from orchestrator.analysis.summary import Summary
from orchestrator.analysis.unseen import COULD_CHANGE
from orchestrator.spec.note import Note

_LONGEST_NAME = 40
_TROUBLES = ("waits_for_data", "same_samples")
"""The findings that earn a curve a place among the examples."""
_PRESSING = (*_TROUBLES, "slow_input", "repeated_sync")
"""Those that are told even at a glance."""


@dataclass(frozen=True, eq=False)
class CurveAnswer:
    """The answer for one curve."""

    curve: Curve
    min_efficiency: float
    noun: str
    """What its `workers` counts."""

    @property
    def compared(self) -> bool:
        """Whether two points were measured, so that there is a verdict on scaling."""
        return len(self.curve.measured) > 1

    @property
    def provisional(self) -> bool:
        """Whether more trials could well change the recommendation to a larger point."""
        curve, recommended = self.curve, self.curve.recommended
        if recommended is None:
            return False
        for point in curve.measured:
            is_open = point.verdict == "inconclusive" and recommended is curve.baseline
            if is_open and could_pay(point, self.min_efficiency):
                return True
            is_ahead = point.verdict == "faster" and (point.speedup or 0) > (recommended.speedup or 0)
            if is_ahead and self.is_borderline(point):
                return True
        return False

    @property
    def settled(self) -> bool:
        return is_settled(self.curve.points, self.min_efficiency)

    @property
    def data_waits(self) -> list[CurveFinding]:
        """The finding that the job mostly waits for data, if it does. That comes before any advice on workers."""
        return [finding for finding in self.curve.findings if finding.kind == "waits_for_data"]

    @property
    def pressing(self) -> list[CurveFinding]:
        return [finding for finding in self.curve.findings if finding.kind in _PRESSING]

    @property
    def time_holders(self) -> list[CurveFinding]:
        """The findings that name a line of the user's, or library functions, which hold much of a step."""
        return [finding for finding in self.curve.findings if finding.kind in ("heavy_line", "library_time")]

    @property
    def disturbances(self) -> list[Note]:
        return [note for note in self.curve.notes if note.code == DISTURBED]

    @property
    def unseen(self) -> list[Note]:
        """The warning that work which could not be priced could change the advice, if it could."""
        return [note for note in self.curve.notes if note.code == COULD_CHANGE]

    @property
    def retakes(self) -> list[Note]:
        return [note for note in self.curve.notes if note.code == RETAKEN]

    @property
    def troubles(self) -> set[str]:
        """The names of the curve's problems: its findings in `_TROUBLES`, and each inefficient point's main cause."""
        troubles: set[str] = {finding.kind for finding in self.curve.findings if finding.kind in _TROUBLES}
        for point in self.curve.measured:
            if point.causes and self.falls_short(point):
                troubles.add(point.causes[0])
        return troubles

    @property
    def best_gain(self) -> float:
        """The largest gain that any remedy was measured to have, or 0."""
        gains = [0.0]
        for point in self.curve.points:
            gains += [fix.gain for fix in point.fixes if fix.gain]
        return max(gains)

    @property
    def least_efficiency(self) -> float:
        return min((point.efficiency or 1 for point in self.curve.measured), default=1)

    def falls_short(self, point: CurvePoint) -> bool:
        """Return whether a measured point, other than the baseline, is under the minimum efficiency."""
        return point.verdict not in (None, "baseline") and not is_efficient(point.efficiency, self.min_efficiency)

    def is_borderline(self, point: CurvePoint) -> bool:
        """Return whether the minimum efficiency lies within the interval of the point's efficiency."""
        if not (point.efficiency and point.speedup and point.speedup_low and point.speedup_high):
            return False
        speedup_needed = self.min_efficiency * point.speedup / point.efficiency
        return point.speedup_low < speedup_needed < point.speedup_high


class Answer:
    """The answer for all the curves of a summary."""

    def __init__(self, summary: Summary) -> None:
        self.summary = summary
        self.curves = [CurveAnswer(curve, summary.min_efficiency, summary.worker_noun) for curve in summary.curves]
        self.differing = labels.varying(curve.key for curve in summary.curves)
        """The settings that tell the curves apart."""

    def brief_key(self, curve: Curve) -> dict[str, Any]:
        """Return a curve's key, with a long launch line cut short unless it tells the curves apart."""
        workload = str(curve.key.get("workload", ""))
        if len(workload) <= _LONGEST_NAME or "workload" in self.differing:
            return curve.key
        scripts = [part for part in workload.split() if part.endswith((".py", ".sh"))]
        return curve.key | {"workload": scripts[0] if scripts else f"{workload[:_LONGEST_NAME].rstrip()}..."}

    def measured(self) -> list[tuple[CurveAnswer, CurvePoint]]:
        pairs = []
        for answer in self.curves:
            pairs += [(answer, point) for point in answer.curve.measured]
        return pairs

    def most_telling(self) -> tuple[CurveAnswer, CurvePoint] | None:
        """Return the point that a short report explains, with its curve, or None if nothing was measured.

        Points with a known cause come first, then those with costly lines or findings, and then the least efficient.
        """

        def rank(pair: tuple[CurveAnswer, CurvePoint]) -> tuple[bool, bool, float]:
            answer, point = pair
            wastes_time = bool(point.sites or answer.curve.findings)
            return not point.causes, not wastes_time, point.efficiency or 1

        return min(self.measured(), key=rank, default=None)

    def examples(self) -> list[CurveAnswer]:
        """Choose curves to show in full, so that each name in any curve's `troubles` appears on one.

        Curves with the largest measured gain from a remedy are preferred, and then the least efficient.
        """
        examples = []
        shown: set[str] = set()
        for answer in sorted(self.curves, key=lambda answer: (-answer.best_gain, answer.least_efficiency)):
            if answer.troubles - shown:
                examples.append(answer)
                shown |= answer.troubles
        return examples
