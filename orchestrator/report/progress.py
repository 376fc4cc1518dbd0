"""A running sweep, on standard error: a bar in a terminal, plain lines in a log."""

import math
import sys
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn
from rich.text import Text

from orchestrator import quantities as words
from orchestrator.analysis import labels
from orchestrator.report.wording import word
from orchestrator.results.rows import TrialRow
from orchestrator.secrets import redact_known
from orchestrator.spec.note import Note

_LAYOUT_OPTIONS = ("options.shard_size", "options.activation_checkpointing")


class ProgressDisplay:
    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        self._bar = Progress(
            SpinnerColumn(),
            BarColumn(20),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,  # Drawing competes with the trials for the cores.
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("starting", total=None)
        self._live = self._console.is_terminal
        self._done = 0
        self._total = 0
        self._first_at = 0.0
        self._ends_at = math.inf
        self._about = "about"

    def __enter__(self) -> "ProgressDisplay":
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def say(self, note: Note) -> None:
        self._print(word(note))

    def _print(self, message: str) -> None:
        message = redact_known(message)
        if self._live:
            self._console.print(Text(labels.plain(message)))
        else:
            print(labels.plain(message), file=sys.stderr, flush=True)

    def expect(self, trials: int, at_most: bool = False, within_s: float = math.inf) -> None:
        """Set the total to `trials` more than have finished.

        `at_most` says that this is an upper bound, and `within_s` caps the time that is shown as left.
        """
        self._ends_at = time.monotonic() + within_s
        self._total = self._done + trials
        self._about = "up to" if at_most else "about"
        self._bar.update(self._task, total=self._total, description=None if self._done else "starting the workers")

    def finished(self, row: TrialRow) -> None:
        """Count a finished trial, and show its result and the time left."""
        self._done += 1
        self._total = max(self._total, self._done)
        if self._done == 1:  # Start-up, which the first trial waited for, says nothing of the rest.
            self._first_at = time.monotonic() - (row.trial_s or 0)
        left = self._time_left()
        line = f"{_label(row)}: {_result(row)}"
        self._bar.update(
            self._task, completed=self._done, total=self._total, description=labels.plain(f"{left}  {line}")
        )
        if not self._live:
            self._print(f"[{self._done}/{self._total}] {line}" + (f" ({left})" if left else ""))
        elif row.result.status != "ok":
            self._print(line)

    def _time_left(self) -> str:
        """Say how long the remaining trials will take, at the pace so far."""
        if self._done >= self._total:
            return ""
        now = time.monotonic()
        trial_s = (now - self._first_at) / self._done
        left_s = min(trial_s * (self._total - self._done), self._ends_at - now)
        return f"{self._about} {words.duration(max(1, round(left_s)))} left"


def _label(row: TrialRow) -> str:
    point = row.point
    if row.stage:
        changes = ", ".join(f"{name}={value}" for name, value in point.remedies.items())
        return f"{row.stage.partition('-')[0]}, {changes or 'no remedy'}"
    parts = [row.fix, point.backend]
    if point.model_size is not None:
        parts.append(f"size {point.model_size}")
    if point.tensor_parallel > 1:
        parts.append(f"tensor parallel {point.tensor_parallel}")
    options = {f"options.{name}": value for name, value in point.options.items()}
    parts.append(labels.label(options, _LAYOUT_OPTIONS))
    if point.rehearsal:
        parts.append(f"over {point.rehearsal.between.name}")
    if point.gpu_type:
        parts.append(f"simulated {point.gpu_type}")
    if point.batch_per_worker:
        parts.append(f"batch {point.batch_per_worker}")
    return labels.joined(*parts, words.placed(point.workers, point.nodes))


def _result(row: TrialRow) -> str:
    measured = row.result.measured
    if measured:
        return f"{words.figure(measured.whole_run_samples_per_s or measured.samples_per_s, 3)} {measured.unit}/s"
    headline = row.shown_error.partition("\n")[0]
    return f"{row.result.status}: {headline[:200]}"
