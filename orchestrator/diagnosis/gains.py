"""Works out the gain of the remedies that `try_fixes` measured, and of other values that the sweep itself lists."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from orchestrator.analysis import ratios
from orchestrator.analysis.answers import Curve, CurvePoint
from orchestrator.analysis.curves import most_looks, numbers, succeeded, texts
from orchestrator.remedies.table import BY_FIX
from orchestrator.results.schema import SWEPT_PREFIXES, UNCHANGED
from orchestrator.results.stored_notes import gist
from orchestrator.spec.note import Note


class Attempt(NamedTuple):
    """A value that was tried for a remedy or a setting, with its throughput ratio or why that was not measured."""

    value: Any
    gain: ratios.Ratio | None = None
    error: Note | str | None = None


class TriedFixes:
    """The trials of a `fixes` table."""

    def __init__(self, fixes: pd.DataFrame) -> None:
        self._table = fixes
        self._ok = succeeded(fixes)
        self._status = texts(fixes, "status")
        self._error = texts(fixes, "error")
        self._rounds = numbers(fixes, "repeat")
        self._looks = numbers(fixes, "looks")
        whole_run_rate = numbers(fixes, "whole_run_samples_per_s")
        self._rate = np.where(np.isnan(whole_run_rate), numbers(fixes, "samples_per_s"), whole_run_rate)
        self._rows: dict[str | None, dict[str, list[int]]] = defaultdict(dict)
        for row, (point_id, name) in enumerate(zip(texts(fixes, "fix_of"), texts(fixes, "fix"), strict=True)):
            self._rows[point_id].setdefault(name, []).append(row)

    def of(self, point: CurvePoint) -> dict[str, Attempt]:
        """Return the remedies that were tried on a point, by name."""
        rows_by_name = self._rows.get(point.point_id or "", {})
        gains = self._gains(rows_by_name)
        attempts = {}
        for name, rows in rows_by_name.items():
            if name == UNCHANGED:
                continue
            error = None if name in gains else self._why_no_gain(rows)
            attempts[name] = Attempt(self._value(name, rows[0]), gains.get(name), error)
        return attempts

    def _gains(self, rows_by_name: dict[str, list[int]]) -> dict[str, ratios.Ratio]:
        """Return, by name, each timed remedy's throughput over the unchanged job's, paired by round."""
        timed = {}
        for name in dict.fromkeys([UNCHANGED, *rows_by_name]):
            usable = [row for row in rows_by_name.get(name, ()) if self._ok[row]]
            if usable:
                timed[name] = usable
        if UNCHANGED not in timed:
            return {}
        groups = list(timed.values())
        rows = np.concatenate(groups)
        looks = most_looks(self._looks[rows])
        fit = ratios.fit(self._rate[rows], ratios.point_numbers(groups), self._rounds[rows], looks)
        return dict(zip(timed, fit.ratios, strict=True))

    def _why_no_gain(self, rows: list[int]) -> Note | str:
        if self._ok[rows].any():
            return Note("fixes.nothing_to_compare")
        return gist(self._error[rows[0]]) or str(self._status[rows[0]])

    def _value(self, name: str, row: int) -> Any:
        if name not in BY_FIX:
            return None
        value = texts(self._table, f"remedies.{BY_FIX[name].name}")[row]
        if isinstance(value, float) and value.is_integer():  # pandas makes floats of a column that has nulls.
            return int(value)
        return value


class SweptValues:
    """Compares points that differ in one value under `params`, `options` or `env`."""

    def __init__(self, curves: list[Curve], trials: pd.DataFrame) -> None:
        self._alike: dict[str, list[tuple[Curve, CurvePoint]]] = defaultdict(list)
        for curve in curves:
            for key in _swept_keys(curve):
                for point in curve.measured:
                    self._alike[_all_but(key, curve, point)].append((curve, point))
        self._rates: dict[str | None, list[float]] = defaultdict(list)
        if self._alike:
            ok = succeeded(trials)
            for point_id, rate in zip(texts(trials, "point_id")[ok], numbers(trials, "samples_per_s")[ok], strict=True):
                self._rates[point_id].append(rate)

    def best(self, curve: Curve, point: CurvePoint) -> dict[str, Attempt]:
        """Return, for each swept key, the fastest of its other values and the gain over this point's."""
        if not point.point_id:
            return {}
        attempts = {}
        for key in _swept_keys(curve):
            others = [pair for pair in self._alike[_all_but(key, curve, point)] if pair[0] is not curve]
            if others:
                other_curve, fastest = max(others, key=lambda pair: pair[1].samples_per_s or 0)
                attempts[key] = Attempt(other_curve.key[key], self._gain(point, fastest))
        return attempts

    def _gain(self, point: CurvePoint, other: CurvePoint) -> ratios.Ratio:
        """Return the throughput of `other` over that of `point`, with an interval from their unpaired trials."""
        rates = [self._trial_rates(point), self._trial_rates(other)]
        index = ratios.point_numbers(rates)
        return ratios.fit(np.concatenate(rates), index, np.full(len(index), np.nan)).ratios[1]

    def _trial_rates(self, point: CurvePoint) -> np.ndarray:
        """Return the throughput of each trial, scaled from the steady steps to the whole run."""
        return np.array(self._rates[point.point_id]) * (point.samples_per_s or 1) / (point.steady.samples_per_s or 1)


def _swept_keys(curve: Curve) -> Iterator[str]:
    return (key for key in curve.key if key.startswith(SWEPT_PREFIXES))


def _all_but(key: str, curve: Curve, point: CurvePoint) -> str:
    """Return a text that is equal for the points which differ in nothing but this key."""
    ignored = {key}
    if key == "options.compile":
        ignored.add("options.compile_blocks")  # It follows from `compile`.
    rest = [item for item in curve.key.items() if item[0] not in ignored]
    return repr((key, point.workers, point.nodes, rest))
