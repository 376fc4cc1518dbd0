"""Notes on recorded runs."""

from orchestrator.quantities import counted, duration
from orchestrator.report.wording import Wording


def _communication(lost_s: float, time_s: float) -> str:
    return (
        f"The backward pass and the collectives take {duration(time_s)} a step, which is {duration(lost_s)} more than "
        "the baseline's and the wait for late ranks explain."
    )


WARNINGS: dict[str, Wording] = {
    "no_steps": (
        "The record holds no step yet. If the job has trained, its Python did not get our PYTHONPATH, or its loop must "
        "call orchestrator.step(samples=...)."
    ),
    "too_few_steps": lambda steps: f"the record holds {counted(steps, 'step')}, too few for a rate.",
    "few_steps": "{output} holds only {steps} steps, so its rate may change.",
    "ranks_missing": (
        "{output} holds {present} of {ranks} ranks, and the others are taken to be like them. If each task had its own "
        "folder, give them all."
    ),
    "stopped": "In {output} the recording stopped before the job did: {why}",
    "uncounted": (
        "In {output} no samples could be counted, so each worker's step counts as one batch. "
        "Call orchestrator.step(samples=...) after each step."
    ),
    "count_in_doubt": (
        "In {output} the rows that reach the model differ from what the sampler hands out, and the rows were counted. "
        "If that is wrong, call orchestrator.step(samples=...) after each step."
    ),
    "holds_slowdown": "The rate of {output}, and any speed-up from it, includes the time that it lost by slowing down.",
    "other_arguments": "The runs of {job} are taken for one job, though their arguments differ in: {words}",
}
REMARKS: dict[str, Wording] = {
    "communication": _communication,
    "straggler": lambda lost_s: f"Ranks wait {duration(lost_s)} a step for the last one to begin its backward pass.",
    "input": lambda lost_s: f"A rank waits {duration(lost_s)} a step longer for its batches than on the baseline.",
}
