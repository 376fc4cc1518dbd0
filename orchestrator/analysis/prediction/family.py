"""Predictions from the curves that differ only in their batch, which all inform one model."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import geometric_mean, median
from typing import Any

from orchestrator.analysis.answers import Curve, CurvePoint, Prediction
from orchestrator.analysis.prediction.doubts import Fall, thin
from orchestrator.analysis.prediction.link import NO_ALL_REDUCE, added_s
from orchestrator.analysis.prediction.model import Setup, StepModel
from orchestrator.analysis.words import counted, placed, size
from orchestrator.spec.link import Link

_MOST_FITTED = 300


@dataclass(frozen=True)
class Timing:
    curve: Curve
    point: CurvePoint
    factor: float | None
    """80% of trials lie within this factor of the point's throughput. None without repeats."""

    @cached_property
    def setup(self) -> Setup:
        point, accumulation = self.point, self.point.grad_accumulation or 1
        batch = point.batch_per_worker or (point.global_batch or 0) / point.workers / accumulation
        return Setup(point.workers, point.nodes or 1, batch or _stand_in(self.curve.key, point.workers), accumulation)

    @property
    def step(self) -> float:
        return _samples(self.setup) / (self.point.samples_per_s or math.nan)


class Family:
    def __init__(self, timings: Sequence[Timing], stated_link: Link | None, measured_link: Link | None) -> None:
        self._timings = [timing for timing in timings if timing.point.status == "ok"]
        self._too_large = [timing.setup for timing in timings if timing.point.status == "oom"]
        self._setups = [timing.setup for timing in self._timings]
        self._stated_link, self._measured_link = stated_link, measured_link
        self._crosses_nodes = any(setup.nodes > 1 for setup in self._setups)
        self._knows_nodes = any(timing.point.nodes for timing in self._timings)
        self._knows_batch = any(t.point.batch_per_worker or t.point.global_batch for t in self._timings)

    def with_speedup(self, key: dict[str, Any], workers: int, nodes: int | None) -> Prediction:
        found = self.predict(key, workers, nodes)
        if not found.samples_per_s:
            return found
        fewest = min(self._setups)
        base = self.predict(key, int(fewest.workers), int(fewest.nodes)).samples_per_s
        if key.get("basis") in ("rehearsed", "simulated"):
            basis = key["basis"] if found.basis == "measured" else found.basis
            found = replace(found, basis=basis, notes=(*found.notes, f"The timings are {key['basis']}, not measured."))
        return replace(found, speedup=base and (found.samples_per_s or 0) / base)

    def predict(self, key: dict[str, Any], workers: int, nodes: int | None) -> Prediction:
        """On the curve `key`, which says what is held as workers are added."""
        batch, accumulation = _held_along(key, workers)
        asked = Prediction(key, workers, 1 if workers == 1 and nodes else nodes or self._nodes_for(workers), batch)
        if not self._timings:
            return replace(asked, reason="No trial of this job succeeded.")
        if key.get("tensor_parallel", 1) > 1 or key.get("max_batch"):
            return replace(
                asked, reason="Tensor parallelism and the largest batch cannot be predicted: use `rehearse`."
            )
        asked = replace(asked, unit=self._timings[0].curve.unit)
        setup = Setup(workers, asked.nodes or 1, batch or _stand_in(key, workers), accumulation)
        if batch and not self._knows_batch:
            return replace(asked, reason="The timings do not give their batch size.")
        if setup.nodes > workers:
            return replace(asked, reason=f"{counted(workers, 'worker')} cannot fill {asked.nodes} nodes.")
        if (batch and batch < 1) or accumulation < 1:
            return replace(asked, reason=f"The global batch is too small for {counted(workers, 'worker')}.")
        if not self._same_as(setup, key):
            # More workers free memory only by sharding, or where a run has shown that they do.
            frees_memory = key.get("backend") == "torch-fsdp" or any(
                other.batch >= setup.batch and other.workers <= workers for other in self._setups
            )
            for limit in self._too_large:
                relieved = frees_memory and limit.workers < workers
                if limit.batch <= setup.batch and not relieved and self._knows_batch:
                    return replace(asked, reason=f"A batch of {limit.batch:g} per worker ran out of memory.")
        over_link = setup.nodes > 1 and bool(self._stated_link or not self._crosses_nodes)
        if reason := self._blind_spot(setup, over_link):
            return replace(asked, reason=reason)
        if over_link:
            return self._over_link(asked, setup)
        step, factor = self._step(setup, key)
        rate = float(f"{_samples(setup) / step:.12g}")
        asked = replace(asked, samples_per_s=rate, low=rate / factor, high=rate * factor)
        if self._same_as(setup, key):
            return replace(asked, basis="measured")
        asked = self._doubted(asked, setup, rate, factor)
        inside = all(min(seen) <= value <= max(seen) for value, *seen in zip(setup, *self._setups, strict=True))
        return replace(asked, basis="interpolated" if inside else "extrapolated", notes=self._assumed(setup))

    def _doubted(self, asked: Prediction, setup: Setup, rate: float, factor: float) -> Prediction:
        factor = _combined(factor, thin({each.workers for each in self._setups}, setup.workers))
        found, fall = (rate / factor, rate, rate * factor), self._fall
        if fall.seen and setup.workers > fall.before:
            found = fall.applied(setup, found, lambda other: _samples(other) / self._model.predict(other)[0])
            warning = (
                f"Throughput fell from {fall.before:g} to {fall.top:g} workers, so figures beyond {fall.before:g} are "
                "pulled down and uncertain. `run` can tell why it fell."
            )
            asked = replace(asked, warnings=(warning,))
        return replace(asked, low=found[0], samples_per_s=found[1], high=found[2])

    @cached_property
    def _fall(self) -> Fall:
        return Fall({timing.setup: timing.point.samples_per_s or math.nan for timing in self._timings})

    def _nodes_for(self, workers: int) -> int | None:
        """Nodes are filled as full as they were seen. One node's size is unknown until a second was needed."""
        if not self._setups or not (self._crosses_nodes or self._stated_link):
            return 1 if self._knows_nodes else None
        seen = [int(setup.nodes) for setup in self._setups if setup.workers == workers]
        return min(seen, default=math.ceil(workers / max(math.ceil(s.workers / s.nodes) for s in self._setups)))

    def _blind_spot(self, setup: Setup, over_link: bool) -> str | None:
        first = self._setups[0]
        if not over_link and setup[:2] != first[:2] and all(other[:2] == first[:2] for other in self._setups):
            way_out = "Measure a second count" + (", or state a link with --link." if first.nodes == 1 else ".")
            return f"Only {placed(int(first.workers), int(first.nodes))} ran, which shows no trend. {way_out}"
        if self._knows_batch and setup.batch != first.batch and all(s.batch == first.batch for s in self._setups):
            return f"Only a batch of {first.batch:g} per worker ran, which shows no trend. Measure a second batch."
        return None

    def _assumed(self, setup: Setup) -> tuple[str, ...]:
        notes = []
        if setup.workers > max(other.workers for other in self._setups):
            if not self._knows_nodes:
                notes.append("The timings give no node counts. A first step across nodes can cost far more.")
            elif setup.nodes == 1:
                notes.append("Assumes one node with a device for every worker. For several, give --nodes.")
        return (*notes, *self._on_memory(setup))

    def _on_memory(self, setup: Setup) -> list[str]:
        larger = self._knows_batch and setup.batch > max(other.batch for other in self._setups)
        return ["A batch larger than any measured may not fit in memory."] if larger else []

    def _over_link(self, asked: Prediction, setup: Setup) -> Prediction:
        link, curve = self._stated_link or self._measured_link, self._timings[0].curve
        if link is None:
            known = "Timings from one node" if self._knows_nodes else "Timings with no node counts"
            return replace(asked, reason=f"{known} say nothing of the link between nodes. State it: --link 10Gbit.")
        if (backend := asked.key.get("backend")) in NO_ALL_REDUCE:
            return replace(asked, reason=f"{backend} does not all-reduce between nodes, so a link's speed is no guide.")
        gradient_bytes = curve.gradient_bytes or 4 * (curve.parameters or 0)
        # Throughput may count tokens, so the model's step is in seconds only up to a factor.
        scales = [timing.point.step_time_s / timing.step for timing in self._timings if timing.point.step_time_s]
        if not gradient_bytes or not (scales or self._knows_batch):
            return replace(asked, reason="A link's cost needs the step time and the gradients' size, as `run` records.")
        seconds = median(scales or [1])
        one_node = [other.workers for other in self._setups if other.nodes == 1]
        per_node = math.ceil(setup.workers / setup.nodes)
        alone = setup._replace(workers=min(per_node, max(one_node, default=1)), nodes=1)
        step, factor = self._step(alone, asked.key)
        factor = _combined(factor, thin({each.workers for each in self._setups}, setup.workers) ** 0.5)
        added = added_s(
            link, asked.key, gradient_bytes, (asked.workers, int(setup.nodes)), step * seconds / setup.accumulation
        )
        high, rate, low = (
            _samples(setup) / (own + extra_s / seconds)
            for own, extra_s in zip((step / factor, step, step * factor), added, strict=True)
        )
        notes = [f"Assumes {link.name} between nodes, carrying nothing but {size(gradient_bytes)} of gradients a step."]
        if alone.workers < per_node:
            measured = counted(int(alone.workers), "worker")
            notes.append(f"Assumes that {per_node} workers on one node step as fast as the {measured} measured there.")
        notes += self._on_memory(setup)
        return replace(asked, samples_per_s=rate, low=low, high=high, basis="assumed_link", notes=tuple(notes))

    def _same_as(self, setup: Setup, key: dict[str, Any]) -> Timing | None:
        same = [timing for timing in self._timings if timing.setup == setup]
        return max(same, key=lambda timing: timing.curve.key == key, default=None)

    def _step(self, setup: Setup, key: dict[str, Any]) -> tuple[float, float]:
        if timing := self._same_as(setup, key):
            return timing.step, timing.factor or self._model.predict(setup)[1]
        return self._model.predict(setup)

    @cached_property
    def _model(self) -> StepModel:
        steps = defaultdict(list)
        for timing in self._timings:  # One timing can lie on both a weak and a strong curve.
            steps[timing.setup].append(timing.step)
        # Fitting costs the cube of the setups, and so many add nothing.
        setups = sorted(steps)
        if len(setups) > _MOST_FITTED:
            setups = [setups[i * (len(setups) - 1) // (_MOST_FITTED - 1)] for i in range(_MOST_FITTED)]
        return StepModel(setups, [geometric_mean(steps[setup]) for setup in setups])


def _combined(*factors: float) -> float:
    return math.exp(math.hypot(*map(math.log, factors)))


def _held_along(key: dict[str, Any], workers: int) -> tuple[float | None, float]:
    """The batch per worker and the accumulation at this point of the curve."""
    batch, overall = key.get("batch_per_worker"), key.get("global_batch")
    accumulation = key.get("grad_accumulation") or 1
    if batch and overall:
        return batch, overall / batch / workers
    if overall:
        batch = overall / workers / accumulation
        return int(batch) if batch.is_integer() else batch, accumulation
    return batch, accumulation


def _stand_in(key: dict[str, Any], workers: int) -> float:
    """For a batch that is not given, only how it changes along the curve matters."""
    return 1 / workers if key.get("scaling") == "strong" else 1


def _samples(setup: Setup) -> float:
    return setup.workers * setup.batch * setup.accumulation
