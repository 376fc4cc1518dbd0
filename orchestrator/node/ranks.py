"""Which processes a trial has on which node, and the environment that tells each its place."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from orchestrator.accelerators import ACCELERATOR
from orchestrator.backends import BACKENDS
from orchestrator.frameworks import FRAMEWORKS
from orchestrator.spec.host import Host
from orchestrator.trial.trial import OWN_GPUS, Process, Trial


@dataclass(frozen=True)
class Allocation:
    """What one node has set aside for a trial."""

    address: str
    workers: int
    ports: Sequence[int]
    """At least `ports_needed` free ones."""
    gpus: Sequence[str] = ()
    interface: str | None = None
    host: Host | None = None


class _Member(NamedTuple):
    """A process, the index of its node, and its task type and index as `TF_CONFIG` has them."""

    node: int
    role: str
    number: int
    process: Process


def ports_needed(trial: Trial[Any]) -> int:
    """Count the most ports that one node can need: one for each worker and server, the master, peers and chief."""
    return trial.resources.workers + _servers(trial) + 3


def lay_out(trial: Trial[Any], nodes: Sequence[Allocation]) -> list[list[Process]]:
    """Return the processes of each node."""
    return _Cluster(trial, nodes).processes()


def rank_0_alone(trial: Trial[Any], node: Allocation) -> Process:
    """Return the only real process of a rehearsal: rank 0, with one device but the whole trial's world size."""
    [[first]] = lay_out(trial.with_resources(workers=1), [node])
    shares, workers = trial.resources.placement.shares, trial.resources.workers
    env = first.env | {"WORLD_SIZE": str(workers), "LOCAL_WORLD_SIZE": str(shares[0].workers)}
    return replace(first, trial=trial, env=env, world_size=workers, nodes=len(shares))


class _Cluster:
    """Hands out one trial's ranks, ports and devices."""

    def __init__(self, trial: Trial[Any], nodes: Sequence[Allocation]) -> None:
        self._trial = trial
        self._nodes = nodes
        self._hosts = [node.address if len(nodes) > 1 else "127.0.0.1" for node in nodes]
        self._ports = [iter(node.ports) for node in nodes]
        self._master_port = next(self._ports[0])
        self._seats = [(index, local_rank) for index, node in enumerate(nodes) for local_rank in range(node.workers)]
        self._first = Process(
            trial,
            "rank 0",
            nodes[0].address,
            {},
            nodes=len(nodes),
            peers_address=(self._hosts[0], next(self._ports[0])),
            peers_key=secrets.token_bytes(16),
            hosts=tuple(node.host for node in nodes if node.host),
        )

    def processes(self) -> list[list[Process]]:
        backend = BACKENDS[self._trial.target.backend]
        if backend.one_process or self._trial.resources.workers == 1:
            return [[self._only_process()]]
        members = self._coordinator_and_servers() if backend.asynchronous else self._ranks()
        addresses = self._addresses(members)
        cluster_variable = FRAMEWORKS[backend.framework].cluster_variable
        by_node: list[list[Process]] = [[] for _ in self._nodes]
        for member in members:
            node = self._nodes[member.node]
            env = member.process.env | _interface_variables(node)
            if cluster_variable:
                task = {"type": member.role, "index": member.number}
                env[cluster_variable] = json.dumps({"cluster": addresses, "task": task})
            by_node[member.node].append(replace(member.process, node=node.address, env=env))
        return by_node

    def _only_process(self) -> Process:
        node = self._nodes[0]
        env = _device_variables(node.gpus, node.gpus)
        env |= self._rank_variables(rank=0, world_size=1, local_rank=0, local_size=1, node=0)
        return replace(self._first, env=env | _interface_variables(node))

    def _ranks(self) -> list[_Member]:
        world_size = len(self._seats)
        members = []
        for rank, (index, local_rank) in enumerate(self._seats):
            node = self._nodes[index]
            # Each rank sees all the trial's GPUs on its node, so that NCCL can go peer to peer.
            env = _device_variables(node.gpus, node.gpus[local_rank : local_rank + 1])
            env |= self._rank_variables(rank, world_size, local_rank, node.workers, index)
            process = replace(
                self._first, name=f"rank {rank}", env=env, rank=rank, world_size=world_size, local_rank=local_rank
            )
            members.append(_Member(index, "worker", rank, process))
        return members

    def _coordinator_and_servers(self) -> list[_Member]:
        """Place the parameter-server strategy's processes. Only the coordinator times steps."""
        gpus = self._nodes[0].gpus
        # The strategy gives each worker as many GPUs as the coordinator sees.
        coordinator = replace(self._first, name="the coordinator", env=_device_variables(gpus[:1], gpus))
        members = [_Member(0, "chief", 0, coordinator)]
        for number, (index, local_rank) in enumerate(self._seats):
            env = _device_variables(self._nodes[index].gpus[local_rank : local_rank + 1], ())
            worker = replace(self._first, name=f"worker {number}", env=env, serves=True)
            members.append(_Member(index, "worker", number, worker))
        for number in range(_servers(self._trial)):
            server = replace(self._first, name=f"server {number}", env=_device_variables((), ()), serves=True)
            members.append(_Member(number % len(self._nodes), "ps", number, server))
        return members

    def _addresses(self, members: Sequence[_Member]) -> dict[str, list[str]]:
        """Give each member a port, and list their addresses by role."""
        addresses: dict[str, list[str]] = {}
        for member in members:
            port = next(self._ports[member.node])
            addresses.setdefault(member.role, []).append(f"{self._hosts[member.node]}:{port}")
        return addresses

    def _rank_variables(
        self, rank: int, world_size: int, local_rank: int, local_size: int, node: int
    ) -> dict[str, str]:
        """Return the variables that `torchrun` would set."""
        return {
            "RANK": str(rank),
            "WORLD_SIZE": str(world_size),
            "LOCAL_RANK": str(local_rank),
            "LOCAL_WORLD_SIZE": str(local_size),
            "GROUP_RANK": str(node),
            "NODE_RANK": str(node),
            "MASTER_ADDR": self._hosts[0],
            "MASTER_PORT": str(self._master_port),
        }


def _servers(trial: Trial[Any]) -> int:
    return BACKENDS[trial.target.backend].servers(trial.resources.workers, trial.target.options)


def _device_variables(visible: Sequence[str], own: Sequence[str]) -> dict[str, str]:
    return {ACCELERATOR.visibility_variable: ",".join(visible), OWN_GPUS: ",".join(own)}


def _interface_variables(node: Allocation) -> dict[str, str]:
    """Return the variables that name the node's network interface to gloo and NCCL, which hang if they guess wrong."""
    if not node.interface:
        return {}
    return {"GLOO_SOCKET_IFNAME": node.interface, "NCCL_SOCKET_IFNAME": f"={node.interface}"}
