"""Times steps on a priced GPU, in simulated time, and tells where that time went."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NoReturn

from orchestrator.errors import cannot_simulate
from orchestrator.frameworks.clocks import Clock
from orchestrator.frameworks.torch.devices import device_module
from orchestrator.measure.instrument import Steps, Training
from orchestrator.measure.meter import MAX_WINDOWS, UNSTEADY, Meter
from orchestrator.measure.peers import Peers
from orchestrator.node import child
from orchestrator.patching import around_when_imported
from orchestrator.probe.stopwatch import Stopwatch
from orchestrator.simulation.rank import triton_kernels
from orchestrator.simulation.rank.native import Totals
from orchestrator.simulation.rank.pricing import Entry, Pricing
from orchestrator.simulation.rank.readings import Readings
from orchestrator.simulation.rank.weights import HollowWeights
from orchestrator.simulation.task import PricedReport, Shares
from orchestrator.spec.report import Timing
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.trial import Process

WINDOW_S = 1.0
FEWEST_STEPS, MOST_STEPS = 4, 200
NEGLIGIBLE = 0.05
_WITHOUT_THE_GPU = "A script that trains without the GPU"
_OTHER_NATIVE_CODE = {
    "bitsandbytes.nn.modules:Linear4bit.__init__": "bitsandbytes",
    "bitsandbytes.nn.modules:Linear8bitLt.__init__": "bitsandbytes",
    "bitsandbytes.optim.optimizer:Optimizer8bit.__init__": "bitsandbytes",
}
"""Libraries that bring a CUDA runtime of their own, so that we would not see their launches."""


class PricedMeter(Meter):
    """Turns prices on, and times one window.

    The host's waits for the device are skipped. That takes time from whatever works in the background, as loaders do,
    so if the device then stands idle the window is taken again in real time.
    """

    def __init__(self, process: Process, reporter: Reporter, seconds: float | None) -> None:
        super().__init__(process, reporter, repeats=1, explain=False)
        gpu_type = process.trial.resources.priced_gpu
        assert gpu_type
        self._priced_report: PricedReport = reporter.report
        self._window_s = seconds or WINDOW_S
        self._pricing = Pricing(gpu_type, self._refuse)
        self._native = self._pricing.native
        self._readings = Readings(self._native, self._refuse)
        self._weights = HollowWeights(self._native)
        self._totals: list[Totals] = []
        """At the end of each step."""
        self._calls_before: Counter[Entry] = Counter()
        self._generated_before = False
        triton_kernels.install(self._pricing)
        for function, library in _OTHER_NATIVE_CODE.items():
            around_when_imported(function, partial(self._refuse, f"{library}, which has kernels of its own,"))
        self._native.skip_waits(True)

    def begin(self, training: Training, peers: Peers, clock: Clock) -> None:
        self._weights.end()
        if isinstance(clock, Stopwatch):
            clock.ahead_s = self._ahead_s
        super().begin(training, peers, clock)

    def step_done(self, samples: int, wait_s: float | None, new_epoch: bool = False) -> bool:
        self._readings.step_ended()
        if not device_module.is_initialized():
            self._refuse(_WITHOUT_THE_GPU)
        if self._generated_before and not self._generation_s:
            self._refuse("Training on rollouts, whose length depends on the model's outputs,")
        self._generated_before = bool(self._generation_s)
        self._totals.append(self._native.totals())
        return super().step_done(samples, wait_s, new_epoch)

    def ended_early(self, steps_so_far: Timing | None) -> bool:
        self._readings.script_ended()
        if steps_so_far:
            self._account(len(steps_so_far.steps) * 3 // 4)
        return super().ended_early(steps_so_far)

    def _ahead_s(self) -> float:
        if not device_module.is_initialized():
            return 0.0
        return float(self._native.totals().now_s - self._native.real_time())

    def _refuse(self, what: str, *_: object, **__: object) -> NoReturn:
        """Report that `what` cannot be simulated, and exit the process. A script could catch an exception."""
        self._report.cannot_rehearse = True
        self._report.status = None
        self._reporter.fail(cannot_simulate(what))
        child.leave(1)

    def _timed_window(self) -> Steps:
        yield  # The first step compiles, and makes the optimizer's state.
        yield  # In the second, DDP arranges its buckets anew.
        began = time.perf_counter()
        yield
        real_step_s = time.perf_counter() - began
        self._training.drain(real_step_s)
        self._clock.reset_peak_memory()

        timed = yield from self._steady_window(real_step_s)
        shares = self._priced_report.shares
        assert shares
        if shares.device + shares.link < 1 - NEGLIGIBLE and shares.host < 1 - NEGLIGIBLE:
            self._clock.synchronize()
            self._native.skip_waits(False)
            timed = yield from self._steady_window(timed.wall_s / len(timed.steps))
        return timed

    def _steady_window(self, real_step_s: float) -> Steps:
        """Take windows until most of one's time is in steps of the usual length. Others held a compilation."""
        steps = min(max(FEWEST_STEPS, math.ceil(self._window_s / real_step_s)), MOST_STEPS)
        for _ in range(MAX_WINDOWS):
            self._calls_before = self._pricing.calls()
            error_before_s = self._report.link_error_s
            timed = yield from self._steps_under_way(steps)
            if timed.wall_s < UNSTEADY * steps * statistics.median(step.time_s for step in timed.steps):
                break
            self._report.warmup += timed.steps
        self._report.link_error = (self._report.link_error_s - error_before_s) * steps / (1 + steps) / timed.wall_s
        self._account(steps, timed.wall_s / steps)
        return timed

    def _account(self, steps: int, step_s: float | None = None) -> None:
        """Note where the time of the latest steps went, and how sure its prices are."""
        spans = [Totals(*map(float.__sub__, after, before)) for before, after in pairwise(self._totals[-steps - 1 :])]
        device_s = statistics.fmean(span.computed_s for span in spans)
        if not device_s:
            self._refuse(_WITHOUT_THE_GPU)
        busy_s = statistics.fmean(span.busy_s for span in spans)
        host_s = statistics.median(span.now_s - span.host_waited_s for span in spans)
        step_s = step_s or max(busy_s, statistics.fmean(span.now_s for span in spans))

        seconds = {entry: calls * entry.price.device_s for entry, calls in self._window_calls().items()}
        report = self._priced_report
        report.shares = Shares(*(min(1, max(0, part / step_s)) for part in (device_s, host_s, busy_s - device_s)))
        report.device_error = self._device_error(seconds)
        report.unpriced = _unpriced(seconds)
        report.reserved_memory_bytes = int(device_module.max_memory_reserved())

    def _window_calls(self) -> Counter[Entry]:
        """Count the window's calls. A graph's replay makes none, so then those that it was captured from stand in."""
        calls = self._pricing.calls()
        return (calls - self._calls_before) or calls

    def _device_error(self, seconds: dict[Entry, float]) -> float:
        """Return the mean of the operators' errors, by their time."""
        error_s = sum(self._pricing.roofline.error(entry.price) * entry_s for entry, entry_s in seconds.items())
        return error_s / (sum(seconds.values()) or 1)


def _unpriced(seconds: dict[Entry, float]) -> Sequence[str]:
    """Name the operators whose time is a guess, the longest first."""
    longest_first = sorted(seconds, key=seconds.__getitem__, reverse=True)
    return list(dict.fromkeys(entry.call.name for entry in longest_first if entry.price.unpriced))
