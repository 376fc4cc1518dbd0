"""What syncing gradients over a link adds to a step."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from orchestrator.diagnosis.evidence import sent_bytes
from orchestrator.spec.link import Link
from orchestrator.sweep.links import measured

_BUCKET_MB = 25
_BACKWARD_SHARE = 2 / 3
_OF_95 = 0.65  # An 80% interval is so wide, beside a 95% one.

NO_ALL_REDUCE = ("tf-mirrored", "tf-central-storage", "tf-parameter-server")


def between_nodes(links: pd.DataFrame, device: str | None) -> Link | None:
    """From the all-reduces that were timed between nodes, if any were."""
    rows = links.dropna(subset=["workers", "nodes", "message_bytes", "all_reduce_s"]).to_dict("records")
    return measured(
        (row for row in rows if row["nodes"] > 1 and device in (None, row["device"])), "the link as measured"
    )


def added_s(
    link: Link, settings: Mapping[str, Any], gradient_bytes: float, place: tuple[int, int], batch_s: float
) -> tuple[float, float, float]:
    """The least, the likely and the most, for so many workers and nodes, and a step whose batches take `batch_s`."""
    sent, gloo = sent_bytes(settings, gradient_bytes), settings.get("device") == "cpu"
    sync_s = link.seconds("all_reduce", sent, *place, gloo)
    hybrid = "options.shard_size" in settings or settings.get("options.sharding") == "hybrid"
    if settings.get("backend") == "torch-fsdp" and not hybrid:
        # For each batch it scatters the gradients, and gathers the weights twice.
        gathered = gradient_bytes / (2 if settings.get("precision") in ("fp16", "bf16") else 1)
        gather_s = link.seconds("all_gather", gathered, *place, gloo)
        sync_s = link.seconds("reduce_scatter", sent, *place, gloo) + 2 * gather_s
        sync_s *= float(settings.get("grad_accumulation") or 1)
    # All buckets but the last can travel during the backward pass. How much of that is won differs by model.
    early = max(0, 1 - float(settings.get("options.bucket_mb") or _BUCKET_MB) * 2**20 / gradient_bytes)
    hidden_s, error = min(sync_s * early, batch_s * _BACKWARD_SHARE), 1 + _OF_95 * link.error
    return (sync_s - hidden_s) / error, sync_s - hidden_s / 2, sync_s * max(1.25, error)
