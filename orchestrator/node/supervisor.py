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

from orchestrator.node import child, postmortem
from orchestrator.node.disturbance import DisturbanceMonitor
from orchestrator.node.hardware import memory
from orchestrator.node.launcher import Launcher, kill_group
from orchestrator.node.scratch import check_room
from orchestrator.spec.report import Ending, Report
from orchestrator.trial import output
from orchestrator.trial.trial import LINE_TASK, OWN_GPUS, Process

POLL_S = 0.1
MEMORY_FULL = 0.93  # At 0.95 Ray kills workers of its own choosing.
CHOSEN_BY_USER = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


@dataclass
class _Child:
    process: Process
    folder: Path
    pid: int | None = None
    code: int | None = None

    def report(self) -> Report:
        path = self.folder / child.REPORT
        return pickle.loads(path.read_bytes()) if path.exists() else Report()


def supervise(
    launcher: Launcher, processes: Sequence[Process], code_dir: Path, within: Path, called_off: SimpleQueue[str]
) -> list[Ending]:
    """Returns once all are done, one has failed, time is up, or `called_off` is given a reason."""
    with tempfile.TemporaryDirectory(dir=within, ignore_cleanup_errors=True) as scratch:
        if files := processes[0].launch.files:
            subprocess.run(["cp", "-a", "--reflink=auto", files, f"{scratch}/files"], check=True)
        children = [_Child(process, Path(scratch, str(index))) for index, process in enumerate(processes)]
        for each in children:
            each.folder.mkdir()
            chosen = {
                name
                for name in CHOSEN_BY_USER
                if name in os.environ or name in each.process.trial.env | each.process.launch.env
            }
            env = {name: value for name, value in each.process.env.items() if name not in chosen}
            spec = (replace(each.process, env=env), str(code_dir))
            (each.folder / child.SPEC).write_bytes(pickle.dumps(spec))
        kills = postmortem.kernel_oom_kills()
        gpus = {gpu for process in processes for gpu in process.env.get(OWN_GPUS, "").split(",") if gpu}
        monitor = DisturbanceMonitor(launcher.pid, sorted(gpus))
        launcher.guard.begin(processes[0].hosts, with_ray=processes[0].trial.start == "ray_train")
        try:
            launcher.start([each.folder for each in children], gpu=processes[0].trial.device == "gpu")
            why = _wait(launcher, children, called_off, monitor)
            running = [each for each in children if each.code is None]
            if why == "timeout":
                _ask_for_stacks(running)
            _stop(launcher, running)
        except (EOFError, OSError):
            launcher.close()
            check_room()
            error = f"the process that starts trials died. Its last output:\n{output.tail(launcher.log, 2000)}"
            return [Ending(process, Report("failed", error), "") for process in processes]
        out_of_memory = postmortem.kernel_oom_kills() > kills
        endings = [_ending(each, why if each in running else None, out_of_memory) for each in children]
        add_findings([each.report for each in endings], launcher.guard.stopped(), launcher.guard.held())
        if launcher.guard.stopped():  # The script may only have been reporting an earlier failure.
            for ending in endings:
                ending.report.error = f"{ending.report.error}{postmortem.last_output(ending.log)}"
        launcher.guard.end(endings[0].report.first_step_ended_at)
        if any(each.report.status != "ok" and not each.process.serves for each in endings):
            check_room()  # before the trial's own files make some
        return [_with_what_others_did(each, monitor) for each in endings]


def add_findings(reports: Sequence[Report], stopped: Sequence[str], held: Sequence[str]) -> None:
    """Put what the guard did into the reports of a trial's processes."""
    for report in reports:
        report.held_back += held
        if stopped:  # Whatever the script made of the refusal, it was then no longer the user's job.
            report.status, report.error, report.start_again, report.launch = "failed", stopped[0], None, None
        elif held and report.status in ("failed", "timeout"):
            first_line, _, rest = (report.error or "").partition("\n")
            report.error = f"{first_line} (It may have needed a real answer. {held[-1]})\n{rest}".rstrip()


def _with_what_others_did(ending: Ending, monitor: DisturbanceMonitor) -> Ending:
    report = ending.report
    if report.status == "oom" and (held := monitor.memory_held()):
        report.error = f"other processes already held {held}. {report.error}"
    if ending.process.trial.steps or not (timed := report.windows.get("train")):  # It was not timed.
        return ending
    return replace(ending, disturbance=monitor.found((report.setup_s or 0) + (report.warmup_s or 0), timed.wall_s))


def _wait(launcher: Launcher, children: list[_Child], called_off: SimpleQueue[str], monitor: DisturbanceMonitor) -> str:
    """Why waiting stopped: `timeout`, `memory` or `over`."""
    deadline = time.monotonic() + children[0].process.trial.timeout_s
    trainers = [each for each in children if not each.process.serves]
    while any(each.pid is None for each in children):
        _hear(launcher, children)
    while not any(each.code for each in children) and not (trainers and all(each.code == 0 for each in trainers)):
        if launcher.connection.poll(POLL_S):
            _hear(launcher, children)
        elif not called_off.empty():
            return called_off.get()
        elif launcher.guard.stopped():
            return "over"
        elif time.monotonic() > deadline:
            return "timeout"
        elif memory().share_used > MEMORY_FULL:
            return "memory"
        else:
            monitor.look()
            for each in children:
                output.cap(each.folder / child.LOG)
    return "over"


def _hear(launcher: Launcher, children: list[_Child]) -> None:
    folder, pid, code = launcher.connection.recv()
    for each in children:
        if each.folder == folder:
            each.pid, each.code = pid, code


def _ask_for_stacks(running: list[_Child]) -> None:
    for each in running:
        if each.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(each.pid, signal.SIGUSR1)
    time.sleep(0.3)


def _stop(launcher: Launcher, running: list[_Child]) -> None:
    for each in running:
        if each.pid:
            kill_group(each.pid)
    # A process stuck in a device driver cannot be killed, and must not hold up the sweep.
    while any(each.code is None for each in running) and launcher.connection.poll(10):
        _hear(launcher, running)


def _ending(each: _Child, why: str | None, out_of_memory: bool) -> Ending:
    """`why` is given for a process that was stopped from here."""
    report, log = each.report(), output.tail(each.folder / child.LOG)
    if report.status is not None:
        return Ending(each.process, report, log)
    stopped = why == "over"
    if why == "timeout":
        stacks = output.tail(each.folder / child.STACKS)
        place, stopped = postmortem.where_stuck(stacks)
        report.status, report.error = "timeout", f"not done after {each.process.trial.timeout_s:g} s; {place}"
        if each.process.trial.task == LINE_TASK:
            report.error = (
                f"the line started no training within {each.process.trial.timeout_s:g} s.{postmortem.last_output(log)}"
            )
        elif each.process.trial.script:
            report.error += ". If it was training, the probe saw too few steps: see orchestrator.step."
            report.error += postmortem.last_output(log)
        log += stacks
        stopped = stopped or each.process.serves
    elif why == "memory":
        report.status, report.error = "oom", "the node's memory was full"
    elif why is None:
        report.status, report.error = postmortem.silent_death(each.code or 0, out_of_memory, log)
    return Ending(each.process, report, log, stopped)
