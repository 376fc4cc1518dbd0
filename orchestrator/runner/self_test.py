"""Runs trials whose answers are known, in the way that a sweep would and on the same devices."""

import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestrator.accelerators import ACCELERATOR
from orchestrator.backends import framework_of
from orchestrator.executors import Executor
from orchestrator.frameworks import Framework
from orchestrator.guard.plan import CHOICE
from orchestrator.measure.tasks import CheckTask, TimeTask
from orchestrator.runner.dispatcher import Dispatcher
from orchestrator.runner.progress import Progress
from orchestrator.spec.note import Note
from orchestrator.spec.point import Point
from orchestrator.spec.result import TimeResult
from orchestrator.sweep.model import Sweep
from orchestrator.workloads import known

PLANTED_S, BATCH = 0.1, 8
TOLERANCE = 0.1
TAKES = 3  # A busy moment can spoil a timing, but a fault is there every time.
TIMEOUT_S = 90
MANTISSA_BITS = {"fp32": 23, "tf32": 10, "bf16": 7, "fp16": 10}


@dataclass(frozen=True)
class SelfTestAnswer:
    """One figure of the self-test, beside the right one."""

    name: str
    ok: bool
    expected: float | str
    got: float | str | None


@dataclass(frozen=True)
class _Question:
    """One figure to check in a trial's result, with the expected value and how far from it the figure may be."""

    name: str
    expected: float | str
    read: Callable[[Any], float | str | None]
    """Extracts the figure from a `TimeResult`."""
    margin: float = 0

    def answer(self, result: TimeResult) -> SelfTestAnswer:
        got = self.read(result) if result.measured else result.status
        if isinstance(got, float | int) and not isinstance(self.expected, str):
            return SelfTestAnswer(self.name, abs(got - self.expected) <= self.margin, self.expected, got)
        return SelfTestAnswer(self.name, got == self.expected, self.expected, got)


def self_test(
    executor: Executor, progress: Progress, one: Point, several: Point
) -> tuple[list[SelfTestAnswer], list[Note]]:
    """Run the trials whose answers are known. Return the answers, and remarks on skipped or wrong ones.

    `one` is a point with one worker. `several` is the point for the all-reduce.
    """
    one, several = one.changed(batch_per_worker=BATCH), several.changed(batch_per_worker=BATCH)
    if not all(node.hardware.file_guard for node in executor.nodes()):  # These jobs are ours, and write nothing.
        one, several = (replace(point, env=point.env | {CHOICE: "none"}) for point in (one, several))
    answers, remarks = [], []
    with tempfile.TemporaryDirectory() as folder:
        file = framework_of(one.backend).known_jobs
        shutil.copy(Path(known.__file__).with_name(file), folder)

        def dispatcher_for(**target: Any) -> Dispatcher:
            dispatcher = Dispatcher(Sweep(**target, base_dir=Path(folder), timeout=TIMEOUT_S), executor, progress)
            dispatcher.use_for([one, several])
            return dispatcher

        jobs = dispatcher_for(workload=f"{file}:stalled")
        device = ACCELERATOR.torch_device_type if one.device == "gpu" else "cpu"
        line = f"python {file} {device} {BATCH} {PLANTED_S}"
        for job, point, questions in _trials(one, several):
            title = questions[0].name.partition(":")[0]
            progress.say(Note("progress.self_test", title=title))
            point = replace(point, workload=f"{file}:{job}", params=point.params | {"planted_s": PLANTED_S})
            result = _best_take(dispatcher_for(script=line) if job == "script" else jobs, point, questions)
            error = (result.error or "").partition("\n")[0]
            if result.status == "skipped":
                remarks.append(Note("doctor.self_test_skipped", title=title, error=error))
                continue
            answers += [question.answer(result) for question in questions]
            if _all_right(questions, result):
                continue
            if error:
                remarks.append(Note("doctor.self_test_failed", title=title, error=error))
            elif result.disturbance:
                causes = tuple(map(str, result.disturbance))
                remarks.append(Note("doctor.self_test_disturbed", title=title, causes=causes))
    return answers, remarks


def _best_take(dispatcher: Dispatcher, point: Point, questions: list[_Question]) -> TimeResult:
    """Run the trial for these questions and return its result. Wrong timings get up to `TAKES` tries."""
    if not any(question.margin for question in questions):
        return dispatcher.time(point, CheckTask(steps=2)).result
    for _ in range(TAKES):
        result = dispatcher.time(point, TimeTask(seconds=1.5)).result
        if not result.measured or _all_right(questions, result):
            break
    return result


def _all_right(questions: list[_Question], result: TimeResult) -> bool:
    return all(question.answer(result).ok for question in questions)


def _trials(one: Point, several: Point) -> Iterator[tuple[str, Point, list[_Question]]]:
    """Yield each trial as its function in `workloads/known/`, its point, and the questions that it answers."""
    framework = framework_of(one.backend)
    gpu = one.device == "gpu"
    yield "stalled", one, _timing("input stall", PLANTED_S, PLANTED_S)
    yield "too_large", one, [_Question("out of memory", "oom", lambda result: result.status)]
    communicates = several.workers > 1 or framework.has_all_known_jobs
    yield "averaged", several, _all_reduce(several.workers, over_nccl=gpu and communicates)
    precisions = [] if one.gpu_type else _precisions(framework, gpu)  # A simulated GPU has no arithmetic to test.
    for precision in precisions:
        options = {"tf32": False} if gpu and precision == "fp32" else {}  # The environment may have turned it on.
        point = replace(one, precision=precision, options=options, params={"needs_ampere": precision == "tf32"})
        yield "mantissa_bits", point, [_Question(f"{precision}: mantissa bits", MANTISSA_BITS[precision], _loss)]
    if framework.has_all_known_jobs:
        yield "timed", one, _timing("timed kernel", PLANTED_S, 0)
        yield "forked", one, [_Question("fork after preload", "forked", _whether_forked)]
        yield "script", one, _timing("script", 2 * PLANTED_S, PLANTED_S)


def _all_reduce(workers: int, over_nccl: bool) -> list[_Question]:
    """Return the questions that check an all-reduce: the mean gradient, and the samples in a step."""
    name = "all-reduce over NCCL" if over_nccl else "all-reduce"
    return [
        _Question(f"{name}: mean gradient", -(workers + 1) / 2, _loss),
        _Question(f"{name}: samples_per_step", BATCH * workers, lambda result: result.measured.samples_per_step),
    ]


def _precisions(framework: Framework, gpu: bool) -> list[str]:
    """Return the precisions to test. On a GPU, fp32 and tf32 are left out if the framework picks TF32 itself."""
    if not gpu:
        return ["fp32", "bf16", "fp16"]
    return ["bf16", "fp16"] if framework.defaults_to_tf32 else list(MANTISSA_BITS)


def _whether_forked(result: TimeResult) -> str:
    return "forked" if _loss(result) else "not forked"


def _loss(result: Any) -> float:
    """Read the loss, in which each known job returns its answer."""
    return round(float(result.measured.loss), 2)


def _timing(name: str, step_s: float, wait_s: float) -> list[_Question]:
    """Return the questions that check a trial whose step takes `step_s`, of which `wait_s` is waiting for data."""

    def column(column: str, expected: float, margin: float) -> _Question:
        return _Question(f"{name}: {column}", expected, lambda result: getattr(result.measured, column), margin)

    def median_step_s(result: TimeResult) -> float:
        """Return the median step after warm-up. On a GPU, this checks its event timers against the host's clock."""
        return statistics.median(step.step_time_s for step in result.steps if not step.warmup)

    return [
        column("step_time_s", step_s, TOLERANCE * step_s),
        _Question(f"{name}: median step", step_s, median_step_s, TOLERANCE * step_s),
        column("data_wait_s", wait_s, TOLERANCE * PLANTED_S),
        column("samples_per_step", BATCH, 0),
        column("samples_per_s", BATCH / step_s, TOLERANCE * BATCH / step_s),
    ]
