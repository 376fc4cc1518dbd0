"""What a setting or the environment does to a job, and how to undo it.

A clause follows `train.py:41` if it is `placed`, and otherwise has a subject of its own.
"""

from orchestrator.analysis.labels import with_interval
from orchestrator.quantities import counted, duration
from orchestrator.report.wording import Wording


def _subject(placed: bool, otherwise: str) -> str:
    return "" if placed else f"{otherwise} "


def _costs(does: str, share: float, gain: float, low: float, high: float) -> str:
    return f"{does}. That takes {share:.0%} of a step: without it the job ran {with_interval(gain, low, high)} as fast"


def _binds(bound_to: int, cores: int, by_line: bool, placed: bool) -> str:
    subject = _subject(placed, "the launch line" if by_line else "something in the job")
    return f"{subject}binds a rank or its loader's workers to {bound_to} of {cores} cores"


def _threads(threads: int, ranks: int, cores: int, placed: bool) -> str:
    return (
        f"{_subject(placed, 'the environment')}gives {counted(ranks, 'rank')} {threads} compute threads each, "
        f"on {counted(cores, 'core')}"
    )


def _parts(part: str, other_parts: int) -> str:
    return f"`{part}` and {counted(other_parts, 'smaller part')}" if other_parts else f"`{part}`"


def _untrained(
    part: str, other_parts: int, parameters: int, share: float, steps: int, gets_gradients: bool, placed: bool
) -> str:
    fate = "no optimizer updated" if gets_gradients else "got no gradient"
    return (
        f"{_subject(placed, 'the model')}leaves {_parts(part, other_parts)} trainable: "
        f"{counted(parameters, 'parameter')} ({share:.0%} of all) that {fate} in {steps:,} steps"
    )


def _freeze(part: str, other_parts: int, searches_graph: bool) -> str:
    then = ", and then drop find_unused_parameters" if searches_graph else ""
    return f"freeze {_parts(part, other_parts)} with requires_grad_(False){then}, unless later steps train it"


def _unless(unless_needed: bool) -> str:
    return ", if the run can do without it" if unless_needed else ""


def _too_few_cores(processes: int, cores: int, wait_s: float) -> str:
    return (
        f"starts loader workers that have no cores to run on: with the ranks they are {processes} processes on "
        f"{counted(cores, 'busy core')}, and a step waits {duration(wait_s)} for them"
    )


REMARKS: dict[str, Wording] = {
    "trying": lambda setting, workers: f"Timing the job without {setting}, on {counted(workers, 'worker')}.",
    "untried": lambda settings: f"No time was left to try the job without {', '.join(settings)}. `tune` tries all.",
    # What it does.
    "costs": _costs,
    "passes": lambda text, called, placed: f"{_subject(placed, 'the command line')}gives {called} {text}",
    "turns_on": lambda text, placed: f"{_subject(placed, 'a library')}switches all of training to {text}",
    "sets_variable": lambda text, placed: f"{_subject(placed, 'the environment')}sets {text}",
    "binds": _binds,
    "threads": _threads,
    "untrained": _untrained,
    "too_few_cores": _too_few_cores,
    "cores_explain": "The job's processes wait for cores, which an experiment gave them.",
    "fell_back": lambda link: f"NCCL fell back to {link}, so every collective takes a slow route",
    "finding": lambda place, what, fix: f"{place} {what}. Fix: {fix}.".strip(),
    # How to undo it.
    "remove": lambda text, unless_needed: f"remove {text}{_unless(unless_needed)}",
    "drop_flag": lambda flag, unless_needed: f"drop {flag} from the command line{_unless(unless_needed)}",
    "unset": lambda name, unless_needed: f"unset {name}{_unless(unless_needed)}",
    "use_backend": "give init_process_group the backend '{backend}'",
    "leave_affinity": "leave the CPU affinity alone, or give each rank and its loader cores of their own",
    "fewer_threads": "share the cores among the ranks: torch.set_num_threads({threads}), or OMP_NUM_THREADS={threads}",
    "freeze": _freeze,
    "more_cores": "give the job more cores (up to {processes} a node), or prepare the samples beforehand",
    "mend_transport": "check NCCL's variables, /dev/shm and the job's network adapters; NCCL_DEBUG=INFO says why",
    "as_advice": lambda fix: f"{fix[0].upper()}{fix[1:]}.",
}
