"""From which link on a worker count pays off."""

import pytest

from orchestrator.analysis.answers import Curve, CurvePoint
from orchestrator.analysis.link_speed import pay_off
from orchestrator.report.wording import word


def curve(rate, efficiency):
    speedup = 8 * efficiency
    figures = {"speedup": speedup, "speedup_low": 0.9 * speedup, "speedup_high": 1.1 * speedup}
    point = CurvePoint(workers=8, nodes=8, link_bits_per_s=rate, efficiency=efficiency, verdict="faster", **figures)
    return Curve({"link": rate}, "", "weak", (point,))


@pytest.mark.parametrize(
    ("slow", "fast", "status", "text"),
    [
        (0.8, 0.9, "always", "even at 1 Gbit/s"),
        (0.2, 0.9, "crosses", "from about 5.8 Gbit/s (4.8 Gbit/s to 7.1 Gbit/s)"),
        (0.2, 0.71, "crosses", "to over 10 Gbit/s)"),
        (0.2, 0.68, "inconclusive", "do not pay off at 1 Gbit/s, and on a faster link are too near"),
        (0.66, 0.68, "inconclusive", "too near 70% efficiency to say from which link"),
        (0.2, 0.5, "never", "even at 10 Gbit/s"),
    ],
)
def test_it_says_as_much_as_the_intervals_allow(slow, fast, status, text):
    (found,) = pay_off([curve(1e9, slow), curve(1e10, fast)], 0.7, "worker")
    assert found.status == status
    assert text in word(found.text)
