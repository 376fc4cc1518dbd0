"""Runs every step of the analysis and the diagnosis on one set of tables."""

from dataclasses import replace

from orchestrator.analysis.answers import MIN_EFFICIENCY, Curve, CurvePoint
from orchestrator.analysis.break_even import break_even
from orchestrator.analysis.cautions import Disturbed, cautions
from orchestrator.analysis.curves import CurveRows, split
from orchestrator.analysis.layouts import best_layouts
from orchestrator.analysis.link_speed import pay_off
from orchestrator.analysis.scaling import judge
from orchestrator.analysis.stored_profile import priced_alike, stored_profiles
from orchestrator.analysis.summary import Summary
from orchestrator.analysis.whole_run import with_whole_run
from orchestrator.diagnosis.device import is_traced, with_traced_sites
from orchestrator.diagnosis.environment import with_environment
from orchestrator.diagnosis.fixes import suspects, with_fixes, worth_trying
from orchestrator.diagnosis.merging import with_blamed_sites
from orchestrator.diagnosis.profile_costs import with_profile_costs
from orchestrator.diagnosis.recorded import with_recorded_costs
from orchestrator.diagnosis.step_costs import with_step_costs
from orchestrator.results.tables import Tables


def summarize(tables: Tables, min_efficiency: float = MIN_EFFICIENCY) -> Summary:
    """Return every curve, break-even and warning of the tables."""
    curve_rows = split(tables.trials)
    curves = _diagnose(tables, curve_rows, min_efficiency)
    curves = with_fixes(curves, tables)
    curves = with_environment(tables, curves)
    curves = _with_disturbances(tables, curve_rows, curves)
    noun = tables.worker_noun
    return Summary(
        name=tables.name,
        output=tables.output,
        worker_noun=noun,
        min_efficiency=min_efficiency,
        warnings=cautions(tables, curve_rows, curves),
        curves=tuple(curves),
        break_even=(*pay_off(curves, min_efficiency, noun), *break_even(curves, noun)),
        best_layouts=best_layouts(tables.trials, curve_rows, curves),
        records=tables.records,
    )


def to_try(tables: Tables, min_efficiency: float = MIN_EFFICIENCY) -> list[tuple[CurvePoint, tuple[str, ...]]]:
    """Return the points on which `try_fixes` should measure remedies, each with the causes to mend."""
    chosen = []
    for curve in _diagnose(tables, split(tables.trials), min_efficiency):
        chosen += [(point, suspects(point)) for point in worth_trying(curve, min_efficiency)]
    return chosen


def _diagnose(tables: Tables, curve_rows: list[CurveRows], min_efficiency: float) -> list[Curve]:
    """Return the curves with their verdicts and costs: first of the steady steps, and then of the whole run."""
    curves = judge(tables.trials, curve_rows, min_efficiency, tables.worker_noun)
    curves = with_step_costs(tables, curve_rows, curves)
    curves = with_recorded_costs(tables.records or (), curves)
    profiles = priced_alike(stored_profiles(tables.whole_runs), curves)
    curves = with_whole_run(tables.trials, profiles, curve_rows, curves, min_efficiency)
    curves = with_profile_costs(profiles, tables, curves)
    traced = is_traced(tables.blamed)
    curves = with_blamed_sites(tables.blamed[~traced], curves)
    return with_traced_sites(tables.blamed[traced], curves)


def _with_disturbances(tables: Tables, curve_rows: list[CurveRows], curves: list[Curve]) -> list[Curve]:
    disturbed = Disturbed(tables.trials)
    noted = []
    for rows, curve in zip(curve_rows, curves, strict=True):
        noted.append(replace(curve, notes=(*curve.notes, *disturbed.notes(rows.rows))))
    return noted
