"""The meter and the GPU clocks, on a simulated device that runs behind its host. Only the test moves time."""

import contextlib
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from orchestrator.backends.session import Session
from orchestrator.frameworks.clocks import BacklogClock
from orchestrator.frameworks.torch.devices import GpuClock
from orchestrator.measure.peers import Peers
from orchestrator.node.combine import combine
from orchestrator.profiling.journal import Journal
from orchestrator.profiling.profiler import Profiler
from orchestrator.spec.profile import Schedule
from orchestrator.spec.report import Trained
from orchestrator.trial.trial import Outcome
from tests.trials import make_trial, only_rank

KERNEL_S, LAUNCH_S = 0.1, 0.002


class Device:
    """One queue. Like CUDA's, its events cannot be read until it has reached them."""

    def __init__(self):
        self.now = self.free_at = 1.0
        self.waits = 0

    def launch(self):
        self.free_at = max(self.now, self.free_at) + KERNEL_S
        self.now += LAUNCH_S

    def synchronize(self, *_):
        self.now, self.waits = max(self.now, self.free_at), self.waits + 1

    def event(self, enable_timing):
        def record(stream):
            event.at = max(self.now, self.free_at) if stream == "training" else self.now

        def elapsed_time(end):
            assert end.at <= self.now, "device not ready"
            return (end.at - event.at) * 1000

        def synchronize():
            self.now = max(self.now, event.at)

        event = SimpleNamespace(record=record, elapsed_time=elapsed_time, synchronize=synchronize)
        return event


@pytest.fixture
def device(monkeypatch):
    made = Device()
    monkeypatch.setattr(time, "perf_counter", lambda: made.now)
    stand_ins = {"Event": made.event, "synchronize": made.synchronize, "current_stream": lambda _: "training"}
    for name, value in (stand_ins | {"reset_peak_memory_stats": id, "max_memory_allocated": id}).items():
        monkeypatch.setattr(torch.cuda, name, value)
    return made


def without_events(device):
    return type("NoEvents", (BacklogClock,), {"empty_queue": device.synchronize})()


def train(device, clock, load_s, reads_loss=False, copies=False, journal=None):
    """Through a session's own loop. A copy from pageable memory waits for the device, as reading the loss does."""
    trial = make_trial(seconds=2)
    process, reporter = only_rank(trial)
    meter = Profiler(process, reporter, journal) if journal else trial.task.instrument(process, reporter, None, None)
    training = SimpleNamespace(windows=(), drain=id, inspect=Trained, corrected=lambda timing: timing)
    meter.begin(training, Peers(process), clock)

    def batches():
        device.now += load_s
        if journal:
            journal.step.lines[("", 0), "input"] = load_s

    def step(*_):
        if copies:
            device.synchronize()
        device.launch()

    def step_done():
        going_on = meter.step_done(10, load_s)
        if reads_loss:
            device.synchronize()
        return going_on

    loop = SimpleNamespace(around_step=contextlib.nullcontext, batches=batches, step_done=step_done, exchange=True)
    Session.train(SimpleNamespace(clock=clock, step=step), loop)
    return combine(trial, [Outcome(process, reporter.report, "")]).measured if not journal else reporter.report.profile


@pytest.mark.parametrize("clock", [lambda _: GpuClock(), without_events], ids=["events", "backlog"])
@pytest.mark.parametrize(
    ("load_s", "habits", "step_s", "wait_s"),
    [
        (0.06, {}, 0.1, 0),
        (0.06, {"copies": True}, 0.1, 0),
        (0.06, {"reads_loss": True}, 0.16, 0.06),
        (0.25, {}, 0.252, 0.152),
    ],
    ids=["hidden", "hidden despite a blocking copy", "exposed by reading the loss", "slower than the device"],
)
def test_data_wait_is_the_time_that_the_device_sat_idle(device, clock, load_s, habits, step_s, wait_s):
    found = train(device, clock(device), load_s, **habits)
    assert found.step_time_s == pytest.approx(step_s, rel=0.005)
    assert found.samples_per_s == pytest.approx(10 / step_s, rel=0.005)
    assert found.data_wait_s == pytest.approx(wait_s, abs=0.001)


def test_timing_does_not_make_the_host_wait_between_steps(device):
    assert train(device, GpuClock(), 0.01).steps > device.waits


def test_a_watch_sees_neither_pauses_nor_loading_where_the_device_is_busy(device, monkeypatch, tmp_path):
    monkeypatch.setattr("orchestrator.profiling.stacks.sample_thread", id)
    monkeypatch.setattr("os.register_at_fork", dict)
    steps = train(device, GpuClock(), 0.02, journal=Journal(Schedule(10, 20), tmp_path, Path())).steps
    assert max(step.wall_s for step in steps) < 1.3 * KERNEL_S
    assert sum(sum(step.lines.values()) for step in steps) < 0.3 * 0.02 * len(steps)


def test_a_fetch_on_a_side_stream_is_judged_by_the_training_stream(device, monkeypatch):
    clock = GpuClock()
    start = clock.mark()
    device.launch()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: "prefetching")
    with clock.fetching():
        device.now += 0.05
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: "training")
    end = clock.mark()
    clock.synchronize()
    assert clock.waited_s(start, end, 0.05) == 0


def test_another_threads_fetch_leaves_the_device_alone(device, monkeypatch):
    clock, events = GpuClock(), []
    start = clock.mark()
    monkeypatch.setattr(torch.cuda, "Event", lambda **how: events.append(how) or device.event(**how))

    def fetch():
        with clock.fetching():
            device.now += 0.05

    (thread := threading.Thread(target=fetch)).start()
    thread.join()
    assert not events
    assert clock.waited_s(start, clock.mark(), 0.05) == 0.05
