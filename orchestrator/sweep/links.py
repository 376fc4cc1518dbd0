"""The links that a user can name: a preset, a wire's nominal rate, or what `doctor` measured.

The presets are fitted by `benchmarks/link_model.py` to timings published by NVIDIA (aiconfigurator), AWS, the
authors of Echo and of vTrain, and Dixing Xu.
"""

import json
import math
import os
import re
import statistics
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.errors import InputError
from orchestrator.spec.link import Link
from orchestrator.sweep.values import quoted

PRESETS = (
    (Link("nvlink2", 2.48e10, 2.2e-5, 0.64, 1.03, 8, 7.6e3, 0.71), "V100, in a cube mesh"),
    (Link("nvlink3", 2.34e11, 1.3e-5, 0.36, 0.08, 8, 1.3e7, 0.41), "A100"),
    (Link("nvlink4", 3.21e11, 7.7e-6, 0.43, 0.18, 8, 6e6, 0.23), "H100 and H200"),
    (Link("nvlink5", 6.64e11, 1.4e-5, 0.35, 0.12, 8, 2e7, 0.49), "B200 and GB200"),
    (Link("pcie4", 1.93e10, 1e-5, 0.24, -1.85, 8, 2.4e4, 0.36), "L40S; slow beyond two GPUs"),
    (Link("pcie5", 3.4e10, 8.2e-6, 0.61, -0.26, 8, 1.8e5, 0.18), "RTX PRO 6000"),
    (Link("ethernet-10", 1.27e9, 3.7e-5, 0.60, 0.00, 32, 2.7e5, 0.19, 1.25e9), "10 Gbit/s, TCP"),
    (Link("infiniband-100", 6.23e9, 7.8e-6, 0.60, 0.00, 32, 1.8e6, 0.14, 12.5e9), "100 Gbit/s, behind PCIe 3"),
    (Link("infiniband-1600", 1.47e11, 1.6e-5, 0.46, -0.03, 128, 7.3e6, 0.15, 200e9), "8 x 200 Gbit/s, A100"),
    (Link("efa-400", 5.02e10, 3.7e-5, 0.60, 0.00, 16, 8.8e7, 0.10, 50e9), "AWS p4d"),
    (Link("efa-3200", 5.6e11, 1.5e-5, 0.60, 0.00, 16, 2.2e8, 0.08, 400e9), "AWS p5"),
)
"""Each link, with the hardware that it was measured on."""

_RATE = re.compile(
    r"(?P<number>\d+(?:\.\d*)?|\.\d+) ?(?P<prefix>[kmgt])(?P<unit>bits?|bytes?|be?|)(?:/s|ps)?", re.IGNORECASE
)
_PREFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}


class _Wire(NamedTuple):
    """What collectives achieve on a network of one nominal rate."""

    bytes_per_s: float
    efficiency: float
    """The share of the nominal rate that collectives get."""
    error: float


_SLOW_WIRE = _Wire(1.25e9, efficiency=0.94, error=0.1)
_FAST_WIRE = _Wire(12.5e9, efficiency=0.65, error=0.45)  # Published timings range from 44% to 87%.


def read_link(text: str, flag: str = "--link") -> Link:
    """Read the value of `--link` or `--node-link`: a preset's name, a rate, or the path of `doctor --json` output."""
    text = str(text).strip()
    for link, _ in PRESETS:
        if link.name == text.lower():
            return link
    bytes_per_s = _parse_rate(text)
    if bytes_per_s:
        return _link_of_nominal_rate(bytes_per_s)
    path = os.path.expanduser(text)  # noqa: PTH111
    if os.path.isfile(path):  # noqa: PTH113 (pathlib raises for a long name)
        return _link_from_doctor(Path(path), flag)
    raise InputError(
        f"{flag} {quoted(text)}: expected a speed with its unit, as in 10Gbit, 500Mbit or 1.25GB/s; a file from "
        f"`doctor --json`; or one of {', '.join(link.name for link, _ in PRESETS)}."
    )


def measured(rows: Iterable[Mapping[str, Any]], source: str) -> Link | None:
    """Fit a link to rows of `links.parquet`, or return None if they hold no timed all-reduce.

    The smallest message gives the latency, and the largest the rate. Rows from GPUs are preferred.
    """
    timed = [row for row in rows if _is_timed_all_reduce(row)]
    timed = [row for row in timed if row["device"] == "gpu"] or timed
    if not timed:
        return None
    smallest = min(row["message_bytes"] for row in timed)
    largest = max(row["message_bytes"] for row in timed)
    rate = statistics.median(_bus_bytes_per_s(row) for row in timed if row["message_bytes"] == largest)
    latency_s = 0.0  # One size of message cannot tell latency from rate.
    if smallest < largest:
        small_rows = [row for row in timed if row["message_bytes"] == smallest]
        latency_s = statistics.median(row["all_reduce_s"] / (row["workers"] - 1) for row in small_rows)
    where = "between nodes" if timed[0]["nodes"] > 1 else "inside a node"
    return Link(f"{source} ({rate * 8e-9:.3g}Gbit {where})", rate, latency_s)


def _is_timed_all_reduce(row: Mapping[str, Any]) -> bool:
    return bool(row["workers"] > 1 and 0 < row["all_reduce_s"] < math.inf and row["message_bytes"] > 0)


def _bus_bytes_per_s(row: Mapping[str, Any]) -> float:
    """Return the rate on one link. In a ring all-reduce, each of N ranks sends 2(N-1)/N of the message."""
    sent_bytes = row["message_bytes"] * (2 - 2 / row["workers"])
    return float(sent_bytes / row["all_reduce_s"])


def _parse_rate(text: str) -> float | None:
    """Return the bytes a second in `10Gbit` or `1.25GB/s`, or None. Only a capital B or `byte` means bytes."""
    match = _RATE.fullmatch(text[:40])
    if not match:
        return None
    rate = float(match["number"]) * _PREFIXES[match["prefix"].lower()]
    in_bytes = match["unit"] == "B" or match["unit"].lower().startswith("byte")
    return rate if in_bytes else rate / 8


def _link_of_nominal_rate(bytes_per_s: float) -> Link:
    """Model a network from its nominal rate alone.

    Its efficiency and error are interpolated between those of the slow and the fast wire, on a log scale of the rate.
    """
    position = math.log(bytes_per_s / _SLOW_WIRE.bytes_per_s, _FAST_WIRE.bytes_per_s / _SLOW_WIRE.bytes_per_s)
    position = min(1, max(0, position))

    def interpolate(slow: float, fast: float) -> float:
        return slow + position * (fast - slow)

    name = f"{bytes_per_s * 8e-9:g}Gbit" if bytes_per_s >= 1.25e8 else f"{bytes_per_s * 8e-6:g}Mbit"
    return Link(
        name,
        bytes_per_s=2 * bytes_per_s,  # This is never the limit: `Link` caps it by the nominal rate and the efficiency.
        latency_s=1e-4,
        latency_growth=0.6,
        gloo_latency_s=1e-3,
        nominal_bytes_per_s=bytes_per_s,
        efficiency=interpolate(_SLOW_WIRE.efficiency, _FAST_WIRE.efficiency),
        error=interpolate(_SLOW_WIRE.error, _FAST_WIRE.error),
    )


def _link_from_doctor(path: Path, flag: str) -> Link:
    """Fit a link to what `doctor` timed: between nodes for `--link`, and otherwise inside one, if it timed that."""
    between_nodes = flag == "--link"
    try:
        rows = json.loads(path.read_bytes())["links"]
        wanted = [row for row in rows if (row["nodes"] > 1) == between_nodes]
        link = measured(wanted or rows, path.name)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{flag} {path}: this is not the output of `doctor --json`: {error!r}") from None
    if not link:
        raise InputError(f"{flag} {path}: it holds no timed all-reduce. Run `doctor` where two workers fit.")
    return link
