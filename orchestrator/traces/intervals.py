"""Sets of moments, as sorted intervals that do not touch, with the arithmetic of sets."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Intervals:
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def union(cls, starts: ArrayLike, ends: ArrayLike) -> "Intervals":
        """Return the moments that lie in any of these intervals."""
        starts, ends = np.asarray(starts, dtype=float), np.asarray(ends, dtype=float)
        lasting = ends > starts
        order = np.argsort(starts[lasting], kind="stable")
        starts = starts[lasting][order]
        reached = np.maximum.accumulate(ends[lasting][order])
        if not len(starts):
            return cls(starts, reached)
        breaks = starts[1:] > reached[:-1]
        return cls(starts[np.r_[True, breaks]], reached[np.r_[breaks, True]])

    @classmethod
    def of(cls, events: pd.DataFrame) -> "Intervals":
        """Return the moments at which any of these events is under way."""
        return cls.union(events["start"], events["end"])

    @property
    def seconds(self) -> float:
        return float((self.ends - self.starts).sum())

    @property
    def middles(self) -> np.ndarray:
        return (self.starts + self.ends) / 2

    def __or__(self, other: "Intervals") -> "Intervals":
        return Intervals.union(np.r_[self.starts, other.starts], np.r_[self.ends, other.ends])

    def __invert__(self) -> "Intervals":
        return Intervals.union(np.r_[-np.inf, self.ends], np.r_[self.starts, np.inf])

    def __and__(self, other: "Intervals") -> "Intervals":
        return ~(~self | ~other)

    def __sub__(self, other: "Intervals") -> "Intervals":
        return ~(~self | other)

    def seconds_before(self, times: ArrayLike) -> np.ndarray:
        """Return how much of the set lies before each of these times."""
        if not len(self.starts):
            return np.zeros(np.shape(times))
        totals = np.cumsum(self.ends - self.starts)
        edges = np.column_stack([self.starts, self.ends]).ravel()
        return np.interp(np.asarray(times), edges, np.column_stack([np.r_[0, totals[:-1]], totals]).ravel())


def covering(events: pd.DataFrame, times: np.ndarray) -> pd.DataFrame:
    """Return, for each time, the event under way that lasts longest beyond it. Some event must be under way."""
    events = events.sort_values(["start", "end"], kind="stable")
    ends = events["end"].to_numpy()
    sets_record = ends >= np.maximum.accumulate(ends)
    furthest = np.maximum.accumulate(np.where(sets_record, np.arange(len(ends)), 0))
    return events.iloc[furthest[np.searchsorted(events["start"].to_numpy(), times, "right") - 1]]
