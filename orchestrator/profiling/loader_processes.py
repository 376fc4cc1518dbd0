"""Samples the worker processes of a rank's loaders, which leave what they find in files."""

import os
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from orchestrator.profiling import stacks
from orchestrator.profiling.census import Census
from orchestrator.profiling.samples import SampleReader, inside_fetch, is_fetcher
from orchestrator.spec.line_count import LineCount
from orchestrator.spec.profile import Sample, merged_samples
from orchestrator.trial.frames import current_stack

SAVE_EVERY_S = 0.25


class LoaderProcesses:
    """Follows every process that this one forks from now on. `new_census` may give a census for its first batch."""

    def __init__(self, scratch: Path, folder: Path, new_census: Callable[[], Census | None]) -> None:
        self._scratch = scratch
        self._folder = folder
        self._new_census = new_census
        self._pid = os.getpid()
        os.register_at_fork(after_in_child=self._forked)

    def samples(self) -> list[Sample]:
        """Return what all of them spent their time on while they fetched."""
        return merged_samples(sample for samples in self._load("samples") for sample in samples)

    def counts(self) -> list[LineCount]:
        """Return what each line did for one batch."""
        return list({count.place: count for counts in self._load("counts") for count in counts}.values())

    def _forked(self) -> None:
        if os.getppid() != self._pid:
            return
        self._sample()
        census = self._new_census()
        if census and any(frame.f_code.co_filename.endswith("utils/data/dataloader.py") for frame in current_stack()):
            census.follow_first_call(is_fetcher, lambda: self._save("counts", census.counts()))

    def _sample(self) -> None:
        reader = SampleReader(self._folder)
        samples: list[Sample] = []
        saved_at = 0.0

        def on_sample(frames: list[FrameType], seconds: float) -> None:
            nonlocal saved_at
            fetching = inside_fetch(frames)
            sample = reader.read(fetching, seconds)
            if fetching:
                samples.append(sample)
            if samples and time.monotonic() > saved_at + SAVE_EVERY_S:  # It may be killed at any moment.
                samples[:] = merged_samples(samples)
                self._save("samples", samples)
                saved_at = time.monotonic()

        stacks.sample_thread(on_sample)

    def _save(self, name: str, found: list[Sample] | list[LineCount]) -> None:
        path = self._scratch / f"loader-{name}-{os.getpid()}"
        path.write_bytes(pickle.dumps(found))
        path.replace(path.with_suffix(".pickle"))

    def _load(self, name: str) -> list[list[Any]]:
        return [pickle.loads(path.read_bytes()) for path in sorted(self._scratch.glob(f"loader-{name}-*.pickle"))]
