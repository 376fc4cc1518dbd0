"""Gives each of this process's operators its price, and counts the calls."""

import threading
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch

from orchestrator.frameworks.torch.devices import tf32_settings
from orchestrator.rehearsal.wire import never_compiled
from orchestrator.simulation.prices.calls import Call
from orchestrator.simulation.prices.roofline import KERNEL_S, LAUNCH_S, Price, Roofline, read_constants
from orchestrator.simulation.rank.native import Native, Pricer, StrayHandler

Refuse = Callable[[str], NoReturn]
"""It ends the trial, given what cannot be simulated."""


@dataclass(eq=False)
class Entry:
    """One signature of an operator."""

    number: int
    call: Call
    price: Price
    calls: int = 0
    """Those from Python. The native code counts the others."""


class Pricing:
    """Turns prices on for the rest of the process."""

    def __init__(self, gpu_type: str, refuse: Refuse) -> None:
        self.native = Native()
        self.roofline = Roofline(gpu_type, read_constants())
        self._refuse = refuse
        self._entries: list[Entry] = []
        self._adding = threading.Lock()
        self._strays: dict[bytes, Entry] = {}
        # The native code holds these without a reference.
        self._pricer = Pricer(self._price)
        self._stray_handler = StrayHandler(self._stray)
        self.native.price_operators(self._pricer)
        self.native.start_pricing(self._stray_handler)

    def add(self, call: Call, price: Price | None = None) -> Entry:
        """List a new signature, with the roofline's price unless it has another."""
        price = price or self.roofline.price(call)
        with self._adding:
            entry = Entry(len(self._entries), call, price)
            self._entries.append(entry)
        return entry

    def calls(self) -> Counter[Entry]:
        """Return how often each signature has been called so far."""
        entries = list(self._entries)
        counts = self.native.count_calls(len(entries))
        return Counter({entry: entry.calls + count for entry, count in zip(entries, counts, strict=True)})

    @never_compiled
    def _price(self, description: bytes, answer: Any) -> None:
        try:
            entry = self.add(Call.parse(description, *tf32_settings()))
        except Exception:  # It would be lost in the native code, and the operator would cost nothing.
            traceback.print_exc()
            self._refuse(f"The call {description[:200].decode()}, which could not be priced,")
        answer.contents.device_s = entry.price.device_s
        answer.contents.host_s = entry.price.host_s
        answer.contents.number = entry.number

    @never_compiled
    def _stray(self, kernel: bytes, library: bytes) -> None:
        """Count a kernel that no operator launched, so that nothing is known of its work. Refuse another library's."""
        file = Path(library.decode(errors="replace"))
        if library and not file.is_relative_to(Path(torch.__file__).parent):
            self._refuse(f"{file.name}, which launches kernels of its own,")
        if kernel not in self._strays:
            call = Call(kernel[:60].decode(errors="replace"))
            self._strays[kernel] = self.add(call, Price(KERNEL_S, LAUNCH_S, unpriced=True))
        self._strays[kernel].calls += 1
