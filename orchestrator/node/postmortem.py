"""What happened to a process that left no report."""

import contextlib
import re
import signal
from pathlib import Path

from orchestrator.spec.report import Status
from orchestrator.trial.frames import is_users

_FRAME = re.compile(r'File "(.+)", line (\d+) in (.+)')
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_WAITS = (
    "torch/autograd/",
    "torch/distributed/",
    "torch/nn/parallel/",
    "torch/cuda/",
    "tensorflow/python/eager/",
    "tensorflow/python/distribute/",
    "measure/peers.py",
)


def kernel_oom_kills() -> int:
    with contextlib.suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0


def silent_death(code: int, out_of_memory: bool, log: str) -> tuple[Status, str]:
    if code == -signal.SIGKILL and out_of_memory:
        return "oom", "killed by the kernel, which was out of memory"
    how = f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code} before it was timed"
    return "failed", how + last_output(log)


def last_output(log: str) -> str:
    last = "\n".join(_COLOUR.sub("", log).strip().splitlines()[-10:])[-2000:]
    return f"\nIts last output:\n{last}" if last else ""


def where_stuck(stacks: str) -> tuple[str, bool]:
    """From faulthandler's dump: the place, and whether the process was only waiting for another rank."""
    threads = [frames for block in stacks.split("\n\n") if (frames := _FRAME.findall(block))]
    if not threads:
        return "it did not answer", False
    main = threads[-1]
    # Under TensorFlow the user's Python runs in other threads than the one that waits for the step.
    busy = next((frames for frames in reversed(threads) if is_users(frames[0][0])), None)
    waiting = busy is None and (
        any(place in main[0][0] for place in _WAITS) or any("measure/peers.py" in file for file, _, _ in main)
    )
    frames = busy or main
    file, line, function = next((frame for frame in frames if is_users(frame[0])), frames[0])
    return f"it was in {function} ({Path(file).name}, line {line})", waiting
