"""`orchestrator doctor`."""

import json
from typing import Annotated

import typer

from orchestrator.cli import options
from orchestrator.cli.run import Address, NoRay

SelfTest = Annotated[bool, typer.Option("--self-test", help="Also run trials whose right answers are known.")]


def doctor(
    address: Address = None, no_ray: NoRay = False, self_test: SelfTest = False, as_json: options.Json = False
) -> None:
    """Show each node's devices and versions, try its GPUs, and time the all-reduce. Exits with 1 if any fails."""
    from orchestrator.api import checking

    found = checking.doctor(address=address, ray=not no_ray, self_test=self_test)

    from orchestrator.report import check_up, terminal

    if as_json:
        print(json.dumps(found.to_json(), indent=2))
    else:
        check_up.show(found)
    terminal.warn(found.warnings)
    raise typer.Exit(0 if found.ok else 1)
