"""The call trees that the events of the host's threads form by lying inside each other."""

import numpy as np
import pandas as pd

NONE = -1
"""The index of no event. Arrays by event have one more entry at their end, so that this can index them too."""


class Nesting:
    """Finds events by thread and time, and their ancestors. All methods take and return indices into `events`."""

    def __init__(self, events: pd.DataFrame) -> None:
        # Of two events that begin together, the longer holds the other. If both are as long, the runtime's is inside.
        order = np.lexsort((-events["kind"], -events["end"], events["start"], events["thread"]))
        self.events = events.iloc[order]
        self.names = np.append(self.events["name"].to_numpy(object), "")
        self._threads = self.events["thread"].to_numpy()
        self._starts = np.append(self.events["start"], -np.inf)
        self._ends = np.append(self.events["end"], np.inf)
        self._parents = self._find_parents()

    def innermost(self, threads: np.ndarray, times: np.ndarray, lasting_s: np.ndarray | float = 0) -> np.ndarray:
        """Return the innermost event that each thread was in at each time, of those that last so long."""
        found = np.full(len(times), NONE)
        for thread in np.unique(threads):
            first, last = np.searchsorted(self._threads, [thread, thread + 1])
            begun = np.searchsorted(self._starts[first:last], times[threads == thread], "right")
            found[threads == thread] = np.where(begun > 0, first + begun - 1, NONE)
        while True:
            unfit = (self._ends[found] < times) | (self._ends[found] - self._starts[found] < lasting_s)
            if not unfit.any():
                return found
            found[unfit] = self._parents[found[unfit]]

    def nearest(self, wanted: np.ndarray) -> np.ndarray:
        """Return for each event the innermost wanted one among itself and its ancestors."""
        itself = np.append(np.arange(len(wanted)), NONE)
        return _followed(np.where(np.append(wanted, False), itself, self._parents))

    def outermost(self, wanted: np.ndarray) -> np.ndarray:
        """Return for each event the outermost wanted one among itself and its ancestors."""
        nearest = self.nearest(wanted)
        above = nearest[self._parents]
        return _followed(np.where(above == NONE, nearest, above))

    def _find_parents(self) -> np.ndarray:
        ends = self._ends.tolist()
        # An event's middle decides, since rounding can let it overlap its neighbours.
        middles = ((self._starts[:-1] + self._ends[:-1]) / 2).tolist()
        parents = []
        stack = [NONE]
        current_thread = None
        for index, (thread, middle) in enumerate(zip(self._threads.tolist(), middles, strict=True)):
            if thread != current_thread:
                stack, current_thread = [NONE], thread
            while ends[stack[-1]] < middle:
                stack.pop()
            parents.append(stack[-1])
            stack.append(index)
        return np.array([*parents, NONE])


def _followed(pointers: np.ndarray) -> np.ndarray:
    """Follow each pointer to the end of its chain, doubling the stride each round."""
    while not np.array_equal(further := pointers[pointers], pointers):
        pointers = further
    return pointers
