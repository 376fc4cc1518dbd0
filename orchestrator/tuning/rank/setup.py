"""The moment just before training, where a remedy's statement goes, and what the process as a whole is like."""

import gc
import os
import time
from collections.abc import Callable
from typing import Any

from orchestrator.tuning.rank.builds import Builds, frames
from orchestrator.tuning.rank.proofs import settings
from orchestrator.tuning.rank.proofs.program import Program, running


def reached(builds: Builds) -> None:
    if not builds.survey.of("setup"):
        builds.run_statements(builds.here("setup"))
        if builds.tuning.survey:
            builds.stacks["setup"] = running(frames())


def prove(builds: Builds, program: Program) -> None:
    """Add the findings about the script as a whole."""
    builds.survey.findings |= settings.findings(program, builds.stacks.get("step", []), builds.stacks.get("setup", []))


def step_listener(builds: Builds) -> Callable[[], dict[str, Any]]:
    """To be called at each step of a survey. It returns the facts of the process."""
    spent_s = began = first = 0.0

    def collecting(phase: str, _: Any) -> None:
        nonlocal spent_s, began
        spent_s += time.perf_counter() - began if phase == "stop" and first and began else 0
        began = time.perf_counter()

    def step() -> dict[str, Any]:
        nonlocal first
        if not first:
            first, builds.stacks["step"] = time.perf_counter(), running(frames())
        facts = builds.survey.of("setup")[0].facts
        facts["cores"] = max(1, len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        facts["gc_share"] = spent_s / (time.perf_counter() - first + 1e-9) * gc.isenabled()
        return facts

    gc.callbacks.append(collecting)
    return step
