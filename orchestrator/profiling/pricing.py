"""From what the ranks saw in a watch to what a step really costs: each kind of work, spread over its true period."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean, median, pstdev

from orchestrator.measure.pauses import MOST_PAUSES, pauses
from orchestrator.spec.profile import Kind, Lines, ProfiledStep, RankProfile, SiteRow, WholeRunRow
from orchestrator.spec.report import Step

FIRST_STEPS = 3  # tracing, lazy set-up and the first start of the loaders
WARM_UP, SETTLED, DRIFT, UNEVEN = 1.25, 1.05, 1.12, 0.3
LATE_S, LATE_SHARE = 0.008, 0.1  # A rank is late if it works longer than rank 0 by more than both.
LEAST_SHARE = 0.01  # of a step, for a line to be kept


def priced(ranks: Sequence[RankProfile]) -> tuple[WholeRunRow, list[SiteRow]] | None:
    """None if too few steps were seen. Rank 0's clock is used, since it waits for all the others."""
    first = ranks[0]
    steps = [list(each) for each in zip(*(rank.steps for rank in ranks), strict=False)]
    if len(steps) < 2 * FIRST_STEPS + 2:
        return None
    validation = [max(step.validation_s - _saving_s(step) for step in each) for each in steps]
    paused = pauses(
        [[_as_timed(step, cut) for step, cut in zip(rank.steps, _evaluated(steps), strict=False)] for rank in ranks]
    )
    turns = [index for index, each in enumerate(steps) if index >= FIRST_STEPS and any(s.new_epoch for s in each)]
    eventful = {*paused, *turns, *(n for n, each in enumerate(steps) if validation[n] > 0 or any(map(_saving_s, each)))}
    later = range(FIRST_STEPS, len(steps))
    plain = [index for index in later if index not in eventful]
    plain = plain if len(plain) >= len(later) / 4 else [index for index in later if index not in paused]
    settled, drift = _trend(plain, [_rest_s(steps[index]) for index in plain])
    plain = [index for index in plain if index >= settled]
    usual_s, usual_wait_s = fmean(_rest_s(steps[n]) for n in plain), fmean(steps[n][0].wait_s for n in plain)

    count, ending = len(steps), [rank.after_last for rank in ranks if rank.after_last]
    epoch_steps = first.epoch_steps or (turns[-1] / len(turns) if turns else None)
    cut_short = bool(epoch_steps and (not turns or epoch_steps > 1.1 * turns[-1] / len(turns)))
    if not turns and epoch_steps and len(ending) == len(ranks):  # Its only epoch's end is all there is to go by.
        for step in ending:
            step.wall_s += usual_s
        turns, steps = [count], [*steps, ending]

    def rates(occurs: Sequence[int], declared: int | None = None) -> dict[int, float]:
        """For each step that holds such work: what a second of it adds to every step."""
        occurs = [index for index in occurs if index >= max(FIRST_STEPS, settled) or index in turns]
        if declared:
            return dict.fromkeys(occurs, 1 / declared / max(1, len(occurs)))
        between = [index for index in occurs if index not in turns]
        found = {index: 1 / (epoch_steps or 1) / len(turns) for index in occurs if index in turns}
        return found | dict.fromkeys(between, _rate(between, count))

    def total(weights: dict[int, float], cost: Callable[[list[ProfiledStep]], float]) -> float:
        return max(0.0, sum(weight * cost(steps[index]) for index, weight in weights.items()))

    def restart_s(each: list[ProfiledStep]) -> float:
        return max(0.0, min(max(step.wait_s for step in each) - usual_wait_s, _rest_s(each) - usual_s))

    every = range(len(steps))
    weights: dict[Kind, dict[int, float]] = {
        "validation": rates([n for n in every if _validating_s(steps[n]) > 0], first.periods.get("validation")),
        "checkpoint": rates([n for n in every if any(map(_saving_s, steps[n]))], first.periods.get("checkpoint")),
        "loader_start": rates(turns),
    }
    for kind in ("validation", "checkpoint"):
        if len(seen := sorted(weights[kind])) > 1:  # The first time also traces, imports and starts loader workers.
            weights[kind] |= {seen[0]: 0.0, seen[-1]: weights[kind][seen[0]] + weights[kind][seen[-1]]}
    trainers = {index for kind in first.periods for index in weights[kind]}
    weights["pause"] = rates([n for n in sorted(paused) if n not in trainers and n not in plain]) | rates(
        [n for n in turns if n not in plain]
    )
    loader_start_s = total({n: w for n, w in weights["loader_start"].items() if n not in plain}, restart_s)
    parts = (
        total(weights["validation"], lambda each: _validating_s(each) + max(step.left_out_s for step in each)),
        total(weights["checkpoint"], lambda each: max(map(_saving_s, each))),
        loader_start_s,
        max(0.0, total(weights["pause"], lambda each: _rest_s(each) - usual_s) - loader_start_s),
    )
    # A timed window holds whatever is too short to be a pause, which must not be added again.
    timed = [
        n for n in later if n >= settled and n not in paused and not (cut_short and n in turns) and n not in trainers
    ]
    timed_s = fmean(steps[n][0].wall_s - _evaluated([steps[n]])[0] for n in timed or plain)
    row = WholeRunRow(
        count,
        sum(each[0].wall_s for each in steps[:count]),
        settled,
        drift,
        pstdev(_rest_s(steps[index]) for index in plain) > UNEVEN * usual_s,
        timed_s,
        usual_s + sum(parts) - timed_s,
        *parts,
        epoch_steps,
        max(rank.checkpoint_bytes for rank in ranks) or None,
    )
    return row, _sites(ranks, _lines(steps, plain, weights, usual_s), usual_s + sum(parts))


def _saving_s(step: ProfiledStep) -> float:
    return sum(seconds for (_, kind), seconds in step.lines.items() if kind == "checkpoint")


def _evaluated(steps: Sequence[list[ProfiledStep]]) -> list[float]:
    """What a timed window's clock leaves out of each step, as far as rank 0 was held up."""
    return [min(max(step.validation_s for step in each), each[0].wall_s) for each in steps]


def _validating_s(each: list[ProfiledStep]) -> float:
    """The clock stands until training goes on, so a checkpoint just after validation is taken out again."""
    return max(0.0, _evaluated([each])[0] - max(map(_saving_s, each)))


def _rest_s(each: list[ProfiledStep]) -> float:
    return each[0].wall_s - _validating_s(each) - max(map(_saving_s, each))


def _as_timed(step: ProfiledStep, evaluated_s: float) -> Step:
    return Step(step.wall_s - evaluated_s, step.wait_s, step.samples, new_epoch=step.new_epoch)


def _rate(occurs: Sequence[int], watched: int) -> float:
    """One over the period, shared among the times that it was seen. Work that has stopped was part of the start."""
    if not occurs:
        return 0.0
    period = (occurs[-1] - occurs[0]) / (len(occurs) - 1) if occurs[1:] else occurs[0]
    if watched - occurs[-1] > max(2.2 * period, watched / 2):
        return 0.0
    return 1 / max(period, watched / (len(occurs) + 1)) / len(occurs)


def _trend(indices: list[int], times: list[float]) -> tuple[int, float | None]:
    """The step at which warm-up was over, and the last third's time over the first's if it never stopped changing."""
    third = len(times) // 3
    if third < 10 or pstdev(times[-third:]) > UNEVEN * fmean(times[-third:]):
        return 0, None
    early, middle, late = (median(times[start : start + third]) for start in (0, third, len(times) - third))
    changes = (middle / early, late / middle)
    drift = late / early if min(changes) > DRIFT or max(changes) < 1 / DRIFT else None
    if median(times[:10]) < WARM_UP * late:
        return 0, drift
    ends = (at for at in range(0, 2 * third, 5) if median(times[at : at + 10]) < SETTLED * late)
    return indices[next(ends, 2 * third) + 5], drift


def _lines(
    steps: list[list[ProfiledStep]], plain: list[int], weights: dict[Kind, dict[int, float]], usual_s: float
) -> Lines:
    """Time in a collective is often waiting, so each step is charged to what the last rank to arrive was doing."""

    def last_to_arrive(each: list[ProfiledStep]) -> ProfiledStep:
        busy = [
            step.wall_s - sum(s for (_, kind), s in step.lines.items() if kind in ("sync", "backward")) for step in each
        ]
        late = max(busy) - busy[0] > max(LATE_S, LATE_SHARE * usual_s)
        return each[busy.index(max(busy)) if late else 0]

    times = defaultdict(list)
    for index in plain:
        for key, seconds in last_to_arrive(steps[index]).lines.items():
            times[key].append(0 if key[1] in weights else seconds)
    usual = {key: sum(each) / len(plain) for key, each in times.items()}
    lines: Lines = defaultdict(float)
    for (place, kind), each in times.items():  # Long work in few steps is a pause, though too short to be left out.
        rare = kind == "compute" and len(each) < MOST_PAUSES * len(plain) and fmean(each) > usual_s / 2
        lines[place, "pause" if rare else kind] += usual[place, kind]
    for index in {index for rates in weights.values() for index in rates}:
        step = last_to_arrive(steps[index])
        for (place, kind), seconds in step.lines.items():
            if kind in weights:
                stretch = 1 + step.left_out_s / max(_validating_s([step]), 1e-9) if kind == "validation" else 1
                lines[place, kind] += seconds * stretch * weights[kind].get(index, 0)
            elif (excess_s := seconds - 2 * usual.get((place, kind), 0)) > 0:
                excess_s += usual.get((place, kind), 0)
                starting = kind == "input" and index in weights["loader_start"]
                lines[place, "loader_start" if starting else "pause"] += excess_s * weights["pause"].get(index, 0)
    return lines


def _sites(ranks: Sequence[RankProfile], lines: Lines, whole_s: float) -> list[SiteRow]:
    source = {place: text for rank in ranks for place, text in rank.source.items()}
    in_loaders = max((rank.in_loaders for rank in ranks), key=lambda each: sum(each.values()))
    if in_loaders:  # The wait is the fault of what the workers were doing meanwhile.
        wait_s = sum(lines.pop(key) for key in [key for key in lines if key[1] == "input"])
        lines |= {key: wait_s * seconds / max(in_loaders.values()) for key, seconds in in_loaders.items()}
    rows = [
        SiteRow(*place, source[place], kind, seconds)
        for (place, kind), seconds in lines.items()
        if place in source and seconds > LEAST_SHARE * whole_s
    ]
    steps = len(ranks[0].steps) - 1
    for (place, operation), (calls, size) in ranks[0].collectives.items():
        if place in source and calls > 1:
            rows.append(SiteRow(*place, source[place], "collective", 0, operation, calls / steps, size / steps))
    settings = {kind: place for rank in reversed(ranks) for kind, place in rank.settings.items() if place in source}
    rows += [SiteRow(*place, source[place], "setting", operation=kind) for kind, place in settings.items()]
    near = {(row.file, row.line + offset) for row in rows for offset in range(-2, 3)}
    return rows + [SiteRow(*place, source[place], "context") for place in sorted(near & source.keys())]


def one_timeline(ranks: Sequence[RankProfile]) -> str:
    """The ranks' traces as one, in which each rank's processes have numbers and names of their own."""
    traces = [json.loads(rank.trace or "{}") for rank in ranks]
    start_ns = min(trace.get("baseTimeNanoseconds", 0) for trace in traces)
    events = []
    numbers: dict[tuple[int, object], int] = {}
    for rank, trace in enumerate(traces):
        for event in trace.get("traceEvents", ()):
            event["pid"] = numbers.setdefault((rank, event.get("pid")), len(numbers) + 1)
            event["ts"] = event.get("ts", 0) + (trace.get("baseTimeNanoseconds", 0) - start_ns) / 1000
            if "id" in event:  # of a flow, which would otherwise join two ranks' events
                event["id"] = f"{rank}-{event['id']}"
            if event.get("name") != "process_name":
                events.append(event)
    names = [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"rank {rank}"}}
        for (rank, _), pid in numbers.items()
    ]
    return json.dumps({"traceEvents": events + names})
