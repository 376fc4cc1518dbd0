"""Limits the size of a table of timings, so that a wrong file is refused at once rather than read for minutes."""

from orchestrator.errors import InputError

MAX_BYTES = 100_000_000
MAX_ROWS = 250_000
MAX_COLUMNS = 500


def check_size(place: str, *, rows: int = 0, columns: int = 0, size_bytes: int = 0) -> None:
    """Raise InputError if a table has too many rows, columns or bytes. `place` names it in the message."""
    if rows > MAX_ROWS or columns > MAX_COLUMNS or size_bytes > MAX_BYTES:
        raise InputError(
            f"{place}: too large. A table of timings may have {MAX_ROWS:,} rows, {MAX_COLUMNS} columns and "
            f"{MAX_BYTES // 10**6} MB. Keep one row for each run, or split it by model."
        )
