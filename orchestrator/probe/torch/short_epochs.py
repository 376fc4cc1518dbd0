"""In a profile, a `DataLoader`'s epochs are cut short, so that what happens between two of them is seen."""

import contextlib
import os
import statistics
import time
from collections import Counter
from typing import Any

from torch.utils.data import DataLoader

from orchestrator.entry_points import START_EPOCH, Layer
from orchestrator.hooks import builders
from orchestrator.hooks.torch.loaders import EpochIterator, settings_of
from orchestrator.patching import around
from orchestrator.probe.steps import Probe
from orchestrator.profiling.journal import Journal

FEWEST_VALIDATION_BATCHES = 6


def install(probe: Probe, journal: Journal) -> None:
    """Patch `DataLoader` to end each epoch early, and to give the shorter length from `len`, on which trainers rely."""
    true_length = DataLoader.__len__

    def length(original: Any, loader: Any) -> int:
        if type(loader).__iter__ is not DataLoader.__iter__:  # It iterates in its own way, which is not cut.
            return int(original(loader))
        return min(original(loader), journal.schedule.epoch_batches)

    def start_epoch(proceed: Any, loader: Any) -> _ShortEpoch:
        batches = 0
        with contextlib.suppress(TypeError):
            batches = true_length(loader)
        return _ShortEpoch(probe, journal, loader, proceed(loader), batches)

    around(DataLoader, "__len__", length)
    START_EPOCH.intercept(Layer.PROFILE, start_epoch)


class _ShortEpoch(EpochIterator):
    """A loader's iterator that ends early, and tells the journal how long the whole epoch or validation would be."""

    def __init__(self, probe: Probe, journal: Journal, loader: Any, inner: Any, true_length: int) -> None:
        """Wrap the iterator `inner`. `true_length` is the loader's batches, or 0 if unknown: then nothing is cut."""
        super().__init__(loader, inner)
        self._probe = probe
        self._journal = journal
        self._true_length = true_length
        self._batches_by_step: Counter[int] = Counter()
        self._first_batch_at = 0.0

    def __next__(self) -> Any:
        validating = self._probe.stopwatch.standing
        most = self._journal.schedule.epoch_batches
        if self._given == 2:  # By now a forward pass has shown what the loader is for.
            self._note_settings(validating)
        if validating:
            if not self._journal.keeps_to_len:
                most = min(most, max(FEWEST_VALIDATION_BATCHES, most // 4))
            self._price_rest_of_validation(most)
        elif self._given and self._true_length and self._source in self._probe.feeders:
            self._note_epoch_steps()
        if self._true_length > most and self._given >= most:
            self._inner = iter(())  # The real one is dropped, so its workers end, as they would have.

        batch = next(self._inner)
        self._given += 1
        self._first_batch_at = self._first_batch_at or time.perf_counter()
        return batch

    def _note_settings(self, validating: bool) -> None:
        origin = builders.LOADER.origin_of(self._loader)
        if not origin:
            return
        if validating:
            self._journal.setting("validation", origin.place, "sampler", "dataset")
            return
        self._journal.profile.loader = settings_of(self._loader)
        self._journal.setting("input", origin.place, "num_workers")
        self._journal.setting("repeated_data", origin.place, "sampler", "shuffle")
        if self._loader.num_workers and not self._loader.persistent_workers:
            self._journal.setting("loader_start", origin.place, "persistent_workers", "num_workers")

    def _note_epoch_steps(self) -> None:
        """Work out the steps of a whole epoch, from the batches that a step takes.

        They are counted, since a rank may load more than it trains on, to hand them out or to skip the others' share.
        """
        journal = self._journal
        self._batches_by_step[len(self._probe.done)] += 1
        in_whole_steps = list(self._batches_by_step.values())[1:-1]
        if len(in_whole_steps) >= 2:
            counted = statistics.median_low(in_whole_steps) / journal.steps_at_once
            journal.profile.epoch_steps = self._true_length / max(counted, journal.schedule.accumulation)
        elif not journal.profile.epoch_steps:
            journal.profile.epoch_steps = self._true_length / journal.schedule.accumulation

    def _price_rest_of_validation(self, most: int) -> None:
        """Add to the journal the estimated time of the validation batches beyond the first `most`.

        It acts just before the last of those, after which a trainer may ask for no more.
        """
        if self._true_length > most > 1 and self._given == most - 1:
            stopwatch = self._probe.stopwatch
            if os.getpid() == self._probe.pid:  # A forked loader must not touch the device.
                stopwatch.synchronize()
            began = max(self._first_batch_at, stopwatch.standing_since)
            batch_s = (time.perf_counter() - began) / self._given
            self._journal.step.left_out_s += batch_s * (self._true_length - most)
