"""`orchestrator rehearse`."""

from typing import Annotated

import typer

from orchestrator.cli import options
from orchestrator.cli.outcome import finish, show_dry_run
from orchestrator.cli.sweep_options import RunFlags

GpuTypes = Annotated[
    list[str] | None,
    typer.Option("--gpu-type", metavar="TYPE,TYPE", help="Simulate these GPUs, as in H100,L40S. It needs no real one."),
]
ListGpus = Annotated[bool, typer.Option("--list-gpus", help="List the GPUs that can be simulated.")]
PerNode = Annotated[
    int | None,
    typer.Option(
        "--workers-per-node", metavar="N", help="Workers on each imagined node. The default is 1, or 8 simulated GPUs."
    ),
]
Links = Annotated[
    list[str] | None,
    typer.Option(
        "--link",
        metavar="LINK,LINK",
        help="Between nodes: a wire's rate, a preset, or a file from doctor --json. The default is 10Gbit, "
        "or a simulated GPU's usual one.",
    ),
]
NodeLink = Annotated[
    str | None,
    typer.Option(
        "--node-link",
        metavar="LINK",
        help="The same, inside a node. The default is nvlink3, or a simulated GPU's usual one.",
    ),
]
ListLinks = Annotated[bool, typer.Option("--list-links", help="List the presets.")]
# A rehearsal never starts Ray. The flag is accepted so that a line of `run` can be rehearsed as it stands.
IgnoredNoRay = Annotated[bool, typer.Option("--no-ray", hidden=True)]


def rehearse(
    flags: RunFlags,
    gpu_type: GpuTypes = None,
    link: Links = None,
    workers_per_node: PerNode = None,
    node_link: NodeLink = None,
    samples: options.Samples = None,
    price_per_hour: options.PricePerHour = None,
    deadline: options.Deadline = None,
    list_gpus: ListGpus = False,
    list_links: ListLinks = False,
    no_ray: IgnoredNoRay = True,
) -> None:
    """Try many workers on one device: the job runs as rank 0, and its collectives take a link's time."""
    if list_links:
        from orchestrator.report import links

        links.show(flags.as_json)
        return
    if list_gpus:
        from orchestrator.report import gpu_types, terminal

        if flags.as_json:
            print(gpu_types.listing_as_json())
        else:
            terminal.show_grid(terminal.standard_output(), gpu_types.listing())
        return
    from orchestrator.api.rehearsing import plan_rehearsal, rehearsal_goal
    from orchestrator.api.running import run_with

    goal = rehearsal_goal(gpu_type, samples, price_per_hour, deadline)
    sweep, executor, rehearsals = plan_rehearsal(
        flags.sweep(), workers_per_node, link, node_link, gpu_type, flags.dry_run
    )
    if flags.dry_run:
        executor.close()
        show_dry_run(sweep, executor.nodes(), flags.as_json, rehearsals)
        return
    results = run_with(executor, sweep, flags.output, flags.retry_failed, rehearsals, goal)
    finish(results, flags.as_json, flags.verbose)
