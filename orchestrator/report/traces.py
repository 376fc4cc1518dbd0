"""Shows the verdict on a trace: in the terminal, as JSON and as a page."""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pydantic_core import to_jsonable_python
from rich.text import Text

from orchestrator import __version__
from orchestrator.analysis.labels import plain, times
from orchestrator.quantities import counted, duration, figure
from orchestrator.report import pictures, terminal
from orchestrator.report.document import dumps
from orchestrator.report.glance import MOST_ROWS, Glance
from orchestrator.report.text import Grid, Line
from orchestrator.report.wording import sorted_out, word, worded
from orchestrator.report.wording.causes import WORDS
from orchestrator.report.wording.trace import brief
from orchestrator.results.folder import Folder
from orchestrator.results.schema import FORMAT_VERSION
from orchestrator.spec.causes import cause_of_site
from orchestrator.spec.note import Note
from orchestrator.spec.site import Site
from orchestrator.traces.answer import Kernels, RankFigures, TraceAnswer, TraceCost
from orchestrator.traces.verdict import FLOOR

_MOST_SITES_OF_A_COST = 2
_MOST_NEXT_STEPS = 2
_LABELS = {
    "communication": "exposed communication",
    "straggler": "waiting for other ranks",
    "pause": "other work on the host",
}
_IDLE_LABELS = {"data": "data", "host_sync": "syncs", "launch": "launches", "other": "other"}


def label(cause: str) -> str:
    return _LABELS.get(cause) or WORDS[cause].label


def show(answer: TraceAnswer, *, as_json: bool = False, verbose: bool = False) -> None:
    """Print the verdict, and on standard error what the trace lacks."""
    terminal.warn(answer.warnings, verbose=True)
    if as_json:
        print(dumps(document(answer)))
        return
    said = glance(answer)
    console = terminal.standard_output()
    console.print(Text(said.sentence, "bold"))
    terminal.show_grid(console, _rank_grid(answer, None) if verbose else said.grid)
    console.print()
    terminal.show_lines(console, said.why, indent=0)
    for heading, grid in _details(answer) if verbose else ():
        console.print(Text(f"\n{heading}", "bold"))
        terminal.show_grid(console, grid)
    console.print(Text("\nNext", "bold"))
    terminal.show_lines(console, said.next)


def document(answer: TraceAnswer) -> dict[str, Any]:
    """Return what `analyze --json` prints. A trace has no curves."""
    trace = to_jsonable_python(vars(worded(replace(answer, timelines=()))), inf_nan_mode="null")
    del trace["timelines"]
    name, warnings = trace.pop("name"), trace.pop("warnings")
    nothing: dict[str, Any] = {"output": None, "curves": [], "break_even": [], "advice": []}
    return {"format_version": FORMAT_VERSION, "name": name, "warnings": warnings, "trace": trace} | nothing


def page(answer: TraceAnswer, template: str = "trace.html") -> str:
    """Return the report's HTML, with the ranks on one timeline."""
    from orchestrator.report.page import TEMPLATES

    def figures() -> list[Any]:
        from orchestrator.report.charts.trace import timeline

        return [timeline(answer)]

    drawn = pictures.draw(figures)
    warnings, remarks = sorted_out(answer.warnings)
    html = TEMPLATES.get_template(template).render(
        name=answer.name,
        glance=replace(glance(answer), grid=_rank_grid(answer, None)),
        lead=next(iter(drawn.figures), None),
        why_no_charts=drawn.why_none,
        warnings=warnings,
        more_warnings=0,
        notes=remarks,
        details=list(_details(answer)),
        version=__version__,
    )
    return plain(html)


def write_page(answer: TraceAnswer, path: str) -> None:
    parent, name = os.path.split(path)
    Folder(parent or ".").write(name, page(answer).encode())
    print(f"Report: {path}", file=sys.stderr)


def glance(answer: TraceAnswer) -> Glance:
    sentence = plain(f"{_subject(answer)}: {_conclusion(answer)}.")
    return Glance(sentence, _rank_grid(answer, MOST_ROWS), tuple(_why(answer)), tuple(_next(answer)))


def _subject(answer: TraceAnswer) -> str:
    ranks = counted(len(answer.ranks), "rank")
    if len(answer.ranks) == 1 and (answer.world_size or 1) > 1:
        ranks = f"rank {answer.ranks[0].rank} of {answer.world_size}"
    steps = f"{counted(answer.steps, 'step')} of " if answer.steps else ""
    return f"{ranks}{f' on {answer.gpu}' if answer.gpu else ''}, {steps}{duration(answer.step_s)}"


def _conclusion(answer: TraceAnswer) -> str:
    if answer.cause is None and answer.on_gpu:
        return "inconclusive, since the trace does not show what the GPU waits for"
    if answer.cause is None:
        return "inconclusive, since the trace holds no kernels"
    if answer.cause == "compute":
        return f"the GPU computes for {answer.compute_s / answer.step_s:.0%} of the time, and no other cost stands out"
    cost = answer.costs[0]
    gain = f"up to {times(cost.most_gain)} faster without"
    if answer.cause == "communication" and answer.ranks[0].waiting_s is None:
        return f"the largest cost is {label(cost.cause)}, with any waiting, at {cost.share:.0%} of the time; {gain}"
    if answer.cause != "straggler":
        return f"the largest cost is {label(cost.cause)}, at {cost.share:.0%} of the time; {gain}"
    if answer.straggler is None:
        return (
            f"the ranks wait for each other for {cost.share:.0%} of the time, and no single one is always late; {gain}"
        )
    held_up = f", held up by {label(answer.held_up_by)}" if answer.held_up_by else ""
    return (
        f"rank {answer.straggler} is a straggler{held_up}, and the others wait for {cost.share:.0%} of the time; {gain}"
    )


def _rank_grid(answer: TraceAnswer, most: int | None) -> Grid:
    first = sorted(answer.ranks, key=lambda rank: rank.rank != answer.straggler)[:most]
    rows = [_rank_row(rank, rank.rank == answer.straggler) for rank in sorted(first, key=lambda rank: rank.rank)]
    return Grid.of(rows, len(answer.ranks))


def _rank_row(rank: RankFigures, is_straggler: bool) -> dict[str, str | None]:
    def share(seconds: float) -> str:
        return f"{seconds / rank.span_s:.0%}"

    largest = sorted(rank.idle_by.items(), key=lambda entry: -entry[1])
    idle_by = [f"{_IDLE_LABELS[part]} {share(seconds)}" for part, seconds in largest if seconds > 0.005 * rank.span_s]
    return {
        "rank": f"{rank.rank} (straggler)" if is_straggler else str(rank.rank),
        "span": duration(rank.span_s),
        "compute": share(rank.compute_s),
        "exposed comm.": share(rank.exposed_communication_s) if rank.communication_s else None,
        "waiting in that": None if rank.exposed_waiting_s is None else share(rank.exposed_waiting_s),
        "copies": share(rank.exposed_copy_s) if rank.device is not None else None,
        "idle": share(rank.idle_s),
        "idle by cause": ", ".join(idle_by),
    }


def _why(answer: TraceAnswer) -> Iterator[Line]:
    per = "a step" if answer.steps else "in the trace"
    for cost in answer.costs:
        if cost.share >= FLOOR or cost is answer.costs[0]:
            gain = f"at most {times(cost.most_gain)} to gain"
            yield Line(f"{label(cost.cause).capitalize()}: {brief(cost.time_s)} {per}, {gain}")
            is_told = answer.cause == "straggler" and cost.cause == answer.held_up_by
            for site in [] if is_told else _sites_of(answer, cost)[:_MOST_SITES_OF_A_COST]:
                on_straggler = f"on rank {answer.straggler}, " if cost.cause == "straggler" else ""
                yield Line(plain(on_straggler + f"{site.place} {word(site.what)}".strip()), depth=1)
    for finding in answer.findings:
        yield Line(plain(word(finding)))
    costliest = [
        f"{kernels.operator[:60]} {brief(kernels.time_s)}" for kernels in answer.kernels[:3] if kernels.operator
    ]
    if costliest:
        yield Line(plain(f"Costliest operators, {per}: {', '.join(costliest)}"), "aside")


def _sites_of(answer: TraceAnswer, cost: TraceCost) -> list[Site]:
    """Return the sites of a cost. Those of waiting are what holds the straggler up."""
    cause = answer.held_up_by if cost.cause == "straggler" else cost.cause
    sites = answer.sites
    if cost.cause == "straggler":  # Where waiting is not the verdict, the answer's are those of the mean rank.
        sites = next((rank.sites for rank in answer.ranks if rank.rank == answer.straggler), ())
    return [site for site in sites if (its := cause_of_site(site.kind)) and its.name == cause]


def _next(answer: TraceAnswer) -> Iterator[Line]:
    if answer.cause is None:
        advice = "Record all ranks, with a recent PyTorch" if answer.on_gpu else "Record it again as the warning says"
        yield Line(f"{advice}, or measure the job itself: orchestrator run -- YOUR LAUNCH LINE")
    elif answer.cause == "compute":
        yield Line("Only faster kernels can gain much: a lower precision, torch.compile, or fused attention.")
        yield Line("To see whether more GPUs would pay: orchestrator run -- YOUR LAUNCH LINE")
    else:
        for cost in answer.costs[:_MOST_NEXT_STEPS]:
            if cost.share >= FLOOR:
                yield Line(plain(f"{label(cost.cause).capitalize()}: {_advice(answer, cost)}."))
        yield Line("Then trace it again, and see what changed: orchestrator compare BEFORE AFTER", "aside")


def _advice(answer: TraceAnswer, cost: TraceCost) -> str:
    if cost.cause == "straggler" and answer.straggler is None:
        return "give all ranks the same amount of work in each step, as by batching samples of like length"
    if cost.cause == "straggler" and answer.held_up_by != "input":
        suspects = "its host: busy cores, affinity, or work that only it does"
        if answer.held_up_by in ("compute", None):
            suspects = "its GPU's clocks and temperature, and the size of its batches"
        return f"find what sets rank {answer.straggler} apart. Look at {suspects}"
    if cost.cause == "communication" and len(answer.ranks) == 1:
        return "give the traces of all ranks, to rule out a straggler. If it is transfer, " + _fix(answer, cost)
    return _fix(answer, cost)


def _fix(answer: TraceAnswer, cost: TraceCost) -> str:
    for site in _sites_of(answer, cost):
        if site.fix:
            return f"at {site.place}, {word(site.fix)}" if site.place else word(site.fix)
    return word(Note("trace.fix", cause="input" if cost.cause == "straggler" else cost.cause, operator=""))


def _details(answer: TraceAnswer) -> Iterator[tuple[str, Grid]]:
    sites = [{"place": site.place, "saves": brief(site.saves_s), "why": word(site.what)} for site in answer.sites]
    grids = {
        "Sites": Grid.of(sites),
        "Kernels by operator": _kernel_grid(answer.kernels),
        "Kernels by line": _kernel_grid(answer.lines),
    }
    return ((heading, grid) for heading, grid in grids.items() if grid.rows)


def _kernel_grid(rows: Sequence[Kernels]) -> Grid:
    return Grid.of(
        [
            {
                "launched by": (row.operator or f"{row.file}:{row.line}")[:60],
                "time": brief(row.time_s),
                "kernels": figure(row.calls, 3),
                "the costliest": row.kernel.removeprefix("void ")[:70],
            }
            for row in rows
        ]
    )
