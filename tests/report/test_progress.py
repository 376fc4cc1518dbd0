"""What a running sweep prints in a log."""

import math

import pytest

from orchestrator.report.progress import ProgressDisplay
from orchestrator.results.rows import TrialRow
from orchestrator.spec.result import TimeResult
from orchestrator.sweep.points import expand
from orchestrator.sweep.reading import read_sweep
from tests.fake_executor import FakeExecutor


@pytest.mark.parametrize(("within_s", "left"), [(math.inf, "10 min"), (300, "5 min")])
def test_the_time_left_is_never_more_than_the_budget(capsys, within_s, left):
    (point,) = expand(read_sweep({"workload": "mlp", "workers": [1]}, []), FakeExecutor().nodes())
    display = ProgressDisplay()
    display.expect(61, at_most=True, within_s=within_s)
    display.finished(TrialRow(point, 0, TimeResult("failed", "no"), trial_s=10))
    assert f"(up to {left} left)" in capsys.readouterr().err
