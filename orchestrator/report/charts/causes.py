"""Where a step's time goes: against perfect scaling, by rank, and by GPU."""

from collections import Counter
from typing import Any

import altair as alt

from orchestrator.analysis import labels
from orchestrator.analysis.answers import Curve, CurvePoint
from orchestrator.analysis.summary import Summary
from orchestrator.analysis.words import duration, placed
from orchestrator.diagnosis.evidence import mean_gpu_use
from orchestrator.report.charts.figure import BLUE, COLORS, GREY, INK, ORANGE, Figure, colors, marks, panel
from orchestrator.results.tables import Tables

Subject = tuple[Curve, CurvePoint]

_MOST_RANKS = 64
_WAITING, _WORKING, _ALONE = "waiting for data", "compute and gradient sync", "the whole step, with no sync"


def lost_time(summary: Summary) -> Figure:
    def draw(subject: Subject) -> Any:
        point = subject[1]
        bars = _waterfall(point)
        y = alt.Y("name:N", sort=[bar["name"] for bar in bars], title=None, axis=alt.Axis(ticks=False, domain=False))
        texts = [bar | {"start": max(bar["start"], bar["end"], bar.get("high") or 0)} for bar in bars]
        scale = alt.Scale(domainMax=max(text["start"] for text in texts) * 1.25)
        x = alt.X("start:Q", title="milliseconds a step", scale=scale, axis=alt.Axis(tickCount=5))
        intervals = [bar | {"start": bar["low"]} for bar in bars if "low" in bar]
        layers = [
            marks("bar", bars, x, y, alt.Color("color:N", scale=None), alt.X2("end:Q"), tips=True),
            marks("rule", intervals, x, y, alt.X2("high:Q"), color=INK),
            marks("text", texts, x, y, alt.Text("text:N"), align="left", dx=4, color=INK),
        ]
        return panel(layers, *_heading("From ideal to measured", subject, summary), height=28 * len(bars), width=290)

    explained = [
        (curve, point)
        for curve in summary.curves
        for point in curve.measured
        if point.lost_s and point.ideal_step_time_s and point.step_time_s and point.cause not in (None, "none")
    ]
    caption = (
        "The step under perfect scaling, then what each cause adds, with its 95% interval. Orange causes are "
        "established; grey ones are too small or too noisy to blame. The least efficient point of each cause is first."
    )
    return Figure("lost-time", "Where the time goes", caption, _worst_first(explained), draw, 4)


def _waterfall(point: CurvePoint) -> list[dict[str, Any]]:
    def bar(name: str, start_s: float, length_s: float, color: str, sign: str = "") -> dict[str, Any]:
        text = sign + duration(round(length_s, 5))
        ends = {"start": start_s * 1e3, "end": (start_s + length_s) * 1e3}
        return {"name": name, "color": color, "text": text, "tip": f"{name}: {text}"} | ends

    reached_s = point.ideal_step_time_s or 0
    bars = [bar("ideal", 0, reached_s, BLUE)]
    for cause, lost_s in (point.lost_s or {}).items():
        color = ORANGE if cause in point.causes else "#c3c9d1"
        name = cause if cause == "communication" and point.traffic else labels.CAUSES.get(cause, cause)
        bars.append(bar(name, reached_s, lost_s, color, "+" if lost_s >= 0 else ""))
        low_s, high_s = (point.lost_low_s or {}).get(cause), (point.lost_high_s or {}).get(cause)
        if low_s is not None and high_s is not None:
            bars[-1] |= {"low": (reached_s + low_s) * 1e3, "high": (reached_s + high_s) * 1e3}
        reached_s += lost_s
    return [*bars, bar("measured", 0, point.step_time_s or 0, BLUE)]


def ranks(tables: Tables, summary: Summary) -> Figure:
    windows = tables.diagnostics[tables.diagnostics["window"].isin(["train", "apart"])]
    trials = tables.trials[tables.trials["status"] == "ok"]
    point_of = dict(zip(trials["trial_id"], trials["point_id"], strict=True)) if len(windows) else {}
    point_ids = windows["trial_id"].map(point_of)
    known = set(point_ids[(windows["window"] == "train") & (windows["rank"] > 0)].dropna())

    def draw(subject: Subject) -> Any:
        own = windows[point_ids == subject[1].point_id]
        means = own.groupby(["window", "rank"])[["step_time_s", "data_wait_s"]].mean().fillna(0).astype(float) * 1e3
        nodes = own.groupby("rank")["node"].first().fillna("")
        every = means.loc["train"]
        train = every.nlargest(_MOST_RANKS, "data_wait_s")
        bars = [
            {
                "rank": int(rank),
                "part": part,
                "ms": ms,
                "tip": labels.plain(f"rank {rank} {nodes[rank]}, {part}: {duration(ms / 1e3)}"),
            }
            for rank, step_ms, wait_ms in train.itertuples()
            for part, ms in ((_WAITING, wait_ms), (_WORKING, max(step_ms - wait_ms, 0)))
        ]
        alone = [
            {"rank": int(rank), "part": _ALONE, "ms": ms}
            for (window, rank), ms in means["step_time_s"].items()
            if window == "apart" and rank in train.index
        ]
        color = colors("part", [_WAITING, _WORKING, *[_ALONE][: len(alone)]], [ORANGE, COLORS[4], INK])
        x = alt.X("rank:O", title="rank", axis=alt.Axis(labelAngle=0, labelOverlap=True))
        y = alt.Y("ms:Q", title="milliseconds a step", axis=alt.Axis(tickCount=5))
        layers = [
            marks("bar", bars, x, y, color, alt.Order("part:N", sort="descending"), tips=True),
            marks("tick", alone, x, y, color, thickness=3, opacity=1),
        ]
        title, about = _heading("Step time by rank", subject, summary)
        about += f" (the {len(train)} ranks that wait most)" if len(train) < len(every) else ""
        return panel(layers, title, about, height=170)

    caption = (
        "Ranks that sync gradients all move at the pace of the slowest, so a straggler shows in its wait for "
        "data, or in its step with no gradient sync. Point at a bar to see its node."
    )
    return Figure("ranks", "Step time by rank", caption, _largest(summary, known), draw, 2)


def gpu_use(tables: Tables, summary: Summary) -> Figure:
    trials = tables.trials.reindex(columns=["point_id", "status", "gpu_utilization"]).dropna()
    trials = trials[(trials["status"] == "ok") & (trials["gpu_utilization"] != "[]")]

    def draw(subject: Subject) -> Any:
        own = trials.loc[trials["point_id"] == subject[1].point_id, "gpu_utilization"]
        use = enumerate(mean_gpu_use(own).tolist())
        bars = [{"gpu": gpu, "use": share, "tip": f"GPU {gpu}: {share:.0%}"} for gpu, share in use]
        x = alt.X("gpu:O", title="GPU", axis=alt.Axis(labelAngle=0, labelOverlap=True))
        y = alt.Y("use:Q", title="time busy", scale=alt.Scale(domain=[0, 1]), axis=alt.Axis(format="%", tickCount=5))
        layer = marks("bar", bars, x, y, tips=True, color=GREY)
        return panel([layer], *_heading("Use of each GPU", subject, summary), height=170)

    caption = "Low use shows an idle GPU. High use proves nothing: a GPU that waits in an all-reduce counts as busy."
    return Figure("gpu-use", "Use of each GPU", caption, _largest(summary, set(trials["point_id"])), draw, 2)


def _largest(summary: Summary, known: set[str]) -> list[Subject]:
    """Each curve's largest point among those known."""
    own = [[(curve, point) for point in curve.measured if point.point_id in known] for curve in summary.curves]
    return _worst_first([subjects[-1] for subjects in own if subjects])


def _worst_first(subjects: list[Subject]) -> list[Subject]:
    """The least efficient of each cause, then the second of each, so that a cap hides no cause."""
    seen: Counter[str | None] = Counter()
    turns = []
    for subject in sorted(subjects, key=lambda subject: subject[1].efficiency or 1):
        seen[subject[1].cause] += 1
        turns.append((seen[subject[1].cause], subject))
    return [subject for _, subject in sorted(turns, key=lambda turn: turn[0])]


def _heading(title: str, subject: Subject, summary: Summary) -> tuple[str, str]:
    curve, point = subject
    shown = labels.varying(other.key for other in summary.curves) | set(labels.MAIN_SETTINGS)
    return f"{title}: {placed(point.workers, point.nodes, summary.worker_noun)}", labels.label(curve.key, shown)
