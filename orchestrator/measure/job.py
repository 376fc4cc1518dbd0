"""A trial of a `TorchJob` or `KerasJob`, in one training process."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from orchestrator import workloads
from orchestrator.backends import BACKENDS, session_name
from orchestrator.backends.session import Session, Setup
from orchestrator.job import Context, TorchJob
from orchestrator.measure.feed import Feed, drain
from orchestrator.measure.meter import Meter
from orchestrator.measure.peers import Peers
from orchestrator.node.child import Reporter
from orchestrator.profiling.profiler import Journal, Watcher
from orchestrator.rehearsal import rank as rehearsal
from orchestrator.spec.report import Trained
from orchestrator.trial.trial import Process, Trial
from orchestrator.tuning import rank as tuning


def run(process: Process, reporter: Reporter) -> None:
    if process.serves:
        session_class(process).serve(setup_of(process))
        return
    peers = Peers(process)
    rehearsal.install(process, reporter)
    session = session_class(process)(setup_of(process))
    assert reporter.guarded
    tuning.install(process.trial, reporter.report, Path.cwd(), Path.cwd(), reporter.guarded.root)
    journal = Journal(process.trial.watch, reporter.folder, Path.cwd()) if process.trial.watch else None
    session.build(load(process.trial))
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
    found: type[Session] = resolve_name(session_name(process.trial.backend, process.trial.tensor_parallel))
    return found


def setup_of(process: Process) -> Setup:
    trial = process.trial
    context = Context(
        model_size=trial.model_size,
        batch_per_worker=trial.batch_per_worker,
        params=dict(trial.params),
        device=f"cuda:{process.local_rank}" if trial.device == "gpu" else "cpu",
        seed=trial.seed,
        workers=trial.workers // trial.tensor_parallel,
        rank=process.rank // trial.tensor_parallel,
        world_size=process.world_size // trial.tensor_parallel,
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
        sharded=trial.backend == "torch-fsdp",
        tensor_parallel=trial.tensor_parallel,
        memory_bytes=trial.memory_bytes,
        large=trial.large,
    )


def load(trial: Trial) -> Callable[[Context], Any]:
    """The job's `build`. The working folder is the sweep file's."""
    workload = trial.workload
    if source := workloads.hf_source(workload):
        return partial(resolve_name(workloads.HF_JOB), source)
    if workload in workloads.WORKLOADS:
        workload = workloads.reference(workload, BACKENDS[trial.backend].framework)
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
        trial, self._report = process.trial, reporter.report
        self._weigh = trial.large and trial.device == "cpu" and not journal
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

    def around_step(self) -> contextlib.AbstractContextManager[Any]:
        if self._weigh and isinstance(self._session.job, TorchJob):
            self._weigh = False
            from orchestrator.memory.ledger import weighing  # It imports torch.

            return weighing(self._session, self._feed.first, self._report)
        without = self._meter.window.without
        return self._session.without(without) if without else contextlib.nullcontext()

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
        session, batch = self._session, self._feed.first
        shape: Any = getattr(batch.get("input_ids"), "shape", ()) if isinstance(batch, Mapping) else ()
        tokens = 1 if session.job.unit == "tokens" else int(shape[1]) if len(shape) == 2 else None
        return replace(
            session.inspect(), unit=session.job.unit, first_batches=self._feed.digest, tokens_per_sample=tokens
        )
