"""The verdict on standard output, and its warnings on standard error."""

import sys
from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from orchestrator.analysis import labels
from orchestrator.analysis.advice import Goal
from orchestrator.analysis.summary import Summary
from orchestrator.report import records
from orchestrator.report.document import ambiguous_document, document, dumps
from orchestrator.report.glance import Glance, glance
from orchestrator.report.gpu_types import compares_gpus
from orchestrator.report.layouts import layouts
from orchestrator.report.recommendation import recommendation
from orchestrator.report.text import Grid, Line
from orchestrator.report.verdict import FullAnswer, verdict
from orchestrator.report.wording import sorted_out, word
from orchestrator.spec.note import Note

_MOST_ROWS = 60
_MOST_JOBS = 8
_MOST_WARNINGS = 12
_MOST_REMARKS = 4
_STYLES = {"plain": "", "good": "green", "bad": "yellow", "aside": "dim", "code": "cyan"}


def show(summary: Summary, goal: Goal | None = None, *, as_json: bool = False, verbose: bool = False) -> None:
    """Print a summary's warnings on standard error, and its answer on standard output: brief, `verbose` or as JSON.

    A warning that is a line of the answer is given only there.
    """
    if as_json:
        warn(summary.warnings, verbose)
        print(dumps(document(summary, goal)))
        return
    said = _answer(summary, goal or Goal(), verbose)
    told = {line.text for line in said.lines} if said else set()
    warn([note for note in summary.warnings if labels.plain(word(note)) not in told], verbose)
    _show(standard_output(), summary, goal or Goal(), said)


def show_readings(
    why: Note | str,
    readings: Mapping[str, Summary],
    goal: Goal | None = None,
    *,
    as_json: bool = False,
    verbose: bool = False,
    likeliest: Summary | None = None,
) -> None:
    """Print the answer for each way to read an ambiguous table, after `why`, which explains the ambiguity.

    `readings` is keyed by the flags that choose one. In JSON, `likeliest` also fills the top-level fields.
    """
    warnings = [why] if as_json else []  # The plain answer begins with it instead.
    for summary in readings.values():
        warnings += summary.warnings
    warn(warnings, verbose)
    if as_json:
        content = ambiguous_document(word(why), readings, goal)
        if likeliest:
            content |= document(likeliest, goal)
        print(dumps(content))
        return
    console = standard_output()
    show_lines(console, [Line(labels.plain(word(why)), "bad")], indent=0)
    for flag, summary in readings.items():
        console.print()
        console.print(Text(labels.plain(f"With {flag}"), "bold underline"))
        _show(console, summary, goal or Goal(), _answer(summary, goal or Goal(), verbose))


def warn(notes: Iterable[Note | str], verbose: bool = False) -> None:
    """Print each note once on standard error: the warnings, and then the remarks."""
    sentences = sorted_out(notes)
    _print_some("warning", sentences.warnings, None if verbose else _MOST_WARNINGS)
    _print_some("note", sentences.remarks, None if verbose else _MOST_REMARKS)


def _print_some(prefix: str, sentences: list[str], most: int | None) -> None:
    shown = sentences[:most]
    for sentence in shown:
        print(f"{prefix}: {labels.plain(sentence)}", file=sys.stderr)
    if len(sentences) > len(shown):
        print(f"{prefix}: and {len(sentences) - len(shown):,} more, which --json lists", file=sys.stderr)


def standard_output() -> Console:
    # A file or a pipe gets whole lines, so that they can be searched.
    return Console(highlight=False, width=None if sys.stdout.isatty() else 1000)


def _answer(summary: Summary, goal: Goal, verbose: bool) -> Glance | FullAnswer | None:
    if not summary.curves:
        return None
    return verdict(summary, _MOST_ROWS) if verbose else glance(summary, goal)


def _show(console: Console, summary: Summary, goal: Goal, said: Glance | FullAnswer | None) -> None:
    if said is None:
        console.print("No trial has been measured yet.")
    elif isinstance(said, FullAnswer):
        _show_all(console, summary, goal, said)
    else:
        _show_glance(console, said)
    if goal.samples and (isinstance(said, FullAnswer) or not compares_gpus(summary)):  # Their one table has the costs.
        for heading, grid in recommendation(summary, goal, _MOST_JOBS).costs:
            console.print(Text(f"\n{heading}", "bold"))
            show_grid(console, grid)


def _show_glance(console: Console, said: Glance) -> None:
    subject = f"  ({said.subject})" if said.subject else ""
    console.print(Text.assemble((said.sentence, "bold"), (subject, "dim")))
    show_grid(console, said.grid)
    if said.why:
        console.print()
        show_lines(console, said.why, indent=0)
    if said.next:
        console.print(Text("\nNext", "bold"))
        show_lines(console, said.next)


def _show_all(console: Console, summary: Summary, goal: Goal, said: FullAnswer) -> None:
    if said.overview:
        console.print(Text(said.title, "bold"))
        show_grid(console, said.overview)
    for index, block in enumerate(said.curves):
        if index or said.overview:
            console.print()
        console.print(Text.assemble(f"{block.subject}:  ", (block.answer, "bold")))
        show_lines(console, block.lines)
    if summary.records:
        console.print(Text("\nRuns", "bold"))
        show_lines(console, records.lines(summary.records, every_run=True))
    best = layouts(summary)
    if best:
        console.print(Text("\nBest layouts", "bold"))
        show_grid(console, best.grid)
        show_lines(console, best.lines)
    advice = recommendation(summary, goal, _MOST_JOBS)
    for heading, lines in (("Break-even", said.break_even), (advice.heading, advice.lines)):
        if lines:
            console.print(Text(f"\n{heading}", "bold"))
            show_lines(console, lines)


def show_lines(console: Console, lines: Iterable[Line], indent: int = 2) -> None:
    for line in lines:
        left = indent + 2 * line.depth
        if line.kind == "code" or not console.is_terminal:  # Code is never wrapped, so that it can be copied.
            console.print(Text(" " * left + line.text, _STYLES[line.kind]), soft_wrap=True)
        else:
            console.print(Padding.indent(Text(line.text, _STYLES[line.kind]), left))


def table(header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    """Make a borderless table, in which no cell is read as markup."""
    columns = (Column(Text(name), overflow="fold") for name in header)
    made = Table(*columns, box=None, header_style="dim", padding=(0, 0, 0, 2), show_header=any(header))
    for row in rows:
        made.add_row(*map(Text.assemble, row))
    return made


def show_left_out(console: Console, count: int) -> None:
    if count > 0:
        show_lines(console, [Line(f"and {count:,} more, which --json lists", "aside")])


def show_grid(console: Console, grid: Grid) -> None:
    """Print a table, or each of its rows as a short paragraph if the terminal is too narrow."""
    whole = table(grid.header, grid.rows)
    if console.measure(whole, options=console.options.update(max_width=10_000)).maximum <= console.width:
        console.print(whole)
    else:  # Wrapped cells run into each other, so a narrow terminal gets each row as a short paragraph.
        for name, *cells in grid.rows:
            facts = "; ".join(f"{header}: {cell}" for header, cell in zip(grid.header[1:], cells, strict=True) if cell)
            show_lines(console, [Line(name), Line(facts, depth=1)])
    show_left_out(console, grid.left_out)
