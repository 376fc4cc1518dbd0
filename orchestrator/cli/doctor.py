"""`orchestrator doctor`."""

import json
from typing import Annotated

import typer

from orchestrator.cli import options

SelfTest = Annotated[bool, typer.Option("--self-test", help="Also run trials whose right answers are known.")]


def doctor(
    address: options.Address = None,
    no_ray: options.NoRay = False,
    self_test: SelfTest = False,
    as_json: options.Json = False,
) -> None:
    """Show each node's devices and versions, try its GPUs, and time the all-reduce. Exits with 1 if any fails."""
    from orchestrator.api import checking

    checks = checking.doctor(address=address, ray=not no_ray, self_test=self_test)

    from orchestrator.report import check_up, terminal

    if as_json:
        print(json.dumps(checks.to_json(), indent=2))
    else:
        check_up.show(checks)
    terminal.warn(checks.warnings)
    raise typer.Exit(0 if checks.ok else 1)
