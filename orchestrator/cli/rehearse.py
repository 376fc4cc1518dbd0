"""`orchestrator rehearse`."""

from typing import Annotated

import typer

from orchestrator.cli import options, sweep_options
from orchestrator.cli.run import NoRay, finish, show_dry_run

PerNode = Annotated[int, typer.Option("--workers-per-node", metavar="N", help="Workers on each imagined node.")]
Links = Annotated[
    list[str] | None,
    typer.Option(
        "--link",
        metavar="LINK,LINK",
        help="Between nodes: a wire's rate, a preset, or a file from doctor --json. The default is 10Gbit.",
    ),
]
NodeLink = Annotated[str, typer.Option("--node-link", metavar="LINK", help="The same, inside a node.")]
ListLinks = Annotated[bool, typer.Option("--list-links", help="List the presets.")]


def rehearse(
    context: typer.Context,
    arguments: sweep_options.Arguments = None,
    link: Links = None,
    workers_per_node: PerNode = 1,
    node_link: NodeLink = "nvlink3",
    list_links: ListLinks = False,
    output: sweep_options.Output = None,
    no_ray: NoRay = True,
    settings: sweep_options.Set = None,
    workers: sweep_options.Workers = None,
    gpus: sweep_options.Gpus = None,
    nodes: sweep_options.Nodes = None,
    batch_per_worker: sweep_options.BatchPerWorker = None,
    global_batch: sweep_options.GlobalBatch = None,
    model_size: sweep_options.ModelSize = None,
    backend: sweep_options.Backend = None,
    tensor_parallel: sweep_options.TensorParallel = None,
    trace: sweep_options.Trace = False,
    dry_run: sweep_options.DryRun = False,
    retry_failed: sweep_options.RetryFailed = False,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Try many workers on one device: the job runs as rank 0, and its collectives take a link's time."""
    if list_links:
        from orchestrator.report import links

        links.show(as_json)
        return
    from orchestrator.api.rehearsing import LINK, staged
    from orchestrator.api.running import run_with

    sweep, executor, rehearsals = staged(sweep_options.sweep_given(context), workers_per_node, link or LINK, node_link)
    if dry_run:
        executor.close()
        show_dry_run(sweep, executor.nodes(), as_json, rehearsals)
    else:
        finish(run_with(executor, sweep, output, retry_failed, rehearsals), as_json, verbose)
