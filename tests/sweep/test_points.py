"""What a sweep expands to, and where it is placed."""

from dataclasses import replace

import pytest

from orchestrator.errors import InputError
from orchestrator.secrets import shown
from orchestrator.spec.hardware import Hardware
from orchestrator.spec.placement import ClusterNode
from orchestrator.sweep.placement import DoesNotFit, place, reservation
from orchestrator.sweep.points import expand
from orchestrator.sweep.reading import read_sweep

CPUS = [ClusterNode("a", "10.0.0.1", 4), ClusterNode("b", "10.0.0.2", 4)]
GPUS = [ClusterNode("a", "10.0.0.1", 32, 4, "T4"), ClusterNode("b", "10.0.0.2", 16, 2, "A100")]


def points(cluster=CPUS, **keys):
    return expand(read_sweep({"workload": "mlp"} | keys), cluster)


def shares(point, cluster):
    return {share.node.id: share.workers for share in place(point, cluster).shares}


def test_auto_takes_every_gpu_on_as_few_nodes_as_fit():
    found = points(GPUS)
    assert [shares(point, GPUS) for point in found] == [{"a": 1}, {"a": 2}, {"a": 4}, {"a": 4, "b": 2}]
    assert {(point.device, point.cpus_per_worker) for point in found} == {("gpu", 8)}
    wanted = reservation([place(point, GPUS) for point in found])
    assert (wanted.workers, wanted.cpus_per_worker, wanted.gpu) == ({"a": 4, "b": 2}, 8, True)


def test_accelerator_type_picks_one_kind():
    assert [shares(point, GPUS) for point in points(GPUS, accelerator_type="A100")] == [{"b": 1}, {"b": 2}]
    with pytest.raises(InputError, match=r"no H100\. It has A100, T4"):
        points(GPUS, accelerator_type="H100")


def test_nodes_are_exact_and_one_worker_runs_once():
    found = points(workers=[1, 4], nodes=[1, 2])
    assert [shares(point, CPUS) for point in found] == [{"a": 1}, {"a": 4}, {"a": 2, "b": 2}]


def test_weak_strong_and_held_batches():
    def batches(**keys):
        found = points(workers=[1, 2], batch_per_worker=8, global_batch=32, **keys)
        return [(p.scaling, p.batch_per_worker, p.grad_accumulation, p.global_batch) for p in found]

    assert batches() == [("weak", 8, 1, 8), ("weak", 8, 1, 16), ("strong", 32, 1, 32), ("strong", 16, 1, 32)]
    assert batches(grad_accumulation="auto") == [("strong", 8, 4, 32), ("strong", 8, 2, 32)]


def test_an_option_multiplies_only_the_backends_that_have_it():
    found = points(workers=2, backend=["torch-ddp", "torch-fsdp"], options={"bucket_mb": [5, 25]})
    assert [point.options for point in found] == [{"bucket_mb": 5}, {"bucket_mb": 25}, {}]


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"workers": [1, 3], "global_batch": 32}, "32 does not divide among 3"),
        ({"workers": [1, 2], "nodes": 2, "backend": "tf-mirrored"}, "cannot span 2 nodes"),
        ({"workers": 2, "options": {"collective": "nccl"}}, "needs GPUs"),
        ({"workers": 2, "precision": "tf32"}, "needs GPUs"),
    ],
)
def test_what_cannot_work_has_its_reason(keys, reason):
    assert reason in points(**keys)[-1].obstacle


def test_parameter_servers_need_room_too():
    three, four = points(CPUS[:1], backend="tf-parameter-server", workers=[3, 4], nodes=1)
    assert reservation([place(three, CPUS[:1])]).workers == {"a": 3}
    with pytest.raises(DoesNotFit, match="4 workers and 1 parameter server"):
        place(four, CPUS[:1])


def test_an_id_follows_a_secrets_mark_and_not_the_secret():
    first, second = points(workers=1, env={"DB_PASSWORD": ["hunter2", "hunter3"]})
    assert first.id == replace(first, env=shown("env", first.env)).id != second.id


BROKEN = ClusterNode("c", "10.0.0.3", 4, hardware=Hardware(gpu_error="Driver Not Loaded"))


@pytest.mark.parametrize("device", ["auto", "gpu"])
@pytest.mark.parametrize("cluster", [[BROKEN], [*CPUS, BROKEN], [*GPUS, replace(BROKEN, gpus=2)]])
def test_gpus_that_cannot_be_read_are_an_error_with_a_way_out(cluster, device):
    with pytest.raises(InputError, match=r"10\.0\.0\.3 cannot be read: Driver Not Loaded.*device=cpu"):
        points(cluster, device=device)


def test_gpus_that_cannot_be_read_do_not_stop_a_sweep_that_needs_none_of_them():
    assert {point.device for point in points([BROKEN], device="cpu")} == {"cpu"}
    assert {point.device for point in points([*GPUS, BROKEN])} == {"gpu"}


def test_only_a_script_with_no_cpus_set_has_its_launchers_threads(tmp_path):
    (tmp_path / "train.py").write_text("import torch")

    def first(**keys):
        return expand(read_sweep({"script": "torchrun train.py", "base_dir": tmp_path} | keys), GPUS)[0]

    assert first().launcher_threads
    assert first().id != first(cpus_per_worker=first().cpus_per_worker).id
    assert not first().changed(cpus_per_worker=16).launcher_threads
    assert first(device="cpu").launcher_threads
    assert not points(GPUS)[0].launcher_threads
