"""Reads the worksheets of an Excel workbook as rows of text."""

import datetime
import io
import warnings
import zipfile
from collections.abc import Iterable, Sequence

from orchestrator.errors import InputError
from orchestrator.spreadsheet.sheet import TextRow

_MAX_UNPACKED_BYTES = 500_000_000
_ZIP_SIGNATURE = b"PK\x03\x04"
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # An old .xls file, or a workbook with a password.


def is_workbook(data: bytes) -> bool:
    return data.startswith((_ZIP_SIGNATURE, _OLE_SIGNATURE))


def worksheets(data: bytes, name: str) -> dict[str, list[TextRow]]:
    """Return the rows of each visible worksheet, by its title. A formula gives its saved value."""
    try:
        _check_unpacked_size(data, name)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # openpyxl warns of styles and extensions, which don't change the values.
            return _visible_worksheets(data)
    except InputError:
        raise
    except Exception as error:  # A damaged workbook raises whatever the zip or XML reader under openpyxl does.
        raise InputError(
            f"{name}: cannot be read as an Excel workbook ({error}). Save it as .xlsx, with no password, or as CSV."
        ) from None


def _check_unpacked_size(data: bytes, name: str) -> None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        unpacked_bytes = sum(entry.file_size for entry in archive.infolist())
    if unpacked_bytes > _MAX_UNPACKED_BYTES:
        raise InputError(f"{name}: the workbook is too large to read quickly. Save the table as CSV.")


def _visible_worksheets(data: bytes) -> dict[str, list[TextRow]]:
    import openpyxl

    book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
    rows_by_title = {}
    for worksheet in book.worksheets:
        if worksheet.sheet_state == "visible":
            worksheet.reset_dimensions()  # Some writers record a wrong size.
            rows_by_title[worksheet.title] = _filled_rows(worksheet.iter_rows(values_only=True))
    return rows_by_title


def _filled_rows(rows_of_values: Iterable[Sequence[object]]) -> list[TextRow]:
    rows = []
    for line, values in enumerate(rows_of_values, 1):
        cells = [cell_text(value) for value in values]
        if any(cells):
            rows.append(TextRow(line, cells))
    return rows


def cell_text(value: object) -> str:
    """Write a typed value as a person would type it: with a decimal point, and a time as its seconds."""
    if value is None:
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    if isinstance(value, datetime.time):
        seconds = value.hour * 3600 + value.minute * 60 + value.second + value.microsecond / 1e6
        return f"{seconds:.6f} s"
    if isinstance(value, datetime.timedelta):
        return f"{value.total_seconds():.6f} s"
    return str(value).strip()
