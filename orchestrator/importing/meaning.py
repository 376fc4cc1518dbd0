"""From parsed rows to trials: what the batch and the epoch mean, and which curves each row lies on."""

from dataclasses import replace

import numpy as np
import pandas as pd

from orchestrator.importing.own import complete
from orchestrator.importing.records import Records
from orchestrator.importing.settings import groups
from orchestrator.results.tables import Tables

CHOICES = {"--batch-is": ("per-worker", "global"), "--epoch-is": ("dataset", "steps")}
_LONGEST_STEP_S = 10
"""A time of unstated work that is shorter than this may well be one step's."""
_UNLIKE_REPEATS = 1.5


def readings(records: Records, settings: pd.DataFrame, batch_is: str | None, epoch_is: str | None) -> dict[str, Tables]:
    """One reading, under "", or else two that disagree, each under the flag that chooses it."""
    records, notes = _with_work(records, epoch_is)
    table, counts, measure = records.table, records.counts, records.measure
    has_batch = table[["batch", "batch-per-worker", "global-batch"]].notna().any(axis=None)
    is_stated = table[["batch-per-worker", "global-batch"]].notna().any(axis=None) or table["scaling"].notna().all()
    if batch_is and is_stated and table["batch"].isna().all():
        notes.append("--batch-is was not used: the table says which batch it gives. --column NAME=ROLE overrides that.")
    if counts is None and not epoch_is:
        is_short = table["rate"].median() > 1 / _LONGEST_STEP_S
        if is_short and batch_is:
            notes.append(f"Took '{measure}' as the time of one step. If it covers the data, add --epoch-is dataset.")
            records, counts = replace(records, counts="step"), "step"
        elif not (is_short or has_batch or batch_is):
            records, counts = replace(records, counts="job"), "job"
    if counts == "job" and not epoch_is:
        notes.append(
            f"Took every row's '{measure}' to cover the same samples. If it covers the same number of steps, "
            "add --epoch-is steps."
        )
    if not batch_is and not is_stated and (batch_is := _evident_batch(table, groups(settings))):
        notes.append(f"Took the batch as {batch_is}: the table makes no sense otherwise. --batch-is overrides that.")

    def read(batch: str | None, epoch: str | None) -> Tables:
        said = list(notes)
        by_steps = counts == "step" or (counts != "item" and epoch == "steps")
        if not batch and not is_stated and (has_batch or by_steps):
            batch = "per-worker"
            assumed = "the batch as each worker's" if has_batch else "each worker's batch to be the same in every row"
            said.append(
                f"Took {assumed}. If it is the global batch that is {'given' if has_batch else 'held'}, "
                "add --batch-is global."
            )
        return _read(records, settings, batch, by_steps, said)

    if counts in ("epoch", None) and not epoch_is:
        found = {f"--epoch-is {epoch}": read(batch_is, epoch) for epoch in CHOICES["--epoch-is"]}
    elif counts == "step" and not batch_is and not is_stated:
        found = {f"--batch-is {batch}": read(batch, epoch_is) for batch in CHOICES["--batch-is"]}
    else:
        return {"": read(batch_is, epoch_is)}
    first, second = found.values()
    if _agree(first.trials, second.trials, list(settings.columns)):
        note = f"Read as with {next(iter(found))}. The other reading gives the same speed-ups."
        return {"": replace(first, warnings=(*first.warnings, note))}
    return found


def _with_work(records: Records, epoch_is: str | None) -> tuple[Records, list[str]]:
    """Uses the columns that say how much work a time covers."""
    table, counts = records.table, records.counts
    if counts in ("item", "step"):
        return records, []
    timed = table[table["rate"].notna()]
    has_epochs = counts in ("job", None) and timed["epochs"].gt(0).all()
    way_out = ""
    if timed["samples"].notna().all() and epoch_is != "steps":
        work, counts, way_out = "samples", "item", " If not, add --epoch-is steps."
    elif timed["steps"].notna().all():
        work, counts = "steps", "step"
    elif has_epochs:
        work, counts = "epochs", counts or "epoch"
    else:
        return records, []
    rate = table["rate"] * table[work] * (table["epochs"] if has_epochs and work != "epochs" else 1)
    note = f"Took '{records.measure}' to cover the {work} given in its row.{way_out}"
    return replace(records, table=table.assign(rate=rate), counts=counts), [note]


def _evident_batch(table: pd.DataFrame, family: pd.Series) -> str | None:
    """What a plain `batch` must mean, where only one meaning fits the numbers."""
    batch, workers = table["batch"], table["workers"]
    if (batch < workers).any():
        return "per-worker"
    steps = table["steps"] * workers
    if steps.notna().all() and workers.nunique() > 1 and batch.nunique() < 2 and steps.max() < 1.02 * steps.min():
        return "per-worker"  # The steps fall as the workers grow, so a step grows.
    if batch.isna().all() or _on_curve(family, batch, workers).any():
        return None
    if _on_curve(family, batch / workers, workers).any():
        return "global"
    return "per-worker" if _on_curve(family, batch * workers, workers).any() else None


def _on_curve(family: pd.Series, held: pd.Series, along: pd.Series) -> pd.Series:
    return (along.groupby(groups(family, held)).transform("nunique") > 1) & held.notna()


def _read(records: Records, settings: pd.DataFrame, batch_is: str | None, by_steps: bool, said: list[str]) -> Tables:
    table = records.table
    workers, accumulation = table["workers"], table["grad-accumulation"]
    each, overall = table["batch-per-worker"], table["global-batch"]
    usual = table["scaling"].astype(object)
    if batch_is:
        usual = usual.fillna("weak" if batch_is == "per-worker" else "strong")
    # Beside a column that says which it is, a plain `batch` is the other one.
    is_global = each.notna() | (overall.isna() & (usual == "strong"))
    each, overall = each.fillna(table["batch"].mask(is_global)), overall.fillna(table["batch"].where(is_global))
    usual = usual.mask(table["scaling"].isna() & overall.notna(), "strong")
    usual = usual.mask(table["scaling"].isna() & each.notna(), "weak")
    if records.worker_noun == "worker":
        implied = overall / (each * workers)
        accumulation = accumulation.fillna(implied.where((implied > 1) & (implied % 1 == 0)))
        if (implied.notna() & (implied != accumulation.fillna(1))).any():
            said.append("The global batch is not always the batch per worker times the workers. The global one counts.")
    if accumulation.notna().any():
        accumulation = accumulation.fillna(1)
    factor = workers * accumulation.fillna(1)
    in_samples = records.worker_noun == "worker" or each.isna().all()
    each, overall = each.fillna(overall / factor), overall.fillna(each * factor)

    rate, unit = table["rate"], {"item": records.noun, "job": "runs", None: "runs"}.get(records.counts, "epochs")
    if by_steps:
        rate, unit = _by_steps(records, overall, factor.mask(usual == "strong", 1), in_samples, said)
    step_time = 1 / table["rate"] if records.counts == "step" else np.nan
    if records.counts == "item" and in_samples and records.noun in ("samples", "images", "sequences"):
        step_time = overall / rate
    trials = pd.DataFrame({"workers": workers, "nodes": table["nodes"], "scaling": usual})
    trials = trials.assign(batch_per_worker=each, global_batch=overall, grad_accumulation=accumulation)
    trials = trials.assign(status=table["status"], error=table["error"], unit=unit)
    trials = trials.assign(samples_per_s=rate, step_time_s=step_time)
    trials = _by_curve(pd.concat([trials, settings], axis=1), groups(settings), table["scaling"].notna(), said)
    if not in_samples:
        trials["global_batch"] = trials["global_batch"].where(trials["scaling"] == "strong")
    for name in ("workers", "nodes", "batch_per_worker", "global_batch", "grad_accumulation"):
        trials[name] = np.ceil(trials[name].where(trials[name] < 2**62)).astype("Int64")
    return Tables(complete(trials), warnings=tuple(said), worker_noun=records.worker_noun)


def _by_steps(
    records: Records, overall: pd.Series, relative: pd.Series, in_samples: bool, said: list[str]
) -> tuple[pd.Series, str]:
    """The rate and its unit, where the figure covers a fixed number of steps and so grows with their batch."""
    rate = records.table["rate"]
    what = {"step": "steps", "job": "runs", None: "runs"}.get(records.counts, "epochs")
    if overall[rate.notna()].notna().all():
        return rate * overall, "samples" if what == "steps" and in_samples else f"batch-weighted {what}"
    if overall.notna().any():
        said.append("Some rows give no batch, so each row is compared only with those of its own batch.")
    return rate * relative, what if (relative == 1).all() else f"one-{records.worker_noun} {what}"


def _by_curve(trials: pd.DataFrame, family: pd.Series, stated: pd.Series, said: list[str]) -> pd.DataFrame:
    """Gives each row its `scaling`, and a second row where it lies on both a weak and a strong curve."""
    each, overall, workers = trials["batch_per_worker"], trials["global_batch"], trials["workers"]
    place = groups(trials[["workers", "nodes"]])
    alike = groups(family, trials["grad_accumulation"])
    both_held = _on_curve(groups(family, each), overall, workers)
    # Placements of one count of workers are a curve too, but only of the kind that the table speaks of.
    on = {
        kind: (_on_curve(alike, held, workers) | (_on_curve(alike, held, place) & (trials["scaling"] == kind)))
        & ~(stated & (trials["scaling"] != kind))
        for kind, held in (("weak", each), ("strong", overall))
    }
    # A grid of batches also holds curves of the other kind, by chance. One is kept only if some row has no other.
    for kind, other, held in (("weak", "strong", each), ("strong", "weak", overall)):
        needed = on[kind] & (~on[other] | (trials["scaling"] != other))
        on[kind] &= needed.groupby(groups(alike, held)).transform("any")
    alone = ~(on["weak"] | on["strong"] | both_held)
    point = groups(alike, place, each, overall)
    _check_repeats(trials, point, said)
    has_family = (place.groupby(family).nunique() > 1).any()
    if has_family and alone.all() and overall.notna().any() and (point.groupby([family, place]).nunique() == 1).all():
        said.append("Neither batch is held as the workers grow, so the speed-ups include the change of batch.")
        return trials.assign(scaling=None, batch_per_worker=np.nan, global_batch=np.nan, grad_accumulation=np.nan)
    if not has_family and place.nunique() > 1:
        said.append("No two rows differ only in their workers. --column NAME=ignore stops a column from parting them.")
    parts = [trials[alone], *(trials[rows].assign(scaling=kind) for kind, rows in on.items())]
    if both_held.any():
        parts.append(trials[both_held].assign(scaling="strong", auto_accumulation=True))
    return pd.concat(parts).sort_index(kind="stable").reset_index(drop=True)


def _check_repeats(trials: pd.DataFrame, point: pd.Series, said: list[str]) -> None:
    rates = trials["samples_per_s"].groupby(point)
    spread = rates.transform("max") / rates.transform("min")
    if spread.max() > _UNLIKE_REPEATS:
        said.append(
            f"Rows alike in every setting count as repeats, yet at {trials['workers'][spread.idxmax()]:g} workers "
            f"they differ by {spread.max():.1f}x. If they are different jobs, add a column that tells them apart."
        )


def _agree(first: pd.DataFrame, second: pd.DataFrame, settings: list[str]) -> bool:
    """Whether two readings give the same speed-ups: along every curve, their rates are in one proportion."""
    if len(first) != len(second):
        return False
    ratio = first["samples_per_s"] / second["samples_per_s"]
    for trials in (first, second):
        held = trials["global_batch"].where(trials["scaling"] == "strong", trials["batch_per_worker"])
        along = ratio.groupby(groups(trials[[*settings, "scaling"]], held))
        if (along.max() > along.min() * 1.001).any():
            return False
    return True
