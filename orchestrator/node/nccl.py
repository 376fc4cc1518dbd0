"""What NCCL is told, and the transports that it chose, which only its log names."""

import contextlib
import os
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from orchestrator.spec.note import Note
from orchestrator.trial.trial import Process

SYSTEM_SETTINGS = Path("/etc/nccl.conf")
ADAPTERS = Path("/sys/class/infiniband")
MAX_LOG_BYTES = 1 << 23
MAX_WARNINGS = 50
"""The first name the cause, and a failed link can repeat its warning without end."""
TCP = "TCP"
HOST_MEMORY = "host memory"
_CHANNEL = re.compile(r"NCCL INFO Channel .* via (P2P|SHM|NET)/([^/\n]*)")
_RING = re.compile(r"NCCL INFO Pattern 4, .* type (?!LOC)(\w+)/")
"""Matches the line that describes a ring, and captures its slowest kind of hop inside the node."""


def settings(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` merged with NCCL's config files. A variable overrides the user's file, and that the system's."""
    variables = dict(env)
    user_settings = Path(env.get("NCCL_CONF_FILE") or f"{env.get('HOME')}/.nccl.conf")
    for path in (user_settings, SYSTEM_SETTINGS):
        for line in _text(path).splitlines():
            name, equals, value = line.partition("=")
            if equals:
                variables.setdefault(name, value)
    return variables


def environment(process: Process, folder: Path) -> dict[str, str]:
    """Return the process's variables, with NCCL told to log into `folder` unless the user is debugging it.

    A network interface that the machine's own settings name wins over ours.
    """
    resources = process.trial.resources
    machine_settings = settings(os.environ)
    env = dict(process.env)
    if "NCCL_SOCKET_IFNAME" in machine_settings:
        env.pop("NCCL_SOCKET_IFNAME", None)
    debug_level = machine_settings.get("NCCL_DEBUG", "").upper()
    debugging = debug_level in ("INFO", "TRACE") or "NCCL_DEBUG" in resources.env
    if resources.device == "gpu" and resources.workers > 1 and not debugging:
        # These parts log only while they connect, so steps pay nothing.
        env["NCCL_DEBUG"] = "INFO"
        env["NCCL_DEBUG_SUBSYS"] = "INIT,GRAPH"
        env["NCCL_DEBUG_FILE"] = f"{folder}/nccl.%p.log"
    return env


def logged_warnings(folder: Path) -> str:
    """Return the warnings that NCCL logged into a process's folder, and would otherwise have printed."""
    lines = []
    for path in sorted(folder.glob("nccl.*.log")):
        lines += [f"{line}\n" for line in _text(path).splitlines() if " NCCL WARN " in line]
    return "".join(lines[:MAX_WARNINGS])


def own_links() -> list[str]:
    """Name the links, such as NVLink or TCP, over which NCCL has connected this process so far."""
    path = settings(os.environ).get("NCCL_DEBUG_FILE", "/proc/self/fd/1")
    path = path.replace("%p", str(os.getpid()))
    path = path.replace("%h", socket.gethostname().partition(".")[0])
    log = _text(Path(path))
    channels = set(_CHANNEL.findall(log))
    return sorted({_link_name(transport, detail, log) for transport, detail in channels})


def _link_name(transport: str, detail: str, log: str) -> str:
    """Name the link of a channel that NCCL logs as `via TRANSPORT/DETAIL`."""
    if transport == "SHM":
        return HOST_MEMORY
    if transport == "NET":
        network = detail.partition("ext")[0]  # `IBext` is InfiniBand too.
        if network == "Socket":
            return TCP
        if network == "IB":
            return "RoCE" if re.search(r"NET/IB : Using.*/RoCE", log) else "InfiniBand"
        return detail  # A plugin, such as AWS's, goes by its own name.
    if detail.startswith("MNNVL"):
        return "NVLink"
    # A peer-to-peer channel does not say what carries it, but the rings do.
    hops = set(_RING.findall(log))
    if not hops:
        return "peer to peer"
    return "NVLink" if hops <= {"NVL", "NVB"} else "PCIe"


def fallbacks(links: Sequence[str], nodes: int) -> Iterator[Note]:
    """Yield a warning for each slow link that NCCL used where a faster one was to be expected."""
    active_ports = [state for state in ADAPTERS.glob("*/ports/*/state") if "ACTIVE" in _text(state)]
    adapters = sorted({state.relative_to(ADAPTERS).parts[0] for state in active_ports})
    if TCP in links and nodes == 1:
        yield Note("trial.nccl_tcp_inside_node")
    elif TCP in links and adapters:
        yield Note("trial.nccl_tcp_despite_adapters", adapters=tuple(adapters))
    if HOST_MEMORY in links:
        yield Note("trial.nccl_host_memory")


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        if path.is_file():  # Reading a pipe or a terminal would hang.
            with path.open(errors="replace") as file:
                return file.read(MAX_LOG_BYTES)
    return ""
