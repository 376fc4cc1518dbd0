"""Finds out what happened to a process that left no report."""

import contextlib
import re
import signal
from pathlib import Path
from typing import NamedTuple

from orchestrator.spec.report import Status
from orchestrator.trial.frames import is_users
from orchestrator.trial.hangs import can_wait

_FRAME = re.compile(r'File "(.+)", line (\d+) in (.+)')
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_PEERS = "measure/peers.py"


class _Frame(NamedTuple):
    file: str
    line: str
    function: str


def kernel_oom_kills() -> int:
    """Return how many processes the kernel has killed for lack of memory since it started."""
    with contextlib.suppress(OSError):
        counter = re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)
        if counter:
            return int(counter[1])
    return 0


def silent_death(code: int, out_of_memory: bool, log: str) -> tuple[Status, str]:
    """Return the status and the error of a process that ended with this exit code and no report."""
    if code == -signal.SIGKILL and out_of_memory:
        return "oom", "killed by the kernel, which was out of memory"
    how = f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code} before it was timed"
    return "failed", how + last_output(log)


def last_output(log: str) -> str:
    """Return the end of a log, worded to be appended to an error, or nothing if the log is empty."""
    lines = _COLOUR.sub("", log).strip().splitlines()
    last = "\n".join(lines[-10:])[-2000:]
    return f"\nIts last output:\n{last}" if last else ""


def where_stuck(stacks: str) -> tuple[str, bool]:
    """Read faulthandler's dump. Return a phrase for where the process was, and whether it waited for another rank."""
    # The dump has a paragraph for each thread, with the main thread last and the innermost frame first.
    threads = []
    for paragraph in stacks.split("\n\n"):
        frames = [_Frame(*fields) for fields in _FRAME.findall(paragraph)]
        if frames:
            threads.append(frames)
    if not threads:
        return "not answering", False

    # Under TensorFlow the user's Python runs in other threads than the one that waits for the step.
    for frames in reversed(threads):
        if is_users(frames[0].file):
            return _describe(frames[0]), False

    main = threads[-1]
    in_framework_wait = can_wait(main[0].file)
    in_our_barrier = any(_PEERS in frame.file for frame in main)
    users_frames = [frame for frame in main if is_users(frame.file)]
    shown = users_frames[0] if users_frames else main[0]
    return _describe(shown), in_framework_wait or in_our_barrier


def _describe(frame: _Frame) -> str:
    return f"in {frame.function} ({Path(frame.file).name}, line {frame.line})"
