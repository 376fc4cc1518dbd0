"""A watch's trace with real kernels gives each cost its marked line, scaled to the untraced step."""

import pytest

from orchestrator.traces.watched import watched_sites
from tests.traces.made_up import MS, trained


def step(process):
    with process.inside("datasets/train.py(5): main", "user_annotation"):
        process.kernel(10 * MS)
    with process.inside("datasets/train.py(7): main", "user_annotation"):
        for _ in range(100):
            process.item()
            process.host += 190
            process.kernel(1)


def test_kernels_go_to_the_line_that_launched_them_and_idling_to_the_sync(tmp_path):
    sites, has_kernels = watched_sites(trained(step).write(tmp_path / "trace.json"), [], step_s=0.02)
    by_kind = {site.kind: site for site in sites}
    assert has_kernels
    assert (by_kind["compute"].place, by_kind["compute"].time_s) == ("datasets/train.py:5", pytest.approx(0.01))
    assert by_kind["host_sync"].place == "datasets/train.py:7"
    assert by_kind["host_sync"].saves_s == pytest.approx(0.01, rel=0.03)
