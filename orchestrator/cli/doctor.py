"""`orchestrator doctor`."""

import contextlib
import dataclasses
import json

from orchestrator.cli import options
from orchestrator.cli.run import Address


def doctor(address: Address = None, as_json: options.Json = False) -> None:
    """Show each node's devices and versions, and measure the links between workers."""
    from orchestrator.executors.ray.address import find
    from orchestrator.executors.ray.executor import Cluster

    target = find(address)
    with contextlib.closing(Cluster(target)) as cluster:
        from orchestrator.report import check_up as display
        from orchestrator.report import terminal
        from orchestrator.report.progress import ProgressDisplay
        from orchestrator.results.schema import FORMAT_VERSION
        from orchestrator.runner.doctor import check_up

        with ProgressDisplay() as progress:
            progress.say(f"Using {target}.")
            found = check_up(cluster, progress)
    if as_json:
        print(json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(found)}, indent=2))
    else:
        display.show(found)
    terminal.warn(found.warnings)
