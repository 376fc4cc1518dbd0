"""What syncing gradients over a link adds to a step."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from orchestrator.analysis.traffic import sent_bytes
from orchestrator.spec.link import Link
from orchestrator.sweep.links import measured

_BUCKET_MB = 25
_BACKWARD_SHARE = 2 / 3
_WIDTH_80_OVER_95 = 0.65  # A link's error is that of a 95% interval, and a prediction has an 80% one.

NO_ALL_REDUCE = ("tf-mirrored", "tf-central-storage", "tf-parameter-server")


class AddedTime(NamedTuple):
    """The seconds that a link adds to a step."""

    least: float
    likely: float
    most: float


def between_nodes(links: pd.DataFrame, device: str | None) -> Link | None:
    """Fit a link to the all-reduces that were timed between nodes, if any were."""
    rows = links.dropna(subset=["workers", "nodes", "message_bytes", "all_reduce_s"]).to_dict("records")
    across = [row for row in rows if row["nodes"] > 1 and device in (None, row["device"])]
    return measured(across, "the link as measured")


def added_s(
    link: Link, settings: Mapping[str, Any], gradient_bytes: float, place: tuple[int, int], batch_s: float
) -> AddedTime:
    """Return the least, likely and most seconds that gradient sync over `link` adds to a step.

    `place` is (workers, nodes), and `batch_s` the time to compute one batch. All buckets but the last can be sent
    during the backward pass: the least assumes that this overlap is complete, the likely half, and the most none.
    """
    sync_s = _sync_s(link, settings, gradient_bytes, place)
    bucket_bytes = float(settings.get("options.bucket_mb") or _BUCKET_MB) * 2**20
    early_share = max(0, 1 - bucket_bytes / gradient_bytes)
    hidden_s = min(sync_s * early_share, batch_s * _BACKWARD_SHARE)
    error = 1 + _WIDTH_80_OVER_95 * link.error
    return AddedTime(least=(sync_s - hidden_s) / error, likely=sync_s - hidden_s / 2, most=sync_s * max(1.25, error))


def _sync_s(link: Link, settings: Mapping[str, Any], gradient_bytes: float, place: tuple[int, int]) -> float:
    """Return how long a step's collectives take over the link."""
    sent = sent_bytes(settings, gradient_bytes)
    is_gloo = settings.get("device") == "cpu"
    is_hybrid = "options.shard_size" in settings or settings.get("options.sharding") == "hybrid"
    if settings.get("backend") != "torch-fsdp" or is_hybrid:
        return link.seconds("all_reduce", sent, *place, is_gloo)

    # For each batch, full sharding scatters the gradients and gathers the weights twice.
    weight_bytes = gradient_bytes / 2 if settings.get("precision") in ("fp16", "bf16") else gradient_bytes
    scatter_s = link.seconds("reduce_scatter", sent, *place, is_gloo)
    gather_s = link.seconds("all_gather", weight_bytes, *place, is_gloo)
    return (scatter_s + 2 * gather_s) * float(settings.get("grad_accumulation") or 1)
