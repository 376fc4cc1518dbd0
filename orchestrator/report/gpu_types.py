"""The answer of `rehearse --gpu-type`, and the list of the types."""

import json
from collections.abc import Iterator
from dataclasses import asdict

from orchestrator.analysis import labels
from orchestrator.analysis.advice import Advice, Configuration, Goal, advise
from orchestrator.analysis.answers import Curve, CurvePoint
from orchestrator.analysis.summary import Summary
from orchestrator.quantities import counted, duration, figure, size
from orchestrator.report import phrases
from orchestrator.report.text import Grid, Line
from orchestrator.results.schema import FORMAT_VERSION
from orchestrator.simulated_gpu.gpus import GPUS

_MOST_ROWS = 60
_MOST_CURVES = 12
_LINKS = {"link", "node_link"}


def compares_gpus(summary: Summary) -> bool:
    """Return whether the results are those of a rehearsal on simulated GPUs."""
    rehearsed = all({"gpu_type", "link"} <= curve.key.keys() for curve in summary.curves)
    return (
        bool(summary.curves) and rehearsed and all(point.bound for curve in summary.curves for point in curve.measured)
    )


def telling_settings(summary: Summary) -> set[str]:
    """Return the settings that tell the curves apart, without the links where each GPU has only its usual ones.

    A script that did not fit was not seen to train, so its curve lacks what the others observed, and differs in that.
    """
    keys = [curve.key for curve in summary.curves]
    observed = [key for key in keys if "precision" in key]
    differing = {name for name in labels.varying(keys) if len({key.get(name) for key in keys} - {None}) > 1}
    differing = (differing - {"backend"}) | labels.varying(observed or keys) | {"gpu_type"}
    for link in _LINKS:
        if len({(key["gpu_type"], key.get(link)) for key in keys}) == len({key["gpu_type"] for key in keys}):
            differing.discard(link)
    return differing


def conclusion(summary: Summary, goal: Goal) -> str:
    """Name the cheapest and the quickest choice, as far as the goal tells them."""
    jobs = [advice for advice in advise(summary, goal) if advice.configurations]
    if not jobs:
        too_large = all(point.fits is False for curve in summary.curves for point in curve.points)
        return "it fits on none of these" if too_large else "nothing could be simulated"
    if len(jobs) > 1:
        return f"{counted(len(jobs), 'job')} on these GPUs"
    [advice] = jobs
    shown = telling_settings(summary)
    quickest = f"quickest is {_named(advice.configurations[0], shown, advice)}"
    if advice.cheapest and advice.cheapest.cost:
        within = f" within {duration(goal.deadline_s)}" if goal.deadline_s else ""
        if advice.cheapest is advice.configurations[0]:
            return f"cheapest{within} and {quickest}"
        return f"cheapest{within} is {_named(advice.cheapest, shown, advice)}; {quickest}"
    if goal.deadline_s and not advice.cheapest:
        return f"nothing ends within {duration(goal.deadline_s)}; {quickest}"
    return quickest


def _named(option: Configuration, shown: set[str], advice: Advice) -> str:
    name = labels.joined(
        f"{option.workers:,} x {option.key['gpu_type']}", labels.label(option.key, shown - {"gpu_type"})
    )
    if not option.time_s:
        return f"{name} ({labels.rate(option.samples_per_s, advice.unit)})"
    cost = f", costs {labels.money(option.cost)}" if option.cost else ""
    return f"{name} ({duration(option.time_s)}{cost})"


def grid(summary: Summary, goal: Goal) -> Grid:
    """Tabulate every point: whether it fits, its step, what bounds that, and the job's time and cost."""
    shown = telling_settings(summary)
    rows = [_row(curve, point, shown, goal) for curve in summary.curves for point in curve.points]
    return Grid.of(rows[:_MOST_ROWS], len(rows))


def _row(curve: Curve, point: CurvePoint, shown: set[str], goal: Goal) -> dict[str, str | None]:
    price = goal.price(point.samples_per_s, point.workers, gpu_type=curve.key["gpu_type"])
    fits = {True: "yes", False: "no", None: phrases.outcome(point)}[point.fits]
    if point.peak_memory_bytes and point.fits:
        fits += f", {size(point.peak_memory_bytes)}"
    step = None
    if point.step_time_s and point.step_time_low_s and point.step_time_high_s:
        times_s = (point.step_time_s, point.step_time_low_s, point.step_time_high_s)
        step = "{} ms ({} to {})".format(*(figure(1000 * seconds, 3) for seconds in times_s))
    compared = point.verdict != "baseline" and point.efficiency
    return {
        "simulated": f"{point.workers:,} x {labels.label(curve.key, {'gpu_type'})}",
        "with": labels.label(curve.key, shown - {"gpu_type"}),
        "fits": fits,
        "step (80% interval)": step,
        "bound by": point.bound,
        "throughput": labels.rate(point.samples_per_s, curve.unit),
        "efficiency": f"{point.efficiency:.0%}" if compared else None,
        "time": duration(price.time_s) if price.time_s else None,
        "GPU-hours": figure(price.worker_hours, 3) if price.worker_hours and not goal.price_per_hour else None,
        "cost": labels.money(price.cost) if price.cost else None,
    }


def scaling_lines(summary: Summary) -> Iterator[Line]:
    """Yield for each curve how many GPUs pay off, and over which links."""
    shown = telling_settings(summary)
    for curve in [curve for curve in summary.curves if len(curve.measured) > 1][:_MOST_CURVES]:
        best = curve.recommended
        assert best
        text = f"{labels.label(curve.key, shown)}: use {counted(best.workers, 'GPU')}"
        beyond = next((point for point in curve.measured if point.workers > best.workers), None)
        if beyond and beyond.speedup:
            text += f"; {beyond.workers:,} are {labels.speedup(beyond)} as fast as {curve.baseline_workers:,}"
            text += f", bound by the {beyond.bound}"
        links = [f"{curve.key['node_link']} inside a node"]
        if any((point.nodes or 1) > 1 for point in curve.measured):
            links.append(f"{curve.key['link']} between nodes")
        yield Line(labels.plain(f"{text} ({', '.join(links)})"))


def listing() -> Grid:
    rows = [
        {
            "type": gpu_type,
            "name": gpu.name,
            "memory": f"{gpu.memory_mib / 1024:.0f} GiB",
            "capability": "{}.{}".format(*gpu.capability),
            "inside a node": gpu.node_link,
            "between nodes": gpu.link,
        }
        for gpu_type, gpu in GPUS.items()
    ]
    return Grid.of(rows)


def listing_as_json() -> str:
    gpus = [{"gpu_type": gpu_type} | asdict(gpu) for gpu_type, gpu in GPUS.items()]
    return json.dumps({"format_version": FORMAT_VERSION, "gpus": gpus}, indent=2)
