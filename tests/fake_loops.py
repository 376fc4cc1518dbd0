"""Training loops on a fake clock. Their source is marked, profiled, priced and judged by the product's own code.

A loop's source calls the methods of `job`, which is a `FakeRank`. It stands for rank 0, which waits for all the others.
"""

import ast
import contextlib
import math
import random
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from orchestrator.frameworks.clocks import Clock
from orchestrator.node.combine import combine
from orchestrator.probe.ending import rare_work
from orchestrator.spec.report import Trained
from orchestrator.trial.trial import Outcome
from tests.fake_executor import FakeExecutor
from tests.trials import only_rank

FILE = "/project/train.py"


class Finished(BaseException):
    """The trial needs no more steps."""


@dataclass(frozen=True)
class Loop:
    """A script, and its times on one worker. With `strong`, more workers split a step, and otherwise an epoch."""

    source: str
    step_s: float = 0.05
    epoch_steps: int = 1000
    strong: bool = True
    sync_s: float = 0.0
    step_noise: float = 0.0
    start_noise: float = 0.0
    work_noise: float = 0.0
    cold: float = 1.0
    """How many times longer the first validation or checkpoint of a process takes."""
    stalls: dict[int, tuple[int, float]] = field(default_factory=dict)
    """By workers: a step of the profile in which the machine stalls, and for how long."""

    def steady_s(self, workers):
        return self.step_s / (workers if self.strong else 1) + (self.sync_s if workers > 1 else 0)

    def steps_in_epoch(self, workers):
        return self.epoch_steps // (1 if self.strong else workers)

    def samples(self, workers):
        return 64 * (1 if self.strong else workers)


class FakeRank(Clock):
    """The clock of one process, and the work that its script asks for. Like the probe's, it stops for validation."""

    def __init__(self, loop, workers, noise):
        self.loop, self.workers, self.noise = loop, workers, noise
        self.wall_s = self.stopped_s = 0.0
        self.steps = 0
        self.instrument = self.journal = None
        self._pace = noise.lognormvariate(0, loop.start_noise)
        self._new_epoch = False
        self._warm = set()

    def now(self):
        return self.wall_s - self.stopped_s

    mark = now

    def batches(self):
        steps = self.loop.steps_in_epoch(self.workers)
        self._new_epoch = True
        return range(min(steps, self.instrument.cut_epoch(steps) or steps))

    def step(self):
        self._spend(self.loop.steady_s(self.workers) * self._factor(self.loop.step_noise), "compute", 1)
        at, stall_s = self.loop.stalls.get(self.workers, (None, 0))
        if self.journal and at == self.steps:
            self._spend(stall_s, "compute", 1)
        self.steps += 1
        new_epoch, self._new_epoch = self._new_epoch, False
        if not self.instrument.step_done(self.loop.samples(self.workers), None, new_epoch):
            raise Finished

    def validate(self, seconds, shared=False):
        seconds = self._work_s("validation", seconds, shared)
        self._spend(seconds, "validation", 2)
        self.stopped_s += seconds
        if self.journal:
            self.journal.step.validation_s += seconds

    def save(self, seconds, shared=False):
        self._spend(self._work_s("checkpoint", seconds, shared), "checkpoint", 3)

    def sleep(self, seconds, shared=False):
        self._spend(self._work_s(None, seconds, shared), "compute", 4)

    def in_library(self, period):
        """Return whether work is due that the script's source does not show."""
        return self.steps % period == 0

    def _work_s(self, kind, seconds, shared):
        cold = self.loop.cold if kind and kind not in self._warm else 1
        self._warm.add(kind)
        return seconds / (self.workers if shared else 1) * cold * self._factor(self.loop.work_noise)

    def _factor(self, noise):
        return self._pace * self.noise.lognormvariate(-(noise**2) / 2, noise)

    def _spend(self, seconds, kind, line):
        self.wall_s += seconds
        if self.journal:
            lines, key = self.journal.step.lines, ((FILE, line), kind)
            lines[key] = lines.get(key, 0) + seconds


@contextlib.contextmanager
def _on_clock_of(rank):
    """Give the profiler the rank's clock, and keep it from installing anything in this process."""
    with (
        patch("orchestrator.profiling.profiler.time", SimpleNamespace(perf_counter=lambda: rank.wall_s)),
        patch("orchestrator.profiling.rare.faulthandler", SimpleNamespace(**dict.fromkeys(_ALARMS, _nothing))),
        patch("orchestrator.profiling.stacks.sample_thread", _nothing),
        patch("orchestrator.hooks.events.subscribe", _nothing),
        patch("orchestrator.profiling.task.SettingsWatch", _nothing),
        patch("os.register_at_fork", _nothing),
        patch("sys.addaudithook", _nothing),
    ):
        yield


_ALARMS = ("dump_traceback_later", "cancel_dump_traceback_later")


def _nothing(*_, **__):
    pass


def run_trial(loop, trial, noise):
    """Return the result of a timed trial or a profile of the loop."""
    rank = FakeRank(loop, trial.resources.workers, noise)
    process, reporter = only_rank(trial, Path("/nowhere"))
    tree = ast.parse(textwrap.dedent(loop.source))
    training = SimpleNamespace(windows=(), drain=id, inspect=Trained, corrected=lambda timing: timing)
    peers = SimpleNamespace(rank=0, nodes=1, gather=lambda value=None: [value])

    def leave():
        if rank.journal.branches.forced_now():
            instrument.ended_early(None)
            raise Finished

    with _on_clock_of(rank), contextlib.suppress(Finished):
        rank.instrument = instrument = trial.task.instrument(process, reporter, None, Path(FILE).parent)
        rank.journal = getattr(instrument, "journal", None)
        if rank.journal:
            rare_work.install(rank.journal.branches, leave)
            rare_work.mark(tree, FILE)
        instrument.begin(training, peers, rank)
        try:
            exec(compile(tree, FILE, "exec"), {"job": rank})
        except Exception as error:
            reporter.report.status, reporter.report.error = "failed", repr(error)
        else:
            instrument.ended_early(None)
    return combine(trial, [Outcome(process, reporter.report, "")])


def executor_of(loop, seed=0):
    noise = random.Random(seed)

    def run(trial):
        return run_trial(loop, trial, noise)

    return FakeExecutor(run, watch=run)


# Random loops


def random_loop(seed):
    """Return a loop with up to three pieces of rare work, and its true speed-up on 2 workers over a whole run."""
    draw = random.Random(seed)

    def log_uniform(low, high):
        return math.exp(draw.uniform(math.log(low), math.log(high)))

    step_s = log_uniform(0.03, 0.5)
    settings = {
        "step_s": step_s,
        "epoch_steps": 2 * round(log_uniform(15, 5000)),
        "strong": draw.random() < 0.5,
        "sync_s": step_s * log_uniform(0.01, 1.5),
        "step_noise": draw.uniform(0.01, 0.15),
        "start_noise": draw.uniform(0, 0.03),
        "work_noise": draw.uniform(0.02, 0.15),
        "cold": draw.choice([1, 1, 1.1, 2]),
        "stalls": {draw.choice([1, 2]): (draw.randrange(5, 80), log_uniform(0.5, 15))} if draw.random() < 0.25 else {},
    }
    loop = Loop("", **settings)
    in_step, in_epoch = [], []
    whole_s = {workers: loop.steady_s(workers) for workers in (1, 2)}
    for _ in range(draw.randint(0, 3)):
        every = round(log_uniform(5, 5000))
        test, block, period = _random_branch(draw, loop, every, in_step, in_epoch)
        seconds, shared = step_s * period(1) * log_uniform(0.02, 1.5), draw.random() < 0.4
        block.append(f"if {test}: job.{draw.choice(['validate', 'save', 'sleep'])}({seconds}, {shared})")
        for workers in whole_s:
            whole_s[workers] += seconds / (workers if shared else 1) / period(workers)

    lines = [
        "def is_due(step, every): return step % every == 0",
        "step = 0",
        "for epoch in range(10**6):",
        "    for index, _ in enumerate(job.batches()):",
        *(f"        {line}" for line in ["job.step()", "step += 1", *in_step]),
        *(f"    {line}" for line in in_epoch),
    ]
    rates = {workers: loop.samples(workers) / whole_s[workers] for workers in whole_s}
    return Loop("\n".join(lines), **settings), rates[2] / rates[1]


def _random_branch(draw, loop, every, in_step, in_epoch):
    """Return a test, the block that it belongs in, and a function from the workers to its true period."""
    epochs = draw.choice([2, 3, 5, 10])
    within = max(5, min(every, loop.steps_in_epoch(2) - 2))
    hidden = draw.randrange(5, 40)
    return draw.choice(
        [
            (f"step % {every} == 0", in_step, lambda _: every),
            (f"step and not (step + 1) % {every}", in_step, lambda _: every),
            (f"is_due(step, {every})", in_step, lambda _: every),
            (
                f"index % {within} == {within - 1}",
                in_step,
                lambda workers: loop.steps_in_epoch(workers) / (loop.steps_in_epoch(workers) // within),
            ),
            (f"job.in_library({hidden})", in_step, lambda _: hidden),
            ("True", in_epoch, loop.steps_in_epoch),
            (f"epoch % {epochs} == 0", in_epoch, lambda workers: epochs * loop.steps_in_epoch(workers)),
            (f"(epoch + 1) % {epochs} == 0", in_epoch, lambda workers: epochs * loop.steps_in_epoch(workers)),
        ]
    )
