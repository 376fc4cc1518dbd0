"""Names the links that a trial's gradients travelled over."""

from dataclasses import replace

from orchestrator.accelerators import ACCELERATOR
from orchestrator.measure.peers import Peers
from orchestrator.node import nccl
from orchestrator.spec.report import Report
from orchestrator.trial.resources import Resources


def name_transport(resources: Resources, peers: Peers, report: Report) -> None:
    """Put the links that NCCL used, such as NVLink, in the report's transport, and warn of slow fallbacks.

    It gathers from all ranks, so every rank must call it.
    """
    if not resources.on_gpu or resources.workers == 1 or resources.rehearsal:
        return
    own_links = nccl.own_links()
    links = sorted({link for theirs in peers.gather(own_links) for link in theirs})
    if links and report.trained.transport in (None, ACCELERATOR.collective_library):
        report.trained = replace(report.trained, transport=f"nccl ({', '.join(links)})")
        report.warnings += nccl.fallbacks(own_links, peers.nodes)
