"""The search that measures every point."""

import heapq
from collections.abc import Iterator, Sequence

from orchestrator.search.rounds import LOOKS, CurveLog, History, Request, curves_of
from orchestrator.spec.point import Point


def grid(points: Sequence[Point], history: History, *, repeats: int | None, seed: int) -> Iterator[Request]:
    """Yield a trial request for every point, round by round, taking the curves in turn.

    With `repeats=None`, a curve stops after 3, 6 or 12 rounds (`LOOKS`): as soon as its advice is settled, or it has no
    inconclusive verdict that more repeats could settle.
    """
    curves = curves_of(points, history, seed)
    for curve in curves:
        yield from curve.skip_again(curve.points)
        yield from _finish_round(curve, repeats)

    def turn(index: int) -> tuple[int, int, bytes, int]:
        """Return a curve's place in the queue: the one with the fewest rounds goes first."""
        curve = curves[index]
        # Smaller batches go first at the start, so that running out of memory spares the larger ones.
        batch = curve.points[0].batch_per_worker if curve.next_round == 0 else 0
        return curve.progress(), batch, curve.lot(curve.next_round, curve.points[0].curve_id), index

    queue = sorted(map(turn, range(len(curves))))
    while queue:
        index = heapq.heappop(queue)[-1]
        curve = curves[index]
        if repeats is None and curve.progress() in LOOKS and not curve.is_worth_repeating(curve.live()[1:]):
            continue
        due = _due(curve, repeats, curve.next_round)
        if due:
            yield from curve.measure(due, curve.next_round, baseline_last=repeats == 1)
            heapq.heappush(queue, turn(index))


def _due(curve: CurveLog, repeats: int | None, repeat: int) -> list[Point]:
    """Return the points with too few rounds before `repeat`: under `repeats`, or else the curve's next of `LOOKS`."""
    done = curve.progress(before=repeat)
    wanted = repeats or next((look for look in LOOKS if look > done), LOOKS[-1])
    return [point for point in curve.live() if curve.paired(point, before=repeat) < wanted]


def _finish_round(curve: CurveLog, repeats: int | None) -> Iterator[Request]:
    """Yield the trials missing from a curve's last round, if it was interrupted.

    Points that were added to the sweep since then wait for new rounds, in which the baseline runs too.
    """
    last = curve.next_round - 1
    if last < 0 or not curve.live():
        return
    due = _due(curve, repeats, last)
    baseline_ran = bool(curve.rows[curve.live()[0].id])
    # A lone round runs its baseline last, since nothing else would tell a finished one from an interrupted one.
    if last > 0 or (repeats == 1 and baseline_ran):
        if not baseline_ran:
            return
        due = [point for point in due if curve.rows[point.id]]
    yield from curve.measure(due, last, baseline_last=repeats == 1)
