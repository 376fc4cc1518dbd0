"""Predictions from the curves that differ only in their batch, which all inform one model."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from statistics import geometric_mean, median
from typing import Any

from orchestrator.analysis.answers import Prediction
from orchestrator.analysis.prediction.doubts import Fall, Throughput, extrapolation_factor
from orchestrator.analysis.prediction.formula import Shape
from orchestrator.analysis.prediction.link import NO_ALL_REDUCE, added_s
from orchestrator.analysis.prediction.model import StepModel, StepTime
from orchestrator.analysis.prediction.timings import TimedPoint, stand_in_batch
from orchestrator.spec.link import Link
from orchestrator.spec.note import Note

_MOST_FITTED = 300
"""Fitting costs the cube of the number of shapes, and more than so many add nothing."""


class Family:
    """Predicts one job's throughput at any workers, nodes and batch, from the points of all its curves.

    A shape that was timed is answered by its timing, and any other by the model. Where no timing crosses nodes, or
    the user states a link, a step across nodes is one node's step plus that link's time. Where the timings cannot
    support a figure, the prediction has a `reason` instead.
    """

    def __init__(self, points: Sequence[TimedPoint], stated_link: Link | None, measured_link: Link | None) -> None:
        self._timed = [timed for timed in points if timed.point.status == "ok"]
        self._shapes = [timed.shape for timed in self._timed]
        self._out_of_memory = [timed.shape for timed in points if timed.point.status == "oom"]
        self._stated_link = stated_link
        self._measured_link = measured_link
        self._crosses_nodes = any(shape.nodes > 1 for shape in self._shapes)
        self._knows_nodes = any(timed.point.nodes for timed in self._timed)
        self._knows_batch = any(timed.point.batch_per_worker or timed.point.global_batch for timed in self._timed)

    def with_speedup(self, key: dict[str, Any], workers: int, nodes: int | None) -> Prediction:
        """Predict, and add the speed-up over the fewest workers that were timed."""
        prediction = self.predict(key, workers, nodes)
        if not prediction.samples_per_s:
            return prediction
        fewest = min(self._shapes)
        baseline_rate = self.predict(key, int(fewest.workers), int(fewest.nodes)).samples_per_s
        if baseline_rate:
            prediction = replace(prediction, speedup=prediction.samples_per_s / baseline_rate)
        if key.get("basis") == "recorded" and prediction.basis == "measured":
            prediction = replace(prediction, basis="recorded")
        if key.get("basis") in ("rehearsed", "simulated"):
            basis = key["basis"] if prediction.basis == "measured" else prediction.basis
            note = Note("prediction.rehearsed") if key["basis"] == "rehearsed" else Note("prediction.simulated")
            prediction = replace(prediction, basis=basis, notes=(*prediction.notes, note))
        return prediction

    def predict(self, key: dict[str, Any], workers: int, nodes: int | None) -> Prediction:
        """Predict throughput at these workers and nodes, with the batch and other settings of the curve `key`.

        If the timings cannot support a figure, the prediction has a `reason` instead.
        """
        batch, accumulation = _batch_and_accumulation(key, workers)
        asked = Prediction(key, workers, self._nodes_for(workers, nodes), batch)
        if not self._timed:
            return replace(asked, reason=Note("prediction.nothing_ran"))
        if key.get("tensor_parallel", 1) > 1 or key.get("max_batch"):
            return replace(asked, reason=Note("prediction.needs_rehearsal"))

        asked = replace(asked, unit=self._timed[0].curve.unit)
        shape = Shape(workers, asked.nodes or 1, batch or stand_in_batch(key, workers), accumulation)
        over_link = shape.nodes > 1 and (self._stated_link is not None or not self._crosses_nodes)
        reason = self._why_invalid(asked, shape) or self._why_too_large(shape, key) or self._why_blind(shape, over_link)
        if reason:
            return replace(asked, reason=reason)
        if over_link:
            return self._over_link(asked, shape)
        return self._from_timings(asked, shape)

    def _nodes_for(self, workers: int, asked_nodes: int | None) -> int | None:
        """Return the node count to predict for: `asked_nodes` if given, or None if the timings give no nodes.

        Otherwise it is the fewest that were timed with these workers, or as many as it takes at the most workers a node
        that were timed. It is 1 if no timing crosses nodes and no link is stated.
        """
        if asked_nodes:
            return 1 if workers == 1 else asked_nodes
        # One node's size is unknown until a second was needed.
        if not self._shapes or not (self._crosses_nodes or self._stated_link):
            return 1 if self._knows_nodes else None
        seen = [int(shape.nodes) for shape in self._shapes if shape.workers == workers]
        if seen:
            return min(seen)
        fullest_node = max(math.ceil(shape.workers / shape.nodes) for shape in self._shapes)
        return math.ceil(workers / fullest_node)

    def _why_invalid(self, asked: Prediction, shape: Shape) -> Note | None:
        """Return a note if the request cannot be met as asked, such as more nodes than workers. Otherwise None."""
        batch = asked.batch_per_worker
        if batch and not self._knows_batch:
            return Note("prediction.batch_unknown")
        if shape.nodes > shape.workers:
            return Note("prediction.too_many_nodes", workers=asked.workers, nodes=asked.nodes)
        if (batch and batch < 1) or shape.accumulation < 1:
            return Note("prediction.batch_too_small", workers=asked.workers)
        return None

    def _why_too_large(self, shape: Shape, key: dict[str, Any]) -> Note | None:
        """Return a note if a batch no larger than this one ran out of memory, unless more workers may make it fit."""
        if not self._knows_batch or shape in self._shapes:
            return None
        # More workers free memory only by sharding, or where a run has shown that they do.
        has_fitted = any(timed.batch >= shape.batch and timed.workers <= shape.workers for timed in self._shapes)
        workers_free_memory = has_fitted or key.get("backend") == "torch-fsdp"
        for failed in self._out_of_memory:
            relieved = workers_free_memory and failed.workers < shape.workers
            if failed.batch <= shape.batch and not relieved:
                return Note("prediction.out_of_memory", batch=failed.batch)
        return None

    def _why_blind(self, shape: Shape, over_link: bool) -> Note | None:
        """Return a note if `shape` changes the workers, nodes or batch where only one value was timed, or None."""
        first = self._shapes[0]
        placements = {(timed.workers, timed.nodes) for timed in self._shapes}
        if not over_link and len(placements) == 1 and (shape.workers, shape.nodes) not in placements:
            return Note("prediction.one_count", workers=int(first.workers), nodes=int(first.nodes))
        batches = {timed.batch for timed in self._shapes}
        if self._knows_batch and len(batches) == 1 and shape.batch not in batches:
            return Note("prediction.one_batch", batch=first.batch)
        return None

    def _from_timings(self, asked: Prediction, shape: Shape) -> Prediction:
        """Return `asked` with its throughput and interval: as measured if the shape was timed, and else modelled."""
        asked = _with_throughput(asked, self._throughput(shape, asked.key))
        if shape in self._shapes:
            return replace(asked, basis="measured")
        fall = self._fall
        if fall.seen and shape.workers > fall.before:
            asked = replace(asked, warnings=(Note("prediction.fell", before=fall.before, top=fall.top),))
        return replace(
            asked,
            basis="interpolated" if self._is_inside(shape) else "extrapolated",
            notes=(*self._notes_on_nodes(shape), *self._notes_on_memory(shape)),
        )

    def _throughput(self, shape: Shape, key: dict[str, Any]) -> Throughput:
        """Return the shape's throughput as timed, or else as modelled and then corrected for any fall."""
        step = self._step_time(shape, key)
        rate = float(f"{shape.samples / step.time:.12g}")  # Rounding gives a timed rate back exactly.
        if shape in self._shapes:
            return Throughput(rate / step.factor, rate, rate * step.factor)
        factor = _combined(step.factor, extrapolation_factor(self._shapes, shape.workers))
        throughput = Throughput(rate / factor, rate, rate * factor)
        if self._fall.seen and shape.workers > self._fall.before:
            return self._fall.applied(shape, throughput, self._modelled_rate)
        return throughput

    def _is_inside(self, shape: Shape) -> bool:
        """Return whether each of the shape's values lies within the range that was timed."""
        return all(min(timed) <= value <= max(timed) for value, *timed in zip(shape, *self._shapes, strict=True))

    def _notes_on_nodes(self, shape: Shape) -> list[Note]:
        if shape.workers > max(timed.workers for timed in self._shapes):
            if not self._knows_nodes:
                return [Note("prediction.nodes_unknown")]
            if shape.nodes == 1:
                return [Note("prediction.assumes_one_node")]
        return []

    def _notes_on_memory(self, shape: Shape) -> list[Note]:
        if self._knows_batch and shape.batch > max(timed.batch for timed in self._shapes):
            return [Note("prediction.may_not_fit")]
        return []

    def _over_link(self, asked: Prediction, shape: Shape) -> Prediction:
        """Predict a step across nodes as the step of one such node, plus gradient sync over the link.

        Nothing shows that what slows the workers on one node would go away on several. So the figure is never above
        that of all the workers on one node, though its interval may be.
        """
        link = self._stated_link or self._measured_link
        if link is None:
            return replace(asked, reason=Note("prediction.link_unknown", knows_nodes=self._knows_nodes))
        if asked.key.get("backend") in NO_ALL_REDUCE:
            return replace(asked, reason=Note("prediction.no_all_reduce", backend=asked.key["backend"]))
        if not (self._gradient_bytes and self._unit_s):
            return replace(asked, reason=Note("prediction.gradients_unknown"))

        notes = [Note("prediction.assumes_link", link=link.name, gradient_bytes=self._gradient_bytes)]
        per_node = math.ceil(shape.workers / shape.nodes)
        one_node = shape._replace(workers=per_node, nodes=1)
        shows_trend = len({(timed.workers, timed.nodes) for timed in self._shapes}) > 1
        if not shows_trend:
            timed_per_node = math.ceil(self._shapes[0].workers / self._shapes[0].nodes)
            one_node = one_node._replace(workers=min(per_node, timed_per_node))
        if one_node.workers < per_node:
            notes.append(Note("prediction.assumes_fuller_node", per_node=per_node, measured=int(one_node.workers)))
        throughput = self._throughput_over(link, shape, one_node, asked.key)

        without_network = shape._replace(nodes=1)
        if shows_trend or without_network in self._shapes:
            limit = self._throughput(without_network, asked.key)
            if limit.likely < throughput.likely:
                notes.append(Note("prediction.held_to_one_node", workers=asked.workers))
                throughput = Throughput(min(limit.low, throughput.low), limit.likely, throughput.high)
        notes += self._notes_on_memory(shape)
        return replace(_with_throughput(asked, throughput), basis="assumed_link", notes=tuple(notes))

    def _throughput_over(self, link: Link, shape: Shape, one_node: Shape, key: dict[str, Any]) -> Throughput:
        """Return the throughput of `shape`, whose step is that of `one_node` plus what the link adds."""
        alone = self._throughput(one_node, key)
        longest_s, step_s, shortest_s = (one_node.samples / rate * self._unit_s for rate in alone)
        beyond = math.sqrt(extrapolation_factor(self._shapes, shape.workers))
        place = (int(shape.workers), int(shape.nodes))
        added = added_s(link, key, self._gradient_bytes, place, step_s / shape.accumulation)
        work = shape.samples * self._unit_s  # A step's work, in the unit that throughput counts.
        return Throughput(
            low=work / (step_s * _combined(longest_s / step_s, beyond) + added.most),
            likely=work / (step_s + added.likely),
            high=work / (step_s / _combined(step_s / shortest_s, beyond) + added.least),
        )

    @cached_property
    def _gradient_bytes(self) -> int:
        curve = self._timed[0].curve
        return curve.gradient_bytes or 4 * (curve.parameters or 0)

    @cached_property
    def _unit_s(self) -> float:
        """The seconds in one unit of the model's step time, or 0 if unknown. It is not 1 if throughput is of tokens."""
        units = [timed.point.step_time_s / timed.step_time for timed in self._timed if timed.point.step_time_s]
        if units:
            return median(units)
        return 1 if self._knows_batch else 0

    def _step_time(self, shape: Shape, key: dict[str, Any]) -> StepTime:
        """Return the shape's timing, from the curve `key` if that has one, or else the model's prediction."""
        same_shape = [timed for timed in self._timed if timed.shape == shape]
        if not same_shape:
            return self._model.predict(shape)
        timed = next((timed for timed in same_shape if timed.curve.key == key), same_shape[0])
        return StepTime(timed.step_time, timed.factor or self._model.predict(shape).factor)

    def _modelled_rate(self, shape: Shape) -> float:
        return shape.samples / self._model.predict(shape).time

    @cached_property
    def _fall(self) -> Fall:
        return Fall({timed.shape: timed.point.samples_per_s or math.nan for timed in self._timed})

    @cached_property
    def _model(self) -> StepModel:
        step_times = defaultdict(list)
        for timed in self._timed:  # One shape can lie on both a weak and a strong curve.
            step_times[timed.shape].append(timed.step_time)
        shapes = sorted(step_times)
        if len(shapes) > _MOST_FITTED:
            last = len(shapes) - 1
            shapes = [shapes[index * last // (_MOST_FITTED - 1)] for index in range(_MOST_FITTED)]
        return StepModel(shapes, [geometric_mean(step_times[shape]) for shape in shapes])


def _with_throughput(asked: Prediction, throughput: Throughput) -> Prediction:
    return replace(asked, samples_per_s=throughput.likely, low=throughput.low, high=throughput.high)


def _combined(first: float, second: float) -> float:
    """Combine the factors of two independent errors, whose logarithms add in quadrature."""
    return math.exp(math.hypot(math.log(first), math.log(second)))


def _batch_and_accumulation(key: dict[str, Any], workers: int) -> tuple[float | None, float]:
    """Return the batch per worker and the gradient accumulation that the curve `key` has on `workers` workers."""
    batch = key.get("batch_per_worker")
    global_batch = key.get("global_batch")
    accumulation = key.get("grad_accumulation") or 1
    if batch and global_batch:
        accumulation = global_batch / batch / workers
    elif global_batch:
        batch = global_batch / workers / accumulation
        if batch.is_integer():
            batch = int(batch)
    return batch, accumulation
