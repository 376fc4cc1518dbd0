"""The lines of the user's source that a point loses its time in."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator.analysis.answers import CurvePoint, Site
from orchestrator.analysis.words import duration, figure, size

LEAST_LOSS = 0.02
LEAST_WASTE = 0.1
"""Shares of a step: what a line must lose against perfect scaling, or else spend on anything but training."""
_DOES = {
    "compute": "computes for {}",
    "backward": "runs the backward pass, with any gradient sync, for {}",
    "sync": "waits for other ranks for {}",
    "input": "loads data, which holds up training for {}",
    "loader_start": "waits for the data loader to start each epoch, which comes to {}",
    "validation": "validates, which comes to {}",
    "checkpoint": "saves a checkpoint, which comes to {}",
    "pause": "holds up training now and then, which comes to {}",
}
_BUILDS = {
    "loader_start": "builds a loader whose workers start anew each epoch; persistent_workers=True keeps them",
    "validation": "sets up a validation pass that added workers do not shorten",
    "checkpoint": "sets up checkpoints, during which all ranks wait",
    "input": "builds the loader that training waits for",
    "dispatch": "has rank 0 load every rank's batches; with dispatch_batches=False each loads its own",
    "backward": "wraps the model in DDP, whose settings decide how gradients and buffers are synced",
}
_ORDERS = {"input": "builds a loader whose", "order": "orders the data, whose"}


@dataclass(frozen=True)
class Seen:
    """A point, with its rows of `whole_run.parquet` and `sites.parquet`."""

    point: CurvePoint
    watch: dict[str, Any]
    lines: list[dict[str, Any]]
    whole_s: float
    per_step: float
    distinct: float

    def shrink(self, base: "Seen") -> float:
        """Turns the baseline's time a step into this point's under perfect scaling."""
        return self.per_step / base.per_step * base.point.workers / self.point.workers

    def of_kind(self, *kinds: str) -> list[dict[str, Any]]:
        return [row for row in self.lines if row["kind"] in kinds]

    def by_line(self) -> dict[tuple[str, int], dict[str, float]]:
        """Seconds a step by kind, scaled from the watch's pace to that of all the trials."""
        scale = self.whole_s / (self.watch["step_time_s"] + self.watch["recurring_s"])
        found: dict[tuple[str, int], dict[str, float]] = defaultdict(dict)
        for row in self.of_kind(*_DOES):
            found[row["file"], row["line"]][row["kind"]] = row["time_s"] * scale
        return found


def sites(seen: Seen, base: Seen, repeats_data: bool) -> tuple[Site, ...]:
    """The costliest first. A line that only wastes time, here as on the baseline, has no loss."""
    code = {(row["file"], row["line"]): row["code"].strip() for row in seen.lines}
    before, found = base.by_line(), []
    for place, kinds in seen.by_line().items():
        ideal = {kind: seen.shrink(base) * seconds for kind, seconds in before.get(place, {}).items()}
        time_s = sum(kinds.values())
        lost_s = max(0.0, time_s - sum(ideal.values()))
        waste = {kind: seconds for kind, seconds in kinds.items() if kind not in ("compute", "backward")}
        if lost_s > LEAST_LOSS * seen.whole_s:
            kind = max(kinds, key=lambda kind: kinds[kind] - ideal.get(kind, 0))
        elif sum(waste.values()) > LEAST_WASTE * seen.whole_s:
            kind = max(waste, key=waste.__getitem__)
        else:
            continue
        kind, what = _what(seen, place, kind, time_s, sum(ideal.values()))
        found.append(Site(*place, code[place], lost_s, what, time_s, kind))
    found += _settings(seen, base, found, repeats_data)
    best = {(site.file, site.line): site for site in sorted(found, key=lambda site: (site.lost_s, site.time_s))}
    return tuple(sorted(best.values(), key=lambda site: (-site.lost_s, -site.time_s)))


def _what(seen: Seen, place: tuple[str, int], kind: str, time_s: float, ideal_s: float) -> tuple[str, str]:
    calls = [row for row in seen.of_kind("collective") if (row["file"], row["line"]) == place]
    if calls and kind in ("sync", "backward", "compute"):
        if (ddp := calls[0])["operation"] == "DDP" and ddp["calls"] > 1.5:
            each = size(ddp["bytes"] / ddp["calls"])
            return "no_sync", f"all-reduces {each} on each of {ddp['calls']:.0f} micro-batches"
        said = "; ".join(map(_collective, calls))
        return ("backward" if calls[0]["operation"] == "DDP" else "sync"), said
    what = _DOES[kind].format(f"{duration(time_s)} a step")
    if kind == "compute":
        what += f" on the rank that the others wait for, where perfect scaling allows {duration(ideal_s)}"
    return kind, what


def _collective(row: dict[str, Any]) -> str:
    if row["operation"] == "DDP":
        return f"all-reduces {size(row['bytes'])} of gradients a step"
    often = f"{figure(row['calls'])} times a step" if row["calls"] > 1.05 else f"every {figure(1 / row['calls'])} steps"
    often = "once a step" if 0.95 <= row["calls"] <= 1.05 else often
    return f"calls {row['operation']} {often}" + (
        f", on {size(row['bytes'] / row['calls'])} each" if row["bytes"] else ""
    )


def _settings(seen: Seen, base: Seen, found: list[Site], repeats_data: bool) -> Iterator[Site]:
    """Where a setting is at fault, the line that built the object stands beside the line that spends the time."""
    for row in seen.of_kind("setting"):
        role, place = row["operation"], (row["file"], row["line"], row["code"].strip())
        alike = [site for site in found if site.kind == ("input" if role == "dispatch" else role)]
        if role == "repeated_data" and repeats_data:
            what = "builds a loader that gives every rank all the data; a DistributedSampler would split it"
            passes = max(1 / seen.distinct, seen.point.workers / base.point.workers)
            yield Site(*place, seen.whole_s * (1 - 1 / passes), what, seen.whole_s, role)
        elif (
            role == "threads"
            and (lost_s := seen.whole_s - seen.shrink(base) * base.whole_s) > 5 * LEAST_LOSS * seen.whole_s
        ):
            yield Site(*place, lost_s, "gives the ranks more compute threads in all than there are cores", lost_s, role)
        elif role in _ORDERS and seen.watch["uneven"] and found and _worst(found).kind == "compute":
            top = _worst(found)
            what = f"{_ORDERS[role]} batches take unequal time, so each step waits for the rank with the longest"
            yield Site(*place, top.lost_s * 0.9999, what, top.time_s * 0.9999, "uneven_batches")
        elif role in _BUILDS and alike:
            worst = _worst(alike)
            # First where the setting is the whole cause, and otherwise just after the line that does the work.
            nudge = 1.0001 if role in ("loader_start", "dispatch") else 0.9999
            yield Site(*place, worst.lost_s * nudge, _BUILDS[role], worst.time_s * nudge, role)


def _worst(found: list[Site]) -> Site:
    return max(found, key=lambda site: (site.lost_s, site.time_s))
