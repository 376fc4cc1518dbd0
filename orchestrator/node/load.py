"""Reads how a node's cores were used, by a trial and by everything else."""

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

from orchestrator.accelerators.base import Slowdown

_THROTTLED_MS = "/sys/devices/system/cpu/cpu{}/thermal_throttle/package_throttle_total_time_ms"
_RAY_COMMAND = re.compile(r"^ray(::|-)|-packages/ray/|orchestrator\.executors\.ray\.driver")
KERNEL_THREADS_PARENT = 2
_FILE_SYSTEM_THREAD = re.compile(r"kworker/u|rpciod|nfsiod|ptlrpcd|kiblnd|socknal|ldlm|ll_|beegfs|mmfs", re.IGNORECASE)
"""The kernel threads in which NFS, Lustre, BeeGFS and GPFS do a reader's work."""

K = TypeVar("K")


@dataclass
class Load:
    """Seconds spent over some stretch of time. CPU time is summed over the cores that the trial may use."""

    busy_s: float = 0
    """The CPU time of all processes."""
    stolen_s: float = 0
    """The CPU time that a hypervisor gave to other machines."""
    trial_s: float = 0
    """The CPU time of the trial's processes and their descendants."""
    ours_s: float = 0
    """The CPU time of the trial, of this tool, of Ray, and of the kernel threads that fetch the trial's files."""
    waited_s: dict[str, float] = field(default_factory=dict)
    """How long each of the trial's threads was ready to run but had no core, by thread id."""
    slowed_s: dict[Slowdown, float] = field(default_factory=dict)

    def add(self, other: "Load") -> None:
        self.busy_s += other.busy_s
        self.stolen_s += other.stolen_s
        self.trial_s += other.trial_s
        self.ours_s += other.ours_s
        for thread, seconds in other.waited_s.items():
            self.waited_s[thread] = self.waited_s.get(thread, 0) + seconds
        for slowdown, seconds in other.slowed_s.items():
            self.slowed_s[slowdown] = self.slowed_s.get(slowdown, 0) + seconds


class _ProcessTime(NamedTuple):
    parent: int
    own_s: float
    children_s: float
    """The CPU time of the children which it has waited for."""


class CoreLoad:
    """Follows the use of the cores that this process may run on.

    A container hides other people's processes, so their use is taken as the cores' total less our own.
    """

    def __init__(self, launcher: int) -> None:
        self.allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        self.trial_pids = {launcher}
        with contextlib.suppress(psutil.Error):  # It is the guard's monitor, whose child forks the ranks.
            self.trial_pids |= {child.pid for child in psutil.Process(launcher).children()}
        self._seen_pids = set(psutil.pids())
        self._helper_pids = {os.getpid()}
        self._helper_pids |= {parent.pid for parent in psutil.Process().parents()}
        self._helper_pids |= set(filter(_works_for_us, self._seen_pids))
        self._times: dict[int, _ProcessTime] = {}
        self._counters = Load()
        self.since_last()

    def since_last(self) -> Load:
        """Return the load since the last call."""
        running = set(psutil.pids())
        self._classify_new(running)
        times = {}
        for pid in (self.trial_pids | self._helper_pids) & running:
            process_time = _process_time(pid)
            if process_time:
                times[pid] = process_time
        counters = self._read_counters()
        trial_s = _family_s_between(self._times, times, self.trial_pids)
        helpers_s = _own_s_between(self._times, times, self._helper_pids - self.trial_pids)
        load = Load(
            busy_s=counters.busy_s - self._counters.busy_s,
            stolen_s=counters.stolen_s - self._counters.stolen_s,
            trial_s=trial_s,
            ours_s=trial_s + helpers_s,
            waited_s=_growth(self._counters.waited_s, counters.waited_s),
            slowed_s=_growth(self._counters.slowed_s, counters.slowed_s),
        )
        self._times = times
        self._counters = counters
        return load

    def _classify_new(self, running: set[int]) -> None:
        """Note which of the processes that have started since the last call are the trial's, and which help it."""
        for pid in sorted(running - self._seen_pids):  # A parent usually has the lower id.
            process_time = _process_time(pid)
            if process_time and process_time.parent in self.trial_pids:
                self.trial_pids.add(pid)
            elif _works_for_us(pid):
                self._helper_pids.add(pid)
        self._seen_pids = running

    def _read_counters(self) -> Load:
        """Read the kernel's running totals."""
        counters = Load()
        # psutil drops the cores' numbers from this file, so its list is shifted wherever a core is offline.
        names = {f"cpu{core}" for core in self.allowed}
        tick_s = 1 / os.sysconf("SC_CLK_TCK")
        for line in _read("/proc/stat").splitlines():
            name, _, figures = line.partition(" ")
            if name in names:
                ticks = [int(figure) for figure in figures.split()]
                counters.busy_s += sum(ticks[:3]) * tick_s  # These are user, nice and system time.
                counters.stolen_s += sum(ticks[7:8]) * tick_s

        # Throttling is counted for a whole socket, and the first and the last core cover two of them.
        for core in {*self.allowed[:1], *self.allowed[-1:]}:
            throttled_ms = int(_read(_THROTTLED_MS.format(core)) or 0)
            counters.slowed_s[Slowdown("thermal throttling", f"core {core}")] = throttled_ms / 1000
        for pid in self.trial_pids:
            counters.waited_s |= _run_queue_waits(pid)
        return counters


def _family_s_between(before: Mapping[int, _ProcessTime], after: Mapping[int, _ProcessTime], pids: set[int]) -> float:
    """Return the CPU time that these processes and their children used between two readings."""
    living = pids & after.keys()
    cpu_s = sum(after[pid].own_s + after[pid].children_s for pid in living)
    for pid in pids & before.keys():
        # All the time of one that has ended is now in its parent's, so its earlier part must come off there too.
        if pid in living or before[pid].parent in living:
            cpu_s -= before[pid].own_s + before[pid].children_s
    return cpu_s


def _own_s_between(before: Mapping[int, _ProcessTime], after: Mapping[int, _ProcessTime], pids: set[int]) -> float:
    """Return the CPU time that these processes used themselves between two readings.

    A shell or `init` also waits for strangers, and is then credited with their whole lives at once. Counted as ours,
    that would hide all other work in the stretch.
    """
    cpu_s = sum(after[pid].own_s for pid in pids & after.keys())
    return cpu_s - sum(before[pid].own_s for pid in pids & after.keys() & before.keys())


def _growth(before: Mapping[K, float], after: Mapping[K, float]) -> dict[K, float]:
    """Return how much each counter has grown from `before` to `after`."""
    return {key: total - before.get(key, 0) for key, total in after.items()}


def _process_time(pid: int) -> _ProcessTime | None:
    """Read a process's parent and CPU time, or return None if it has gone."""
    try:
        process = psutil.Process(pid)
        with process.oneshot():
            times = process.cpu_times()
            return _ProcessTime(process.ppid(), times.user + times.system, times.children_user + times.children_system)
    except psutil.Error:
        return None


def _works_for_us(pid: int) -> bool:
    """Return whether the process is Ray's, or a network file system's kernel thread."""
    try:
        process = psutil.Process(pid)
        if process.ppid() == KERNEL_THREADS_PARENT and _FILE_SYSTEM_THREAD.match(process.name()):
            return True
        command = " ".join(process.cmdline())
    except psutil.Error:
        return False
    return bool(_RAY_COMMAND.search(command))


def _run_queue_waits(pid: int) -> dict[str, float]:
    """Return the seconds that each thread of a process has waited for a core, which psutil does not tell."""
    waited_s = {}
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):  # noqa: PTH208
            figures = _read(f"/proc/{pid}/task/{thread}/schedstat").split()
            if figures:
                waited_s[thread] = int(figures[1]) / 1e9
    return waited_s


def _read(path: str) -> str:
    try:
        return Path(path).read_bytes().decode(errors="replace")
    except OSError:
        return ""
