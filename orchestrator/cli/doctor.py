"""`orchestrator doctor`."""

import contextlib
import json

from orchestrator.cli import options
from orchestrator.cli.run import Address, NoRay


def doctor(address: Address = None, no_ray: NoRay = False, as_json: options.Json = False) -> None:
    """Show each node's devices and versions, and measure the links between workers."""
    from orchestrator.api.running import open_executor

    with contextlib.closing(open_executor(address, not no_ray)) as executor:
        from orchestrator.report import check_up as display
        from orchestrator.report import terminal
        from orchestrator.report.progress import ProgressDisplay
        from orchestrator.results.schema import FORMAT_VERSION
        from orchestrator.runner.doctor import check_up

        with ProgressDisplay() as progress:
            progress.say(f"Using {executor}.")
            found = check_up(executor, progress)
    if as_json:
        links = [row._asdict() for row in found.links]
        print(json.dumps({"format_version": FORMAT_VERSION, **vars(found), "links": links}, indent=2))
    else:
        display.show(found)
    terminal.warn(found.warnings)
