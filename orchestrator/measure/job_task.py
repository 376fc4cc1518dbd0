"""A trial of a `TorchJob` or `KerasJob`, in one training process."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from orchestrator import workloads
from orchestrator.backends import BACKENDS
from orchestrator.backends.session import Session, Setup
from orchestrator.job import Context
from orchestrator.measure import tuning
from orchestrator.measure.feed import Feed, drain
from orchestrator.measure.meter import Meter
from orchestrator.measure.peers import Peers
from orchestrator.measure.watcher import Journal, Watcher
from orchestrator.node.child import Reporter
from orchestrator.spec.report import Trained
from orchestrator.spec.trial import Process


def run(process: Process, reporter: Reporter) -> None:
    if process.serves:
        session_class(process).serve(setup_of(process))
        return
    peers = Peers(process)
    session = session_class(process)(setup_of(process))
    tuning.install(process.trial, reporter.report, Path.cwd(), Path.cwd())
    journal = Journal(process.trial.watch, reporter.folder, Path.cwd()) if process.trial.watch else None
    session.build(_load(process.trial.workload, BACKENDS[process.trial.backend].framework))
    most = None
    if journal:
        with contextlib.suppress(TypeError):  # Only data that tell their length can be cut short.
            journal.found.epoch_steps = len(session.data) / session.batches_per_step  # type: ignore[arg-type]
            most = journal.watch.epoch_steps * session.batches_per_step
    feed = Feed(session.data, session.job.count, session.keep, most)
    session.prepare(feed.first)
    reporter.report.notes += session.notes
    reporter.setup_done()
    session.train(_Loop(process, peers, session, feed, reporter, journal))


def check_device(process: Process, reporter: Reporter) -> None:
    """Whether a forked child can allocate on the GPU: not if an import started CUDA in the launcher."""
    session_class(process).touch_gpu()
    reporter.report.status = "ok"
    reporter.save()


def session_class(process: Process) -> type[Session]:
    found: type[Session] = resolve_name(f"orchestrator.backends.{BACKENDS[process.trial.backend].session}")
    return found


def setup_of(process: Process) -> Setup:
    trial = process.trial
    context = Context(
        model_size=trial.model_size,
        batch_per_worker=trial.batch_per_worker,
        params=dict(trial.params),
        device=f"cuda:{process.local_rank}" if trial.device == "gpu" else "cpu",
        seed=trial.seed,
        workers=trial.workers,
        rank=process.rank,
        world_size=process.world_size,
    )
    return Setup(
        context=context,
        gpu=trial.device == "gpu",
        local_rank=process.local_rank,
        nodes=process.nodes,
        threads=trial.threads,
        precision=trial.precision,
        grad_accumulation=trial.grad_accumulation,
        options=trial.options,
    )


def _load(workload: str, framework: str) -> Callable[[Context], Any]:
    """The working folder is the sweep file's."""
    if workload in workloads.WORKLOADS:
        workload = workloads.reference(workload, framework)
    source, _, function = workload.rpartition(":")
    if source.endswith(".py"):
        path = Path(source).expanduser().resolve()
        sys.path.insert(0, str(path.parent))
        # Under its own name, so that loader processes can unpickle its classes; but a `random.py` replaces nothing.
        name = f"{path.stem}_job" if path.stem in sys.modules else path.stem
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    else:
        sys.path.insert(0, str(Path.cwd()))
        module = importlib.import_module(source)
    build: Callable[[Context], Any] = getattr(module, function)
    return build


class _Loop:
    """Joins a session to the meter: the `Loop` of the one and the `Subject` of the other."""

    def __init__(
        self, process: Process, peers: Peers, session: Session, feed: Feed, reporter: Reporter, journal: Journal | None
    ) -> None:
        self._session, self._feed = session, feed
        self._samples = 0
        self._wait_s: float | None = None
        self._streaming = False
        self._epochs = 0
        meter = (process.trial, peers, self, reporter.report, reporter.save, session.clock)
        self._meter = Watcher(journal, *meter) if journal else Meter(*meter)

    @property
    def replay(self) -> bool:
        return self._meter.window.replay

    @property
    def exchange(self) -> bool:
        return self._meter.window.exchange

    @property
    def windows(self) -> Sequence[str]:
        return self._session.windows

    def batches(self) -> list[Any]:
        number = self._session.batches_per_step
        batches, self._samples, self._wait_s = (self._feed.replay if self.replay else self._feed.take)(number)
        return batches

    def stream(self) -> Iterator[Any]:
        self._streaming = True
        return self._feed

    def step_done(self, samples: int | None = None) -> bool:
        new_epoch, self._epochs = self._feed.epochs > self._epochs, self._feed.epochs
        return self._meter.step_done(self._samples if samples is None else samples, self._wait_s, new_epoch)

    def drain(self, step_time_s: float) -> None:
        if not self._streaming:  # A stream is read by the framework's own threads.
            drain(self._feed, step_time_s)

    def inspect(self) -> Trained:
        session = self._session
        return replace(session.inspect(), unit=session.job.unit, first_batches=self._feed.digest)
