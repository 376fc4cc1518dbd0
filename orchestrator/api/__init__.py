"""The Python interface: `run` a sweep, or `load` results, and ask the `Results`."""

from typing import TYPE_CHECKING, Any

from orchestrator.api.results import Results, load

if TYPE_CHECKING:
    from orchestrator.api.running import run

__all__ = ["Results", "load", "run"]


def __getattr__(name: str) -> Any:
    if name == "run":  # Reading results must not pay for Ray.
        from orchestrator.api.running import run

        return run
    raise AttributeError(f"module 'orchestrator.api' has no attribute {name!r}")
