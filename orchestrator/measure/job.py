"""Trains a `TorchJob` or `KerasJob` under a task's instrument, in one training process."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from orchestrator.backends.session import Session
from orchestrator.job import TorchJob
from orchestrator.measure.feed import Feed, drain
from orchestrator.measure.instrument import Instrument
from orchestrator.measure.peers import Peers
from orchestrator.measure.tasks import TrainingTask
from orchestrator.spec.link import Rehearsal
from orchestrator.spec.report import Report, Timing, Trained
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.sessions import job_of, load, open_session, session_class, setup_of
from orchestrator.trial.trial import Process


def train(task: TrainingTask[Any], process: Process, reporter: Reporter) -> None:
    """Build the job, and train it until the instrument has had enough steps."""
    job = job_of(process)
    if process.serves:
        session_class(job).serve(setup_of(process))
        return
    peers = Peers(process)
    if process.rehearses:
        resolve_name(Rehearsal.stage)(process, reporter)
    session = open_session(process)
    instrument = task.instrument(process, reporter, Path.cwd(), Path.cwd())
    session.build(load(job))
    feed = Feed(session.data, session.job.count, session.keep, _most_batches(session, instrument))
    session.prepare(feed.first)
    reporter.report.notes += session.notes
    reporter.setup_done()

    loop = _Loop(session, feed, instrument, reporter.report)
    instrument.begin(loop, peers, session.clock)
    session.train(loop)


def _most_batches(session: Session, instrument: Instrument) -> int | None:
    """Return the batches that the instrument shortens an epoch to, or None if it does not or the data has no `len`."""
    try:
        epoch_steps = len(session.data) / session.batches_per_step  # type: ignore[arg-type]
    except TypeError:
        return None
    most_steps = instrument.cut_epoch(epoch_steps)
    return None if most_steps is None else most_steps * session.batches_per_step


class _Loop:
    """Joins a session to an instrument: it is the session's `Loop`, and the instrument's `Training`."""

    def __init__(self, session: Session, feed: Feed, instrument: Instrument, report: Report) -> None:
        self._session = session
        self._feed = feed
        self._instrument = instrument
        self._report = report
        self._samples = 0
        self._wait_s: float | None = None
        self._streaming = False
        self._epochs = 0
        on_cpu = not session.setup.gpu
        self._weighs_next_step = instrument.weighs_tensors and session.setup.large and on_cpu

    # What the session calls.

    @property
    def replay(self) -> bool:
        return self._instrument.window.replay

    @property
    def exchange(self) -> bool:
        return self._instrument.window.exchange

    def around_step(self) -> contextlib.AbstractContextManager[Any]:
        if self._weighs_next_step and isinstance(self._session.job, TorchJob):
            from orchestrator.memory.ledger import weighing  # It imports torch.

            self._weighs_next_step = False
            return weighing(self._session, self._feed.first, self._report)
        left_out = self._instrument.window.without
        return self._session.without(left_out) if left_out else contextlib.nullcontext()

    def batches(self) -> list[Any]:
        take = self._feed.replay if self.replay else self._feed.take
        batches, self._samples, self._wait_s = take(self._session.batches_per_step)
        return batches

    def stream(self) -> Iterator[Any]:
        self._streaming = True
        return self._feed

    def step_done(self, samples: int | None = None) -> bool:
        new_epoch = self._feed.epochs > self._epochs
        self._epochs = self._feed.epochs
        return self._instrument.step_done(self._samples if samples is None else samples, self._wait_s, new_epoch)

    # What the instrument calls.

    @property
    def windows(self) -> Sequence[str]:
        return self._session.windows

    def drain(self, step_time_s: float) -> None:
        if not self._streaming:  # A stream is read by the framework's own threads.
            drain(self._feed, step_time_s)

    def inspect(self) -> Trained:
        return replace(
            self._session.inspect(),
            unit=self._session.job.unit,
            first_batches=self._feed.digest,
            tokens_per_sample=self._tokens_per_sample(),
        )

    def corrected(self, timing: Timing) -> Timing:
        return timing

    def _tokens_per_sample(self) -> int | None:
        """Read the sequence length from a batch that names its `input_ids`, as Hugging Face's do."""
        if self._session.job.unit == "tokens":
            return 1
        batch = self._feed.first
        shape: Any = getattr(batch.get("input_ids"), "shape", ()) if isinstance(batch, Mapping) else ()
        return int(shape[1]) if len(shape) == 2 else None
