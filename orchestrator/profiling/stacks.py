"""Samples a thread's stack, and charges its wall time to the user's lines. Frames are listed innermost first."""

import functools
import gc
import sys
import threading
import time
from collections.abc import Callable, Collection, Sequence
from types import CodeType, FrameType

from orchestrator.spec.causes import cause_of_file, cause_of_site
from orchestrator.spec.profile import Kind, Place
from orchestrator.trial.frames import is_users, outward

INTERVAL_S = 0.004
NOWHERE: Place = ("", 0)
_SAVES = {"save", "save_file", "save_model", "save_weights", "save_pretrained", "save_state", "save_checkpoint"}
_SAVES |= {"_save_checkpoint", "_save_model"}
_SAVERS = ("/torch/", "/safetensors/", "/transformers/", "/accelerate/", "lightning", "keras/", "/deepspeed/")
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
"""What a thread is doing, by a part of the name of a file that it runs."""


def sample_thread(on_sample: Callable[[list[FrameType], float], None]) -> None:
    """From now on, call `on_sample` every few milliseconds with this thread's frames and the seconds since the last."""
    thread = threading.get_ident()

    def run() -> None:
        sampled_at = time.perf_counter()
        while True:
            frames = frames_of(thread)
            if not frames:
                return
            now = time.perf_counter()
            on_sample(frames, now - sampled_at)
            sampled_at = now
            del frames  # They would keep the thread's variables alive meanwhile.
            time.sleep(INTERVAL_S)

    threading.Thread(target=run, daemon=True).start()


def frames_of(thread: int) -> list[FrameType]:
    """Return the frames of the thread with this id, or none if it has ended.

    Python 3.11 can deadlock if it collects garbage while it lists the threads' frames, so that is put off meanwhile.
    See https://github.com/python/cpython/issues/106883.
    """
    puts_off_collection = sys.version_info < (3, 12) and gc.isenabled()
    if puts_off_collection:
        gc.disable()
    try:
        innermost = sys._current_frames().get(thread)  # noqa: SLF001 (documented)
    finally:
        if puts_off_collection:
            gc.enable()
    return list(outward(innermost))


def users_line(frames: Sequence[FrameType]) -> Place:
    """Return the innermost line of the user's among these frames."""
    return _line_of(_users(frames))


def charged(frames: list[FrameType], validating: bool, loop: Collection[CodeType]) -> list[tuple[Place, Kind]]:
    """Return the lines that one sample is charged to, each with the kind of work.

    Saving outranks validation, and that outranks loading. Otherwise the innermost frame with a role decides. There
    can be two lines: the one that does the work, and the one that asks for it. `loop` is the code that was on the stack
    when the last step ended, which is the training loop and its callers.
    """
    roles = [_role(frame.f_code) for frame in frames]
    if "save" in roles:  # at the call, and not in a file object of the user's
        return [(users_line(frames[_outermost(roles, "save") :]), "checkpoint")]
    if validating:
        return [(line, "validation") for line in _validation_lines(frames, roles, loop)]
    if "input" in roles:
        return [(line, "input") for line in _input_lines(frames, roles)]
    innermost_role = next((role for role in roles if role), "compute")
    if innermost_role != "compute" and cause_of_site(innermost_role):  # sync, backward, or a cause's own package
        return [(users_line(frames), innermost_role)]
    return [(line, "compute") for line in _compute_lines(frames, roles, loop)]


def _validation_lines(frames: list[FrameType], roles: list[str | None], loop: Collection[CodeType]) -> set[Place]:
    """Return the line where the training loop hands over to validation, and none inside the model.

    If a trainer runs the loop, that line is only `fit`. Then add the line in the user's function that it calls.
    """
    in_loop = (index for index, frame in enumerate(frames) if roles[index] == "user" and frame.f_code in loop)
    handover = next(in_loop, len(frames))
    lines = {_line_of(frames[handover:])}
    called_by_trainer = _users(frames[:handover])
    if called_by_trainer and roles[handover - 1] is None:
        lines.add(_line_of(called_by_trainer[-1:]))
    return lines


def _input_lines(frames: list[FrameType], roles: list[str | None]) -> set[Place]:
    """Return the innermost and the outermost user line inside the loader, or with none the line that fetches."""
    inside_loader = _users(frames[: _outermost(roles, "input")])
    if not inside_loader:
        return {users_line(frames)}
    return {_line_of(inside_loader), _line_of(inside_loader[-1:])}


def _compute_lines(frames: list[FrameType], roles: list[str | None], loop: Collection[CodeType]) -> set[Place]:
    """Return the innermost user line and, if it is outside a model, the training loop's line that led to it."""
    users = _users(frames)
    lines = {_line_of(users)}
    in_loop = [frame for frame in users if frame.f_code in loop]
    if in_loop and "compute" not in roles:
        lines.add(_line_of(in_loop))
    return lines


def _users(frames: Sequence[FrameType]) -> list[FrameType]:
    return [frame for frame in frames if _role(frame.f_code) == "user"]


def _line_of(frames: Sequence[FrameType]) -> Place:
    return (frames[0].f_code.co_filename, frames[0].f_lineno or 0) if frames else NOWHERE


def _outermost(roles: list[str | None], role: str) -> int:
    return len(roles) - 1 - roles[::-1].index(role)


@functools.cache
def _role(code: CodeType) -> str | None:
    """Return `user`, `save`, a kind of work, or None for code that tells nothing."""
    file = code.co_filename
    if is_users(file):
        return "user"
    if code.co_name in _SAVES and any(library in file for library in _SAVERS):
        return None if "/autograd/" in file else "save"
    cause = cause_of_file(file)
    if cause:
        return cause.name
    return next((kind for part, kind in _DOING.items() if part in file), None)
