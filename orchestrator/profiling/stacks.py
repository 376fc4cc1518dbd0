"""Samples a thread's stack, and charges its wall time to the user's lines."""

import functools
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FrameType

from orchestrator.spec.profile import Kind, Place
from orchestrator.trial.frames import is_users

INTERVAL_S = 0.004
NOWHERE: Place = ("", 0)
_SAVES = {"save", "save_file", "save_model", "save_weights", "save_pretrained", "save_state", "save_checkpoint"}
_SAVES |= {"_save_checkpoint", "_save_model"}
_SAVERS = ("/torch/", "/safetensors/", "/transformers/", "/accelerate/", "lightning", "keras/", "/deepspeed/")
# The innermost of these decides what a thread is doing.
_DOING: dict[str, Kind] = {
    "torch/utils/data/": "input",
    "measure/feed.py": "input",
    "tensorflow/python/data/": "input",
    "torch/distributed/distributed_c10d.py": "sync",
    "torch/distributed/_functional_collectives.py": "sync",
    "torch/distributed/fsdp/": "sync",
    "torch/nn/parallel/": "sync",
    "probe/torch/gradient_sync.py": "sync",
    "torch/autograd/": "backward",
    "torch/nn/modules/module.py": "compute",
}


def sample_thread(on_sample: Callable[[list[FrameType], float], None]) -> None:
    """From now on, with this thread's frames, the innermost first, and the seconds that they stand for."""
    thread = threading.get_ident()

    def run() -> None:
        before = time.perf_counter()
        while frame := sys._current_frames().get(thread):  # noqa: SLF001 (documented)
            now = time.perf_counter()
            on_sample(list(outward(frame)), now - before)
            before, frame = now, None
            time.sleep(INTERVAL_S)

    threading.Thread(target=run, daemon=True).start()


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def own(frames: list[FrameType] | Iterator[FrameType]) -> list[FrameType]:
    return [frame for frame in frames if _role(frame.f_code) == "own"]


def place(frames: list[FrameType]) -> Place:
    """Of the innermost."""
    return (frames[0].f_code.co_filename, frames[0].f_lineno or 0) if frames else NOWHERE


def caller() -> Place:
    """The user's line that has led here."""
    return place(own(outward(sys._getframe())))  # noqa: SLF001 (documented)


def charged(frames: list[FrameType], validating: bool, loop: Collection[CodeType]) -> list[tuple[Place, Kind]]:
    """`loop` is the code that was on the stack when the last step ended."""
    roles = [_role(frame.f_code) for frame in frames]
    if "save" in roles:  # at the call, and not in a file object of the user's
        return [(place(own(frames[len(roles) - roles[::-1].index("save") :])), "checkpoint")]
    if validating:  # where the training loop hands over, and not in the model
        at = next((n for n, frame in enumerate(frames) if roles[n] == "own" and frame.f_code in loop), len(frames))
        # Where a trainer runs the loop, that line is `fit`, so the hook of the user's that it calls stands beside it.
        hook = own(frames[:at])[-1:] if at and roles[at - 1] is None else []
        return [(each, "validation") for each in {place(frames[at:]), place(hook or frames[at:])}]
    if "input" in roles:
        inside = own(frames[: len(roles) - roles[::-1].index("input")])
        # The line that takes the time, and the line of the data set that asks for it.
        return (
            [(each, "input") for each in {place(inside), place(inside[-1:])}]
            if inside
            else [(place(own(frames)), "input")]
        )
    doing = next((role for role in roles if role), "own")
    if doing in ("sync", "backward"):
        return [(place(own(frames)), "sync" if doing == "sync" else "backward")]
    # Outside the model, the training loop's line that asks for the work stands beside the line that does it.
    asking = [] if "compute" in roles else [frame for frame in own(frames) if frame.f_code in loop]
    return [(each, "compute") for each in {place(own(frames)), place(asking or own(frames))}]


@functools.cache
def _role(code: CodeType) -> str | None:
    if is_users(code.co_filename):
        return "own"
    if code.co_name in _SAVES and any(library in code.co_filename for library in _SAVERS):
        return "save" if "/autograd/" not in code.co_filename else None
    return next((kind for part, kind in _DOING.items() if part in code.co_filename), None)
