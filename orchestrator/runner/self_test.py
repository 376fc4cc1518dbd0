"""Trials whose answers are known, by the road that a sweep's take, on the devices that it would use."""

import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestrator.backends import BACKENDS
from orchestrator.executors import Executor
from orchestrator.guard.plan import CHOICE
from orchestrator.measure.tasks import CheckTask, TimeTask
from orchestrator.runner.dispatcher import Dispatcher
from orchestrator.runner.progress import Progress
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
class Answer:
    name: str
    ok: bool
    expected: float | str
    got: float | str | None


@dataclass(frozen=True)
class _Question:
    name: str
    expected: float | str
    read: Callable[[Any], float | str | None]
    """From a `TimeResult`."""
    margin: float = 0

    def answer(self, result: TimeResult) -> Answer:
        got = self.read(result) if result.measured else result.status
        if isinstance(got, float | int) and not isinstance(self.expected, str):
            return Answer(self.name, abs(got - self.expected) <= self.margin, self.expected, got)
        return Answer(self.name, got == self.expected, self.expected, got)


def self_test(executor: Executor, progress: Progress, one: Point, several: Point) -> tuple[list[Answer], list[str]]:
    """On one worker, and for the all-reduce on several. Also returns what is known of why an answer is wrong."""
    answers, remarks = [], []
    if not all(node.hardware.file_guard for node in executor.nodes()):  # These jobs are ours, and write nothing.
        one, several = (replace(point, env=point.env | {CHOICE: "none"}) for point in (one, several))
    with tempfile.TemporaryDirectory() as folder:
        file = f"known_{BACKENDS[one.backend].framework}.py"
        shutil.copy(Path(known.__file__).with_name(file), folder)
        keys: dict[str, Any] = {"base_dir": folder, "explain": False, "timeout": TIMEOUT_S}
        line = f"python {file} {'cuda' if one.device == 'gpu' else 'cpu'} {BATCH} {PLANTED_S}"
        jobs = Dispatcher(Sweep(workload=f"{file}:stalled", **keys), executor, progress)
        jobs.use_for([one, several])
        for job, point, questions in _trials(
            one.changed(batch_per_worker=BATCH), several.changed(batch_per_worker=BATCH)
        ):
            title, is_timed = questions[0].name.partition(":")[0], any(each.margin for each in questions)
            progress.say(f"Self-test: {title}")
            dispatcher = jobs
            if job == "script":
                dispatcher = Dispatcher(Sweep(script=line, **keys), executor, progress)
                dispatcher.use_for([point, several])
            point = replace(point, workload=f"{file}:{job}", params=point.params | {"planted_s": PLANTED_S})
            for _ in range(TAKES):
                result = dispatcher.time(point, TimeTask(seconds=1.5) if is_timed else CheckTask(steps=2)).result
                found = [question.answer(result) for question in questions]
                if not (is_timed and result.measured) or all(each.ok for each in found):
                    break
            why = (result.error or "").partition("\n")[0]
            if result.status == "skipped":
                remarks.append(f"The self-test leaves out {title}: {why}")
                continue
            answers += found
            why = why or " and ".join(f"it was disturbed by {each}" for each in result.disturbance)
            if why and not all(each.ok for each in found):
                remarks.append(f"In the self-test of {title}: {why}")
    return answers, remarks


def _trials(one: Point, several: Point) -> Iterator[tuple[str, Point, list[_Question]]]:
    """Each with its function in `workloads/known/`."""
    torch, gpu, workers = BACKENDS[one.backend].framework == "torch", one.device == "gpu", several.workers
    yield "stalled", one, _timing("input stall", PLANTED_S, PLANTED_S)
    yield "too_large", one, [_Question("out of memory", "oom", lambda result: result.status)]
    name = "all-reduce" + " over NCCL" * (gpu and (torch or workers > 1))
    synced = _Question(f"{name}: mean gradient", -(workers + 1) / 2, _loss)
    counted = _Question(f"{name}: samples_per_step", BATCH * workers, lambda result: result.measured.samples_per_step)
    yield "averaged", several, [synced, counted]
    for precision, bits in MANTISSA_BITS.items():
        # TensorFlow decides for itself when fp32 is TF32.
        if (gpu and torch) or precision in ("bf16", "fp16") or (precision == "fp32" and not gpu):
            point = replace(one, precision=precision, params={"needs_ampere": precision == "tf32"})
            yield "mantissa_bits", point, [_Question(f"{precision}: mantissa bits", bits, _loss)]
    if torch:
        yield "timed", one, _timing("timed kernel", PLANTED_S, 0)
        yield "forked", one, [_Question("fork after preload", "forked", lambda r: "not " * (not _loss(r)) + "forked")]
        yield "script", one, _timing("script", 2 * PLANTED_S, PLANTED_S)


def _loss(result: Any) -> float:
    return round(float(result.measured.loss), 2)


def _timing(name: str, step_s: float, wait_s: float) -> list[_Question]:
    def column(column: str, expected: float, margin: float) -> _Question:
        return _Question(f"{name}: {column}", expected, lambda result: getattr(result.measured, column), margin)

    def median_step_s(result: TimeResult) -> float:
        """On a GPU the steps are timed by its events, and the window by the host."""
        return statistics.median(step.step_time_s for step in result.steps if not step.warmup)

    return [
        column("step_time_s", step_s, TOLERANCE * step_s),
        _Question(f"{name}: median step", step_s, median_step_s, TOLERANCE * step_s),
        column("data_wait_s", wait_s, TOLERANCE * PLANTED_S),
        column("samples_per_step", BATCH, 0),
        column("samples_per_s", BATCH / step_s, TOLERANCE * BATCH / step_s),
    ]
