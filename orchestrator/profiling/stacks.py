"""Samples a thread's stack, and charges its wall time to the user's lines. Frames are listed innermost first."""

import functools
import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Sequence
from types import CodeType, FrameType

from orchestrator.spec.call_tree import FRAMEWORKS
from orchestrator.spec.causes import cause_of_file, cause_of_site
from orchestrator.spec.profile import Kind, Place
from orchestrator.trial.frames import PACKAGE, is_installed, is_users, outward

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
    "torch/autograd/__init__.py": "backward",
    "torch/nn/modules/module.py": "compute",
}
"""What a thread is doing, by a part of the name of a file that it runs."""
_PROBES_OWN_WAITS = ("GradientSync._gradients_ready", "Peers.collect")
_putting_off_collection: set[int] = set()
"""The threads for whose sake garbage collection is off just now."""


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

    Python 3.11 collects garbage whenever it makes an object, so that is put off meanwhile. While it lists the threads'
    frames, a collection can deadlock (https://github.com/python/cpython/issues/106883). While it makes a caller's
    frame, a finalizer can let that thread run on and return, and reading the freed frame then crashes the process.
    """
    puts_off_collection = sys.version_info < (3, 12) and gc.isenabled()
    if puts_off_collection:
        _putting_off_collection.add(threading.get_ident())
        gc.disable()
    try:
        return list(outward(sys._current_frames().get(thread)))  # noqa: SLF001 (documented)
    finally:
        if puts_off_collection:
            gc.enable()
            _putting_off_collection.discard(threading.get_ident())


def _collect_in_child() -> None:
    """Turn collection on again after a fork, if the thread that would have done so was left behind."""
    if _putting_off_collection:
        _putting_off_collection.clear()
        gc.enable()


os.register_at_fork(after_in_child=_collect_in_child)


def users_line(frames: Sequence[FrameType]) -> Place:
    """Return the innermost line of the user's among these frames."""
    return _line_of(_users(frames))


def blamed_line(frames: Sequence[FrameType], handover: Place | None) -> Place:
    """Return the innermost line of the user's, or if that only hands over to a library's loop, the library's."""
    line = users_line(frames)
    if line != handover:
        return line
    return _line_of([frame for frame in frames if can_be_blamed(frame.f_code.co_filename)])


@functools.cache
def can_be_blamed(file: str) -> bool:
    """Return whether a file is the user's, or of a library other than the frameworks."""
    return is_users(file) or (is_installed(file) and not any(f"-packages/{name}/" in file for name in FRAMEWORKS))


def waits_for_probe(frames: Sequence[FrameType]) -> bool:
    """Return whether the probe itself is communicating, as it does for a script that syncs no gradients."""
    codes = (frame.f_code for frame in frames)
    return any(code.co_qualname in _PROBES_OWN_WAITS and code.co_filename.startswith(PACKAGE) for code in codes)


def saving_frames(frames: Sequence[FrameType]) -> list[FrameType]:
    """Return those of the frames that run a library's function which saves a checkpoint."""
    return [frame for frame in frames if _role(frame.f_code) == "save"]


def charged(
    frames: list[FrameType], validating: bool, loop: Collection[CodeType], handover: Place | None = None
) -> list[tuple[Place, Kind]]:
    """Return the lines that one sample is charged to, each with the kind of work.

    Saving outranks validation, and that outranks loading. Otherwise the innermost frame with a role decides. There
    can be two lines: the one that does the work, and the one that asks for it. `loop` is the code that was on the stack
    when the last step ended, which is the training loop and its callers. `handover` is the user's line that started a
    library's loop, if one runs.
    """
    if waits_for_probe(frames):
        return [(NOWHERE, "sync")]
    roles = [_role(frame.f_code) for frame in frames]
    if "save" in roles:  # at the call, and not in a file object of the user's
        return [(blamed_line(frames[_outermost(roles, "save") + 1 :], handover), "checkpoint")]
    if validating:
        return [(line, "validation") for line in _validation_lines(frames, roles, loop, handover)]
    if "input" in roles:
        return [(line, "input") for line in _input_lines(frames, roles) or {blamed_line(frames, handover)}]
    innermost_role = next((role for role in roles if role), "compute")
    line = blamed_line(frames, handover)
    if innermost_role != "compute" and cause_of_site(innermost_role):  # sync, backward, or a cause's own package
        return [(line, innermost_role)]
    # Outside a model, the training loop's line that led to the work is charged too.
    asking = users_line([frame for frame in frames if frame.f_code in loop])
    if "compute" in roles or asking in (line, handover, NOWHERE):
        return [(line, "compute")]
    return [(line, "compute"), (asking, "compute")]


def _validation_lines(
    frames: list[FrameType], roles: list[str | None], loop: Collection[CodeType], handover: Place | None
) -> set[Place]:
    """Return the line where the training loop turns to validation, and none inside the model.

    If a trainer runs the loop, add the line in the user's function that it calls.
    """
    in_loop = [frame for frame in frames if frame.f_code in loop]
    lines = {blamed_line(in_loop, handover)}
    users_in_loop = _users(in_loop)
    turn = frames.index(users_in_loop[0]) if users_in_loop else len(frames)
    called_by_trainer = _users(frames[:turn])
    if called_by_trainer and roles[turn - 1] is None:
        lines.add(_line_of(called_by_trainer[-1:]))
    return lines


def _input_lines(frames: list[FrameType], roles: list[str | None]) -> set[Place]:
    """Return the innermost and the outermost user line inside the loader, if it has any."""
    inside_loader = _users(frames[: _outermost(roles, "input")])
    return {_line_of(inside_loader), _line_of(inside_loader[-1:])} if inside_loader else set()


def _users(frames: Sequence[FrameType]) -> list[FrameType]:
    return [frame for frame in frames if _role(frame.f_code) == "user"]


def _line_of(frames: Sequence[FrameType]) -> Place:
    return (frames[0].f_code.co_filename, frames[0].f_lineno or 0) if frames else NOWHERE


def _outermost(roles: list[str | None], role: str) -> int:
    return len(roles) - 1 - roles[::-1].index(role)


def _role(code: CodeType) -> str | None:
    """Return `user`, `save`, a kind of work, or None for code that tells nothing."""
    return _role_by_name(code.co_filename, code.co_name)  # Code is slow to hash, and equal code may be in two files.


@functools.cache
def _role_by_name(file: str, function: str) -> str | None:
    if is_users(file):
        return "user"
    if function in _SAVES and any(library in file for library in _SAVERS):
        return None if "/autograd/" in file else "save"
    cause = cause_of_file(file)
    if cause:
        return cause.name
    return next((kind for part, kind in _DOING.items() if part in file), None)
