"""How well trials and profiles recover times that are planted on a GPU, in its loader and in a host sync.

    python -m benchmarks.planted [STEP_S ...]

It needs one GPU, real or simulated, and quiet cores. Exits with 1 if a figure is more than 3% off.
"""

import contextlib
import sys
import time
from pathlib import Path
from typing import NamedTuple

from orchestrator.node.combine import combine
from orchestrator.node.node import Node
from orchestrator.profiling.stacks import INTERVAL_S
from orchestrator.runner.profiles import schedule_for
from orchestrator.simulated_gpu.gpus import simulated_type
from orchestrator.tuning.tasks import CandidateTask
from tests.trials import make_trial

STEPS_S = (0.005, 1.0)
TOLERANCE = 0.03
PROFILE_S = 3
FEWEST_SAMPLES_A_STEP = 100
"""A line is judged only in steps this long. Shorter ones are sampled too coarsely."""


class Case(NamedTuple):
    """What is planted, as shares of the step."""

    name: str
    device: float
    loader: float
    mode: str
    """See clocked/planted.py."""


CASES = (
    Case("device", device=1, loader=0.6, mode="asked"),  # The loading is hidden.
    Case("loader", device=0.4, loader=1, mode="previous"),  # The device waits for the rest of each batch.
    Case("host sync", device=0.5, loader=0.5, mode="sync"),  # Nothing overlaps.
)


class Figure(NamedTuple):
    case: str
    step_s: float
    instrument: str
    name: str
    planted_s: float
    found_s: float

    @property
    def error(self):
        """The error as a share of the planted time or, where that is 0, of the step."""
        return (self.found_s - self.planted_s) / (self.planted_s or self.step_s)

    def __str__(self):
        return (
            f"{self.step_s * 1000:5g} ms  {self.case:10}{self.instrument:9}{self.name:12}"
            f"planted {self.planted_s * 1000:8.2f} ms, found {self.found_s * 1000:8.2f}: {self.error:+.1%}"
        )


def figures(steps_s=STEPS_S, cases=CASES):
    """Yield each figure of a trial and of a profile, for each step time and case."""
    with contextlib.closing(Node()) as node:
        for step_s in steps_s:
            for case in cases:
                yield from figures_of(node, case, step_s)


def figures_of(node, case, step_s):
    node.code_dir = Path(__file__).parent / "clocked"
    return _of_trial(node, case, step_s) + _of_profile(node, case, step_s)


def _of_trial(node, case, step_s):
    measured = _run(node, case, step_s, seconds=max(1, 5 * step_s)).measured
    return _split(case, step_s, "trial", measured.step_time_s, measured.data_wait_s)


def _of_profile(node, case, step_s):
    """Take the profile as `tune` does. That is a `ProfileTask`'s, and its result also has the wait for data."""
    result = _run(node, case, step_s, task=CandidateTask(schedule_for(PROFILE_S, step_s, 1)))
    whole_s = result.whole_run.step_time_s + result.whole_run.recurring_s
    found = _split(case, step_s, "profile", whole_s, result.measured.data_wait_s)
    if step_s < FEWEST_SAMPLES_A_STEP * INTERVAL_S:
        return found
    loading_s = sum(site.time_s for site in result.sites if site.kind == "input")
    found.append(Figure(case.name, step_s, "profile", "loader line", (1 - case.device) * step_s, loading_s))
    if case.mode == "sync":
        syncing_s = sum(site.time_s for site in result.sites if "loss.item()" in site.code)
        found.append(Figure(case.name, step_s, "profile", "sync line", case.device * step_s, syncing_s))
    return found


def _split(case, step_s, instrument, found_step_s, found_wait_s):
    device_s = case.device * step_s
    return [
        Figure(case.name, step_s, instrument, "step", step_s, found_step_s),
        Figure(case.name, step_s, instrument, "data wait", step_s - device_s, found_wait_s),
        Figure(case.name, step_s, instrument, "the rest", device_s, found_step_s - found_wait_s),
    ]


def _run(node, case, step_s, **settings):
    words = ("planted.py", str(case.device * step_s), str(case.loader * step_s), case.mode)
    trial = make_trial(words=words, device="gpu", batch_per_worker=0, timeout_s=120 + 60 * step_s, **settings)
    result = combine(trial, node.run_alone(trial))
    if result.status != "ok":
        raise RuntimeError(f"{case.name} at {step_s:g} s a step: {result.error}\n{result.log}")
    return result


def main():
    if simulated_type():
        print(f"Simulated {simulated_type()}, not measured.")
    began = time.perf_counter()
    worst = 0.0
    for figure in figures([float(word) for word in sys.argv[1:]] or STEPS_S):
        print(figure, flush=True)
        worst = max(worst, abs(figure.error))
    print(f"The worst error is {worst:.1%}. This took {time.perf_counter() - began:.0f} s.")
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
