"""Decides from the order of fetches and passes when a script trains, when it validates, and what it waits for."""

import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from orchestrator.hooks import events
from orchestrator.probe.stopwatch import Stopwatch


@dataclass
class _PendingFetches:
    """The fetches since the last pass."""

    sources: set[Hashable] = field(default_factory=set)
    began: float | None = None
    seconds: float = 0.0
    starts_epoch: bool = False


class Activity:
    """Stops the stopwatch during validation, and adds up each step's wait for data.

    A fetch is held as pending until the next pass shows what it was for. A training pass counts it as the step's wait.
    A validation pass stops the stopwatch, as of the start of that fetch. A pass without gradients is validation unless
    the same model also made one in the previous step, as a teacher or a target network does. Generation is training.
    """

    def __init__(self, stopwatch: Stopwatch) -> None:
        self.feeders: set[Hashable] = set()
        """The sources of batches that training reads from."""
        self._stopwatch = stopwatch
        self._pending = _PendingFetches()
        self._wait_s = 0.0
        self._new_epoch = False
        self._inferred_in_this_step: set[Hashable] = set()
        self._inferred_in_last_step: set[Hashable] = set()

    def subscribe(self) -> None:
        events.subscribe(events.Fetched, self._fetched)
        events.subscribe(events.EpochBegan, self._epoch_began)
        events.subscribe(events.TrainingPass, lambda event: self.training(event.began))
        events.subscribe(events.InferencePass, self._inference)
        events.subscribe(events.GenerationBegan, self._generation)
        events.subscribe(events.EvaluationEnded, lambda _: self.evaluation_ended())
        # What looked like validation is trained on after all.
        events.subscribe(events.BackwardBegan, lambda _: self._stopwatch.cancel_pause())

    def training(self, began: float) -> None:
        """Handle a training pass: count the fetches since the last pass as waits for data, and restart the clock."""
        fetches = self._take_pending()
        self._stopwatch.resume(fetches.began or began)
        self.feeders |= fetches.sources
        self._new_epoch |= fetches.starts_epoch
        self._wait_s += fetches.seconds

    def evaluation_ended(self) -> None:
        self._take_pending()
        self._stopwatch.resume(time.perf_counter())

    def end_step(self, is_first: bool) -> tuple[float | None, bool]:
        """Return the step's wait for data, which is None if no loader is seen, and whether it began an epoch."""
        wait_s = self._wait_s if self.feeders else None
        new_epoch = self._new_epoch
        self._wait_s = 0.0
        self._new_epoch = False
        if is_first:  # A batch taken only to build the model does not show where the others come from.
            self.feeders = set()
        self._inferred_in_last_step = self._inferred_in_this_step
        self._inferred_in_this_step = set()
        return wait_s, new_epoch

    def _fetched(self, event: events.Fetched) -> None:
        pending = self._pending
        pending.starts_epoch |= event.starts_epoch
        pending.seconds += time.perf_counter() - event.began
        if event.source is None:  # The end of one loader is not the start of what the next pass does.
            pending.began = None
        else:
            pending.sources.add(event.source)
            pending.began = pending.began or event.began

    def _epoch_began(self, _: events.EpochBegan) -> None:
        self._new_epoch = True

    def _inference(self, event: events.InferencePass) -> None:
        """Stop the clock for a pass without gradients, unless the same model made one in the last step too."""
        self._inferred_in_this_step.add(event.model)
        if event.evaluating or event.model not in self._inferred_in_last_step:
            self._stopwatch.pause(self._take_pending().began or event.began)

    def _generation(self, event: events.GenerationBegan) -> None:
        if event.late:
            self._stopwatch.cancel_pause()
        self.training(event.began)

    def _take_pending(self) -> _PendingFetches:
        pending = self._pending
        self._pending = _PendingFetches()
        return pending
