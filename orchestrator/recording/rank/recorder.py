"""Turns the hooks' events into one row for each step. It runs in the training thread, so it does little."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator import job, shield
from orchestrator.hooks import events
from orchestrator.probe.activity import Activity
from orchestrator.probe.stopwatch import Stopwatch
from orchestrator.recording.format import StepRow
from orchestrator.recording.launching import say
from orchestrator.recording.rank.identity import process_facts
from orchestrator.recording.rank.scribe import Scribe
from orchestrator.secrets import redact
from orchestrator.trial.frames import current_stack

DESCRIBED_STEPS = (1, 2, 5)
"""The job is described anew after each of these, since some facts show only in a later step."""
_LOADERS = ("/utils/data/dataloader.py", "/stateful_dataloader.py")


class Order(NamedTuple):
    """Where and how to record. Its times are those of `time.time`."""

    folder: Path
    launched_at: float
    started_at: float
    """When this process started, or its block was entered."""
    traces: bool

    @classmethod
    def of(cls, given: dict[str, Any], started_at: float) -> "Order":
        return cls(Path(given["folder"]), given["launched_at"], started_at, given["traces"])


class Side:
    """The part of recording that depends on the framework."""

    def is_training(self) -> bool:
        """Return whether the steps are this framework's. A job may import another only for its logs or its data."""
        raise NotImplementedError

    def facts(self) -> dict[str, Any]:
        """Return the rank's place among the others, and what it trains."""
        raise NotImplementedError

    def catch_up(self) -> None:
        """Learn what the program did while nothing listened."""

    def opened(self) -> None:
        """Prepare for a new file, which may be that of a forked process."""

    def step_ended(self, row: StepRow, keep: Callable[[StepRow], None]) -> None:
        """Pass a step's row to `keep`, now or in a later step."""
        keep(row)

    def closing(self, keep: Callable[[StepRow], None]) -> None:
        """Pass on the rows that are still held."""


class Recorder:
    """Follows this process's training. It opens a file only at the first sign of that, so launchers leave none."""

    def __init__(self) -> None:
        self.order: Order | None = None
        self.sides: list[Side] = []
        self.scribe: Scribe | None = None
        self._stopwatch = Stopwatch()
        self._activity = Activity(self._stopwatch)
        self._marked_by_script = False
        self._doubts_count = False
        self._has_trained = False
        self._paused_s = 0.0
        self._stepped_at = self._backward_at = 0.0
        self._side: Side | None = None
        self._parent: Scribe | None = None
        """That of the process which forked this one."""

        shield.put_up(self._stop)
        self._activity.subscribe()
        events.subscribe(events.Fetched, self._active)
        events.subscribe(events.TrainingPass, lambda event: self._training(event.began))
        events.subscribe(events.InferencePass, self._active)
        events.subscribe(events.GenerationBegan, self._active)
        events.subscribe(events.BackwardBegan, self._backward_began)
        events.subscribe(events.Stepped, self._step_seen)
        job.step_listeners.append(shield.callback(self._step_marked))
        os.register_at_fork(after_in_child=self._forked)
        atexit.register(self._at_exit)

    def begin(self, order: Order) -> None:
        self.order = order
        self._parent = None
        self._has_trained = False
        shield.state.hooks_are_off = False

    def open(self, facts: dict[str, Any]) -> Scribe:
        """Start this rank's file if it has none, and add these facts to it."""
        if self.scribe is None:
            assert self.order
            order = self.order
            self.scribe = Scribe(order.folder, order.started_at, lambda: self.validates)
            parent = {"parent_file": self._parent.file_name} if self._parent else {}
            self.scribe.note(process_facts(order.launched_at, order.started_at) | parent)
            for side in self.sides:
                side.opened()
            if "multiprocessing.util" in sys.modules:  # A process that it has forked runs no `atexit` handlers.
                sys.modules["multiprocessing.util"].Finalize(None, self._at_exit, exitpriority=0)
        self.scribe.note(facts)
        return self.scribe

    def end(self, failed: bool) -> None:
        """Write what is left, and turn the hooks off."""
        shield.callback(self._close)(failed)
        shield.state.hooks_are_off = True
        self.order = None
        self.scribe = None

    def _close(self, failed: bool) -> None:
        scribe = self.scribe
        if scribe is None:
            return
        if self._side:
            self._side.closing(scribe.keep)
        validation_s = self._stopwatch.paused_s - self._paused_s
        if self._stopwatch.standing:
            validation_s += max(0.0, scribe.active_at - self._stopwatch.standing_since)
        scribe.close({"failed": failed, "validation_s": validation_s})

    def _at_exit(self) -> None:
        self.end(failed=hasattr(sys, "last_value") or isinstance(sys.exception(), Exception))

    def _stop(self, error: BaseException) -> None:
        """Say why the recording has ended. The shield has turned the hooks off."""
        why = error.strerror if isinstance(error, OSError) and error.strerror else f"{type(error).__name__}: {error}"
        why = redact(why)
        say(f"recording has stopped, and the job goes on: {why}")
        if self.scribe:
            self.scribe.abandon(why)

    def _forked(self) -> None:
        """Leave the parent's file alone, and start another if this process trains. A loader's worker needs no hooks."""
        if self.scribe:
            self._parent = self.scribe
        self.scribe = None
        self._has_trained = False
        if any(frame.f_code.co_filename.endswith(_LOADERS) for frame in current_stack()):
            shield.state.hooks_are_off = True

    # Events

    def _active(self, _: object) -> None:
        if self.scribe:
            self.scribe.active_at = time.perf_counter()

    def _training(self, began: float) -> None:
        if not self._has_trained:
            if self._is_helper:
                return
            self._has_trained = True
            self._paused_s = self._stopwatch.paused_s
            self._side = None
            scribe = self.open(self._job_facts())
            scribe.note({"first_pass_s": scribe.since_start(began)})
        assert self.scribe
        self.scribe.active_at = began
        self.scribe.training_thread = threading.get_ident()

    def _backward_began(self, _: events.BackwardBegan) -> None:
        self._backward_at = self._backward_at or time.perf_counter()

    def _step_seen(self, event: events.Stepped) -> None:
        if not self._marked_by_script:
            self._step(event.count, event.steps, event.generation_s)

    def _step_marked(self, samples: int) -> None:
        """Take a step that the script marked with `orchestrator.step`. From then on the hooks' steps are ignored."""
        seen_by_hooks = not self._marked_by_script and self.scribe and self.scribe.steps_ended
        self._marked_by_script = True
        self._activity.training(time.perf_counter())
        if not seen_by_hooks:
            self._step(events.Count(int(samples)), 1, 0.0)

    def _step(self, count: events.Count, steps: int, generation_s: float) -> None:
        now = time.perf_counter()
        if not self._has_trained:
            if self._is_helper:
                say("a process that was forked after training began takes steps too. They are not recorded.")
                shield.state.hooks_are_off = True
                return
            self._training(now)
        scribe = self.scribe
        assert scribe
        self._stopwatch.cancel_pause()
        wait_s, new_epoch = self._activity.end_step(is_first=not scribe.steps_ended)
        validation_s = self._stopwatch.paused_s - self._paused_s
        self._paused_s = self._stopwatch.paused_s
        lead_s = self._backward_at - self._stepped_at if self._backward_at and scribe.steps_ended else 0.0
        self._stepped_at = now
        self._backward_at = 0.0

        if not scribe.steps_ended:
            scribe.sampler.loop = {frame.f_code for frame in current_stack()}
        scribe.step_ended(now)
        if scribe.steps_ended <= DESCRIBED_STEPS[-1]:
            scribe.sampler.reader.step_ended()
        if scribe.steps_ended in DESCRIBED_STEPS:
            self._side = self._training_side()
            scribe.note(self._job_facts() | {"sees_loader": wait_s is not None, "accumulation": count.batches})
        if count.basis == "unsure" and not self._doubts_count and scribe.steps_ended > DESCRIBED_STEPS[1]:
            self._doubts_count = True
            scribe.note({"count_in_doubt": True})
        end_s = scribe.since_start(now)
        row = StepRow(
            end_s, count.samples, count.tokens, validation_s, wait_s or 0.0, 0.0, generation_s, lead_s, steps, new_epoch
        )
        if self._side:
            self._side.step_ended(row, scribe.keep)
        else:
            scribe.keep(row)

    @property
    def _is_helper(self) -> bool:
        """Whether a rank that had taken steps forked this process, whose own could not be told from that rank's."""
        return bool(self._parent and self._parent.steps_ended)

    @property
    def validates(self) -> bool:
        return self._stopwatch.standing

    @property
    def feeders(self) -> set[Hashable]:
        """The sources of batches that training reads from."""
        return self._activity.feeders

    def _training_side(self) -> Side | None:
        training = (side for side in self.sides if side.is_training())
        return next(training, self.sides[0] if len(self.sides) == 1 else None)

    def _job_facts(self) -> dict[str, Any]:
        side = self._training_side()
        return side.facts() if side else {}
