"""The worksheets of an Excel workbook, as rows of text."""

import datetime
import io
import warnings
import zipfile

from orchestrator.errors import InputError
from orchestrator.spreadsheet.text import Row

_MAX_UNPACKED_BYTES = 500_000_000


def is_workbook(data: bytes) -> bool:
    return data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0"))


def worksheets(data: bytes, name: str) -> dict[str, list[Row]]:
    """The visible worksheets by title. A formula gives its saved value."""
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _MAX_UNPACKED_BYTES:
                raise InputError(f"{name}: the workbook is too large to read quickly. Save the table as CSV.")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles and extensions, which don't change the values
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            found = {}
            for sheet in book.worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # Some writers record a wrong size.
                    rows = ([cell_text(value) for value in row] for row in sheet.iter_rows(values_only=True))
                    found[sheet.title] = [(line, cells) for line, cells in enumerate(rows, 1) if any(cells)]
            return found
    except InputError:
        raise
    except Exception as error:  # A damaged workbook raises whatever the zip or XML reader under openpyxl does.
        raise InputError(
            f"{name}: cannot be read as an Excel workbook ({error}). Save it as .xlsx, with no password, or as CSV."
        ) from None


def cell_text(value: object) -> str:
    """A typed value as a person would type it, with a decimal point."""
    if value is None:
        return ""
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e15 else str(value)
    if isinstance(value, datetime.time):
        seconds = value.hour * 3600 + value.minute * 60 + value.second + value.microsecond / 1e6
        return f"{seconds:.6f} s"
    if isinstance(value, datetime.timedelta):
        return f"{value.total_seconds():.6f} s"
    return str(value).strip()
