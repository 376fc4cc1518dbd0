"""Keeps the large weights that a script builds on the host from taking its memory and time."""

from typing import Any

import torch

from orchestrator.frameworks.torch import private
from orchestrator.rehearsal.wire import never_compiled
from orchestrator.simulation.rank.native import Native

REAL_BYTES = 2**27
"""The first weights stay as they are, so that a small model which is run on the host has its values."""
SMALLEST_BYTES = 2**20


class HollowWeights:
    """Makes each large weight hollow as its module is given it, until `end`. The native weights.cpp says how."""

    def __init__(self, native: Native) -> None:
        self._native = native
        self._seen_bytes = 0
        self._hook = torch.nn.modules.module.register_module_parameter_registration_hook(self._registered)

    def end(self) -> None:
        self._hook.remove()
        self._native.end_hollowing()

    @never_compiled
    def _registered(self, module: Any, name: str, weight: Any) -> None:
        is_plain = type(weight) is torch.nn.Parameter and weight.is_cpu and weight.layout == torch.strided
        if not is_plain or not weight.is_floating_point() or weight.nbytes < SMALLEST_BYTES:
            return
        self._seen_bytes += weight.nbytes
        if self._seen_bytes > REAL_BYTES and weight.nbytes == weight.untyped_storage().nbytes():
            self._native.make_hollow(private.address_of(weight))
