"""The moment just before training, where a remedy's statement goes, and what the process as a whole is like."""

import gc
import os
import time
from collections.abc import Callable
from typing import Any

from orchestrator.measure.tuning.builds import Builds


def reached(builds: Builds) -> None:
    if not builds.survey.of("setup"):
        builds.run_statements(builds.here("setup"))


def step_listener(builds: Builds) -> Callable[[], dict[str, Any]]:
    """To be called at each step of a survey. It returns the facts of the process."""
    spent_s = began = first = 0.0

    def collecting(phase: str, _: Any) -> None:
        nonlocal spent_s, began
        spent_s += time.perf_counter() - began if phase == "stop" and first and began else 0
        began = time.perf_counter()

    def step() -> dict[str, Any]:
        nonlocal first
        first = first or time.perf_counter()
        facts = builds.survey.of("setup")[0].facts
        facts["cores"] = max(1, len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        facts["gc_share"] = spent_s / (time.perf_counter() - first + 1e-9) * gc.isenabled()
        return facts

    gc.callbacks.append(collecting)
    return step
