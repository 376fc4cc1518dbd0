"""Runs remedies' statements just before training, and records the process's cores, threads and GC time."""

import gc
import os
import time
from typing import Any

from orchestrator.hooks import origins
from orchestrator.trial.frames import users_frames
from orchestrator.tuning.rank.builds import Builds
from orchestrator.tuning.rank.proofs import settings
from orchestrator.tuning.rank.proofs.program import Program, running


def reached(builds: Builds) -> None:
    """Execute the trial's "setup" edits and, in a survey, record the stack. Only the first call does anything."""
    if not builds.survey.of("setup"):
        builds.run_statements(builds.built(origins.here("setup")))
        if builds.tuning.survey:
            builds.stacks["setup"] = running(users_frames())


def prove(builds: Builds, program: Program) -> None:
    """Add the findings about the script as a whole."""
    builds.survey.findings |= settings.findings(program, builds.stacks.get("step", []), builds.stacks.get("setup", []))


class ProcessSurvey:
    """Notes the cores that this process has, and the share of its training time that goes to garbage collection."""

    def __init__(self, builds: Builds) -> None:
        self._builds = builds
        self._first_step_at: float | None = None
        self._collection_began: float | None = None
        self._collecting_s = 0.0
        gc.callbacks.append(self._collecting)

    def step(self, threads: int, compiles: bool = False) -> None:
        """Update the survey's facts about the process. Call it at each step, with the compute threads.

        `compiles` says that the job has compiled code which is cached for later trials.
        """
        if self._first_step_at is None:
            self._first_step_at = time.perf_counter()
            self._builds.stacks["step"] = running(users_frames())
        training_s = time.perf_counter() - self._first_step_at + 1e-9
        facts = self._builds.survey.of("setup")[0].facts
        facts["cores"] = max(1, len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        facts["gc_share"] = self._collecting_s / training_s if gc.isenabled() else 0.0
        facts["threads"] = threads
        facts["compiles"] = compiles

    def _collecting(self, phase: str, _: Any) -> None:
        if phase == "start":
            self._collection_began = time.perf_counter()
        elif self._first_step_at and self._collection_began:
            self._collecting_s += time.perf_counter() - self._collection_began
