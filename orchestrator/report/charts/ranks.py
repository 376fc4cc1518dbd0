"""How the ranks of one point differ: in their step times, and in the use of their GPUs."""

from typing import Any

import altair as alt
import pandas as pd

from orchestrator.analysis import labels
from orchestrator.analysis.summary import Summary
from orchestrator.diagnosis.evidence import mean_gpu_use
from orchestrator.quantities import duration
from orchestrator.report.charts.figure import COLORS, GREY, INK, ORANGE, Figure, colors, marks, panel
from orchestrator.report.charts.subjects import PanelPoint, curve_subtitle, largest_points, point_title
from orchestrator.results.tables import Tables

_MOST_RANKS = 64
_WAITING = "waiting for data"
_WORKING = "compute and gradient sync"
_ALONE = "the whole step, with no sync"


def ranks(tables: Tables, summary: Summary) -> Figure:
    windows = tables.diagnostics[tables.diagnostics["window"].isin(["train", "apart"])]
    trials = tables.trials[tables.trials["status"] == "ok"]
    point_of_trial = dict(zip(trials["trial_id"], trials["point_id"], strict=True)) if len(windows) else {}
    point_ids = windows["trial_id"].map(point_of_trial)
    with_several_ranks = set(point_ids[(windows["window"] == "train") & (windows["rank"] > 0)].dropna())

    def draw(subject: PanelPoint) -> Any:
        return _draw_ranks(windows[point_ids == subject.point.point_id], subject, summary)

    caption = (
        "Ranks that sync gradients all move at the pace of the slowest, so a straggler shows in its wait for "
        "data, or in its step with no gradient sync. Point at a bar to see its node."
    )
    return Figure("ranks", "Step time by rank", caption, largest_points(summary, with_several_ranks), draw, 2)


def _draw_ranks(windows: pd.DataFrame, subject: PanelPoint, summary: Summary) -> Any:
    means = windows.groupby(["window", "rank"])[["step_time_s", "data_wait_s"]].mean()
    means_ms = means.fillna(0).astype(float) * 1e3
    every_rank = means_ms.loc["train"]
    shown = every_rank.nlargest(_MOST_RANKS, "data_wait_s")
    bars = _rank_bars(shown, nodes=windows.groupby("rank")["node"].first().fillna(""))
    ticks = []
    for (window, rank), step_ms in means_ms["step_time_s"].items():
        if window == "apart" and rank in shown.index:
            ticks.append({"rank": int(rank), "part": _ALONE, "ms": step_ms})

    subtitle = curve_subtitle(subject.curve, summary)
    if len(shown) < len(every_rank):
        subtitle += f" (the {len(shown)} ranks that wait most)"
    title = point_title("Step time by rank", subject.point, summary)
    return panel(_rank_layers(bars, ticks), title, subtitle, height=170)


def _rank_bars(times_ms: pd.DataFrame, nodes: pd.Series) -> list[dict[str, Any]]:
    bars = []
    for rank, step_ms, wait_ms in times_ms.itertuples():
        for part, part_ms in ((_WAITING, wait_ms), (_WORKING, max(step_ms - wait_ms, 0))):
            tip = labels.plain(f"rank {rank} {nodes[rank]}, {part}: {duration(part_ms / 1e3)}")
            bars.append({"rank": int(rank), "part": part, "ms": part_ms, "tip": tip})
    return bars


def _rank_layers(bars: list[dict[str, Any]], ticks: list[dict[str, Any]]) -> list[Any]:
    parts = [_WAITING, _WORKING, _ALONE] if ticks else [_WAITING, _WORKING]
    color = colors("part", parts, [ORANGE, COLORS[4], INK])
    x = alt.X("rank:O", title="rank", axis=alt.Axis(labelAngle=0, labelOverlap=True))
    y = alt.Y("ms:Q", title="milliseconds a step", axis=alt.Axis(tickCount=5))
    return [
        marks("bar", bars, x, y, color, alt.Order("part:N", sort="descending"), tips=True),
        marks("tick", ticks, x, y, color, thickness=3, opacity=1),
    ]


def gpu_use(tables: Tables, summary: Summary) -> Figure:
    trials = tables.trials.reindex(columns=["point_id", "status", "gpu_utilization"]).dropna()
    trials = trials[(trials["status"] == "ok") & (trials["gpu_utilization"] != "[]")]

    def draw(subject: PanelPoint) -> Any:
        cells = trials.loc[trials["point_id"] == subject.point.point_id, "gpu_utilization"]
        title = point_title("Use of each GPU", subject.point, summary)
        return panel([_gpu_bars(cells)], title, curve_subtitle(subject.curve, summary), height=170)

    caption = "Low use shows an idle GPU. High use proves nothing: a GPU that waits in an all-reduce counts as busy."
    return Figure("gpu-use", "Use of each GPU", caption, largest_points(summary, set(trials["point_id"])), draw, 2)


def _gpu_bars(cells: pd.Series) -> Any:
    use = mean_gpu_use(cells).tolist()
    bars = [{"gpu": gpu, "use": share, "tip": f"GPU {gpu}: {share:.0%}"} for gpu, share in enumerate(use)]
    x = alt.X("gpu:O", title="GPU", axis=alt.Axis(labelAngle=0, labelOverlap=True))
    y = alt.Y("use:Q", title="time busy", scale=alt.Scale(domain=[0, 1]), axis=alt.Axis(format="%", tickCount=5))
    return marks("bar", bars, x, y, tips=True, color=GREY)
