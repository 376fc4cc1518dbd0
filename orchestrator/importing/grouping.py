"""Groups rows into curves and points. A group is given as a series with one number for each row."""

import pandas as pd


def groups(*parts: pd.DataFrame | pd.Series) -> pd.Series:
    """Number the rows so that those equal in every part share a number. Missing values equal each other."""
    table = pd.concat(parts, axis=1)
    if table.columns.empty:
        return pd.Series(0, table.index)
    codes = pd.DataFrame(
        {place: pd.factorize(values)[0] for place, (_, values) in enumerate(table.items())}, table.index
    )
    return codes.groupby(list(codes.columns), sort=False).ngroup()


def placements(table: pd.DataFrame) -> pd.Series:
    """Number the rows so that those with the same workers and nodes share a number."""
    return groups(table[["workers", "nodes"]])


def varies_within(values: pd.Series, group: pd.Series) -> pd.Series:
    """Return, for each row, whether its group has more than one of these values."""
    return values.groupby(group).transform("nunique") > 1


def on_curve(family: pd.Series, held: pd.Series, along: pd.Series) -> pd.Series:
    """Return, for each row, whether some row has the same `family` and `held` values but another `along` value.

    For a weak-scaling curve, `family` numbers the settings, `held` is the batch per worker and `along` the workers.
    """
    return varies_within(along, groups(family, held)) & held.notna()


def held_batch(trials: pd.DataFrame) -> pd.Series:
    """Return the batch that is constant along each trial's curve: global in strong scaling, and else per worker."""
    return trials["global_batch"].where(trials["scaling"] == "strong", trials["batch_per_worker"])
