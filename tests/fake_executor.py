"""An executor that answers from a formula, so that the whole loop runs in milliseconds."""

import contextlib

from orchestrator.measure.link_task import LinkResult, LinkTask
from orchestrator.memory.task import MemoryResult, MemoryTask
from orchestrator.profiling.device_task import DeviceResult, DeviceTask
from orchestrator.profiling.task import ProfileResult, ProfileTask
from orchestrator.profiling.trace import TraceTask
from orchestrator.report.wording import word
from orchestrator.results.folder import Folder
from orchestrator.results.store import read_tables
from orchestrator.runner.loop import run_sweep
from orchestrator.spec.footprint import NoFootprint
from orchestrator.spec.hardware import Hardware
from orchestrator.spec.placement import ClusterNode
from orchestrator.spec.profile import WholeRunRow
from orchestrator.spec.result import LinkRow, Measurements, StepRow, TimeResult
from orchestrator.sweep.reading import read_sweep
from orchestrator.tuning.experiments.blame import blame_settings
from orchestrator.tuning.try_fixes import try_fixes

HARDWARE = Hardware("node", "Linux", "a processor", 8, 2**34, {"torch": "2.13", "tensorflow": "2.22"})


def timed(trial, step_time_s=0.1, **more):
    batch = trial.target.batch_per_worker * trial.target.grad_accumulation or 8
    measured = {
        "samples_per_step": batch * trial.resources.workers // trial.target.tensor_parallel,
        "precision": "fp32" if trial.target.launch_line else None,
    } | more
    rate = measured["samples_per_step"] / step_time_s
    steps = [StepRow(rank, 0, False, step_time_s, None, batch) for rank in range(trial.resources.workers)]
    return TimeResult("ok", None, Measurements(rate, step_time_s, 1, **measured), steps)


def quiet(trial, **found):
    row = WholeRunRow(100, 10, 0, None, False, 0.1, 0, 0, 0, 0, 0, None, None)
    return ProfileResult("ok", whole_run=row._replace(**found))


class FakeExecutor:
    """`answer(trial)` gives each timed trial's result, or raises. `watch(trial)` does so for a watch."""

    def __init__(
        self, answer=timed, cpus=8, hardware=HARDWARE, watch=quiet, footprint=lambda trial: NoFootprint("none")
    ):
        self.footprint = footprint
        self.watch, self.watched = watch, []
        self.answer, self.cluster = answer, [ClusterNode("id", "127.0.0.1", cpus, hardware=hardware)]
        self.ran, self.probed, self.prepared, self.restarts = [], [], 0, 0

    def nodes(self):
        return self.cluster

    def prepare(self, trials, files, wait_s):
        self.prepared += 1

    def run(self, trial):
        if isinstance(trial.task, LinkTask):
            self.probed.append(trial.resources.workers)
            return LinkResult("ok", links=[LinkRow("cpu", "gloo", trial.resources.workers, 1, 4, 0.001, 4000.0)])
        if isinstance(trial.task, MemoryTask):
            return MemoryResult("ok", footprints=[*map(self.footprint, trial.task.configurations)])
        if isinstance(trial.task, DeviceTask):
            return self.trace(trial)
        if isinstance(trial.task, ProfileTask | TraceTask):
            self.watched.append(trial)
            return self.watch(trial)
        self.ran.append(trial)
        return self.answer(trial)

    def trace(self, trial):
        return DeviceResult("ok", has_kernels=True)

    def restart(self):
        self.restarts += 1

    def log(self):
        return ""

    def close(self):
        pass


class Listener(list):
    """The notes that a sweep says."""

    def say(self, note):
        word(note)  # A note that cannot be worded would end a real sweep.
        self.append(note)

    def coded(self, code):
        return [note for note in self if note.code == code]

    def expect(self, trials, at_most=False, within_s=None):
        pass

    def finished(self, row):
        pass


def run_on(executor, sweep, output, *settings, retry_failed=False, said=None):
    """The table of trials afterwards."""
    with contextlib.ExitStack() as held:
        progress = Listener() if said is None else said
        run_sweep(
            read_sweep(sweep, settings),
            Folder(output),
            executor,
            progress,
            retry_failed,
            held,
            word,
            follow_ups=(blame_settings, try_fixes),
        )
    return read_tables(Folder(output)).trials
