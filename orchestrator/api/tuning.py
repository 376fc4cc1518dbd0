"""Tuning a job."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from orchestrator.api.running import open_executor, wait_for_nodes
from orchestrator.errors import InputError
from orchestrator.remedies.remedy import ALLOWABLE
from orchestrator.results.location import lasting_output
from orchestrator.spec.note import Note
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.reading import read_sweep

if TYPE_CHECKING:
    from orchestrator.tuning.tuned import Tuned


def tune(
    sweep: str | os.PathLike[str] | Mapping[str, Any] | Sweep,
    *,
    output: str | os.PathLike[str] | None = None,
    budget: str | float | None = None,
    allow: str | Sequence[str] = (),
    address: str | None = None,
    retry_failed: bool = False,
    ray: bool = True,
) -> "Tuned":
    """Search for the changes that speed a job up, confirm them, and write `tune.patch` into the results folder.

    It takes what `run` takes, with one worker count. The keywords are the flags of `orchestrator tune`.
    """
    began = time.monotonic()
    allowed = _side_effects(allow)
    sweep = read_sweep(sweep, [] if budget is None else [f"budget={budget}"])
    with contextlib.ExitStack() as held:
        with contextlib.closing(open_executor(address, ray, sweep)) as executor:
            from orchestrator.report.progress import ProgressDisplay
            from orchestrator.report.tuned import write_report
            from orchestrator.report.wording import word, worded
            from orchestrator.results.folder import Folder
            from orchestrator.runner.resuming import check_folder
            from orchestrator.tuning.run import tune_sweep

            folder = Folder(lasting_output(os.fspath(output) if output else None, f"{sweep.name}-tune"))
            check_folder(folder)
            with ProgressDisplay() as progress:
                progress.say(Note("progress.using", executor=str(executor)))
                spent_s = time.monotonic() - began  # As in `run`, the wait for nodes is no part of the budget.
                wait_for_nodes(executor, sweep, progress.say)
                tuned = tune_sweep(sweep, folder, executor, progress, allowed, held, word, retry_failed, spent_s)
        write_report(tuned, sweep.name, folder)
    return worded(tuned)


def _side_effects(allow: str | Sequence[str]) -> set[str]:
    """Parse `--allow`, a list or a comma-separated string, into a set. Raise for an unknown side effect."""
    words = allow.split(",") if isinstance(allow, str) else allow
    allowed = {word.strip().lower() for word in words} - {""}
    unknown = allowed.difference(ALLOWABLE)
    if unknown:
        raise InputError(f"--allow {min(unknown)}: expected numerics, batch, or both with a comma.")
    return allowed
