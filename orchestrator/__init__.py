"""Measure where a training job's scaling breaks even, why, and what to change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.job import Context, KerasJob, TorchJob, step

if TYPE_CHECKING:
    from orchestrator.api.checking import doctor
    from orchestrator.api.recording import record
    from orchestrator.api.rehearsing import rehearse
    from orchestrator.api.results import Results, load
    from orchestrator.api.running import run
    from orchestrator.api.tuning import tune
    from orchestrator.sweep.model import Sweep

__version__ = "0.1.0"
__all__ = [
    "Context",
    "InputError",
    "KerasJob",
    "OrchestratorError",
    "Results",
    "Sweep",
    "TorchJob",
    "doctor",
    "load",
    "record",
    "rehearse",
    "run",
    "step",
    "tune",
]

# Training processes import this package too, and must not pay for pandas, pydantic or Ray.
_LAZY = {
    "Results": "api.results",
    "doctor": "api.checking",
    "load": "api.results",
    "record": "api.recording",
    "rehearse": "api.rehearsing",
    "run": "api.running",
    "tune": "api.tuning",
    "Sweep": "sweep.model",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(f"orchestrator.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
