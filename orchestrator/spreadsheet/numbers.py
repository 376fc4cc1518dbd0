"""Reads numbers with a decimal point or a decimal comma, and with or without thousands separators."""

import contextlib
import math
import re
import unicodedata

# 1480, 1480.5, 1480,5 or 1.4e3.
_PLAIN = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?")
# 1,480.5, 1 480,5, 1'480 or the Indian 1,48,000. The first group is the thousands separator.
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:([., '\u2019_])\d{3}(?:\1\d{3})*|(?:,\d\d)+,\d{3})(?:(?!\1)([.,])\d+)?")
# 1,480 or 1.480, whose mark may be of either kind.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")

FOOTNOTE_MARK = re.compile("[\u00b9\u00b2\u00b3\u2070-\u2079]")
"""Matches a superscript digit, which Unicode normalisation would turn into a digit of the number before it."""


class UnclearNumber(ValueError):
    """Raised for a number such as 1,480, in a file that does not show which mark is the decimal one."""


def _proof(decimal: str, thousands: str) -> re.Pattern[str]:
    """Build a pattern for lines that start with a number which shows that `decimal` is the decimal mark."""
    decimal = re.escape(decimal)
    thousands = re.escape(thousands)
    forms = (
        rf"\d+{decimal}(?:\d\d?|\d{{4,}})",  # 1.5: not three digits after the mark
        rf"(?:0|\d{{4,}}){decimal}\d{{3}}",  # 0.480 or 1234.480: no group of thousands before it
        rf"\d{{1,3}}(?:[{thousands}' \u00a0\u202f\u2009]\d{{3}})+{decimal}\d+",  # 1,480.5: both marks
        rf"[1-9]\d{{0,2}}(?:{thousands}\d{{3}}){{2,}}",  # 1,480,000: the other mark twice
    )
    return re.compile(rf"^[-+~]?(?:{'|'.join(forms)})(?![\d.,])", re.MULTILINE)


_PROOF_OF_POINT = _proof(".", ",")
_PROOF_OF_COMMA = _proof(",", ".")


def proven_marks(cells: str) -> set[str]:
    """Return the decimal marks that these cells, given one a line, are seen to use."""
    marks = set()
    if _PROOF_OF_POINT.search(cells):
        marks.add(".")
    if "," in cells and _PROOF_OF_COMMA.search(cells):
        marks.add(",")
    return marks


def parse_number(text: str, decimal: str | None) -> float:
    """Read a finite number, or raise ValueError. The mark `decimal` settles only what could be read both ways."""
    is_as_python_writes = "," not in text and (decimal == "." or "." not in text)
    if is_as_python_writes:
        with contextlib.suppress(ValueError):
            return _finite(float(text), text)

    typed = unicodedata.normalize("NFKC", FOOTNOTE_MARK.sub("*", text))
    typed = typed.strip().replace("\u2212", "-")
    ambiguous = _AMBIGUOUS.fullmatch(typed)
    if ambiguous:
        return _settle(text, typed, ambiguous[1], decimal)
    if not _PLAIN.fullmatch(typed):
        grouped = _GROUPED.fullmatch(typed)
        if not grouped:
            raise ValueError(f"'{text}' is not a number.")
        separator = grouped[1] or ","
        typed = typed.replace(separator, "")
    return _finite(float(typed.replace(",", ".")), text)


def _settle(text: str, typed: str, mark: str, decimal: str | None) -> float:
    """Read a number like 1,480 as a fraction if its `mark` is the file's `decimal` mark, and as thousands if not.

    Raise `UnclearNumber` if `decimal` is None. `text` is the cell as it was typed, and `typed` its normalised form.
    """
    as_fraction = float(typed.replace(",", "."))
    as_thousands = float(typed.replace(mark, ""))
    if decimal is None:
        raise UnclearNumber(
            f"'{text}' could be {as_fraction:g} or {as_thousands:g}. "
            f"Write it as {as_thousands:g}, or with one more decimal: {typed}0."
        )
    return as_fraction if mark == decimal else as_thousands


def _finite(value: float, text: str) -> float:
    if not math.isfinite(value):
        raise ValueError(f"'{text}' is not a finite number.")
    return value
