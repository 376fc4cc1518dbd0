"""Joins the ranks' censuses into the rows of `line_counts.parquet`."""

from collections.abc import Sequence
from dataclasses import replace

from orchestrator.spec.line_count import LineCount, leading_to
from orchestrator.spec.profile import RankProfile


def joined_counts(ranks: Sequence[RankProfile]) -> list[LineCount]:
    """Return rank 0's counts of the lines that were sampled, and of those that lead to them or are the user's."""
    first = ranks[0]
    fingerprints = [{count.place: count.fingerprint for count in rank.counts} for rank in ranks[1:]]
    wanted = {count.place for count in first.counts if count.place[0] not in first.libraries}
    kept = leading_to(first.counts, wanted | first.source.keys())
    counts = []
    for count in kept:
        others = {by_place.get(count.place) for by_place in fingerprints}
        counts.append(replace(count, repeated=bool(count.fingerprint) and others == {count.fingerprint}))
    return counts
