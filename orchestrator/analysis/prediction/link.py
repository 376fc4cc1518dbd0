"""What all-reducing gradients over a link of known speed adds to a step."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from orchestrator.analysis.curves import numbers, texts
from orchestrator.analysis.evidence import sent_bytes
from orchestrator.analysis.words import bit_rate
from orchestrator.errors import InputError

_TCP_PAYLOAD = 0.95
_USUAL_LATENCY_S = 50e-6
_BUCKET_MB = 25
_BACKWARD_SHARE = 2 / 3
_RATE = re.compile(r"(\d+(?:\.\d*)?|\.\d+) ?([kmgt])(bits?|bytes?|be?|)(?:/s|ps)?", re.IGNORECASE)

NO_ALL_REDUCE = ("tf-mirrored", "tf-central-storage", "tf-parameter-server")


@dataclass(frozen=True)
class Link:
    bytes_per_s: float
    """What it really carries in each direction."""
    latency_s: float
    """Of one hop."""
    description: str

    @classmethod
    def stated(cls, text: str) -> "Link":
        found = _RATE.fullmatch(str(text).strip()[:40])
        if not found or float(found[1]) == 0:
            raise InputError(f"--link {text}: expected a speed with its unit, as in 10Gbit, 500Mbit or 1.25GB/s.")
        in_bytes = found[3] == "B" or found[3].lower().startswith("byte")
        nominal = float(found[1]) * 1000 ** ("kmgt".index(found[2].lower()) + 1) / (1 if in_bytes else 8)
        return cls(nominal * _TCP_PAYLOAD, _USUAL_LATENCY_S, f"a link of {bit_rate(nominal)}")

    @classmethod
    def measured(cls, links: pd.DataFrame, device: str | None) -> "Link | None":
        """From the all-reduces that were timed between nodes, if any were."""
        size, rate = numbers(links, "message_bytes"), numbers(links, "bus_bytes_per_s")
        between = (numbers(links, "nodes") > 1) & (rate > 0) & (size > 0)
        if device:
            between &= texts(links, "device") == device
        if not between.any():
            return None
        largest, smallest = (between & (size == extreme(size[between])) for extreme in (np.max, np.min))
        hop_s = numbers(links, "all_reduce_s")[smallest] / (2 * (numbers(links, "workers")[smallest] - 1))
        bytes_per_s = float(np.median(rate[largest]))
        latency_s = 0.0 if (largest == smallest).all() else float(np.nan_to_num(np.median(hop_s)))
        return cls(bytes_per_s, latency_s, f"the link as measured, {bit_rate(bytes_per_s)}")

    def added_s(
        self, settings: Mapping[str, Any], gradient_bytes: float, workers: int, batch_s: float
    ) -> tuple[float, float, float]:
        """The least, the likely and the most that a ring all-reduce adds to a step whose batches take `batch_s`."""
        sent = sent_bytes(settings, gradient_bytes)
        if settings.get("backend") == "torch-fsdp" and settings.get("options.sharding") != "hybrid":
            # For each batch it scatters the gradients and gathers the weights twice: each is half of an all-reduce.
            gathered = gradient_bytes / (2 if settings.get("precision") in ("fp16", "bf16") else 1)
            sent = (sent / 2 + gathered) * float(settings.get("grad_accumulation") or 1)
        all_reduce_s = 2 * (workers - 1) * (self.latency_s + sent / workers / self.bytes_per_s)
        # All buckets but the last can travel during the backward pass. How much of that is won differs by model.
        early = max(0, 1 - float(settings.get("options.bucket_mb") or _BUCKET_MB) * 2**20 / gradient_bytes)
        hidden_s = min(all_reduce_s * early, batch_s * _BACKWARD_SHARE)
        return (all_reduce_s - hidden_s) * 0.95, all_reduce_s - hidden_s / 2, all_reduce_s * 1.25
