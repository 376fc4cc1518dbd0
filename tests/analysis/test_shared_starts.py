import numpy as np
import pytest

from orchestrator.analysis import ratios


@pytest.mark.parametrize(("between", "within", "starts"), [(0.03, 0.005, 1), (0.08, 0.08, 1), (0.08, 0.02, 4)])
def test_intervals_hold_the_truth_when_repeats_share_their_starts_luck(between, within, starts):
    random, start = np.random.default_rng(0), np.repeat(np.arange(2 * starts), 3)
    point, rounds, held = start // starts, np.tile(np.arange(3.0 * starts), 2), []
    for _ in range(400):
        noise = random.normal(0, between, 2 * starts)[start] + random.normal(0, within, len(start))
        ratio = ratios.fit(np.exp(noise), point, rounds, starts=start).ratios[1]
        held.append(ratio.low < 1 < ratio.high)
    assert np.mean(held) > 0.88
