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
from typing import Any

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
"""Each with what it was measured on."""

_RATE = re.compile(r"(\d+(?:\.\d*)?|\.\d+) ?([kmgt])(bits?|bytes?|be?|)(?:/s|ps)?", re.IGNORECASE)
_SLOW, _FAST = (1.25e9, 0.94, 0.1), (12.5e9, 0.65, 0.45)
"""Bytes a second, the share of them that collectives get, and the error. Fast wires gave from 44% to 87%."""
_LATENCY: dict[str, Any] = {"latency_s": 1e-4, "latency_growth": 0.6, "gloo_latency_s": 1e-3}


def read_link(text: str, flag: str = "--link") -> Link:
    text = str(text).strip()
    if preset := next((link for link, _ in PRESETS if link.name == text.lower()), None):
        return preset
    if (found := _RATE.fullmatch(text[:40])) and float(found[1]):
        in_bytes = found[3] == "B" or found[3].lower().startswith("byte")
        return _stated(float(found[1]) * 1000 ** ("kmgt".index(found[2].lower()) + 1) / (1 if in_bytes else 8))
    if os.path.isfile(path := os.path.expanduser(text)):  # noqa: PTH111, PTH113 (pathlib raises for a long name)
        return _from_doctor(Path(path), flag)
    raise InputError(
        f"{flag} {quoted(text)}: expected a speed with its unit, as in 10Gbit, 500Mbit or 1.25GB/s; a file from "
        f"`doctor --json`; or one of {', '.join(link.name for link, _ in PRESETS)}."
    )


def _stated(nominal: float) -> Link:
    along = min(1, max(0, math.log(nominal / _SLOW[0], _FAST[0] / _SLOW[0])))
    _, share, error = (slow + along * (fast - slow) for slow, fast in zip(_SLOW, _FAST, strict=True))
    name = f"{nominal * 8e-9:g}Gbit" if nominal >= 1.25e8 else f"{nominal * 8e-6:g}Mbit"
    return Link(name, 2 * nominal, error=error, nominal_bytes_per_s=nominal, efficiency=share, **_LATENCY)


def _from_doctor(path: Path, flag: str) -> Link:
    try:
        rows = json.loads(path.read_bytes())["links"]
        wanted = [row for row in rows if (row["nodes"] > 1) == (flag == "--link")]
        link = measured(wanted or rows, path.name)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{flag} {path}: this is not the output of `doctor --json`: {error!r}") from None
    if not link:
        raise InputError(f"{flag} {path}: it holds no timed all-reduce. Run `doctor` where two workers fit.")
    return link


def measured(rows: Iterable[Mapping[str, Any]], source: str) -> Link | None:
    """From rows of `links.parquet`: the smallest message gives the latency, and the largest the rate."""
    rows = [
        row for row in rows if row["workers"] > 1 and 0 < row["all_reduce_s"] < math.inf and row["message_bytes"] > 0
    ]
    rows = [row for row in rows if row["device"] == "gpu"] or rows
    if not rows:
        return None
    sizes = [row["message_bytes"] for row in rows]
    small, large = ([row for row in rows if row["message_bytes"] == pick(sizes)] for pick in (min, max))
    latency_s = statistics.median(row["all_reduce_s"] / (row["workers"] - 1) for row in small) * (small != large)
    rate = statistics.median(row["message_bytes"] * (2 - 2 / row["workers"]) / row["all_reduce_s"] for row in large)
    where = "between nodes" if rows[0]["nodes"] > 1 else "inside a node"
    return Link(f"{source} ({rate * 8e-9:.3g}Gbit {where})", rate, latency_s)
