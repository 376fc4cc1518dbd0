"""A side channel between a trial's ranks, apart from the framework's own. It is used only between windows."""

import json
import time
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

from orchestrator.trial.trial import Process


class Peers:
    """An all-gather of small JSON values through rank 0."""

    def __init__(self, process: Process) -> None:
        self.rank, self.nodes = process.rank, process.nodes
        self._links: list[Connection] = []
        self._mine: Any = None
        if process.world_size == 1 or process.rehearses:
            return
        if self.rank == 0:
            with Listener(process.peers_address, backlog=process.world_size, authkey=process.peers_key) as listener:
                self._links = [listener.accept() for _ in range(process.world_size - 1)]
            return
        while not self._links:  # The trial's timeout bounds this.
            try:
                self._links = [Client(process.peers_address, authkey=process.peers_key)]
            except ConnectionRefusedError:
                time.sleep(0.005)

    def gather(self, value: Any = None) -> list[Any]:
        """Exchange a value with all ranks, and return them all, in no set order. It is also a barrier."""
        self.post(value)
        return self.collect()

    def post(self, value: Any = None) -> None:
        """Send this rank's value for a gather, without waiting for the other ranks. `collect` completes the gather."""
        self._mine = value
        if self.rank:
            self._links[0].send_bytes(json.dumps(value).encode())

    def all_posted(self) -> bool:
        """Return whether `collect` would return at once."""
        return all(link.poll() for link in self._links)

    def collect(self) -> list[Any]:
        """Wait until every rank has posted, and return their values."""
        received = [json.loads(link.recv_bytes()) for link in self._links]
        if self.rank:
            return list(received[0])
        values = [self._mine, *received]
        for link in self._links:
            link.send_bytes(json.dumps(values).encode())
        return values
