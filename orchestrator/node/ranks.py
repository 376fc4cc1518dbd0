"""Which processes a trial has on which node, and the environment that tells each its place."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

from orchestrator.backends import BACKENDS
from orchestrator.spec.host import Host
from orchestrator.trial.trial import OWN_GPUS, Process, Trial


@dataclass(frozen=True)
class Site:
    """A trial's share of one node."""

    address: str
    workers: int
    ports: Sequence[int]
    """At least `ports_needed` free ones."""
    gpus: Sequence[str] = ()
    interface: str | None = None
    host: Host | None = None


def ports_needed(trial: Trial) -> int:
    return trial.workers + BACKENDS[trial.backend].servers(trial.workers, trial.options) + 3


def lay_out(trial: Trial, sites: Sequence[Site]) -> list[list[Process]]:
    """The processes of each site."""
    backend = BACKENDS[trial.backend]
    hosts = [site.address if len(sites) > 1 else "127.0.0.1" for site in sites]
    ports = [iter(site.ports) for site in sites]
    master_port = next(ports[0])
    first = Process(
        trial,
        "rank 0",
        sites[0].address,
        {},
        nodes=len(sites),
        peers_address=(hosts[0], next(ports[0])),
        peers_key=secrets.token_bytes(16),
        hosts=tuple(site.host for site in sites if site.host),
    )
    if backend.one_process or trial.workers == 1:
        env = _devices(sites[0].gpus, sites[0].gpus) | _ranks(0, 1, 0, 1, 0, hosts[0], master_port)
        return [[replace(first, env=env | _interface(sites, 0))]]

    seats = [(index, local) for index, site in enumerate(sites) for local in range(site.workers)]
    cluster = {"worker": [f"{hosts[index]}:{next(ports[index])}" for index, _ in seats]}
    placed: list[list[Process]] = [[] for _ in sites]

    def add(index: int, kind: str, number: int, process: Process) -> None:
        env = process.env | _interface(sites, index)
        if backend.framework == "tensorflow":
            env["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": kind, "index": number}})
        placed[index].append(replace(process, node=sites[index].address, env=env))

    if not backend.asynchronous:
        for rank, (index, local) in enumerate(seats):
            site = sites[index]
            # Each rank sees all the trial's GPUs on its node, so that NCCL can go peer to peer.
            env = _devices(site.gpus, site.gpus[local : local + 1])
            env |= _ranks(rank, len(seats), local, site.workers, index, hosts[0], master_port)
            process = replace(first, name=f"rank {rank}", env=env, rank=rank, world_size=len(seats), local_rank=local)
            add(index, "worker", rank, process)
        return placed

    homes = [number % len(sites) for number in range(backend.servers(trial.workers, trial.options))]
    cluster["ps"] = [f"{hosts[index]}:{next(ports[index])}" for index in homes]
    cluster["chief"] = [f"{hosts[0]}:{next(ports[0])}"]
    # The strategy gives each worker as many GPUs as the coordinator sees.
    add(0, "chief", 0, replace(first, name="the coordinator", env=_devices(sites[0].gpus[:1], sites[0].gpus)))
    for number, (index, local) in enumerate(seats):
        env = _devices(sites[index].gpus[local : local + 1], ())
        add(index, "worker", number, replace(first, name=f"worker {number}", env=env, serves=True))
    for number, index in enumerate(homes):
        add(index, "ps", number, replace(first, name=f"server {number}", env=_devices((), ()), serves=True))
    return placed


def rank_0_alone(trial: Trial, site: Site) -> Process:
    """For a rehearsal: it is told of all the trial's ranks and nodes, and has the one device of its site."""
    [[first]] = lay_out(replace(trial, workers=1), [site])
    shares = trial.layout.shares
    env = _ranks(0, trial.workers, 0, shares[0].workers, 0, "127.0.0.1", int(first.env["MASTER_PORT"]))
    return replace(first, trial=trial, env=first.env | env, world_size=trial.workers, nodes=len(shares))


def _devices(visible: Sequence[str], own: Sequence[str]) -> dict[str, str]:
    return {"CUDA_VISIBLE_DEVICES": ",".join(visible), OWN_GPUS: ",".join(own)}


def _ranks(rank: int, size: int, local: int, local_size: int, node: int, host: str, port: int) -> dict[str, str]:
    """As `torchrun` sets them."""
    values = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": local, "LOCAL_WORLD_SIZE": local_size}
    values |= {"GROUP_RANK": node, "NODE_RANK": node, "MASTER_PORT": port}
    return {name: str(value) for name, value in values.items()} | {"MASTER_ADDR": host}


def _interface(sites: Sequence[Site], index: int) -> dict[str, str]:
    """Left alone, gloo and NCCL go by the host's name or first interface, and hang where that is the wrong one."""
    name = sites[index].interface
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"} if name else {}
