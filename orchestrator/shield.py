"""Keeps an error in one of our hooks from the program that it observes.

A trial should fail when a hook does. A user's own job must not, so a record puts the shield up before it installs any
hook. From then on an error of ours turns all hooks off, and the call that it interrupted goes on as if unhooked.
"""

import contextlib
import traceback
from collections.abc import Callable
from itertools import pairwise
from types import FrameType
from typing import Any


class _State:
    on_error: Callable[[BaseException], None] | None = None
    """It is set while the shield is up."""
    hooks_are_off = False
    is_compiling: Callable[[], bool] = bool
    """Whether a compiler is tracing the present call, which must then see nothing of ours."""
    tidy_up: Callable[[], object] = bool
    """Ends what must not go on without the hooks. While they are off, the job's own thread calls it in their place."""


state = _State()


def put_up(on_error: Callable[[BaseException], None]) -> None:
    """Shield the hooks that are made from now on. `on_error` is told of the first error, and must raise none."""
    state.on_error = on_error


def hook(unshielded: Callable[..., Any]) -> Callable[..., Any]:
    """Return a hook that calls its `original` once and gives that call's outcome, whatever `unshielded` does wrong."""
    if state.on_error is None:
        return unshielded

    def shielded(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if state.is_compiling() or state.hooks_are_off:
            return original(*args, **kwargs)
        call = _Call(original)
        try:
            return unshielded(call, *args, **kwargs)
        except Exception as error:
            if error is call.error or _from_signal_handler(error):
                raise
            fail(error)
            if call.error:
                raise call.error from call.error.__cause__
            if call.returned:
                return call.result
        finally:
            call.error = None  # Its traceback holds this frame, and such a cycle would keep the job's tensors alive.
        return original(*args, **kwargs)

    return shielded


def callback(unshielded: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `unshielded`, and gives None in place of an error or while the hooks are off."""
    if state.on_error is None:
        return unshielded

    def shielded(*args: Any, **kwargs: Any) -> Any:
        if state.hooks_are_off:
            with contextlib.suppress(RuntimeError):
                state.tidy_up()
            return None
        try:
            return unshielded(*args, **kwargs)
        except Exception as error:
            if _from_signal_handler(error):
                raise
            fail(error)
        return None

    return shielded


def fail(error: BaseException) -> None:
    """Turn all hooks off because of this error."""
    was_on = not state.hooks_are_off
    state.hooks_are_off = True
    if was_on and state.on_error:
        state.on_error(error)


class _Call:
    """Stands in for a hook's `original`, and remembers how the call of it ended."""

    __slots__ = ("__wrapped__", "error", "result", "returned")

    def __init__(self, original: Any) -> None:
        self.__wrapped__ = original
        self.error: Exception | None = None
        self.result: Any = None
        self.returned = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            self.result = self.__wrapped__(*args, **kwargs)
        except Exception as error:
            self.error = error
            raise
        self.returned = True
        return self.result

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


def _from_signal_handler(error: BaseException) -> bool:
    """Return whether the job's own signal handler raised this while our code ran, as one for pre-emption may.

    A handler is told by its argument, which is the frame that it interrupted.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(_was_given(inner, outer) for outer, inner in pairwise(frames))


def _was_given(frame: FrameType, argument: object) -> bool:
    for value in frame.f_locals.values():
        values = value if type(value) is tuple else (value,)
        if any(one is argument for one in values):
            return True
    return False
