"""Has a launcher start a trial's processes, and sees them end, whatever they do."""

import contextlib
import os
import pickle
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from queue import SimpleQueue

from orchestrator.node import child, nccl, postmortem
from orchestrator.node.disturbance import DisturbanceMonitor
from orchestrator.node.hardware import memory
from orchestrator.node.launcher import Launcher, kill_group
from orchestrator.node.scratch import check_room
from orchestrator.spec.note import Note
from orchestrator.spec.report import Report
from orchestrator.trial import output
from orchestrator.trial.reporter import LOG, REPORT
from orchestrator.trial.trial import OWN_GPUS, Outcome, Process

POLL_S = 0.1
MEMORY_FULL = 0.93  # At 0.95 Ray kills workers of its own choosing.
CHOSEN_BY_USER = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


@dataclass
class _Child:
    process: Process
    folder: Path
    pid: int | None = None
    exit_status: int | None = None

    def report(self) -> Report:
        path = self.folder / REPORT
        return pickle.loads(path.read_bytes()) if path.exists() else Report()


def supervise(
    launcher: Launcher, processes: Sequence[Process], code_dir: Path, within: Path, called_off: SimpleQueue[str]
) -> list[Outcome]:
    """Run the processes through the launcher, each in a folder under `within`, and return their outcomes.

    It returns once all are done, one has failed, time is up, or `called_off` is given a reason.
    """
    trial = processes[0].trial
    with tempfile.TemporaryDirectory(dir=within, ignore_cleanup_errors=True) as scratch:
        children = _prepare_folders(processes, code_dir, Path(scratch))
        oom_kills_before = postmortem.kernel_oom_kills()
        monitor = DisturbanceMonitor(launcher.pid, _gpus_of(processes))
        launcher.guard.begin(processes[0].hosts, with_ray=trial.target.starts_own_workers)
        try:
            launcher.start([started.folder for started in children])
            reason = _wait(launcher, children, called_off, monitor)
            running = [started for started in children if started.exit_status is None]
            if reason == "timeout":
                _ask_for_stacks(running)
            _stop(launcher, running)
        except (EOFError, OSError):
            return _launcher_died(launcher, processes)

        out_of_memory = postmortem.kernel_oom_kills() > oom_kills_before
        outcomes = [_outcome(ended, reason if ended in running else None, out_of_memory) for ended in children]
        _close_guard(launcher, outcomes)
        if any(outcome.report.status != "ok" and not outcome.process.serves for outcome in outcomes):
            check_room()  # A full disk must be noticed before removing the trial's files frees some.
        return [_with_disturbance(outcome, monitor) for outcome in outcomes]


def add_findings(reports: Sequence[Report], stopped: Sequence[str], held: Sequence[str]) -> None:
    """Add the guard's findings to the reports: any `stopped` action fails them, and each `held` write is noted."""
    for report in reports:
        report.held_back += [Note("trial.held_back", finding=finding) for finding in held]
        if stopped:  # Whatever the script made of the refusal, it was then no longer the user's job.
            report.status = "failed"
            report.error = stopped[0]
            report.start_again = None
        elif held and report.status in ("failed", "timeout"):
            first_line, _, rest = (report.error or "").partition("\n")
            report.error = f"{first_line} (It may have needed a real answer. {held[-1]})\n{rest}".rstrip()


def _prepare_folders(processes: Sequence[Process], code_dir: Path, scratch: Path) -> list[_Child]:
    """Write each pickled `Process` to a folder of its own, and copy in the files that the launch line wrote."""
    earlier_files = processes[0].launch.files
    if earlier_files:
        subprocess.run(["cp", "-a", "--reflink=auto", earlier_files, scratch / "files"], check=True)
    children = []
    for index, process in enumerate(processes):
        folder = scratch / str(index)
        folder.mkdir()
        (folder / child.SPEC).write_bytes(pickle.dumps(_with_users_interfaces(process)))
        (folder / child.CODE_DIR).write_bytes(os.fsencode(code_dir))
        children.append(_Child(process, folder))
    return children


def _with_users_interfaces(process: Process) -> Process:
    """Drop our choice of a network interface where the user has made one."""
    users = {*os.environ, *process.trial.resources.env, *process.launch.env}.intersection(CHOSEN_BY_USER)
    return replace(process, env={name: value for name, value in process.env.items() if name not in users})


def _gpus_of(processes: Sequence[Process]) -> list[str]:
    return sorted({gpu for process in processes for gpu in process.env.get(OWN_GPUS, "").split(",") if gpu})


def _launcher_died(launcher: Launcher, processes: Sequence[Process]) -> list[Outcome]:
    launcher.close()
    check_room()
    error = f"the process that starts trials died. Its last output:\n{output.tail(launcher.log, 2000)}"
    return [Outcome(process, Report("failed", error), "") for process in processes]


def _close_guard(launcher: Launcher, outcomes: Sequence[Outcome]) -> None:
    """Add the guard's findings to the outcomes' reports, and stop guarding the trial."""
    guard = launcher.guard
    add_findings([outcome.report for outcome in outcomes], guard.stopped(), guard.held())
    if guard.stopped():  # The script may only have been reporting an earlier failure.
        for outcome in outcomes:
            outcome.report.error += postmortem.last_output(outcome.log)
    guard.end(outcomes[0].report.first_step_ended_at)


def _with_disturbance(outcome: Outcome, monitor: DisturbanceMonitor) -> Outcome:
    """Return the outcome with what disturbed its timing. If it ran out of memory, say what others held of the GPU."""
    report = outcome.report
    if report.status == "oom":
        held = monitor.memory_held()
        if held:
            report.error = f"other processes already held {held}. {report.error}"
    span = report.timed_span()
    return replace(outcome, disturbance=monitor.found(*span)) if span else outcome


def _wait(launcher: Launcher, children: list[_Child], called_off: SimpleQueue[str], monitor: DisturbanceMonitor) -> str:
    """Wait for the trial to end, and return why it did: `timeout`, `memory` or `over`."""
    deadline = time.monotonic() + children[0].process.trial.resources.timeout_s
    while any(started.pid is None for started in children):
        _hear(launcher, children)
    while not _is_over(children):
        if launcher.connection.poll(POLL_S):
            _hear(launcher, children)
            continue
        if not called_off.empty():
            return called_off.get()
        if launcher.guard.stopped():
            return "over"
        if time.monotonic() > deadline:
            return "timeout"
        if memory().share_used > MEMORY_FULL:
            return "memory"
        monitor.look()
        for running in children:
            output.cap(running.folder / LOG)
    return "over"


def _is_over(children: Sequence[_Child]) -> bool:
    """Return whether any process has failed, or there are training processes here and all have succeeded."""
    if any(started.exit_status for started in children):
        return True
    trainers = [started for started in children if not started.process.serves]
    return bool(trainers) and all(trainer.exit_status == 0 for trainer in trainers)


def _hear(launcher: Launcher, children: list[_Child]) -> None:
    """Take the launcher's next message, which tells of one child's start or end."""
    folder, pid, exit_status = launcher.connection.recv()
    for started in children:
        if started.folder == folder:
            started.pid = pid
            started.exit_status = exit_status


def _ask_for_stacks(running: list[_Child]) -> None:
    """Signal each process to dump its threads' stacks to a file, and give them a moment to do so."""
    for started in running:
        if started.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(started.pid, signal.SIGUSR1)
    time.sleep(0.3)


def _stop(launcher: Launcher, running: list[_Child]) -> None:
    for started in running:
        if started.pid:
            kill_group(started.pid)
    # A process stuck in a device driver cannot be killed, and must not hold up the sweep.
    while any(started.exit_status is None for started in running) and launcher.connection.poll(10):
        _hear(launcher, running)


def _outcome(ended: _Child, stopped_for: str | None, out_of_memory: bool) -> Outcome:
    """Read a process's report, and give it a status if it left none. `stopped_for` is why we ended it, if we did."""
    process, report = ended.process, ended.report()
    log = output.tail(ended.folder / LOG) + nccl.logged_warnings(ended.folder)
    if report.status is not None:
        return Outcome(process, report, log)
    if stopped_for == "timeout":
        stacks = output.tail(ended.folder / child.STACKS)
        stuck_at, was_waiting = postmortem.where_stuck(stacks)
        report.status = "timeout"
        report.error = process.trial.task.describe_timeout(process.trial, stuck_at, postmortem.last_output(log))
        return Outcome(process, report, log + stacks, stopped=was_waiting or process.serves, stuck_at=stuck_at)
    if stopped_for == "memory":
        report.status = "oom"
        report.error = "the node's memory was full"
    elif stopped_for is None:
        report.status, report.error = postmortem.silent_death(ended.exit_status or 0, out_of_memory, log)
    return Outcome(process, report, log, stopped=stopped_for == "over")
