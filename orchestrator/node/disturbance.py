"""Notices what slows a trial from outside: other work on its cores or GPUs, a hypervisor, and throttling.

It looks on from the node's own process, so it adds nothing to a rank's step.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import psutil

from orchestrator.accelerators import ACCELERATOR
from orchestrator.spec.hardware import Disturbance

LOOK_S = 0.25
SHORTEST_S = 0.45  # The kernel counts in hundredths of a second, so less says nothing.
NOTABLE_CORES = 0.15
NOTABLE_DELAY = 0.05  # of the time: as much as a verdict calls the same
NOTABLE_SHARE = 0.1  # of a GPU's time or memory
CROWDED = 1 / 3  # Others that use this much of the cores slow a computing trial through the caches and sibling threads.
THROTTLED_MS = "/sys/devices/system/cpu/cpu{}/thermal_throttle/package_throttle_total_time_ms"
_RAY = re.compile(r"^ray(::|-)|-packages/ray/|orchestrator\.executors\.ray\.driver")

Amounts = dict[tuple[str, str], float]
"""Seconds, by what they were spent on and where."""


class DisturbanceMonitor:
    """Make it before the trial's processes start, and call `look` often while they run."""

    def __init__(self, launcher: int, gpus: Sequence[str]) -> None:
        self._cores = _Cores(launcher)
        self._gpus = [ACCELERATOR.monitor(name, NOTABLE_SHARE) for name in gpus]
        self._looks: list[tuple[float, Amounts]] = [(time.monotonic(), {})]

    def look(self) -> None:
        if (span_s := (now := time.monotonic()) - self._looks[-1][0]) >= LOOK_S:
            amounts = self._cores.since_last()
            for gpu in self._gpus:
                amounts |= {(what, gpu.name): share * span_s for what, share in gpu.shares(self._cores.trial)}
            self._looks.append((now, amounts))

    def memory_held(self) -> str:
        """What others held of the GPUs as the trial started, if that could have left it short."""
        return ", ".join(f"{gpu.held:.0%} of {gpu.name}" for gpu in self._gpus if gpu.held >= NOTABLE_SHARE)

    def found(self, after_s: float, window_s: float) -> tuple[Disturbance, ...]:
        """The worst of each kind, in any stretch as long as the timed window, which began `after_s` into the trial."""
        start = self._looks[0][0] + after_s
        spans = [(end - begin, amounts) for (begin, _), (end, amounts) in pairwise(self._looks) if end > start]
        needed_s = max(SHORTEST_S, min(window_s, sum(span_s for span_s, _ in spans) - 1e-6))
        found: list[Disturbance] = []
        for first in range(len(spans)):
            total: Amounts = {}
            total_s = 0.0
            for span_s, amounts in spans[first:]:
                total |= {key: total.get(key, 0) + amount for key, amount in amounts.items()}
                if (total_s := total_s + span_s) >= needed_s:
                    found += self._judge({key: amount / total_s for key, amount in total.items()})
                    break
        return tuple({each.what: each for each in sorted(found, key=lambda each: each.share)}.values())

    def _judge(self, rates: Amounts) -> Iterator[Disturbance]:
        """Others' use of the cores counts where the trial was kept waiting, since a large machine has room for both."""
        busy, ours, trial, stolen = (rates.pop((name, ""), 0.0) for name in ("busy", "ours", "trial", "stolen"))
        waited = max((rates.pop(key) for key in list(rates) if key[0] == "waited"), default=0)
        others, cores = busy - ours, len(self._cores.allowed)
        crowded = not self._gpus and trial > 0.5 and others >= CROWDED * cores
        if others >= NOTABLE_CORES and (waited >= NOTABLE_DELAY or crowded):
            share = max(min(waited, others), NOTABLE_DELAY)
            yield Disturbance("other processes on the cores", share, f"{others:.1f} of {cores} cores")
        if stolen >= NOTABLE_CORES and (share := stolen / (stolen + busy)) >= NOTABLE_DELAY:
            yield Disturbance("stolen CPU time", share, f"{share:.0%} of the time")
        for (what, where), share in rates.items():
            if share >= NOTABLE_SHARE:
                yield Disturbance(what, share, f"{min(share, 1):.0%} of the time on {where}")


class _Cores:
    """Others' use is what is left of the cores' own counts, since a container hides their processes."""

    def __init__(self, launcher: int) -> None:
        self.allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        self.trial = {launcher}
        with contextlib.suppress(psutil.Error):  # It is the guard's monitor, whose child forks the ranks.
            self.trial |= {child.pid for child in psutil.Process(launcher).children()}
        self._helpers = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
        self._seen = set(psutil.pids())
        self._helpers |= {pid for pid in self._seen if _is_rays(pid)}
        self._used: dict[int, tuple[int, float]] = {}
        self._counts: Amounts = {}
        self.since_last()

    def since_last(self) -> Amounts:
        pids = set(psutil.pids())
        for pid in sorted(pids - self._seen):
            if (found := _parent_and_cpu_s(pid)) and found[0] in self.trial:
                self.trial.add(pid)
            elif _is_rays(pid):
                self._helpers.add(pid)
        used = {pid: found for pid in (self.trial | self._helpers) & pids if (found := _parent_and_cpu_s(pid))}
        counts = self._read_counts()
        amounts = {key: count - self._counts.get(key, 0) for key, count in counts.items()}
        for name, group in (("trial", self.trial), ("ours", self.trial | self._helpers)):
            # The time of one that has ended is now in its parent's.
            before = (s for pid, (parent, s) in self._used.items() if pid in group and (pid in used or parent in used))
            amounts[name, ""] = sum(cpu_s for pid, (_, cpu_s) in used.items() if pid in group) - sum(before)
        self._seen, self._used, self._counts = pids, used, counts
        return amounts

    def _read_counts(self) -> Amounts:
        names = {f"cpu{core}" for core in self.allowed}
        rows = [row for row in map(str.split, _read("/proc/stat").splitlines()) if row and row[0] in names]
        tick_s = 1 / os.sysconf("SC_CLK_TCK")
        counts = {
            ("busy", ""): sum(int(ticks) for row in rows for ticks in row[1:4]) * tick_s,  # user, nice and system
            ("stolen", ""): sum(int(ticks) for row in rows for ticks in row[8:9]) * tick_s,
        }
        for core in {*self.allowed[:1], *self.allowed[-1:]}:  # one in each of two sockets
            counts["thermal throttling", f"core {core}"] = int(_read(THROTTLED_MS.format(core)) or 0) / 1000
        for pid in self.trial:
            with contextlib.suppress(OSError):
                for thread in os.listdir(f"/proc/{pid}/task"):  # noqa: PTH208
                    if figures := _read(f"/proc/{pid}/task/{thread}/schedstat").split():
                        counts["waited", thread] = int(figures[1]) / 1e9
        return counts


def _is_rays(pid: int) -> bool:
    return bool(_RAY.search(_read(f"/proc/{pid}/cmdline")))


def _parent_and_cpu_s(pid: int) -> tuple[int, float] | None:
    """With the time of the children that it has waited for."""
    fields = _read(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return (int(fields[1]), sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")) if fields else None


def _read(path: str) -> str:
    try:
        return Path(path).read_bytes().decode(errors="replace")
    except OSError:
        return ""
