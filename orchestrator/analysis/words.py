"""Figures as a colleague would say them, for the sentences that the analysis writes."""


def figure(value: float, digits: int = 2) -> str:
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 10 ** (digits - 1) else f"{rounded:g}"


def duration(seconds: float) -> str:
    for limit, unit, size in ((1, "ms", 1e-3), (120, "s", 1), (7200, "min", 60)):
        if abs(seconds) < limit:
            return f"{figure(seconds / size, 3 if abs(seconds / size) >= 100 else 2)} {unit}"
    return f"{figure(seconds / 3600)} h"


def size(count_bytes: float) -> str:
    unit, scale = next((u, s) for u, s in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("bytes", 0)) if count_bytes >= s)
    return f"{figure(count_bytes / (scale or 1))} {unit}"


def bit_rate(bytes_per_s: float) -> str:
    bits = bytes_per_s * 8
    return f"{figure(bits / 1e9)} Gbit/s" if bits >= 1e9 else f"{figure(bits / 1e6)} Mbit/s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def placed(workers: int, nodes: int | None, noun: str = "worker") -> str:
    return counted(workers, noun) + (f" on {nodes} nodes" if nodes and nodes > 1 and noun != "node" else "")
