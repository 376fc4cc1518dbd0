"""The timing rules: warm-up, the timed window, and the diagnostic windows that each take one cost away."""

import faulthandler
import itertools
import math
import statistics
from abc import abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field

from orchestrator.measure.cycles import RARE_GENERATION
from orchestrator.measure.instrument import TRAIN, Instrument, Steps, Window
from orchestrator.measure.transport import name_transport
from orchestrator.measure.usage import Usage
from orchestrator.spec.note import Note
from orchestrator.spec.report import TRAFFIC, Report, Step, Timing
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.trial import Process

MIN_STEPS = 3
SETTLED = 0.9  # Warm-up goes on while each stretch takes less than this share of the one before.
MAX_STRETCHES = 8
UNSTEADY = 1.5  # A window whose halves differ by this factor was still warm-up.
SURPRISE = 2  # So was one whose steps differ by this factor from those just before it.
MAX_WINDOWS = 3
SLOW_START_S, SLOW_START_WINDOWS = 10, 5  # A start that takes longer than both is not paid again for each repeat.
MIN_CYCLES, LONGEST_WINDOW_S = 3, 20.0
CYCLE_PATIENCE_S, CYCLE_PATIENCE_TIMES = 60, 4  # A long one is waited for no longer than both together.

# Replicas drift apart without gradient sync, so those windows come last.
DIAGNOSTIC = (
    Window("replay", replay=True),
    *(Window(f"without_{kind}", replay=True, without=kind) for kind in TRAFFIC),
    Window("apart_replay", replay=True, exchange=False),
    Window("solo", replay=True, exchange=False, solo=True),
    Window("apart", exchange=False),
)


@dataclass
class TimeReport(Report):
    """What a meter found on one rank."""

    warmup: list[Step] = field(default_factory=list)
    warmup_s: float | None = None
    repeats: list[dict[str, Timing]] = field(default_factory=list)
    """For each repeat that this process took, its windows by name. Each has the timed window, `train`."""
    cpu_cores_used: float | None = None
    gpu_utilization: list[float] = field(default_factory=list)
    link_error: float | None = None
    """In a rehearsal, how far the modelled collectives of the timed window may be off, as a share of its length."""

    def timed_span(self) -> tuple[float, float] | None:
        if not self.repeats:
            return None
        return (self.setup_s or 0) + (self.warmup_s or 0), self.repeats[0][TRAIN.name].wall_s


class Meter(Instrument):
    """Times one window of training, repeats it if starting was slow, and then runs the diagnostic windows."""

    weighs_tensors = True

    def __init__(self, process: Process, reporter: Reporter, repeats: int, explain: bool) -> None:
        super().__init__(process, reporter)
        self._report: TimeReport = reporter.report
        self._most_repeats = repeats
        self.replays = explain
        self._cycle = 1
        """The steps from one generation of training data to the next. Every window holds a multiple of them."""

    def ended_early(self, steps_so_far: Timing | None) -> bool:
        """Time the last three quarters of the script's steps, and take the first quarter for its warm-up."""
        if not steps_so_far:
            return False
        warmup_steps = len(steps_so_far.steps) // 4
        timed = steps_so_far.steps[warmup_steps:]
        self._report.warmup = steps_so_far.steps[:warmup_steps]
        self._report.warnings.append(Note("trial.window_cut_short"))
        self._conclude(Timing(timed, sum(step.time_s for step in timed)))
        self._peers.gather()
        return True

    @abstractmethod
    def _timed_window(self) -> Steps:
        """Yield once for each step of any warm-up and of the timed window, and return that window's timing."""

    def _protocol(self) -> Generator[None, None, None]:
        timed = yield from self._timed_window()
        self._conclude(timed)

        # This also keeps a rank from ending, and so breaking the others' collectives, before all have saved.
        start_s = (self._report.setup_s or 0) + (self._report.warmup_s or 0)
        slow_start = any(self._peers.gather(start_s > max(SLOW_START_S, SLOW_START_WINDOWS * timed.wall_s)))
        for _ in range(1, self._most_repeats if slow_start else 1):
            again = yield from self._steps_under_way(len(timed.steps))
            self._report.repeats.append({TRAIN.name: self._training.corrected(again)})
            self._reporter.save()
            self._peers.gather()

        if self.replays:
            yield from self._explain(timed)

    def _conclude(self, timed: Timing) -> None:
        """Fill in the report with `timed` as its timed window, mark it `ok`, and save it."""
        report = self._report
        report.peak_memory_bytes = report.peak_memory_bytes or self._clock.peak_memory_bytes()
        report.trained = self._training.inspect()
        name_transport(self._trial.resources, self._peers, report)
        report.repeats = [{TRAIN.name: self._training.corrected(timed)}]
        report.status = "ok"
        self._reporter.save()

    def _explain(self, timed: Timing) -> Generator[None, None, None]:
        """Run each diagnostic window that the training offers, once for each repeat."""
        steps = self._whole_cycles(max(MIN_STEPS, len(timed.steps) / 4))
        step_s = timed.wall_s / len(timed.steps)
        patience_s = 10 + 2 * (self._report.warmup_s or 0) + 10 * timed.wall_s
        for window in DIAGNOSTIC:
            if window.name not in self._training.windows or (window.solo and self._trial.resources.rehearsal):
                continue
            self.window = window
            for windows in self._report.repeats:
                # A model with collectives of its own hangs when ranks fall out of step: give up on the rest.
                faulthandler.dump_traceback_later(patience_s, exit=True)
                if window.solo:
                    yield from self._solo_window(windows, steps)
                else:
                    yield from self._joint_window(windows, steps, step_s)
                faulthandler.cancel_dump_traceback_later()
                self._reporter.save()
        self._peers.gather()

    def _solo_window(self, windows: dict[str, Timing], steps: int) -> Generator[None, None, None]:
        """Let rank 0 train while the others wait, and add its timing to `windows`."""
        if self._peers.rank == 0:
            yield from self._steps(self._cycle)
            timing = yield from self._steps_under_way(steps)
            windows[self.window.name] = self._training.corrected(timing)
        self._peers.gather()

    def _joint_window(self, windows: dict[str, Timing], steps: int, step_s: float) -> Generator[None, None, None]:
        """Let all ranks train in the present window, and add this rank's timing to `windows`."""
        if not self.window.replay:
            self._training.drain(step_s)
        yield from self._steps(max(1, steps // 4))
        self._peers.gather()
        timing = yield from self._steps_under_way(steps)
        windows[self.window.name] = self._training.corrected(timing)
        self._peers.post()
        while not self.window.exchange and not self._peers.all_posted():
            yield from self._steps(self._cycle)  # A fast copy that stopped would free the cores for the slow ones.
        self._peers.collect()

    def _whole_cycles(self, steps: float) -> int:
        """Round a number of steps up to whole cycles."""
        return self._cycle * math.ceil(steps / self._cycle)


class SteadyMeter(Meter):
    """Waits for the step time to settle, and times a window of a given length in seconds."""

    def __init__(
        self, process: Process, reporter: Reporter, repeats: int, explain: bool, seconds: float | None, warm_up: int
    ) -> None:
        """Time a window of `seconds`, or of an adaptive length if None, after at least `warm_up` untimed steps."""
        super().__init__(process, reporter, repeats, explain)
        self._seconds = seconds
        self._warm_up_steps = warm_up

    def _timed_window(self) -> Steps:
        """Take windows until one is steady and about as fast as the steps before it. The others count as warm-up."""
        began = self._clock.now()
        step_s = yield from self._warm_up()
        self._clock.reset_peak_memory()
        for attempt in range(1, MAX_WINDOWS + 1):
            timed = yield from self._window_with_usage(self._window_s(step_s) / step_s, began)
            by_rank = self._peers.gather((self._usual_step_s(timed), _is_steady(timed.steps)))
            expected_s = step_s
            step_s = max(usual_s for usual_s, _ in by_rank)
            steady = all(steady for _, steady in by_rank)
            if attempt == MAX_WINDOWS or (steady and 1 / SURPRISE < step_s / expected_s < SURPRISE):
                break
            self._report.warmup += timed.steps
        return timed

    def _window_with_usage(self, steps: float, warm_up_began: float) -> Steps:
        """Time a window that all ranks start together, and note how busy it kept the cores and GPUs."""
        report = self._report
        usage = Usage(self._trial.resources.on_gpu)
        self._peers.gather()
        report.warmup_s = self._clock.now() - warm_up_began
        error_before_s = report.link_error_s
        timed = yield from self._steps_under_way(self._whole_cycles(max(MIN_STEPS, steps)))
        report.cpu_cores_used, report.gpu_utilization = usage.stop()
        report.link_error = (report.link_error_s - error_before_s) / timed.wall_s
        return timed

    def _warm_up(self) -> Generator[None, None, float]:
        """Step until the time of a step stops falling, and return that time."""
        yield from self._stretch(max(1, self._warm_up_steps))  # tracing, lazy set-up
        yield from self._find_cycle()
        step_s = yield from self._stretch(self._cycle)
        self._training.drain(step_s)
        for _ in range(MAX_STRETCHES):
            before_s = step_s
            step_s = yield from self._stretch(self._whole_cycles(self._window_s(step_s) / 10 / step_s))
            if step_s > SETTLED * before_s:
                break
        return step_s

    def _find_cycle(self) -> Generator[None, None, None]:
        """If training began by generating its data, step until it generates again, and keep the steps between."""
        warmup = self._report.warmup
        first_s = max(self._peers.gather(warmup[0].generation_s))
        if not first_s:
            return
        patience_s = min(RARE_GENERATION * first_s, CYCLE_PATIENCE_S + CYCLE_PATIENCE_TIMES * first_s)
        waited_s = 0.0
        for index in itertools.count(1):
            if index == len(warmup):
                yield from self._stretch(1)
            step = warmup[index]
            by_rank = self._peers.gather((step.generation_s, step.time_s))
            if any(generation_s for generation_s, _ in by_rank):
                self._cycle = index
                return
            waited_s += max(time_s for _, time_s in by_rank)
            if waited_s > patience_s:
                if waited_s < RARE_GENERATION * first_s:
                    self._report.warnings.append(Note("trial.no_whole_cycle"))
                return

    def _stretch(self, count: int) -> Generator[None, None, float]:
        """Take `count` steps of warm-up, and return the slowest rank's mean step time."""
        timing = yield from self._steps(count)
        self._report.warmup += timing.steps
        return self._agreed_step_s(timing)

    def _window_s(self, step_s: float) -> float:
        """Return the window's length: the user's choice, or else 20 steps and 3 cycles, but from 1 s to 20."""
        steps = max(20, MIN_CYCLES * self._cycle)
        return self._seconds or min(max(1.0, steps * step_s), LONGEST_WINDOW_S)


class StepCounter(Meter):
    """Trains an exact number of steps, with no warm-up and no batch passed over, so that results can be compared."""

    def __init__(self, process: Process, reporter: Reporter, explain: bool, steps: int) -> None:
        super().__init__(process, reporter, 1, explain)
        self._count = steps

    def _timed_window(self) -> Steps:
        return (yield from self._steps(self._count))


def _is_steady(steps: Sequence[Step]) -> bool:
    """Return whether the median times of the first and second half of the steps are within a factor of `UNSTEADY`."""
    half = len(steps) // 2
    first_s = statistics.median(step.time_s for step in steps[:half])
    second_s = statistics.median(step.time_s for step in steps[-half:])
    return first_s <= UNSTEADY * second_s and second_s <= UNSTEADY * first_s
