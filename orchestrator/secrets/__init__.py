"""Keeps secrets out of whatever is stored or shown.

A secret is recognised where it is written down: in a variable, a sweep, the user's source or a file of settings. Its
value is then remembered, and withheld wherever else it turns up.
"""

from orchestrator.secrets.files import remember_files
from orchestrator.secrets.marks import WITHHELD, remember_values
from orchestrator.secrets.settings import in_settings
from orchestrator.secrets.source import Listing, redact_lines
from orchestrator.secrets.text import (
    found_in,
    json_redactor,
    redact,
    redact_evident,
    redact_json,
    redact_known,
    remember,
    shown,
)

__all__ = [
    "WITHHELD",
    "Listing",
    "found_in",
    "in_settings",
    "json_redactor",
    "redact",
    "redact_evident",
    "redact_json",
    "redact_known",
    "redact_lines",
    "remember",
    "remember_files",
    "remember_values",
    "shown",
]
