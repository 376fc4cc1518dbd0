"""Getting between a library and its callers. A name that is not there is an error, never passed over."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from wrapt import register_post_import_hook

from orchestrator.errors import OrchestratorError


def existing(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise OrchestratorError(
            f"{getattr(owner, '__name__', type(owner).__name__)} has no {name}, which scaling-orchestrator relies on. "
            "Install the library's version from constraints.txt."
        )
    return getattr(owner, name)


def replace(owner: Any, name: str, value: Any) -> None:
    existing(owner, name)
    setattr(owner, name, value)


def around(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Calls of `owner.name` become `hook(original, *args, **kwargs)`."""
    original = existing(owner, name)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    # A built-in does not bind as a method when a class holds it, so its stand-in must not either.
    unbound = functools.update_wrapper(functools.partial(hook, original), original)
    setattr(owner, name, unbound if inspect.isbuiltin(original) else hooked)


def on_import(module: str, hook: Callable[[Any], None]) -> None:
    """Calls `hook(module)` if and when the script imports it, or now if it is loaded."""
    register_post_import_hook(hook, module)
