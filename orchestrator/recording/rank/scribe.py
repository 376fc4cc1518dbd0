"""The thread that writes a rank's file. It also samples the stack, and notices when steps have stopped."""

import errno
import os
import random
import re
import signal
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator import shield
from orchestrator.measure.pauses import PAUSE_S, PAUSE_STEPS
from orchestrator.quantities import duration
from orchestrator.recording import format
from orchestrator.recording.format import LONGEST_HALF_S, StepRow
from orchestrator.recording.launching import say
from orchestrator.recording.rank.identity import node_name, source_folder
from orchestrator.recording.rank.sampler import Sampler

EARLY_S = 60
SAMPLE_EVERY_S = (0.02, 0.1)
WRITE_EVERY_S = (0.5, 5.0)
"""Each in the first minute of training, so that a short run says something too, and after it."""
STALL_S, STALL_STEPS = 2.0, 5
"""Steps have stalled when none has ended for longer than both. Whether that is a hang is decided on reading."""
LONGEST_SILENCE_S = 30
TELL_OF_STALL_S = 120
CLOSE_WITHIN_S = 3
MOST_UNWRITTEN_STEPS = 200_000
LEAST_FREE_BYTES, LEAST_FREE_SHARE = 256e6, 0.01
"""With less than both, what is left of a disk is left to the job."""
_MOST_IN_A_FIELD = 2**32 - 1


class Scribe:
    """Takes rows and facts from the training thread, and appends them to a new file in `folder`."""

    def __init__(self, folder: Path, started_at: float, validating: Callable[[], bool]) -> None:
        now = time.perf_counter()
        self.training_thread = threading.get_ident()
        self.rank = 0
        self.processes = 1
        self.steps_ended = 0
        self.active_at = now
        """When the job last fetched a batch or ran a model."""
        self.sampler = Sampler(source_folder(), validating)
        self._zero = now - (time.time() - started_at)
        node = re.sub(r"[^\w.-]", "_", node_name())[:100]
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{node}-{os.getpid()}-{os.urandom(3).hex()}"
        self.file_name = f"{name}{format.SUFFIX}"
        self._path = folder / format.RANKS / self.file_name
        self._exists = False
        self._rows: deque[StepRow] = deque()
        self._facts: deque[dict[str, Any]] = deque()
        self._steps = bytearray()

        self._stepped_at = now
        self._first_step_at = float("inf")
        self._last_end_s: float | None = None
        self._latest_s: deque[float] = deque(maxlen=31)
        self._usual_s = 0.0
        self._steps_packed = 0
        self._stall_noted_at = 0.0
        self._was_idle = False
        self._told_of_stall = False

        self._ending: dict[str, Any] = {}
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, name="orchestrator-record", daemon=True)
        self._thread.start()

    # For the training thread

    def since_start(self, moment: float) -> float:
        """Convert a time of `time.perf_counter` to the seconds since the process started."""
        return moment - self._zero

    def note(self, facts: dict[str, Any]) -> None:
        self.rank = facts.get("rank", self.rank)
        self.processes = facts.get("processes", self.processes)
        self.sampler.keeps_tree = self.rank == 0
        self._facts.append(facts)

    def step_ended(self, now: float) -> None:
        self._first_step_at = min(self._first_step_at, now)
        self._stepped_at = self.active_at = now
        self.steps_ended += 1
        if self.sampler.wanted_lines:  # Parsing changes the filters of `warnings`, which no other thread may do.
            self.note({"source": self.sampler.source()})

    def keep(self, row: StepRow) -> None:
        if len(self._rows) > MOST_UNWRITTEN_STEPS:
            raise OSError(errno.ETIMEDOUT, "the record's storage does not answer")
        self._rows.append(row)

    def close(self, ending: dict[str, Any]) -> None:
        """Have the rest written, but hold up the job's exit for no more than a moment."""
        self._ending = {"end": ending | {"at_s": self.since_start(time.perf_counter())}}
        self._done.set()
        self._thread.join(CLOSE_WITHIN_S)

    def abandon(self, why: str) -> None:
        self._ending = {"stopped": why}
        self._done.set()

    # In its own thread

    def _run(self) -> None:
        # A signal that came to this thread would not interrupt the call that the job's own is blocked in.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._follow()
            self._finish()
        except Exception as error:
            shield.fail(error)

    def _follow(self) -> None:
        jitter = random.Random()  # Even samples could keep step with training. The job's own generator stays as it is.
        sampled_at = written_at = time.perf_counter()
        late = False
        while not self._done.wait(SAMPLE_EVERY_S[late] * jitter.uniform(0.5, 1.5)):
            now = time.perf_counter()
            if self.steps_ended:
                self.sampler.sample(self.training_thread, self.steps_ended, now - sampled_at)
            sampled_at = now
            if now - written_at > WRITE_EVERY_S[late]:
                self._pack_steps()
                self._look_for_stall(now)
                self._write()
                sampled_at = written_at = time.perf_counter()
                late = now - self._first_step_at > EARLY_S

    def _finish(self) -> None:
        self._pack_steps()
        if "end" in self._ending:
            self._ending["end"] |= self.sampler.end_of_run(self._steps_packed)
            self.note({"source": self.sampler.source()})  # The training thread is waiting for this one.
        self.note(self._ending)
        self._write()

    def _pack_steps(self) -> None:
        """Turn the rows that have come into bytes, and file each step's stack samples."""
        while self._rows:
            row = self._rows.popleft()
            is_plain = self._is_plain(row)
            checkpoint_s = self.sampler.step_ended(self._steps_packed, is_plain, row.end_s)
            self._steps_packed += 1
            self._steps += format.STEP.pack(
                row.end_s,
                min(row.samples, _MOST_IN_A_FIELD),
                min(row.tokens, _MOST_IN_A_FIELD),
                row.validation_s,
                min(row.wait_s, LONGEST_HALF_S),
                min(checkpoint_s, LONGEST_HALF_S),
                min(row.generation_s, LONGEST_HALF_S),
                min(row.lead_s, LONGEST_HALF_S),
                row.steps,
                row.new_epoch,
            )

    def _is_plain(self, row: StepRow) -> bool:
        """Return whether a step holds nothing but training, by the rule of `measure.pauses` and the latest steps."""
        last_end_s = self._last_end_s
        self._last_end_s = row.end_s
        if last_end_s is None:
            return False
        time_s = row.end_s - last_end_s - row.validation_s - row.generation_s
        self._latest_s.append(time_s)
        if len(self._latest_s) < 31 or not self._steps_packed % 8:
            self._usual_s = statistics.median_low(self._latest_s)
        is_pause = time_s - row.wait_s - self._usual_s > max(PAUSE_S, PAUSE_STEPS * self._usual_s)
        return not (is_pause or row.validation_s or row.new_epoch)

    def _look_for_stall(self, now: float) -> None:
        """If no step has ended for long, note where the training thread is, and again now and then."""
        since_s = now - self._stepped_at
        if since_s < max(STALL_S, STALL_STEPS * self._usual_s):
            return
        if now - self._stall_noted_at < min(max(1.0, since_s / 10), LONGEST_SILENCE_S):
            return
        is_idle = now - self.active_at > min(since_s / 2, LONGEST_SILENCE_S)
        if self._stall_noted_at > self._stepped_at and not (is_idle or self._was_idle):
            return  # A long validation is noted once.
        self._stall_noted_at = now
        self._was_idle = is_idle
        place = self.sampler.whereabouts(self.training_thread, with_code=is_idle)
        timing = {"steps": self.steps_ended, "since_s": since_s, "at_s": self.since_start(now), "idle": is_idle}
        self.note({"stall": timing | place})
        if is_idle and since_s > TELL_OF_STALL_S and self.steps_ended and not self.rank and not self._told_of_stall:
            self._told_of_stall = True
            folder = self._path.parent.parent
            say(f"no step has ended for {duration(since_s)}. To see where each rank is: orchestrator analyze {folder}")

    def _write(self) -> None:
        """Append all that is ready. The file is closed each time, since only then does NFS show it to other nodes."""
        frames = [format.facts_frame(self._facts.popleft()) for _ in range(len(self._facts))]
        if self._steps:
            frames.append(format.frame(format.STEPS, bytes(self._steps)))
            self._steps.clear()
        frames += self.sampler.take_frames()
        if not frames:
            return
        if not self._exists:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            frames.insert(0, format.MAGIC)
        elif not self._path.exists():
            raise OSError(errno.ENOENT, "the record was removed")
        self._check_room()
        with self._path.open("ab") as file:
            file.write(b"".join(frames))
        self._exists = True

    def _check_room(self) -> None:
        disk = os.statvfs(self._path.parent)
        if disk.f_bavail * disk.f_frsize < min(LEAST_FREE_BYTES, LEAST_FREE_SHARE * disk.f_blocks * disk.f_frsize):
            raise OSError(errno.ENOSPC, "the record's disk is nearly full")
