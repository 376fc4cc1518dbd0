"""How the probe gets between a script and the libraries that it calls."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from wrapt import register_post_import_hook


def around(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Calls of `owner.name` become `hook(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    # A built-in does not bind as a method when a class holds it, so its stand-in must not either.
    setattr(
        owner,
        name,
        functools.update_wrapper(functools.partial(hook, original), original)
        if inspect.isbuiltin(original)
        else hooked,
    )


def on_import(module: str, hook: Callable[[Any], None]) -> None:
    """Calls `hook(module)` if and when the script imports it, or now if it is loaded."""
    register_post_import_hook(hook, module)
