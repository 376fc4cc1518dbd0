"""`orchestrator tune`."""

import sys
from dataclasses import dataclass
from typing import Annotated

import typer

from orchestrator.cli import options
from orchestrator.cli.sweep_options import SweepFlags

Workers = Annotated[str | None, typer.Option("--workers", metavar="N", help="The default is all there are.")]
Gpus = Annotated[str | None, typer.Option("--gpus", metavar="N", help="Workers, on GPUs.")]
Budget = Annotated[
    str | None, typer.Option("--budget", metavar="TIME", help="How long it may take. The default is 10m.")
]
Allow = Annotated[
    list[str] | None,
    typer.Option(
        "--allow",
        metavar="numerics,batch",
        help="Also try what rounds differently, such as bf16, or another micro-batch at the same global batch.",
    ),
]


@dataclass(frozen=True)
class TuneFlags(SweepFlags):
    """`tune` takes one worker count where the other commands take a list."""

    workers: Workers = None
    gpus: Gpus = None
    budget: Budget = None


def tune(flags: TuneFlags, allow: Allow = None, address: options.Address = None, no_ray: options.NoRay = False) -> None:
    """Find the settings that speed a job up, and hand back a patch with its measured gain."""
    sweep = flags.sweep()
    from orchestrator.api import tuning

    tuned = tuning.tune(
        sweep,
        output=flags.output,
        allow=",".join(allow or ()),
        address=address,
        retry_failed=flags.retry_failed,
        ray=not no_ray,
    )

    from orchestrator.report.tuned import show

    show(tuned, sweep.name, as_json=flags.as_json)
    print(f"\nReport: {tuned.output}/report.html", file=sys.stderr)
