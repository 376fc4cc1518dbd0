"""What NCCL is told, and the transports that it chose, which only its log names."""

import contextlib
import os
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from orchestrator.trial.trial import Process

SYSTEM_SETTINGS = Path("/etc/nccl.conf")
ADAPTERS = Path("/sys/class/infiniband")
MAX_LOG_BYTES = 1 << 23
TCP, HOST_MEMORY = "TCP", "host memory"
_CHANNEL = re.compile(r"NCCL INFO Channel .* via (P2P|SHM|NET)/([^/\n]*)")
_RING = re.compile(r"NCCL INFO Pattern 4, .* type (?!LOC)(\w+)/")  # with its slowest kind of hop inside the node


def settings(env: Mapping[str, str]) -> dict[str, str]:
    """As NCCL would find them: a variable wins over the user's file, and that over the system's."""
    found = dict(env)
    for path in (env.get("NCCL_CONF_FILE") or f"{env.get('HOME')}/.nccl.conf", SYSTEM_SETTINGS):
        for line in _text(Path(path)).splitlines():
            name, equals, value = line.partition("=")
            if equals:
                found.setdefault(name, value)
    return found


def environment(process: Process, folder: Path) -> dict[str, str]:
    """The process's variables, less an interface that the site has chosen, and with a log in `folder`."""
    env, theirs = dict(process.env), settings(os.environ)
    if "NCCL_SOCKET_IFNAME" in theirs:
        env.pop("NCCL_SOCKET_IFNAME", None)
    debugging = theirs.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE") or "NCCL_DEBUG" in process.trial.resources.env
    if process.trial.resources.device == "gpu" and process.trial.resources.workers > 1 and not debugging:
        # These parts log only while they connect, so steps pay nothing.
        env |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,GRAPH", "NCCL_DEBUG_FILE": f"{folder}/nccl.%p.log"}
    return env


def own_links() -> list[str]:
    """Those over which this process has connected so far."""
    path = settings(os.environ).get("NCCL_DEBUG_FILE", "/proc/self/fd/1")
    log = _text(Path(path.replace("%p", str(os.getpid())).replace("%h", socket.gethostname().partition(".")[0])))
    hops = set(_RING.findall(log))
    between_gpus = "peer to peer" if not hops else "NVLink" if hops <= {"NVL", "NVB"} else "PCIe"
    networks = {"Socket": TCP, "IB": "RoCE" if re.search(r"NET/IB : Using.*/RoCE", log) else "InfiniBand"}

    def name(kind: str, how: str) -> str:
        if kind == "NET":
            return networks.get(how.partition("ext")[0], how)  # A plugin, such as AWS's, goes by its own name.
        return HOST_MEMORY if kind == "SHM" else "NVLink" if how.startswith("MNNVL") else between_gpus

    return sorted({name(*channel) for channel in _CHANNEL.findall(log)})


def fallbacks(links: Sequence[str], nodes: int) -> Iterator[str]:
    """TCP between nodes that have nothing faster is no fallback."""
    adapters = sorted({port.parts[-4] for port in ADAPTERS.glob("*/ports/*/state") if "ACTIVE" in _text(port)})
    if TCP in links and nodes == 1:
        yield "NCCL fell back to TCP inside one node. Check NCCL_P2P_DISABLE, NCCL_SHM_DISABLE and /dev/shm."
    elif TCP in links and adapters:
        yield (
            f"NCCL fell back to TCP, though the node has RDMA adapters ({', '.join(adapters)}). Check that libibverbs, "
            "or the cloud's NCCL plugin, is installed, that /dev/infiniband is there, and NCCL_IB_DISABLE."
        )
    if HOST_MEMORY in links:
        yield (
            "NCCL fell back to host memory between GPUs that it could not connect peer to peer. "
            "Check `nvidia-smi topo -m` and NCCL_P2P_DISABLE."
        )


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        if path.is_file():  # Reading a pipe or a terminal would hang.
            with path.open(errors="replace") as file:
                return file.read(MAX_LOG_BYTES)
    return ""
