"""`orchestrator run`."""

import contextlib
import os
import sys
from typing import TYPE_CHECKING

from orchestrator.cli import options
from orchestrator.cli.outcome import finish, show_dry_run
from orchestrator.cli.sweep_options import RunFlags, sweep_file_in

if TYPE_CHECKING:
    from orchestrator.api.results import Results
    from orchestrator.spec.placement import ClusterNode
    from orchestrator.sweep.model import Sweep

_NOT_FOR_TUNE = ("workers=", "gpus=", "repeats=", "budget=", "seconds=", "watch=", "explain=", "try_fixes=")


def run(flags: RunFlags, address: options.Address = None, no_ray: options.NoRay = False) -> None:
    """Measure a sweep file, or a training script, and give the verdict."""
    sweep = flags.sweep()
    if flags.dry_run:
        show_dry_run(sweep, _nodes_for_dry_run(address, no_ray), flags.as_json)
        return
    from orchestrator.api import running

    results = running.run(sweep, output=flags.output, address=address, retry_failed=flags.retry_failed, ray=not no_ray)
    finish(results, flags.as_json, flags.verbose, _suggested_tune(results, sweep, flags, address, no_ray))


def _suggested_tune(
    results: "Results", sweep: "Sweep", flags: RunFlags, address: str | None, no_ray: bool
) -> str | None:
    """Return the `tune` command line for the same job and cluster, or None if there is none to suggest."""
    from orchestrator.executors.ray.jobs.on_cluster import SUBMITTED
    from orchestrator.report.next_step import tune_line

    if SUBMITTED in os.environ:  # Its sweep file is a temporary one, on another machine than the user's.
        return None
    kept_flags = []
    if no_ray:
        kept_flags.append("--no-ray")
    elif address:
        kept_flags += ["--address", address]
    kept_flags += _flags_that_describe_the_job(flags)

    arguments = list(flags.arguments or ())
    if arguments and not sweep_file_in(arguments):
        arguments.insert(0, "--")
    return tune_line(results.summary(), sweep, kept_flags, arguments)


def _flags_that_describe_the_job(flags: RunFlags) -> list[str]:
    """Return the command-line words of `run` that also apply to `tune`: most `--set`s and the model's flags."""
    words = []
    for setting in flags.settings or ():
        if not setting.startswith(_NOT_FOR_TUNE):
            words += ["--set", setting]
    shorthands = {
        "--backend": flags.backend,
        "--model-size": flags.model_size,
        "--tensor-parallel": flags.tensor_parallel,
    }
    for flag, value in shorthands.items():
        if value:
            words += [flag, value]
    return words


def _nodes_for_dry_run(address: str | None, no_ray: bool) -> list["ClusterNode"]:
    """Print where the sweep would run, and return the nodes there, without starting a local Ray."""
    from orchestrator.api.running import check_no_address
    from orchestrator.executors.local import this_machine
    from orchestrator.executors.ray.address import find
    from orchestrator.executors.ray.executor import RayExecutor

    if no_ray:
        check_no_address(address)
        print("It would use this machine, with no Ray.", file=sys.stderr)
        return [this_machine()]
    target = find(address)
    print(f"It would use {target}.", file=sys.stderr)
    if not target.address:
        return [this_machine()]
    with contextlib.closing(RayExecutor(target)) as executor:
        return list(executor.nodes() or executor.driver.call("present"))  # A head may wait for its workers.
