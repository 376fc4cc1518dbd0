"""What got faster or slower between two runs, point by point."""

from dataclasses import dataclass

from orchestrator.analysis.compare.differences import Difference, environment_differences
from orchestrator.analysis.compare.matches import Match, gate, match
from orchestrator.analysis.compare.points import Pairing, Side, Timed, describe, timed_points
from orchestrator.analysis.compare.profiles import SlowerLine, recurring_work, slower_lines
from orchestrator.errors import InputError
from orchestrator.results.tables import Tables
from orchestrator.spec.note import Note

__all__ = ["Comparison", "Match", "Timed", "compare"]


@dataclass(frozen=True)
class Comparison:
    matches: tuple[Match, ...]
    only_before: tuple[Timed, ...]
    only_after: tuple[Timed, ...]
    differences: tuple[Difference, ...]
    fail_below: float | None
    warnings: tuple[Note, ...]
    worker_noun: str
    slower_lines: tuple[SlowerLine, ...] = ()
    rehearsal: Side | None = None
    """The run that was rehearsed, if only one was."""

    def miss(self, match: Match) -> float | None:
        """Return the rehearsed step time's relative error: 0.1 if it is 10% over the real one.

        Return None unless exactly one run was rehearsed and the point ran in both.
        """
        if not (self.rehearsal and match.ratio):
            return None
        if self.rehearsal == "before":
            return match.ratio.value - 1
        return 1 / match.ratio.value - 1

    @property
    def tripped(self) -> bool:
        return any(match.trips for match in self.matches)


def compare(before: Tables, after: Tables, fail_below: float | None = None) -> Comparison:
    """Compare throughput at the points that both runs have.

    With `fail_below`, set `trips` on each match that stopped running, or whose ratio is below that limit and, if there
    are repeats, significantly below 1.
    """
    if before.worker_noun != after.worker_noun:
        raise InputError(f"One table counts {before.worker_noun}s and the other {after.worker_noun}s. Give both alike.")
    old_points = timed_points(before.trials)
    new_points = timed_points(after.trials)
    pairing = Pairing(old_points, new_points)
    matches = _matches(pairing, old_points, new_points)
    only_before = _unmatched(old_points, matches)

    warnings = list(dict.fromkeys(before.warnings + after.warnings))
    warnings += dict.fromkeys(_simulated_on(point) for point in old_points + new_points if _is_simulated(point))
    warnings += _doubts_about_ratios(matches)
    if fail_below is not None:
        if not any(point.before.repeats for point in matches):
            raise InputError("No matched point ran in the first run, so --fail-below has nothing to go by.")
        matches = gate(matches, fail_below)
        warnings += _doubts_about_passing(matches, only_before, fail_below)
    warnings += recurring_work(before, after, matches)

    return Comparison(
        matches=tuple(matches),
        only_before=only_before,
        only_after=_unmatched(new_points, matches),
        differences=(*pairing.differences, *environment_differences(before.environment, after.environment)),
        fail_below=fail_below,
        warnings=tuple(warnings),
        worker_noun=before.worker_noun,
        slower_lines=() if pairing.rehearsal else slower_lines(before, after, matches),
        rehearsal=pairing.rehearsal,
    )


def _is_simulated(point: Timed) -> bool:
    return point.key.get("basis") == "simulated" and "gpu_type" in point.key


def _simulated_on(point: Timed) -> Note:
    if "link" in point.key:
        return Note("simulation.not_measured")
    return Note("trial.simulated", gpu_type=point.key["gpu_type"])


def _matches(pairing: Pairing, old_points: list[Timed], new_points: list[Timed]) -> list[Match]:
    matches = [match(old, new) for old, new in pairing.pairs()]
    if not any(point.before.repeats or point.after.repeats for point in matches):
        raise InputError(
            f"No timed point is in both runs. The first has {describe(old_points, pairing.shared)}; the second has "
            f"{describe(new_points, pairing.shared)}. Run both with the same workers and model size, and the same "
            "batches or one each."
        )
    return matches


def _unmatched(points: list[Timed], matches: list[Match]) -> tuple[Timed, ...]:
    matched = {id(point.before) for point in matches} | {id(point.after) for point in matches}
    return tuple(point for point in points if id(point) not in matched)


def _doubts_about_ratios(matches: list[Match]) -> list[Note]:
    notes = []
    if any(point.ratio and point.ratio.low is None for point in matches):
        notes.append(Note("compare.single_timings"))
    flaky = [point.after for point in matches if point.after.failures > point.before.failures]
    if flaky:
        failed = sum(point.failures for point in flaky)
        trials = failed + sum(point.repeats for point in flaky)
        notes.append(Note("compare.more_failures", points=len(flaky), failed=failed, trials=trials))
    return notes


def _doubts_about_passing(matches: list[Match], only_before: tuple[Timed, ...], fail_below: float) -> list[Note]:
    """Return the reasons why a gate that passed may have missed a regression."""
    if any(point.trips for point in matches):
        return []
    notes = []
    ratios = [point.ratio.value for point in matches if point.ratio]
    below = sum(ratio < fail_below for ratio in ratios)
    if below:
        notes.append(Note("compare.below_within_noise", below=below, points=len(ratios), limit=fail_below))
    if only_before:
        notes.append(Note("compare.unseen_by_gate", points=len(only_before)))
    return notes
