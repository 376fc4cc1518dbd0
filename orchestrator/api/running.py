"""Running a sweep."""

import contextlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from orchestrator.executors.ray.address import find
from orchestrator.executors.ray.executor import Cluster
from orchestrator.results.location import lasting_output
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.points import expand
from orchestrator.sweep.reading import read_sweep

if TYPE_CHECKING:
    from orchestrator.api.results import Results


def run(
    sweep: str | os.PathLike[str] | Mapping[str, Any] | Sweep,
    *,
    output: str | os.PathLike[str] | None = None,
    address: str | None = None,
    retry_failed: bool = False,
) -> "Results":
    """Measure a sweep, given as its file, a dict of its keys or a `Sweep`, and write its results folder.

    The keywords are the flags of `orchestrator run`. Trials that fail are rows of the results; an `OrchestratorError`
    means that the sweep itself could not go on.
    """
    sweep = read_sweep(sweep)
    target = find(address)
    with contextlib.ExitStack() as whole_run, contextlib.closing(Cluster(target)) as cluster:
        # Ray starts while these are imported, the charts' libraries among them.
        import orchestrator.report.page  # noqa: F401
        from orchestrator.api.results import Results
        from orchestrator.executors.ray.autoscaling import grow
        from orchestrator.report.files import write_report
        from orchestrator.report.progress import ProgressDisplay
        from orchestrator.results.folder import Folder
        from orchestrator.results.lock import locked
        from orchestrator.results.store import holds_results, read_tables
        from orchestrator.runner.loop import check_folder, run_sweep

        folder = Folder(lasting_output(os.fspath(output) if output else None, sweep.name))
        check_folder(folder)
        with ProgressDisplay() as progress:
            progress.say(f"Using {target}.")
            grow(sweep, cluster, progress)
            # A cluster that cannot be used, or lacks the GPUs asked for, should leave no folder behind.
            expand(sweep, cluster.nodes())
            whole_run.enter_context(locked(folder))
            progress.say(f"Writing to {folder}")
            try:
                run_sweep(sweep, folder, cluster, progress, retry_failed)
            except KeyboardInterrupt:
                if holds_results(folder):
                    progress.say(f"Interrupted. Finished trials are kept: to go on, run again with --output {folder}")
                raise
        cluster.close()
        results = Results(read_tables(folder), folder)
        write_report(results.tables, folder, results.summary())
    return results
