"""Chooses the settings that `run` experiments on, and stores what it finds as sites."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from orchestrator.analysis.answers import Curve, CurvePoint
from orchestrator.analysis.ratios import Ratio
from orchestrator.diagnosis.summarize import summarize
from orchestrator.errors import OrchestratorError
from orchestrator.hooks.builders import LOADER
from orchestrator.results.store import Store, read_tables
from orchestrator.runner.dispatcher import Dispatcher
from orchestrator.runner.progress import Progress
from orchestrator.spec.note import Note
from orchestrator.spec.point import Point
from orchestrator.spec.setting import SUSPECT, CoreUse, Setting, SettingKey, SettingsSeen, Where
from orchestrator.spec.site import Site
from orchestrator.sweep.model import Sweep
from orchestrator.tuning.experiments.lab import Lab
from orchestrator.tuning.experiments.notes import described, fix_for

MOST_SUSPECTS = 4
SATURATED = 0.85
"""The share of a node's cores above which more processes only take turns."""
LEAST_WAIT = 0.1
_SITE_KINDS = {"argument": "setting", "switch": "setting", "parameters": "unused_parameters"}

Gains = dict[SettingKey, Ratio]


@dataclass(frozen=True)
class _Cause(Site):
    """A site with the further columns of `blamed.parquet`. The profile charges its time to the lines that bear it."""

    explains: str = ""
    gain: float | None = None
    gain_low: float | None = None
    gain_high: float | None = None


def blame_settings(
    sweep: Sweep, store: Store, dispatcher: Dispatcher, progress: Progress, points: Sequence[Point]
) -> None:
    """Experiment on the suspects of each curve's largest point, and then on its other points with those that it blamed.

    It is a follow-up of `run_sweep`, so the points have been timed and profiled, and share one device.
    """
    seen = {point.id: store.settings(point) for point in points}
    if not sweep.explain or not any(map(_has_something_to_tell, seen.values())):
        return
    curves = summarize(read_tables(store.folder)).curves
    gains: dict[str, Gains] = {point.id: {} for point in points}
    lab = Lab(sweep, store, dispatcher, progress, points)
    try:
        # An experiment that loses its node is no reason to lose the sweep's answer.
        with contextlib.suppress(OrchestratorError):
            _experiment(lab, curves, points, seen, gains)
        blamed = {key for on_point in gains.values() for key in on_point}
        untried = tuple(dict.fromkeys(setting.text for setting in lab.untried if setting.key not in blamed))
        if untried:
            progress.say(Note("settings.untried", settings=untried))
    finally:  # Also if the sweep's budget ends here.
        for curve in curves:
            for measured in curve.measured:
                if measured.point_id in seen:
                    store.add_sites(measured.point_id, list(_sites(curve, measured, seen[measured.point_id], gains)))


def _experiment(
    lab: Lab, curves: Sequence[Curve], points: Sequence[Point], seen: dict[str, SettingsSeen], gains: dict[str, Gains]
) -> None:
    """Fill in `gains`. Every curve's largest point comes before any other, since time may run out."""
    by_id = {point.id: point for point in points if not point.rehearsal}
    on_curves = []
    for curve in curves:
        on_curve = [by_id[point.point_id] for point in curve.measured if point.point_id in by_id]
        if on_curve:
            on_curves.append(sorted(on_curve, key=lambda point: point.workers))

    def try_each(point: Point, suspects: Sequence[Setting]) -> None:
        for setting in suspects:
            gain = lab.gain(point, setting, len(suspects))
            if gain:
                gains[point.id][setting.key] = gain

    for *_, largest in on_curves:
        try_each(largest, _suspects(seen[largest.id]))
    for *others, largest in on_curves:
        for other in others:
            try_each(other, [setting for setting in seen[other.id].settings if setting.key in gains[largest.id]])


def _suspects(seen: SettingsSeen) -> list[Setting]:
    return [setting for setting in seen.settings if setting.suspicion >= SUSPECT][:MOST_SUSPECTS]


def _has_something_to_tell(seen: SettingsSeen) -> bool:
    has_untrained = any(setting.key.kind == "parameters" for setting in seen.settings)
    return has_untrained or bool(_suspects(seen)) or _lacks_cores(seen.core_use)


def _lacks_cores(use: CoreUse | None) -> bool:
    """Return whether a node has loader workers, more processes than cores, and keeps all the cores busy."""
    return bool(use and use.loader.file and use.processes > use.cores and use.busy >= SATURATED * use.cores)


def _sites(curve: Curve, point: CurvePoint, seen: SettingsSeen, gains: dict[str, Gains]) -> Iterator[Site]:
    """Yield a site for each setting that an experiment blamed, and for what the profile showed without one."""
    for setting in seen.settings:
        gain = gains[point.point_id or ""].get(setting.key)
        if gain:
            yield _measured_site(curve, point, setting, gain, gains)
        elif setting.key.kind == "parameters":
            yield _untrained_site(point, setting)

    use, wait_s = seen.core_use, point.data_wait_s or 0
    if use and _lacks_cores(use) and wait_s > LEAST_WAIT * (point.step_time_s or 0):
        what = Note("settings.too_few_cores", processes=use.processes, cores=use.cores, wait_s=wait_s)
        fix = Note("settings.more_cores", processes=use.processes)
        saves_s = wait_s * (1 - use.cores / use.processes)
        yield _site(use.loader, "environment", what, fix, saves_s, min(saves_s, _loss_s(curve, point)))


def _measured_site(curve: Curve, point: CurvePoint, setting: Setting, gain: Ratio, gains: dict[str, Gains]) -> Site:
    """Return a setting's site. Its loss is what it takes beyond its share of the baseline's step."""
    share = 1 - 1 / gain.value
    saves_s = share * (point.step_time_s or 0)
    loss_s = _loss_s(curve, point)
    on_baseline = gains.get(curve.baseline.point_id or "", {}).get(setting.key) if curve.baseline else None
    if on_baseline:
        ideal_s = (point.step_time_s or 0) - loss_s
        lost_s = saves_s - (1 - 1 / on_baseline.value) * ideal_s
    else:
        lost_s = saves_s
    what = Note("settings.costs", does=described(setting), share=share, gain=gain.value, low=gain.low, high=gain.high)
    kind = _SITE_KINDS.get(setting.key.kind, "environment")
    site = _site(setting.where, kind, what, fix_for(setting), saves_s, max(0.0, min(lost_s, loss_s)))
    site = replace(site, gain=gain.value, gain_low=gain.low, gain_high=gain.high)
    return replace(site, source="experiment", explains=_borne_by(setting))


def _borne_by(setting: Setting) -> str:
    """Return the kinds of sampled site in which a setting's cost shows."""
    if setting.key.kind in ("affinity", "threads"):  # Whatever computes waits for a core.
        return "threads compute uneven_batches backward sync input loader_start"
    if setting.key.owner == LOADER.kind or "loader" in setting.name:
        return "input loader_start"
    return "backward" if setting.key.kind == "parameters" else "backward library"


def _untrained_site(point: CurvePoint, setting: Setting) -> Site:
    """Return the site of untrained parameters that no experiment has priced. They have their share of the sync."""
    sync = point.step_costs.get("communication")
    saves_s = max(0.0, sync.seconds) * float(setting.facts["share"] or 0) if sync else 0.0
    site = _site(setting.where, _SITE_KINDS["parameters"], described(setting), fix_for(setting), saves_s, saves_s)
    return replace(site, explains=_borne_by(setting))


def _site(where: Where, kind: str, what: Note, fix: Note, saves_s: float, lost_s: float) -> _Cause:
    return _Cause(where.file, where.line, where.code, lost_s, what, saves_s, kind, saves_s=saves_s, fix=fix)


def _loss_s(curve: Curve, point: CurvePoint) -> float:
    """Return how much longer the point's steady step is than under perfect scaling."""
    if point is curve.baseline or not point.step_time_s:
        return 0.0
    return max(0.0, point.step_time_s * (1 - (point.steady.efficiency or 1)))
