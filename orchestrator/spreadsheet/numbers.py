"""Numbers with a decimal point or a decimal comma, and with or without thousands separators."""

import math
import re
import unicodedata

_PLAIN = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:([., '\u2019_])\d{3}(?:\1\d{3})*|(?:,\d\d)+,\d{3})(?:(?!\1)([.,])\d+)?")
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_FOOTNOTE = re.compile("[\u00b9\u00b2\u00b3\u2070-\u2079]")  # NFKC would make digits of them.


class UnclearNumber(ValueError):
    """A number such as 1,480, in a file that does not show which mark is the decimal one."""


def _proof(decimal: str, thousands: str) -> re.Pattern[str]:
    """Matches a line that starts with a number in which `decimal` can only be the decimal mark."""
    d, t = re.escape(decimal), re.escape(thousands)
    forms = (
        rf"\d+{d}(?:\d\d?|\d{{4,}})",
        rf"(?:0|\d{{4,}}){d}\d{{3}}",
        rf"\d{{1,3}}(?:[{t}' \u00a0\u202f\u2009]\d{{3}})+{d}\d+",
        rf"[1-9]\d{{0,2}}(?:{t}\d{{3}}){{2,}}",
    )
    return re.compile(rf"^[-+~]?(?:{'|'.join(forms)})(?![\d.,])", re.MULTILINE)


_PROOFS = {".": _proof(".", ","), ",": _proof(",", ".")}


def proven_marks(cells: str) -> set[str]:
    """The decimal marks that these cells, one a line, are seen to use."""
    return {mark for mark, proof in _PROOFS.items() if (mark in cells or mark == ".") and proof.search(cells)}


def parse_number(text: str, decimal: str | None) -> float:
    """`decimal` settles only what could be read both ways. Raises ValueError for all but a finite number."""
    if "," not in text and (decimal == "." or "." not in text):
        try:
            return _finite(float(text), text)
        except ValueError:
            pass
    typed = unicodedata.normalize("NFKC", _FOOTNOTE.sub("*", text)).strip().replace("\u2212", "-")
    if either := _EITHER.fullmatch(typed):
        as_fraction, as_thousands = float(typed.replace(",", ".")), float(typed.replace(either[1], ""))
        if decimal is None:
            raise UnclearNumber(
                f"'{text}' could be {as_fraction:g} or {as_thousands:g}. "
                f"Write it as {as_thousands:g}, or with one more decimal: {typed}0."
            )
        return as_fraction if either[1] == decimal else as_thousands
    if _PLAIN.fullmatch(typed):
        return _finite(float(typed.replace(",", ".")), text)
    if grouped := _GROUPED.fullmatch(typed):
        return _finite(float(typed.replace(grouped[1] or ",", "").replace(",", ".")), text)
    raise ValueError(f"'{text}' is not a number.")


def _finite(value: float, text: str) -> float:
    if not math.isfinite(value):
        raise ValueError(f"'{text}' is not a finite number.")
    return value
