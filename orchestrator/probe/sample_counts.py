"""Compares the samples that the hooks counted with the other ranks' and with the batch that the sweep declares."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from orchestrator.errors import InputError
from orchestrator.hooks.events import Count
from orchestrator.measure.peers import Peers
from orchestrator.spec.note import Note
from orchestrator.spec.report import Report, Timing
from orchestrator.trial.target import Script


class CountCheck:
    def __init__(
        self,
        script: Script,
        workers_here: int,
        peers: Peers,
        note: Callable[[Note], None],
        warn: Callable[[Note], None],
    ) -> None:
        self._script = script
        self._workers_here = workers_here
        self._peers = peers
        self._note = note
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
        if self._script.count == "samples" and not marked_by_script:
            timing = self._as_other_ranks_count(timing, counts)
        samples = {step.samples for step in timing.steps}
        if not any(samples):
            return self._as_declared(timing, report.trained.unit)
        if marked_by_script:
            return timing
        if not all(samples):
            self._warn(Note("probe.some_steps_uncounted"))
        if self._script.count == "samples":
            usual = _usual(counts)
            share_of_fullest = usual.samples / max(count.samples for count in counts)
            batch = math.ceil(round(share_of_fullest * max(samples)) / usual.batches / self._workers_here)
            report.trained = replace(report.trained, batch=batch, accumulation=usual.batches)
            self._compare(samples, batch, counts)
        return timing

    def _as_other_ranks_count(self, timing: Timing, counts: Sequence[Count]) -> Timing:
        """Turn rows into samples as the other ranks do, if this one sees no sampler since they fetch its batches."""
        sampled = [count for count in counts if count.basis == "sampler"]
        mine = sum(count.samples for count in sampled), sum(count.rows for count in sampled)
        samples, rows = map(sum, zip(*self._peers.gather(mine), strict=True))
        if sampled or not rows:
            return timing
        steps = [replace(step, samples=round(step.samples * samples / rows)) for step in timing.steps]
        return Timing(steps, timing.wall_s)

    def _as_declared(self, timing: Timing, unit: str) -> Timing:
        if not self._declared or self._script.count == "tokens":
            raise InputError(
                f"the probe saw the script's steps, but could not count its {unit}. Give "
                "batch_per_worker and set `count: declared`, or call orchestrator.step(samples=...) after each step."
            )
        self._warn(Note("probe.uncounted"))
        return Timing([replace(step, samples=self._declared) for step in timing.steps], timing.wall_s)

    def _compare(self, samples: set[int], counted_batch: int, counts: Sequence[Count]) -> None:
        """Say if samples are not rows. Warn if no step fits the declared batch or, with none, if they are unsure."""
        if any(count.basis == "sampler" and count.samples != count.rows for count in counts):
            self._note(Note("probe.counted_by_sampler"))
        if self._declared:
            if self._declared not in samples and counted_batch != self._script.batch_per_worker:
                self._warn(Note("probe.not_as_declared", counted=max(samples), declared=self._declared))
        elif any(count.basis == "unsure" for count in counts):
            self._warn(Note("probe.not_as_loaded", counted=max(samples)))


def _usual(counts: Sequence[Count]) -> Count:
    """Return the fullest step of those whose number of batches most samples were trained with.

    The batches that are left at an epoch's end make a short step, or are carried over into a long one.
    """
    samples: Counter[int] = Counter()
    for count in counts:
        samples[count.batches] += count.samples
    return max(counts, key=lambda count: (samples[count.batches], count.samples))
