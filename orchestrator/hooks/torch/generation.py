"""Tells generation, in which a model makes its own training data, from validation. Both run without gradients."""

import math
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from orchestrator.hooks import events
from orchestrator.hooks.torch import fingerprints
from orchestrator.measure.cycles import RARE_GENERATION
from orchestrator.trial.frames import current_stack

MOST_ROWS = 1_000_000
"""Of a place's inputs, and as many again of its outputs."""
MOST_TRIES = 3
"""So often a place is looked at, once the program is known to generate."""
MOST_PLACES = 64
MOST_TEACHER_PASSES = 2


class Pass(NamedTuple):
    """An outermost forward pass without gradients."""

    model: Hashable
    first_input: Any
    evaluating: bool
    began: float


@dataclass
class _Trace:
    """What the passes at one place were given and gave, since the last training pass."""

    began: float
    passes: int = 1
    """Those of its model since it began, at any place."""
    ended: float = 0.0
    hashes: bytearray = field(default_factory=bytearray)
    """Those of the rows that were given or came out, in 8 bytes each."""
    row_count: int = 0
    output_count: int = 0
    inputs: list[int] = field(default_factory=list)
    """A hash of each pass's input."""
    source: Hashable | None = None
    fetches: int = 0
    """The latest loader, and the count of all fetches, as of its last pass."""


class Generation:
    """Finds the places where a program generates, and announces each time that it does.

    A place is the whole call stack of a pass. It generates if most rows of the next training batch were its passes'
    inputs or outputs, or are sequences that have grown from them. Generation then lasts until that training pass, so it
    holds the simulator, the rewards and the reference model too.

    A program that needs generated data makes some before its first step, so only then are values read, and after that
    only at new places of a model that generates. Two things look like generation and are not. A teacher sees just the
    batch, in a pass or two. Validation on the training data is given the same inputs the next time, or reads the very
    loader that training goes on to fetch from.
    """

    def __init__(self) -> None:
        self._models: set[Hashable] = set()
        """Those that have generated."""
        self._holds_until = 0.0
        """Until when the program is taken to generate: for ever, once it has done so a second time."""
        self._places: dict[Hashable, list[int]] = {}
        """Where the program generates. Until a place has had other inputs, those of its first time."""
        self._traces: dict[tuple[Hashable, Hashable], _Trace] = {}
        self._tries: dict[Hashable, int] = {}
        self._repeated: dict[Hashable, int] = {}
        self._before_first_step = True
        self._began: float | None = None
        self._in_eval_mode = False
        self._seconds = 0.0
        self._tracing: _Trace | None = None

    @property
    def goes_on(self) -> bool:
        """Whether the program keeps generating what it trains on, as far as can be told yet."""
        return time.perf_counter() < self._holds_until

    @property
    def traces_pass(self) -> bool:
        """Whether the pass under way may yet turn out to have generated, so that `inferred` must follow it."""
        return self._tracing is not None

    def takes_in(self, in_training_mode: bool) -> bool:
        """Return whether a generation is under way that any such pass without gradients is a part of."""
        return self._began is not None and not self._traces and (in_training_mode or self._in_eval_mode)

    def is_generation(self, seen: Pass) -> bool:
        """Return whether a pass that is about to run is known to generate."""
        for (model, _), trace in self._traces.items():
            trace.passes += model == seen.model
        self._tracing = None
        if self._began is not None:
            if self._in_eval_mode or not seen.evaluating:
                return True
            self._end(seen.began)
        if not self._before_first_step and seen.model not in self._models:
            return False

        place = hash(tuple((frame.f_code.co_filename, frame.f_lineno) for frame in current_stack()))
        if place in self._places:
            if self._repeats_first_inputs(place, seen):
                return False
            self._in_eval_mode = seen.evaluating
            self._begin(seen.began, late=place in self._repeated)
            self._repeated.pop(place, None)
            return True
        if self._tries.get(place, 0) < MOST_TRIES and len(self._tries) + len(self._traces) < MOST_PLACES:
            self._traces.setdefault((seen.model, place), _Trace(seen.began))
        self._tracing = self._traces.get((seen.model, place))
        return False

    def inferred(self, first_input: Any, first_output: Any, source: Hashable | None, fetches: int) -> None:
        """Keep the rows of the pass that has just run."""
        trace, self._tracing = self._tracing, None
        assert trace is not None
        if trace.row_count < MOST_ROWS:
            given = fingerprints.of_rows(first_input)
            trace.hashes += given.tobytes()
            trace.row_count += max(1, len(given))
            trace.inputs.append(hash(given.tobytes()))
            if trace.output_count < MOST_ROWS:  # A language model gives a row for each token.
                gave = fingerprints.of_rows(first_output)
                trace.hashes += gave.tobytes()
                trace.output_count += len(gave)
        trace.source, trace.fetches = source, fetches
        trace.ended = time.perf_counter()

    def training(self, first_input: Any, source: Hashable | None, fetches: int) -> None:
        """End any generation at a training pass, and see whether its batch came of the passes before it."""
        if self._began is not None:
            self._end(time.perf_counter())
        for place in self._repeated:
            del self._places[place]
            self._tries[place] = MOST_TRIES
        if self._repeated and not self._places:
            self._models.clear()
            self._holds_until = 0.0
        self._repeated.clear()
        if not self._traces:
            return
        origins = fingerprints.of_possible_origins(first_input)
        for (model, place), trace in self._traces.items():
            reads_training_data = trace.fetches != fetches and trace.source == source
            if not reads_training_data and self._made(trace, origins):
                seconds = max(other.ended for other in self._traces.values()) - trace.began
                self._holds_until = math.inf if self._models else time.perf_counter() + RARE_GENERATION * seconds
                self._models.add(model)
                self._places[place] = trace.inputs
                self._seconds += seconds
                self._traces.clear()
                events.emit(events.GenerationBegan(trace.began, late=True))
                return

    def backward(self) -> None:
        """End any generation at a backward pass. The passes of which no training batch came were validation."""
        if self._began is not None:
            self._end(time.perf_counter())
        for _, place in self._traces:
            self._tries[place] = self._tries.get(place, 0) + 1
        self._traces.clear()
        self._before_first_step = False

    def end_step(self) -> float:
        """Return the time that the step spent generating."""
        self.backward()  # Not every loop's backward passes are seen.
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def _made(self, trace: _Trace, origins: np.ndarray) -> bool:
        """Return whether most rows of a training batch, given by their possible origins, came of a trace's passes."""
        if not trace.hashes or not origins.size:
            return False
        if trace.passes <= MOST_TEACHER_PASSES and trace.row_count <= MOST_TEACHER_PASSES * len(origins):
            return False
        known = np.isin(origins, np.frombuffer(bytes(trace.hashes), np.uint64)) & (origins != 0)
        return bool(known.any(axis=1).mean() >= 0.5)

    def _repeats_first_inputs(self, place: Hashable, seen: Pass) -> bool:
        """Return whether a place has been given nothing but what it had the first time, in the same order."""
        first_inputs = self._places[place]
        if not first_inputs:
            return False
        index = self._repeated.get(place, 0)
        if index >= len(first_inputs) or first_inputs[index] == hash(fingerprints.of_rows(seen.first_input).tobytes()):
            self._repeated[place] = index + 1
            return True
        self._places[place] = []
        return False

    def _begin(self, began: float, late: bool) -> None:
        self._began = began
        self._holds_until = math.inf
        events.emit(events.GenerationBegan(began, late))

    def _end(self, now: float) -> None:
        self._seconds += now - (self._began or now)
        self._began = None
