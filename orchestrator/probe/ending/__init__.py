"""Ends a trial where training ends, so that what follows it, such as an upload, never runs.

Tracing the script would slow it. Instead, as the user's files are compiled, each loop or call that may train is put
inside a `with Training():` block. When such a block is left after the first step, the stack tells whether more training
can come: an enclosing loop, or a later statement that may train. If none can, the trial is over. Trainers' own
end-of-training callbacks run inside `fit`, so they are met in the same way.
"""

import os
import runpy
import sys
import threading
from collections.abc import Callable
from functools import partial
from importlib.machinery import SourceFileLoader
from types import FrameType, TracebackType
from typing import Any, NoReturn

from orchestrator.patching import around, on_import
from orchestrator.probe.ending import reading
from orchestrator.probe.steps import Probe
from orchestrator.profiling.stacks import outward
from orchestrator.trial.frames import PACKAGE, is_users

_CALLBACKS = {
    "transformers.trainer_callback": "CallbackHandler",
    "keras.src.callbacks.callback_list": "CallbackList",
    "tf_keras.src.callbacks": "CallbackList",
}
_LIGHTNING = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_OUR_CALLERS = (f"{PACKAGE}/probe/script.py", f"{PACKAGE}/executors/")


class _Watched:
    """The trial of this process, once it has one."""

    probe: Probe | None = None
    end: Callable[[BaseException | None], NoReturn]
    process_and_thread = (0, 0)


class Training:
    """Stands around each statement of the user's that may train."""

    def __enter__(self) -> None:
        self._steps = len(_Watched.probe.done) if _Watched.probe else 0

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        steps = len(_Watched.probe.done) if _Watched.probe else 0
        # An error that did not come from training is the script's to handle.
        if steps and (not error or steps > self._steps) and not isinstance(error, GeneratorExit):
            _end_unless_more_can_come(sys._getframe(1), error)  # noqa: SLF001 (documented)


def mark_statements() -> None:
    """From now on, for the script itself and for the user's modules. Call it before the patched sources are set up."""

    def compile_module(original: Any, loader: Any, source: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        marked = reading.marked(source, path, __name__) if is_users(str(path)) else None
        return original(loader, marked or source, path, *args, **kwargs)

    def get_code(original: Any, loader: Any, name: str) -> Any:
        """A cached compilation has no marks."""
        source = loader.get_data(loader.path) if is_users(loader.path) else b""
        return (
            loader.source_to_code(source, loader.path) if reading.mentions_training(source) else original(loader, name)
        )

    def compile_script(source: bytes, path: str, mode: str) -> Any:
        return compile(reading.marked(source, path, __name__, is_script=True) or source, path, mode, dont_inherit=True)

    around(SourceFileLoader, "source_to_code", compile_module)
    around(SourceFileLoader, "get_code", get_code)
    vars(runpy)["compile"] = compile_script


def watch(probe: Probe, end: Callable[[BaseException | None], NoReturn]) -> None:
    """`end` is called when training is over in this thread, with the error that ended it, if one did."""
    _Watched.probe, _Watched.end = probe, end
    _Watched.process_and_thread = (os.getpid(), threading.get_ident())

    def training_ends(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if probe.done:
            _end_unless_more_can_come(sys._getframe(), None)  # noqa: SLF001 (documented)
        return original(*args, **kwargs)

    def hook(class_name: str, method: str, module: Any) -> None:
        around(getattr(module, class_name), method, training_ends)

    for module, class_name in _CALLBACKS.items():
        on_import(module, partial(hook, class_name, "on_train_end"))
    for module in _LIGHTNING:
        on_import(module, partial(hook, "_FitLoop", "on_run_end"))


def _end_unless_more_can_come(frame: FrameType, error: BaseException | None) -> None:
    if (os.getpid(), threading.get_ident()) != _Watched.process_and_thread:
        return
    frames = []
    for each in outward(frame):
        if each.f_code.co_filename.startswith(_OUR_CALLERS):
            break
        if not each.f_code.co_filename.startswith((PACKAGE, "<frozen")):
            frames.append(each)
    if not reading.may_train_again(frames, left=frame):
        _Watched.end(None if _is_a_normal_end(error, frames) else error)


def _is_a_normal_end(error: BaseException | None, frames: list[FrameType]) -> bool:
    """Scripts also leave their loop by `sys.exit(0)`, by running out of data, or by an exception of their own."""
    if isinstance(error, SystemExit):
        return not error.code
    if error is None or isinstance(error, StopIteration):
        return True
    return reading.is_caught_on_purpose(error, frames)
