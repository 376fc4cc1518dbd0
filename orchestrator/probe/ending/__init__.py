"""Ends a trial where training ends, so that what follows it, such as an upload, never runs.

Tracing the script would slow it. Instead, as the user's files are compiled, each loop or call that may train is put
inside a `with Training():` block. When such a block is left after the first step, the stack tells whether more training
can come: an enclosing loop, or a later statement that may train. If none can, the trial is over. Trainers' own
end-of-training callbacks run inside `fit`, so they are met in the same way.

A branch that a profile has forced may leave the loop long before the real run would. Then nothing that follows may run.
"""

import ast
import os
import runpy
import sys
import threading
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import FrameType, TracebackType
from typing import Any, NoReturn

from orchestrator.entry_points import MODULE_CODE, Layer
from orchestrator.patching import around, around_when_imported
from orchestrator.probe.ending import rare_work, reading
from orchestrator.probe.steps import Probe
from orchestrator.profiling.branches import Branches
from orchestrator.trial.frames import PACKAGE, is_users, outward

_TRAINERS_ENDS = (
    "transformers.trainer_callback:CallbackHandler.on_train_end",
    "keras.src.callbacks.callback_list:CallbackList.on_train_end",
    "tf_keras.src.callbacks:CallbackList.on_train_end",
    "lightning.pytorch.loops.fit_loop:_FitLoop.on_run_end",
    "pytorch_lightning.loops.fit_loop:_FitLoop.on_run_end",
)
_OUR_CALLERS = (f"{PACKAGE}/probe/interpreter.py", f"{PACKAGE}/executors/")


class _Watched:
    """The trial of this process, once it has one."""

    probe: Probe | None = None
    end: Callable[[BaseException | None], NoReturn]
    process_and_thread = (0, 0)
    branches: Branches | None = None
    """Those of a profile that looks for rare work."""


class Training:
    """A context manager put around each user statement that may train. Its exit ends the trial if training is over."""

    def __enter__(self) -> None:
        self._steps = len(_Watched.probe.done) if _Watched.probe else 0

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        steps = len(_Watched.probe.done) if _Watched.probe else 0
        if steps > self._steps + 1 and not isinstance(error, GeneratorExit):
            _end_if_forced_to_leave(None if isinstance(error, SystemExit) else error)
        # An error that did not come from training is the script's to handle.
        if steps and (not error or steps > self._steps) and not isinstance(error, GeneratorExit):
            _end_unless_more_can_come(sys._getframe(1), error)  # noqa: SLF001 (documented)


def mark_statements() -> None:
    """From now on, put `with Training():` into the script and the user's modules as they are compiled."""

    def compile_module(original: Any, loader: Any, source: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if is_users(str(path)) and isinstance(source, bytes) and _needs_marks(source):
            source = _marked(source, str(path), is_script=False)
        return original(loader, source, path, *args, **kwargs)

    def module_code(proceed: Any, loader: Any, name: str) -> Any:
        """Compile a module that may train from its source, since a cached compilation has no marks."""
        source = loader.get_data(loader.path) if is_users(loader.path) else b""
        if _needs_marks(source):
            return loader.source_to_code(source, loader.path)
        return proceed(loader, name)

    def compile_script(source: bytes, path: str, mode: str) -> Any:
        return compile(_marked(source, path, is_script=True), path, mode, dont_inherit=True)

    around(SourceFileLoader, "source_to_code", compile_module)
    MODULE_CODE.intercept(Layer.PROBE, module_code)
    vars(runpy)["compile"] = compile_script  # It shadows the built-in for runpy alone, so there is nothing to wrap.


def _needs_marks(source: bytes) -> bool:
    return reading.mentions_training(source) or (bool(_Watched.branches) and rare_work.may_hold_branches(source))


def _marked(source: bytes, path: str, is_script: bool) -> ast.Module:
    tree = ast.parse(source, path)
    if _Watched.branches:
        rare_work.mark(tree, path)
    if is_script or reading.mentions_training(source):
        reading.mark_training(tree, __name__, is_script)
    return tree


def watch(probe: Probe, end: Callable[[BaseException | None], NoReturn]) -> None:
    """Call `end` when training is over in this thread, with the error that ended it, if one did."""
    _Watched.probe = probe
    _Watched.end = end
    _Watched.process_and_thread = (os.getpid(), threading.get_ident())
    _Watched.branches = probe.journal.branches if probe.journal else None
    if _Watched.branches:
        rare_work.install(_Watched.branches, _end_if_forced_to_leave)

    def training_ends(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if probe.done:
            _end_unless_more_can_come(sys._getframe(), None)  # noqa: SLF001 (documented)
        return original(*args, **kwargs)

    steps_at_start: dict[int, int] = {}

    def ignite_fires(original: Any, engine: Any, event: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Meet the `COMPLETED` of an engine that has trained, and not that of an evaluator."""
        name = getattr(event, "name", None)
        if name == "STARTED":
            steps_at_start[id(engine)] = len(probe.done)
        elif name == "COMPLETED" and len(probe.done) > steps_at_start.get(id(engine), 0):
            _end_unless_more_can_come(sys._getframe(), None)  # noqa: SLF001 (documented)
        return original(engine, event, *args, **kwargs)

    for reference in _TRAINERS_ENDS:
        around_when_imported(reference, training_ends)
    around_when_imported("ignite.engine.engine:Engine._fire_event", ignite_fires)


def _end_if_forced_to_leave(error: BaseException | None = None) -> None:
    """End the trial if a loop is being left in the very step in which one of its branches was forced."""
    in_training_thread = (os.getpid(), threading.get_ident()) == _Watched.process_and_thread
    if in_training_thread and _Watched.branches and _Watched.branches.forced_now():
        _Watched.end(error)


def _end_unless_more_can_come(frame: FrameType, error: BaseException | None) -> None:
    """End the trial, unless the user's or a library's frames from this one outward may train again."""
    if (os.getpid(), threading.get_ident()) != _Watched.process_and_thread:
        return
    frames = []
    for caller in outward(frame):
        file = caller.f_code.co_filename
        if file.startswith(_OUR_CALLERS):
            break
        if not file.startswith((PACKAGE, "<frozen")):
            frames.append(caller)
    has_forced = bool(_Watched.branches and _Watched.branches.forced_steps)
    if not reading.may_train_again(frames, left=frame, in_loops_only=has_forced):
        _Watched.end(None if _is_a_normal_end(error, frames) else error)


def _is_a_normal_end(error: BaseException | None, frames: list[FrameType]) -> bool:
    """Return whether the loop was left on purpose, be it by `sys.exit(0)`, the data's end or a user's exception."""
    if isinstance(error, SystemExit):
        return not error.code
    if error is None or isinstance(error, StopIteration):
        return True
    return reading.is_caught_on_purpose(error, frames)
