import time

import psutil
import pynvml
import pytest

from orchestrator.accelerators import nvidia
from orchestrator.measure import usage
from orchestrator.node import hardware, supervisor
from orchestrator.trial.trial import OWN_GPUS
from tests import fake_nvml
from tests.fake_nvml import FakeGpu

ON_THE_BUS = {"sys/bus/pci/devices/0/vendor": "0x10de\n"}


@pytest.fixture
def files(tmp_path, monkeypatch):
    def write(texts):
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    monkeypatch.setattr(nvidia, "ROOT", tmp_path)
    return write


@pytest.mark.parametrize(
    ("error", "machine", "said"),
    [
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, ON_THE_BUS, None),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, {"dev/nvidia3": ""}, "NVML Shared Library Not Found"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, {}, None),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, ON_THE_BUS, "Driver Not Loaded"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, {}, "RM has detected an NVML/RM version mismatch."),
    ],
)
def test_a_broken_driver_is_told_from_no_gpu(monkeypatch, files, error, machine, said):
    fake_nvml.install(monkeypatch, [], error)
    files(machine)
    assert (hardware.describe().gpus, hardware.describe().gpu_error) == ([], said)


def test_a_lost_gpu_is_an_error_and_unknown_peers_are_none(monkeypatch):
    fake_nvml.install(monkeypatch, gpus := [FakeGpu(), FakeGpu()])
    found = hardware.describe()
    assert (found.gpus, found.peer_to_peer, found.gpu_error) == (["NVIDIA H100"] * 2, [], None)
    gpus[1].lost = True
    assert hardware.describe().gpu_error == "GPU is lost"


@pytest.mark.parametrize(
    ("visible", "names", "memory_bytes"),
    [
        ("1", ["A100"], 80e9),
        ("GPU-a100", ["A100"], 80e9),
        ("1,7,0", ["A100"], 80e9),
        ("MIG-b", ["A100 MIG 2g.20gb"], 20e9),
        ("2", ["A100 MIG 1g.10gb"], 10e9),
        ("", ["T400", "A100", "A100 MIG 1g.10gb"], 2e9),
    ],
)
def test_the_gpus_are_those_that_cuda_would_use(monkeypatch, visible, names, memory_bytes):
    small = FakeGpu(name="A100 MIG 1g.10gb", total=10e9, uuid="MIG-a")
    large = FakeGpu(name="A100 MIG 2g.20gb", total=20e9, uuid="MIG-b")
    cards = [FakeGpu(name="T400", total=2e9), FakeGpu(name="A100", uuid="GPU-a100-ff"), FakeGpu(slices=(small, large))]
    fake_nvml.install(monkeypatch, cards)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    machine = hardware.describe()
    assert machine.gpus == names
    assert machine.gpu_memory_bytes == memory_bytes
    assert machine.gpu_error is None


@pytest.mark.parametrize(
    ("machine", "unreadable"),
    [({"dev/kfd": "", "opt/rocm/version": ""}, True), ({"dev/kfd": ""}, False), ({"opt/rocm/version": ""}, False)],
)
def test_amds_gpus_are_unreadable_and_a_laptops_graphics_are_none(monkeypatch, files, machine, unreadable):
    fake_nvml.install(monkeypatch, [], pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    files(machine)
    assert bool(hardware.describe().gpu_error) == unreadable


def cgroup_2(folder, limit, used):
    stat = "anon 1\nactive_file 100\ninactive_file 200\n"
    return {f"sys/fs/cgroup/{folder}memory.{n}": v for n, v in (("max", limit), ("current", used), ("stat", stat))}


@pytest.mark.parametrize(
    "machine",
    [
        {"proc/self/cgroup": "0::/\n"} | cgroup_2("", 1000, 800),
        {"proc/self/cgroup": "0::/job/step\n"} | cgroup_2("job/", 1000, 800) | cgroup_2("job/step/", "max", 400),
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/a\n4:memory:/the/hosts/path\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 1000,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 800,
            "sys/fs/cgroup/memory/memory.stat": "active_file 1\ntotal_active_file 100\ntotal_inactive_file 200\n",
        },
        {"proc/self/cgroup": "0::/\n"}
        | cgroup_2("", 1000, 990)
        | {"sys/fs/cgroup/memory.stat": "inactive_file 90\nslab_reclaimable 400\n"},
        {
            "proc/self/cgroup": "4:memory:/\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 1000,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 990,
            "sys/fs/cgroup/memory/memory.kmem.usage_in_bytes": 400,
            "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 90\n",
        },
    ],
    ids=["pod", "slurm", "cgroup v1", "many small files", "many small files in v1"],
)
def test_memory_is_that_of_the_limit(files, machine):
    files(machine)
    assert (hardware.memory(), hardware.describe().memory_bytes) == ((1000, 0.5), 1000)


@pytest.mark.parametrize("limit", ["max", 2**63])
def test_with_no_limit_memory_is_the_machines(files, limit):
    files({"proc/self/cgroup": "0::/\n"} | cgroup_2("", limit, 800))
    assert hardware.memory().total_bytes == psutil.virtual_memory().total


def test_a_trial_is_stopped_by_its_own_limit_and_not_by_a_neighbours_use(bench, files, monkeypatch):
    full = psutil.virtual_memory()._replace(percent=99)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: full)
    files({"proc/self/cgroup": "0::/\n"} | cgroup_2("", 1000, 800))
    assert bench.run(steps=3, params={"step_ms": 1000 * supervisor.POLL_S}).status == "ok"
    monkeypatch.setattr(psutil, "virtual_memory", lambda: full._replace(percent=1))
    files(cgroup_2("", 1000, 1250))
    assert bench.run(steps=3, params={"step_ms": 1000}).status == "oom"


@pytest.mark.parametrize(("window_s", "use"), [(0.8, 0.9), (0, 0.1)])
def test_gpu_use_leaves_out_readings_that_reach_back_into_the_warm_up(monkeypatch, window_s, use):
    began = time.monotonic()
    fake_nvml.install(
        monkeypatch, [FakeGpu(), FakeGpu(use=lambda: 90 if window_s and time.monotonic() > began + 0.4 else 10)]
    )
    monkeypatch.setattr(usage.ACCELERATOR, "utilization_period_s", 0.4)
    monkeypatch.setenv(OWN_GPUS, "GPU-1,0")
    running = usage.Usage(gpu=True)
    time.sleep(window_s)
    assert running.stop()[1] == pytest.approx([use, 0])
