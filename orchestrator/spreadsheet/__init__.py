"""Tables as people and spreadsheets save them, read as text cells under a header."""

from orchestrator.spreadsheet.numbers import UnclearNumber
from orchestrator.spreadsheet.sheet import Sheet, read_sheet

__all__ = ["Sheet", "UnclearNumber", "read_sheet"]
