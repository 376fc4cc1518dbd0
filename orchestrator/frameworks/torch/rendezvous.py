"""Lets ranks meet without torch's back-off."""

import contextlib
import os
import socket
import time


def await_rank_0() -> None:
    """Wait until rank 0 listens. Torch would back off for half a second, and that would count as set-up."""
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    while int(os.environ["RANK"]):
        with contextlib.suppress(ConnectionRefusedError), socket.create_connection(address):
            return
        time.sleep(0.002)
