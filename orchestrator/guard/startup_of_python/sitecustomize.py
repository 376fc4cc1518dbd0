"""Runs as each Python that a trial starts comes up, so that it can download and write as the trial itself does.

Any Python may run this file. One that cannot import the package goes without: the kernel then refuses both.
"""

import contextlib
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

HERE = Path(__file__).parent


def install_hooks() -> None:
    """Patch this Python's HTTP clients and, if the trial redirects them, its file calls."""
    sys.path.append(str(HERE.parents[2]))
    try:
        from orchestrator.guard import clients, paths, plan, redirects, seccomp

        if plan.CONFINES_ITSELF in os.environ:
            return
        current = plan.current()
        clients.install(current)
        seccomp.restart_after_sigchld()
        if plan.REDIRECTED_FROM in os.environ:
            trial, home = Path(os.environ[plan.TRIAL_SCRATCH]), Path(os.environ[plan.REDIRECTED_FROM])
            redirects.install(paths.Paths(current, trial, home))
    finally:
        sys.path.pop()


def run_the_one_that_this_hides() -> None:
    """Run the next `sitecustomize` on `sys.path`, which this file shadows, if there is one."""
    later = [entry for entry in sys.path if not entry.startswith(str(HERE.parents[1]))]
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec and spec.origin:
        code = compile(Path(spec.origin).read_bytes(), spec.origin, "exec")
        exec(code, {"__name__": "sitecustomize", "__file__": spec.origin})


if "ORCHESTRATOR_GUARD_PLAN" in os.environ and "orchestrator.guard.clients" not in sys.modules:
    with contextlib.suppress(Exception):
        install_hooks()
    run_the_one_that_this_hides()
