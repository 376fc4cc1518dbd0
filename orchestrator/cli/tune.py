"""`orchestrator tune`."""

import sys
from typing import Annotated

import typer

from orchestrator.cli import options, sweep_options
from orchestrator.cli.run import Address, NoRay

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


def tune(
    context: typer.Context,
    arguments: sweep_options.Arguments = None,
    output: sweep_options.Output = None,
    budget: Budget = None,
    allow: Allow = None,
    address: Address = None,
    no_ray: NoRay = False,
    settings: sweep_options.Set = None,
    workers: Annotated[str | None, typer.Option("--workers", metavar="N", help="The default is all there are.")] = None,
    gpus: Annotated[str | None, typer.Option("--gpus", metavar="N", help="Workers, on GPUs.")] = None,
    nodes: sweep_options.Nodes = None,
    batch_per_worker: sweep_options.BatchPerWorker = None,
    global_batch: sweep_options.GlobalBatch = None,
    model_size: sweep_options.ModelSize = None,
    backend: sweep_options.Backend = None,
    tensor_parallel: sweep_options.TensorParallel = None,
    retry_failed: sweep_options.RetryFailed = False,
    as_json: options.Json = False,
) -> None:
    """Find the settings that speed a job up, and hand back a patch with its measured gain."""
    sweep = sweep_options.sweep_given(context)
    from orchestrator.api import tuning

    allowed = ",".join(allow or ())
    tuned = tuning.tune(sweep, output=output, allow=allowed, address=address, retry_failed=retry_failed, ray=not no_ray)

    from orchestrator.report.tuned import show

    show(tuned, sweep.name, as_json=as_json)
    print(f"\nReport: {tuned.output}/report.html", file=sys.stderr)
