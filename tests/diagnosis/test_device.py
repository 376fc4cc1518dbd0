"""What a watch's short trace adds to a point, and that its failure costs the sweep nothing."""

from dataclasses import replace

import pytest

import orchestrator
from orchestrator.profiling.device_task import DeviceResult
from orchestrator.spec.placement import ClusterNode
from orchestrator.spec.profile import SiteRow
from orchestrator.traces.frames import Frame
from orchestrator.traces.host import Origin
from orchestrator.traces.sites import site
from tests.fake_executor import HARDWARE, FakeExecutor, Listener, quiet, run_on


@pytest.fixture
def curve_with(tmp_path):
    """A function that sweeps a job of 100 ms a step, whose samples all fall on line 9, and whose trace gives this."""
    (tmp_path / "train.py").touch()

    def run(traced, said=None):
        sampled = [SiteRow("train.py", 9, "loss.item()", "compute", 0.1)]
        executor = FakeExecutor(watch=lambda trial: replace(quiet(trial), sites=sampled))
        executor.cluster = [ClusterNode("id", "127.0.0.1", 8, gpus=1, hardware=replace(HARDWARE, gpus=["H100"]))]
        executor.trace = lambda trial: traced
        sweep = {"script": "train.py", "workers": [1], "device": "gpu", "repeats": 2, "base_dir": tmp_path}
        run_on(executor, sweep, tmp_path / "out", said=said)
        [curve] = orchestrator.load(tmp_path / "out").summary().curves
        return curve

    return run


def idling(cause, seconds):
    origin = Origin("aten::item", frame=Frame("train.py", 9, "main"))
    return DeviceResult("ok", sites=[site(cause, origin, seconds, 1)], has_kernels=True)


@pytest.mark.parametrize("cause", ["host_sync", "launch"])
def test_much_idling_is_the_cause_even_on_one_gpu(curve_with, cause):
    [point] = curve_with(idling(cause, 0.04)).points
    assert point.cause == cause
    assert [(site.line, site.source, site.saves_s) for site in point.sites] == [(9, "trace", 0.04)]


def test_a_sync_that_waits_for_honest_work_is_listed_and_not_blamed(curve_with):
    curve = curve_with(idling("host_sync", 0.001))
    assert (curve.points[0].cause, curve.points[0].sites) == (None, ())
    assert "train.py:9 (1 ms)" in next(finding.text for finding in curve.findings if finding.kind == "host_syncs")


def test_a_trace_that_fails_leaves_the_point_as_it_was(curve_with):
    said = Listener()
    [point] = curve_with(DeviceResult("failed", "CUPTI crashed"), said).points
    assert (point.status, point.repeats, point.whole_run is not None) == ("ok", 2, True)
    assert said.coded("trace.failed")[0]["error"] == "CUPTI crashed"
