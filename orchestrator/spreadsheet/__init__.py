"""Reads tables as people and spreadsheets save them, into text cells under a header.

The importer of timings and the `mlp` workload both read their tables here.
"""

from orchestrator.spreadsheet.excel import cell_text, is_workbook
from orchestrator.spreadsheet.numbers import UnclearNumber
from orchestrator.spreadsheet.reading import read_sheet, sheet_from_text
from orchestrator.spreadsheet.sheet import Sheet
from orchestrator.spreadsheet.text import table_text

__all__ = ["Sheet", "UnclearNumber", "cell_text", "is_workbook", "read_sheet", "sheet_from_text", "table_text"]
