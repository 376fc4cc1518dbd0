import contextlib
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from orchestrator.accelerators import nvidia
from orchestrator.node import disturbance
from orchestrator.node.combine import combine
from orchestrator.node.load import CoreLoad, Load
from orchestrator.node.ranks import Allocation, lay_out
from tests import fake_nvml
from tests.fake_nvml import FakeGpu

OURS, THEIRS = 2**23, 2**23 + 1  # above any real pid
CORES, GPUS = "other processes on the cores", "other processes on the GPUs"


@pytest.fixture
def watch(monkeypatch):
    """Five seconds on made-up cores, with the timed window from the second to the third. Rates are in cores."""

    def found(rates=None, during=range(10), cores=2, gpus=(), started=lambda: None):
        clock = SimpleNamespace(now=0)
        monkeypatch.setattr(disturbance, "time", SimpleNamespace(monotonic=lambda: clock.now / 2))
        monitor = disturbance.DisturbanceMonitor(OURS, gpus)
        seconds = {f"{name}_s": rate / 2 for name, rate in (rates or {}).items()}
        seconds["waited_s"] = {"thread": seconds.get("waited_s", 0)}
        monitor._cores.allowed = range(cores)
        monitor._cores.since_last = lambda: Load(**seconds) if clock.now - 1 in during else Load()
        started()
        for clock.now in range(1, 11):
            monitor.look()
        return monitor.found(after_s=2, window_s=1)

    return found


BUSY = {"busy": 2, "ours": 1.3, "trial": 1.2, "waited": 0.4}


@pytest.mark.parametrize(
    ("rates", "more", "said"),
    [
        (BUSY, {}, [f"{CORES} (0.7 of 2 cores)"]),
        (BUSY, {"during": range(4)}, []),  # set-up and warm-up
        (BUSY, {"during": range(7, 9)}, [f"{CORES} (0.7 of 2 cores)"]),  # a diagnostic window, or a later repeat
        (BUSY | {"ours": 1.9}, {}, []),  # Its own loaders keep it waiting.
        ({"busy": 12, "ours": 8, "trial": 8}, {"cores": 64}, []),
        ({"busy": 2, "ours": 1, "trial": 1}, {}, [f"{CORES} (1.0 of 2 cores)"]),
        ({"busy": 1.1, "ours": 0.1, "trial": 0.1}, {}, []),  # A job that mostly sleeps, and is never kept waiting.
        ({"busy": 1.5, "ours": 1.5, "stolen": 0.5}, {}, ["stolen CPU time (25% of the time)"]),
        ({"busy": 60, "ours": 60, "stolen": 0.5}, {"cores": 64}, []),
    ],
)
def test_others_count_where_they_can_slow_the_timed_part(watch, rates, more, said):
    assert list(map(str, watch(rates, **more))) == said


@pytest.mark.parametrize(
    ("before", "later", "said"),
    [
        ({}, {"processes": {OURS: 99}, "used": 0.9, "reasons": pynvml.nvmlClocksEventReasonSwPowerCap}, []),
        ({}, {"processes": {THEIRS: 99}}, []),  # In a container: the trial, by the host's pid.
        ({}, {"processes": {OURS: 50, THEIRS: 40}}, [GPUS]),
        ({}, {"processes": {OURS: 95, THEIRS: 3}}, []),  # a desktop
        ({"processes": {THEIRS: 60}}, {}, [GPUS]),
        ({"processes": {THEIRS: 0}, "used": 0.5}, {}, []),  # an idle notebook
        ({"processes": {THEIRS: 0}, "used": 0.5, "meters_processes": False}, {}, [GPUS]),
        ({"used": 0.5}, {}, [GPUS]),  # hidden from this container
        ({"used": 0.3, "desktop": 0.28}, {}, []),
        ({"used": 0.3, "desktop": 0.28, "meters_processes": False}, {}, []),
        ({"used": 0.05, "reserved": 0.06}, {}, []),
        ({}, {"reasons": pynvml.nvmlClocksEventReasonSwThermalSlowdown}, ["thermal throttling"]),
        ({}, {"reasons": pynvml.nvmlClocksEventReasonHwThermalSlowdown}, ["thermal throttling"]),
        ({}, {"reasons": pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown}, ["power throttling"]),
        ({}, {"reasons": pynvml.nvmlClocksEventReasonHwSlowdown}, ["a hardware slowdown"]),
        ({"limit_w": 300}, {"reasons": pynvml.nvmlClocksEventReasonSwPowerCap}, ["a lowered power limit"]),
        ({}, {"lost": True}, []),
    ],
)
def test_a_gpu_is_disturbed_by_work_and_throttling_that_are_not_the_jobs(watch, monkeypatch, before, later, said):
    fake_nvml.install(monkeypatch, [FakeGpu(processes={THEIRS: 100}, reasons=0xFF), gpu := FakeGpu(**before)])
    found = watch(gpus=["1"], started=lambda: vars(gpu).update(later))
    assert [each.what for each in found] == said
    assert all(each.extent.endswith("of the time on GPU 1") for each in found)


def test_memory_that_the_last_trial_is_about_to_let_go_is_not_others_work(watch, monkeypatch):
    fake_nvml.install(monkeypatch, [gpu := FakeGpu(used=0.9)])
    monkeypatch.setattr(nvidia, "RELEASE_S", 60)
    monkeypatch.setattr(time, "sleep", lambda _: vars(gpu).update(used=0.01))
    assert watch(gpus=["0"]) == ()


@pytest.mark.parametrize(("name", "ours"), [("ptlrpcd_00_01", True), ("kswapd0", False)])
def test_a_network_file_systems_kernel_threads_work_for_the_trial(monkeypatch, tmp_path, name, ours):
    monkeypatch.setattr("orchestrator.node.load.KERNEL_THREADS_PARENT", os.getpid())
    (tmp_path / name).symlink_to(sys.executable)
    with subprocess.Popen([tmp_path / name, "-Sc", "input()"], stdin=subprocess.PIPE) as thread:
        helpers = CoreLoad(OURS)._helper_pids
        thread.communicate(b"\n")
    assert (thread.pid in helpers) == ours


def test_running_out_of_memory_names_what_others_held(bench, monkeypatch):
    fake_nvml.install(monkeypatch, [FakeGpu(used=0.75)])
    trial = bench.trial(params={"largest_batch": 1})
    bench.node.preload([trial])
    result = combine(trial, bench.node.run(lay_out(trial, [Allocation("127.0.0.1", 1, [0, 0], ["0"])])[0]))
    assert (result.status, result.error.partition(". ")[0]) == ("oom", "other processes already held 75% of GPU 0")


SPIN = "import time\nwhile time.process_time() < 0.4: pass"
PARENT = """
import subprocess, sys
while line := input():
    subprocess.run([sys.executable, '-Sc', eval(line)])
    exec(eval(line))
    print()
"""


@pytest.mark.parametrize(
    ("name", "trial_s", "ours_s"), [("launcher", 0.8, 0.8), ("ray::IDLE", 0, 0.4), ("other", 0, 0)]
)
def test_only_the_trials_processes_bring_their_childrens_time(name, trial_s, ours_s):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    code = PARENT.replace("sys.executable", repr(sys.executable))
    with subprocess.Popen([name, "-uSc", code], executable=sys.executable, **pipes) as parent:
        parent.stdin.write("'pass'\n")
        parent.stdout.readline()
        cores = CoreLoad(parent.pid if name == "launcher" else OURS)
        cores._helper_pids &= {parent.pid}  # Other tests' Ray may be running.
        parent.stdin.write(f"{SPIN!r}\n")
        parent.stdout.readline()
        cores._seen_pids |= set(psutil.pids())
        load = cores.since_last()
        parent.stdin.write("\n")
    assert load.trial_s == pytest.approx(trial_s, abs=0.1)
    assert load.ours_s == pytest.approx(ours_s, abs=0.1)
    assert load.busy_s > 0.2


def test_a_trial_on_busy_cores_says_so(bench):
    trial = {"workload": "mlp", "model_size": 512, "batch_per_worker": 256, "seconds": 1.5}
    bench.node.preload([bench.trial(**trial)])
    with contextlib.ExitStack() as running:
        for _ in os.sched_getaffinity(0):
            other = running.enter_context(subprocess.Popen([sys.executable, "-Sc", "while True: pass"]))
            running.callback(other.kill)
        result = bench.run(**trial)
    assert CORES in [each.what for each in result.disturbance]
