"""Running a sweep."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from orchestrator.errors import InputError
from orchestrator.report.renderer import RENDERER
from orchestrator.results.location import lasting_output
from orchestrator.spec.link import Rehearsal
from orchestrator.spec.note import Note
from orchestrator.spec.placement import ClusterNode
from orchestrator.spec.point import Point
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.placement import DoesNotFit, place
from orchestrator.sweep.points import expand
from orchestrator.sweep.reading import read_sweep
from orchestrator.sweep.trials import trial_of

if TYPE_CHECKING:
    from orchestrator.analysis.advice import Goal
    from orchestrator.api.results import Results
    from orchestrator.executors.local import LocalExecutor
    from orchestrator.executors.ray.executor import RayExecutor


def run(
    sweep: str | os.PathLike[str] | Mapping[str, Any] | Sweep,
    *,
    output: str | os.PathLike[str] | None = None,
    address: str | None = None,
    retry_failed: bool = False,
    ray: bool = True,
) -> "Results":
    """Measure a sweep, given as its file, a dict of its keys or a `Sweep`, and write its results folder.

    The keywords are the flags of `orchestrator run`. Trials that fail are rows of the results; an `OrchestratorError`
    means that the sweep itself could not go on.
    """
    sweep = read_sweep(sweep)
    return run_with(open_executor(address, ray, sweep), sweep, output, retry_failed)


def run_with(
    executor: "LocalExecutor | RayExecutor",
    sweep: Sweep,
    output: str | os.PathLike[str] | None,
    retry_failed: bool,
    rehearsals: Sequence[Rehearsal | None] = (None,),
    goal: "Goal | None" = None,
) -> "Results":
    """Measure the sweep on this executor, close the executor, and write the report."""
    with contextlib.ExitStack() as held:  # The runner puts the folder's lock here, to last until the report is written.
        with contextlib.closing(executor):
            # The executor and the charts' renderer start while these are imported.
            RENDERER.start()
            from orchestrator.api.results import Results
            from orchestrator.report import pictures
            from orchestrator.report.files import write_report
            from orchestrator.report.progress import ProgressDisplay
            from orchestrator.report.wording import word
            from orchestrator.results.folder import Folder
            from orchestrator.results.store import read_tables
            from orchestrator.runner.loop import run_sweep
            from orchestrator.runner.resuming import check_folder
            from orchestrator.tuning.experiments.blame import blame_settings
            from orchestrator.tuning.try_fixes import try_fixes

            folder = Folder(lasting_output(os.fspath(output) if output else None, sweep.name))
            check_folder(folder)
            pictures.warm_up()
            with ProgressDisplay() as progress:
                progress.say(Note("progress.using", executor=str(executor)))
                wait_for_nodes(executor, sweep, progress.say)
                follow_ups = (blame_settings, try_fixes)
                run_sweep(sweep, folder, executor, progress, retry_failed, held, word, rehearsals, follow_ups)
        results = Results(read_tables(folder), folder, goal)
        write_report(results.tables, folder, results.summary(), goal)
    return results


def wait_for_nodes(executor: "LocalExecutor | RayExecutor", sweep: Sweep, say: Callable[[Note], None]) -> None:
    """On a cluster that has an autoscaler, ask for the nodes that the sweep lacks, and wait for them."""
    from orchestrator.executors.ray.autoscaling import grow
    from orchestrator.executors.ray.executor import RayExecutor

    if isinstance(executor, RayExecutor) and executor.target.address:
        grow(sweep, executor.driver, say)


def open_executor(address: str | None, ray: bool, sweep: Sweep | None = None) -> "LocalExecutor | RayExecutor":
    """Return an executor that is starting in the background: Ray connects, or frameworks are imported."""
    from orchestrator.executors.local import LocalExecutor
    from orchestrator.executors.ray.address import find
    from orchestrator.executors.ray.executor import RayExecutor
    from orchestrator.measure.tasks import TimeTask
    from orchestrator.node.scratch import check_room

    check_room()
    if ray:
        return RayExecutor(find(address))
    check_no_address(address)
    executor = LocalExecutor()
    if sweep:
        with contextlib.suppress(InputError):  # The runner says what is wrong.
            points = _first_to_import(sweep, executor.nodes())
            if points:
                executor.start_importing([trial_of(sweep, point, TimeTask()) for point in points])
    return executor


def _first_to_import(sweep: Sweep, nodes: Sequence[ClusterNode]) -> list[Point]:
    """Return each backend's first point of one worker and of several, among those that fit on the nodes.

    `torchrun` limits only the threads of several. A framework reads that at import, so each needs its own launcher.
    """
    first: dict[tuple[str, bool], Point] = {}
    for point in expand(sweep, nodes):
        kind = (point.backend, point.launcher_threads and point.workers > 1)
        if kind not in first:
            with contextlib.suppress(DoesNotFit):
                place(point, nodes)
                first[kind] = point
    return list(first.values())


def check_no_address(address: str | None) -> None:
    if address not in (None, "local"):
        raise InputError("--no-ray keeps the trials on this machine, and --address names a cluster. Keep one.")
