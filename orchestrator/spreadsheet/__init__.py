"""Tables as people and spreadsheets save them, read as text cells under a header."""

from orchestrator.spreadsheet.excel import cell_text, is_workbook
from orchestrator.spreadsheet.numbers import UnclearNumber
from orchestrator.spreadsheet.sheet import Sheet, read_sheet
from orchestrator.spreadsheet.text import table_text

__all__ = ["Sheet", "UnclearNumber", "cell_text", "is_workbook", "read_sheet", "table_text"]
