"""`orchestrator rehearse`."""

from typing import Annotated

import typer

from orchestrator.cli.outcome import finish, show_dry_run
from orchestrator.cli.sweep_options import RunFlags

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
# A rehearsal never starts Ray. The flag is accepted so that a line of `run` can be rehearsed as it stands.
IgnoredNoRay = Annotated[bool, typer.Option("--no-ray", hidden=True)]


def rehearse(
    flags: RunFlags,
    link: Links = None,
    workers_per_node: PerNode = 1,
    node_link: NodeLink = "nvlink3",
    list_links: ListLinks = False,
    no_ray: IgnoredNoRay = True,
) -> None:
    """Try many workers on one device: the job runs as rank 0, and its collectives take a link's time."""
    if list_links:
        from orchestrator.report import links

        links.show(flags.as_json)
        return
    from orchestrator.api.rehearsing import LINK, plan_rehearsal
    from orchestrator.api.running import run_with

    sweep, executor, rehearsals = plan_rehearsal(flags.sweep(), workers_per_node, link or LINK, node_link)
    if flags.dry_run:
        executor.close()
        show_dry_run(sweep, executor.nodes(), flags.as_json, rehearsals)
        return
    results = run_with(executor, sweep, flags.output, flags.retry_failed, rehearsals)
    finish(results, flags.as_json, flags.verbose)
