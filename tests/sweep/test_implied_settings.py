"""Settings that a sweep implies for its points, such as the options that make two frameworks comparable."""

from dataclasses import replace

import pytest

from orchestrator.analysis import labels
from orchestrator.analysis.curves import split
from orchestrator.spec.placement import ClusterNode
from orchestrator.sweep.points import expand
from orchestrator.sweep.reading import read_sweep
from orchestrator.sweep.trials import job_at
from tests.fake_executor import HARDWARE, FakeExecutor, run_on

GPUS = [ClusterNode("id", "127.0.0.1", 8, 2, "A100", hardware=replace(HARDWARE, gpus=("A100", "A100")))]
SWEEP = {"workload": "mlp", "gpus": [1, 2], "explain": False, "repeats": 1}
BOTH = {"backend": ["torch-ddp", "tf-multiworker"]}
COMPILED = {"options": {"compile": True}}
TORCH_ALIGNED = {"tf32": False, "cudnn_benchmark": True, "compile": False}
KERAS_ALIGNED = {"tf32": False, "compile": False, "collective": "nccl"}


def run(keys, output):
    executor = FakeExecutor()
    executor.cluster = GPUS
    return run_on(executor, SWEEP | keys, output)


def points(keys):
    return expand(read_sweep(SWEEP | {"gpus": 1} | keys), GPUS)


@pytest.mark.parametrize(
    ("first", "added", "column"),
    [
        ({}, BOTH, "options.cudnn_benchmark"),
        ({}, {"precision": ["fp32", "tf32"]}, "options.tf32"),
        (COMPILED, {"memory_per_worker": "24GB"}, "options.compile_blocks"),
    ],
)
def test_resuming_with_other_implied_settings_pools_no_trials(tmp_path, first, added, column):
    before = run(first, tmp_path)
    after = run(first | added | {"repeats": 2}, tmp_path)

    old = after["point_id"].isin(before["point_id"])
    assert old.sum() == len(before)
    assert after[column][old].isna().all()
    assert after[column][~old].notna().any()
    curves = split(after)
    assert all(old.iloc[curve.rows].nunique() == 1 for curve in curves)
    assert len({curve.label for curve in curves}) == len(curves)


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({"backend": ["torch-ddp", "torch-fsdp"]}, [{}, {}]),
        ({"precision": ["fp32", "tf32"]}, [{"tf32": False}, {}]),
        (BOTH, [TORCH_ALIGNED, KERAS_ALIGNED]),
        (BOTH | COMPILED, [TORCH_ALIGNED | {"compile": True}, KERAS_ALIGNED | {"compile": True}]),
        (BOTH | {"gpus": None, "workers": 1, "device": "cpu"}, [{}, {}]),
    ],
)
def test_gpu_defaults_give_way_only_to_a_comparison_that_they_would_blur(keys, options):
    assert [point.options for point in points(keys)] == options


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        (BOTH, {"torch-ddp", "tf-multiworker"}),
        ({"precision": ["fp32", "tf32"]}, {"fp32", "tf32"}),
        ({"memory_per_worker": "24GB", "options": {"compile": [False, True]}}, {"compile=False", "compile=True"}),
    ],
)
def test_labels_name_only_what_was_swept(tmp_path, keys, names):
    curves = split(run(keys, tmp_path))
    assert {curve.label for curve in curves} == names
    shown = labels.varying(curve.key for curve in curves)
    assert {labels.label(curve.key, shown) for curve in curves} == names


@pytest.mark.parametrize(
    ("keys", "point_id"),
    [
        ({}, "632ff34dd9bd"),
        (COMPILED, "967f0f6e9498"),
        ({"precision": "tf32"}, "9e0fa1f4017d"),
        ({"memory_per_worker": "24GB"}, "632ff34dd9bd"),
    ],
)
def test_a_point_with_no_implied_setting_keeps_its_id(keys, point_id):
    assert points(keys)[0].id == point_id


def test_a_trial_takes_its_settings_from_the_point_and_not_from_the_rest_of_the_sweep():
    [point] = points(COMPILED)
    job = job_at(read_sweep(SWEEP | BOTH | {"memory_per_worker": "24GB"}), point)
    assert job.options == {"compile": True}
    assert not job.large
