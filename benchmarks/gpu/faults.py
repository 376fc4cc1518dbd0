"""Faults that only a GPU has, as a watch's short trace and `analyze` of the profiler's own trace name them."""

import contextlib
import subprocess
import sys
from collections import Counter

from benchmarks.gpu.part import SCRIPTS, judged, kept_folder
from orchestrator.diagnosis.device import LEAST_IDLE
from orchestrator.node.combine import combine
from orchestrator.node.node import Node
from orchestrator.profiling.device_task import DeviceTask
from orchestrator.traces.verdict import analyze
from tests.trials import make_trial

SCRIPT = SCRIPTS / "faults.py"
CAUSES = {
    "none": {"compute"},
    "sync_in_a_loop": {"host_sync"},
    "empty_cache": {"host_sync", "pause"},  # The memory must also be allocated again.
    "pageable_copies": {"copy"},
    "tiny_kernels": {"launch"},
    "slow_loader": {"input"},
}
"""The right verdicts on each fault's trace."""
WATCHED = ("none", "sync_in_a_loop", "tiny_kernels")
"""The faults whose cause and line the short trace of a watch must give, with kernels or without."""


def run(folder):
    figures = {}
    wrong = []
    for fault, right in CAUSES.items():
        path = kept_folder() / f"{fault}.json.gz"
        subprocess.run([sys.executable, SCRIPT, fault, path], check=True)
        answer = analyze([path])
        shares = {cost.cause: cost.share for cost in answer.costs}
        figures[fault] = {"trace": path.name, "has_kernels": answer.on_gpu, "cause": answer.cause, "shares": shares}
        if answer.on_gpu and answer.cause not in right:
            wrong.append(f"the trace of {fault} says {answer.cause}")

    with contextlib.closing(Node()) as node:
        for fault in WATCHED:
            cause, code = watched(node, fault)
            figures[fault]["watch"] = {"cause": cause, "code": code}
            if cause not in CAUSES[fault] or not code.endswith(f"# {fault}"):
                wrong.append(f"the watch of {fault} says {cause}, at `{code}`")
    return judged(figures, wrong)


def watched(node, fault):
    """Return the cause that a watch's short trace gives, and the code of that cause's costliest line."""
    node.code_dir = SCRIPTS
    step_s = _run(node, fault, seconds=0.5).measured.step_time_s
    sites = _run(node, fault, task=DeviceTask(step_s)).sites
    idle_s = Counter({"compute": LEAST_IDLE * step_s})
    for site in sites:
        idle_s[site.kind] += site.saves_s
    [(cause, _)] = idle_s.most_common(1)
    return cause, next((site.code for site in sites if site.kind == cause), "")


def _run(node, fault, **settings):
    trial = make_trial(words=(SCRIPT.name, fault), device="gpu", batch_per_worker=0, timeout_s=120, **settings)
    result = combine(trial, node.run_alone(trial))
    if result.status != "ok":
        raise RuntimeError(f"{fault}: {result.error}\n{result.log}")
    return result
