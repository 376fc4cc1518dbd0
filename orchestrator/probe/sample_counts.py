"""Compares the samples that the hooks counted with the batch size that the sweep, or the script's loader, declares."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from orchestrator.errors import InputError
from orchestrator.hooks.events import Count
from orchestrator.spec.note import Note
from orchestrator.spec.report import Report, Step, Timing
from orchestrator.trial.target import Script


class CountCheck:
    def __init__(self, script: Script, workers_here: int, warn: Callable[[Note], None]) -> None:
        self._script = script
        self._workers_here = workers_here
        self._warn = warn
        self._declared = script.batch_per_worker * script.grad_accumulation * workers_here
        """This process's samples in a step by the sweep's batch keys, or 0 if it has none."""

    def in_unit(self, count: Count, steps: int) -> Count:
        """Return the count with `samples` set by the sweep's `count` key: samples, tokens or the declared batch."""
        if self._script.count == "tokens":
            return count._replace(samples=count.tokens)
        if self._script.count == "declared":
            return count._replace(samples=self._declared * steps)
        return count

    def checked(self, timing: Timing, counts: Sequence[Count], report: Report, marked_by_script: bool) -> Timing:
        """Warn of doubtful sample counts, put the counted batch size in the report, and return the timing.

        If no samples were counted, the returned steps have the declared batch.
        """
        if self._script.count == "tokens":
            report.trained = replace(report.trained, unit="tokens")
        samples = {step.samples for step in timing.steps}
        if not any(samples):
            return self._as_declared(timing, report.trained.unit)
        if marked_by_script:
            return timing
        if not all(samples):
            self._warn(Note("probe.some_steps_uncounted"))
        if self._script.count == "samples":
            fullest = max(counts, key=lambda count: count.samples)
            batch = math.ceil(max(samples) / fullest.batches / self._workers_here)
            report.trained = replace(report.trained, batch=batch, accumulation=fullest.batches)
            self._compare(samples, batch, counts[-1].loader_batch)
        return timing

    def _as_declared(self, timing: Timing, unit: str) -> Timing:
        if not self._declared or self._script.count == "tokens":
            raise InputError(
                f"the probe saw the script's steps, but could not count its {unit}. Give "
                "batch_per_worker and set `count: declared`, or call orchestrator.step(samples=...) after each step."
            )
        self._warn(Note("probe.uncounted"))
        return Timing([Step(step.time_s, step.wait_s, self._declared) for step in timing.steps], timing.wall_s)

    def _compare(self, samples: set[int], counted_batch: int, loader_batch: int | None) -> None:
        """Warn if no step's samples fit the declared batch or, with none declared, the loader's."""
        if self._declared:
            if self._declared not in samples and counted_batch != self._script.batch_per_worker:
                self._warn(Note("probe.not_as_declared", counted=max(samples), declared=self._declared))
        elif loader_batch and all(count % loader_batch for count in samples):
            self._warn(Note("probe.not_as_loaded", counted=max(samples), loader_batch=loader_batch))
