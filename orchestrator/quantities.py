"""Formats numbers for people: rounded, and with a fitting unit."""

_TIME_UNITS = (("ms", 1e-3, 1), ("s", 1, 120), ("min", 60, 7200))
"""Each unit's name, its length in seconds, and the seconds from which the next unit is used."""
_SIZE_UNITS = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3))


def figure(value: float, digits: int = 2) -> str:
    """Format a number with `digits` significant digits, and thousands with commas: 12,000 and not 1.2e+04."""
    rounded = float(f"{value:.{digits}g}")
    if abs(rounded) >= 10 ** (digits - 1):
        return f"{rounded:,.0f}"
    return f"{rounded:g}"


def duration(seconds: float) -> str:
    """Format seconds in ms, s, min or h, whichever fits."""
    for unit, unit_s, limit_s in _TIME_UNITS:
        if abs(seconds) < limit_s:
            amount = seconds / unit_s
            digits = 3 if abs(amount) >= 100 else 2
            return f"{figure(amount, digits)} {unit}"
    return f"{figure(seconds / 3600)} h"


def size(count_bytes: float) -> str:
    for unit, unit_bytes in _SIZE_UNITS:
        if count_bytes >= unit_bytes:
            return f"{figure(count_bytes / unit_bytes)} {unit}"
    return f"{figure(count_bytes)} bytes"


def bit_rate(bytes_per_s: float) -> str:
    bits_per_s = bytes_per_s * 8
    if bits_per_s >= 1e9:
        return f"{figure(bits_per_s / 1e9)} Gbit/s"
    return f"{figure(bits_per_s / 1e6)} Mbit/s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def placed(workers: int, nodes: int | None, noun: str = "worker") -> str:
    """Write `8 workers on 2 nodes`. A single node is not mentioned."""
    if nodes and nodes > 1 and noun != "node":
        return f"{counted(workers, noun)} on {nodes} nodes"
    return counted(workers, noun)
