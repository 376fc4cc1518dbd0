"""The table of all remedies. For each cause, the most promising come first."""

from collections.abc import Sequence
from typing import Any

from orchestrator.remedies.by_hand import BY_HAND
from orchestrator.remedies.case import Case
from orchestrator.remedies.compute import COMPUTE
from orchestrator.remedies.data_loading import DATA_LOADING
from orchestrator.remedies.gradient_sync import GRADIENT_SYNC
from orchestrator.remedies.remedy import Remedy

REMEDIES = {remedy.name: remedy for remedy in (*GRADIENT_SYNC, *DATA_LOADING, *COMPUTE, *BY_HAND)}

BY_FIX = {remedy.fix: remedy for remedy in REMEDIES.values()}
"""The same remedies, by their names among a point's `fixes`."""


def remedies_of(causes: Sequence[str]) -> list[Remedy]:
    """Return the remedies for any of these causes, in the order of the causes."""
    remedies: dict[str, Remedy] = {}
    for cause in causes:
        remedies |= {remedy.name: remedy for remedy in REMEDIES.values() if cause in remedy.causes}
    return list(remedies.values())


def remedies_for(case: Case, causes: Sequence[str]) -> list[tuple[Remedy, Any]]:
    """Return the remedies for these causes that apply to a job and are safe, each with its likeliest value."""
    applicable = []
    for remedy in remedies_of(causes):
        values = remedy.offers(case)
        if values and not isinstance(values, str):
            applicable.append((remedy, values[0]))
    return applicable
