"""Puts our code between a library and its callers.

A function is patched at most once, since the effect of two patches would depend on which came first. Where several
parts of this package need the same function, it is listed in `entry_points.py`, which patches it once for all of them.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from wrapt import register_post_import_hook

from orchestrator import shield
from orchestrator.errors import OrchestratorError

Hook = Callable[..., Any]
"""A function that is called as `hook(original, *args, **kwargs)` in place of `original(*args, **kwargs)`."""

_stand_ins: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The functions that `around` has put into libraries, by their ids."""


class PatchedTwice(RuntimeError):
    """Two parts of this package tried to patch the same function. It is our own bug."""


def existing(owner: Any, name: str) -> Any:
    """Return `owner.name`, or raise an error that tells the user which version of the library to install."""
    if not hasattr(owner, name):
        raise OrchestratorError(
            f"{_name_of(owner)} has no {name}, which scaling-orchestrator relies on. "
            "Install the library's version from constraints.txt."
        )
    return getattr(owner, name)


def is_patched(function: Any) -> bool:
    """Return whether `around` made this function, or one that it wraps."""

    def is_ours(candidate: Any) -> bool:
        return id(getattr(candidate, "__func__", candidate)) in _stand_ins

    return is_ours(inspect.unwrap(function, stop=is_ours))


def replace(owner: Any, name: str, value: Any) -> None:
    """Set `owner.name`, which must exist and must not have been patched."""
    _unpatched(owner, name)
    setattr(owner, name, value)


def around(owner: Any, name: str, hook: Hook) -> None:
    """Turn calls of `owner.name` into calls of `hook(original, *args, **kwargs)`."""
    substitute(owner, name, functools.partial(hooked, hook))


def substitute(owner: Any, name: str, make: Callable[[Any], Any]) -> None:
    """Put `make(original)` in the place of `owner.name`. Unlike `around`, this adds no frame of its own to a call."""
    stand_in = make(_unpatched(owner, name))
    _stand_ins[id(stand_in)] = stand_in
    setattr(owner, name, stand_in)


def hooked(hook: Hook, original: Any, shielded: bool = True) -> Any:
    """Return a function that looks like `original`, and calls `hook` with it.

    It is a plain function and not one of wrapt's proxies, which pickle cannot handle and which pass for the original
    in the tables by which `torch.compile` decides what to trace.

    A hook that reaches the library by another way than `original` must not be `shielded`, since the shield would take
    the library's errors for ours.
    """
    if shielded:
        hook = shield.hook(hook)
    if inspect.isbuiltin(original):  # It does not bind as a method when a class holds it, so its stand-in must not.
        return functools.update_wrapper(functools.partial(hook, original), original)

    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return stand_in


def on_import(module: str, callback: Callable[[Any], None]) -> None:
    """Call `callback(module)` if and when the module is imported, or now if it is loaded."""
    register_post_import_hook(shield.callback(callback), module)


def when_imported(reference: str, callback: Callable[[Any, str], None]) -> None:
    """Call `callback(owner, name)` for a `module:Class.method` or `module:function`, once its module is imported."""
    module, _, path = reference.partition(":")
    *parents, name = path.split(".")
    on_import(module, lambda loaded: callback(functools.reduce(existing, parents, loaded), name))


def around_when_imported(reference: str, hook: Hook) -> None:
    """Patch a `module:Class.method` or `module:function` as `around` does, once its module is imported."""
    when_imported(reference, lambda owner, name: around(owner, name, hook))


def _unpatched(owner: Any, name: str) -> Any:
    original = existing(owner, name)
    if is_patched(original):
        raise PatchedTwice(f"{_name_of(owner)}.{name} is patched already. Share it through entry_points.py.")
    return original


def _name_of(owner: Any) -> str:
    return str(getattr(owner, "__name__", type(owner).__name__))
