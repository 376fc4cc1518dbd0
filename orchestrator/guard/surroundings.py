"""Tells a trial's own ports, sockets and shared memory from other people's.

There is one rule: what was there when the trial began is not the trial's. Ranks, loaders and the script's own servers
all come later, and a database on the same machine came before.
"""

import contextlib
import functools
import ipaddress
import os
import pickle
import socket
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from urllib.parse import urlsplit

from orchestrator.guard import findings
from orchestrator.guard.plan import Plan
from orchestrator.spec.host import Host, Listening

FILE = "surroundings.pickle"
LISTENING_STATE = "0A"
WILDCARDS = ("0.0.0.0", "::")
DNS_PORT = 53
CLOUD_CREDENTIALS = ("169.254.169.254", "169.254.170.2", "169.254.170.23", "fd00:ec2::254")
"""A cloud machine's own services, from which a script gets the keys that it reads a bucket with."""


@dataclass(frozen=True)
class Surroundings:
    """Records what was already there when a trial began, and so is not the trial's."""

    began_ns: int
    """When the trial began, in wall-clock time, to compare with files' modification times."""
    here: Host
    others: tuple[Host, ...]
    """The trial's other nodes."""
    abstract_sockets: frozenset[str]
    shared_memory: frozenset[str]

    def is_own(self, address: str, port: int) -> bool:
        """Return whether a port is on one of the trial's nodes, and nobody served it before the trial."""
        if address in (*self.here.addresses, *WILDCARDS) or ipaddress.ip_address(address).is_loopback:
            earlier = _serving(self.here.listening, address, port)
            # One that has closed since may have left its port to a rank.
            return not earlier or earlier.isdisjoint(listening())
        nodes = [node for node in self.others if address in node.addresses]
        return bool(nodes) and not any(_serving(node.listening, address, port) for node in nodes)


class Permissions:
    """Decides which addresses the current trial may reach. It rereads the surroundings when a new trial begins."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._path = str(plan.scratch / FILE)
        self._version = (0, 0)

    @property
    def surroundings(self) -> Surroundings:
        status = os.stat(self._path)  # noqa: PTH116 (It is quicker, and a trial's system call waits for it.)
        if self._version != (status.st_ino, status.st_mtime_ns):
            self._surroundings: Surroundings = pickle.loads(Path(self._path).read_bytes())
            self._version = (status.st_ino, status.st_mtime_ns)
        return self._surroundings

    def allow_address(self, address: str, port: int) -> bool:
        """Return whether anything may be sent here: the trial's ports, cloud credentials, DNS, or a permitted host."""
        if address in CLOUD_CREDENTIALS or self.surroundings.is_own(address, port):
            return True
        return self.allow_datagrams(address, port)

    def allow_datagrams(self, address: str, port: int) -> bool:
        """Return whether UDP may be sent to this address: the port is DNS's, or the user permits the host."""
        if port == DNS_PORT:
            return True
        names = [address, *self.names_of(address)]
        if any("*" in entry for entry in self.plan.reachable):  # Native code does not say what name it looked up.
            names += filter(None, [registered_name(address)])
        return any(_covers(entry, names, port) for entry in self.plan.reachable)

    def allow_host(self, host: str, port: int) -> bool:
        """Return whether the user allows this host by name, or all its addresses are allowed."""
        if any(_covers(entry, [host], port) for entry in self.plan.reachable):
            return True
        addresses = _addresses_of(host)
        return bool(addresses) and all(self.allow_address(address, port) for address in addresses)

    def names_of(self, address: str) -> list[str]:
        """Return the names under which the trial's Python looked this address up."""
        pairs = (text.split() for text in findings.read(self.plan.scratch, "resolved"))
        return [name for name, its_address in pairs if its_address == address]


@functools.cache
def registered_name(address: str) -> str | None:
    """Return the address's host name by reverse DNS, or None."""
    with contextlib.suppress(OSError):
        return socket.gethostbyaddr(address)[0]
    return None


def plain_address(address: str) -> str:
    """Normalise an address: drop its zone, and write an IPv4 address as such even where IPv6 carries it."""
    parsed = ipaddress.ip_address(address.partition("%")[0])
    return str(getattr(parsed, "ipv4_mapped", None) or parsed)


def listening() -> set[Listening]:
    """Return the TCP sockets of this network namespace that accept connections."""
    sockets = set()
    for table in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")):
        if not table.exists():
            continue
        for line in table.read_text().splitlines()[1:]:
            fields = line.split()
            if fields[3] == LISTENING_STATE:
                address, port = fields[1].split(":")
                sockets.add(Listening(_decode_address(address), int(port, 16), inode=int(fields[9])))
    return sockets


def _decode_address(digits: str) -> str:
    """Decode an address of /proc/net/tcp, which is 32-bit words in hexadecimal, each in the machine's byte order."""
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    packed = b"".join(word.to_bytes(4, sys.byteorder) for word in words)
    return plain_address(str(ipaddress.ip_address(packed)))


def _serving(sockets: Iterable[Listening], address: str, port: int) -> set[Listening]:
    """Return those of the sockets that a connection to this address and port would reach."""
    anywhere = address in WILDCARDS
    return {one for one in sockets if one.port == port and (anywhere or one.address in (address, *WILDCARDS))}


def _covers(entry: str, names: Sequence[str], port: int) -> bool:
    """Return whether one entry of the user's list allows a host, whose address or main name is `names[0]`.

    An entry is a name or a pattern, with a port or without, or a URL, an address or a network.
    """
    try:
        network = ipaddress.ip_network(entry, strict=False)
    except ValueError:
        parts = urlsplit(entry if "//" in entry else f"//{entry}")
        if not parts.hostname or parts.port not in (None, port):
            return False
        if any(fnmatch(name.lower(), parts.hostname) for name in names):
            return True
        return "*" not in parts.hostname and names[0] in _addresses_of(parts.hostname)
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(names[0]) in network
    return False


def _addresses_of(host: str) -> set[str]:
    try:
        return {plain_address(str(found[4][0])) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)}
    except (OSError, UnicodeError):
        return set()
