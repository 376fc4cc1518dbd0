"""Clauses on the link speed from which a worker count pays off. Speeds are in bits a second."""

from collections.abc import Sequence

from orchestrator.quantities import bit_rate, placed
from orchestrator.report.wording import Wording


def _speed(bits_per_s: float) -> str:
    return bit_rate(bits_per_s / 8)


def _placement(workers: int, nodes: int | None, noun: str) -> str:
    return placed(workers, None if nodes == workers else nodes, noun)


def _crosses(
    who: str, value: float, low: float | None, high: float | None, measured: Sequence[float], target: float
) -> str:
    least = _speed(low) if low else f"under {_speed(measured[0])}"
    most = _speed(high) if high else f"over {_speed(measured[-1])}"
    interval = "" if least == most else f" ({least} to {most})"
    return f"{who} pay off from about {_speed(value)}{interval}, where they reach {target:.0%} efficiency"


def _never(who: str, fastest: float, efficiency: float) -> str:
    return f"{who} do not pay off even at {_speed(fastest)}: {efficiency:.0%} efficient"


def _unsure_above(who: str, too_slow: float, target: float) -> str:
    return (
        f"{who} do not pay off at {_speed(too_slow)}, and on a faster link are too near {target:.0%} efficiency to say"
    )


REMARKS: dict[str, Wording] = {
    "placement": _placement,
    "crosses": _crosses,
    "always": lambda who, slowest: f"{who} pay off on every link, even at {_speed(slowest)}",
    "never": _never,
    "unsure": "{who} are too near {target:.0%} efficiency to say from which link they pay off",
    "unsure_above": _unsure_above,
}
