"""Redacts tables as they are read, since an earlier release may have stored secrets that it did not recognise."""

from dataclasses import replace

import pandas as pd

from orchestrator.results.tables import Tables
from orchestrator.secrets import redact, redact_lines
from orchestrator.spec.note import Note

MESSAGES = ("error", "warnings", "notes")
"""The columns of a trial that can quote the job."""


def redacted(tables: Tables) -> Tables:
    """Return the tables without secrets, and with a warning if they held any."""
    sites = tables.sites
    if len(sites):  # First, since an error may repeat a secret that only its line of source shows to be one.
        sites = sites.assign(code=redact_lines(sites["code"].tolist()))
    trials = _with_messages_redacted(tables.trials)
    fixes = _with_messages_redacted(tables.fixes)
    if sites.equals(tables.sites) and trials.equals(tables.trials) and fixes.equals(tables.fixes):
        return tables
    warning = Note("stored.secret")
    return replace(tables, sites=sites, trials=trials, fixes=fixes, warnings=(*tables.warnings, warning))


def _with_messages_redacted(table: pd.DataFrame) -> pd.DataFrame:
    for column in table.columns.intersection(MESSAGES):
        for message in table[column].dropna().unique():
            safe_message = redact(message)
            if safe_message != message:
                table = table.replace({column: {message: safe_message}})
    return table
