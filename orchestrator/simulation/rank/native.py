"""The functions of the simulated GPU's native code that a priced trial calls. Its sources describe each."""

import ctypes
import os
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_double, c_int64, c_void_p
from typing import Any, NamedTuple

import torch  # noqa: F401 (the operators' library needs torch's to be loaded)

from orchestrator.simulated_gpu.environment import OPERATORS_VARIABLE


class NativePrice(ctypes.Structure):
    _fields_ = (("device_s", c_double), ("host_s", c_double), ("number", c_int64))


class Totals(NamedTuple):
    """The simulated time, and how much of it has gone where. Queued work counts at once."""

    now_s: float
    host_waited_s: float
    computed_s: float
    busy_s: float
    """The device computed, or a link carried its collective."""


Pricer = CFUNCTYPE(None, c_char_p, POINTER(NativePrice))
StrayHandler = CFUNCTYPE(None, c_char_p, c_char_p)
ReadingHandler = CFUNCTYPE(None, c_char_p)


class Native:
    """Loads the code that runs inside torch, without starting CUDA."""

    def __init__(self) -> None:
        library = ctypes.CDLL(os.environ[OPERATORS_VARIABLE])
        process = ctypes.CDLL(None)

        def function(owner: Any, name: str, *arguments: Any, result: Any = None) -> Any:
            found = getattr(owner, f"simulated_gpu_{name}")
            found.argtypes, found.restype = arguments, result
            return found

        self.start_pricing = function(process, "start_pricing", StrayHandler)
        self.queue = function(process, "queue", c_void_p, c_double, c_double)
        self.skip_waits = function(process, "skip_waits", c_bool)
        self.real_time = function(process, "real_time", result=c_double)
        self.discount_since = function(process, "discount_since", c_double)
        self._totals = function(process, "totals", POINTER(c_double))
        self.price_operators = function(library, "price_operators", Pricer)
        self._count_calls = function(library, "count_calls", POINTER(c_int64), c_int64)
        self.report_readings = function(library, "report_readings", ReadingHandler)
        self.mark_written = function(library, "mark_written", c_void_p)
        self.make_hollow = function(library, "make_hollow", c_void_p)
        self.end_hollowing = function(library, "end_hollowing")

    def totals(self) -> Totals:
        totals = (c_double * len(Totals._fields))()
        self._totals(totals)
        return Totals(*totals)

    def count_calls(self, signatures: int) -> list[int]:
        calls = (c_int64 * signatures)()
        self._count_calls(calls, signatures)
        return list(calls)
