"""A node as the network sees it, just before a trial."""

from dataclasses import dataclass
from typing import NamedTuple


class Listening(NamedTuple):
    address: str
    port: int
    inode: int


@dataclass(frozen=True)
class Host:
    addresses: frozenset[str] = frozenset()
    listening: frozenset[Listening] = frozenset()
    """Other people's servers, which the trial must not reach."""
