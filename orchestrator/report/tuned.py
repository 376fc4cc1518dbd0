"""What `tune` found, for the terminal and as a page."""

import os
import shlex
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from orchestrator import __version__
from orchestrator.analysis.labels import plain, rate, with_interval
from orchestrator.analysis.words import counted
from orchestrator.report import terminal
from orchestrator.report.document import dumps
from orchestrator.report.text import Block, Grid, Line
from orchestrator.results.folder import Folder
from orchestrator.tuning.tuned import Kept, Suggestion, Tuned

_MOST_PATCH_LINES = 40


def show(tuned: Tuned, name: str, *, as_json: bool) -> None:
    terminal.warn(tuned.warnings)
    if as_json:
        print(dumps(tuned.to_json()))
        return
    console, block = terminal.standard_output(), _answer(tuned, name)
    console.print(Text.assemble(f"{block.subject}:  ", (block.answer, "bold")))
    terminal.show_lines(console, block.lines)
    named = {each.name for each in tuned.changes} | {each.name for each in tuned.suggestions}
    left = [each for each in tuned.rejected if each.name not in named]
    unsure = {each.name for each in left if each.why.startswith("looked faster")}
    tried = {each.name for each in left if not each.why.startswith("not ")} - unsure
    changing = {each.name for each in left if each.why.startswith("changes the results")}
    tried -= changing
    notes = [f"Tried in vain: {', '.join(sorted(tried))}."] * bool(tried)
    notes += [f"Looked faster, but needs a larger --budget to confirm: {', '.join(sorted(unsure))}."] * bool(unsure)
    if changing:
        notes.append(f"Faster, but not safe, since a seeded run ended otherwise: {', '.join(sorted(changing))}.")
    for why in dict.fromkeys(each.why for each in left if each.why.startswith("not safe: ")):
        unsafe = ", ".join(each.name for each in left if each.why == why)
        notes.append(f"Not safe, since {why.removeprefix('not safe: ')}: {unsafe}.")
    for kind in ("numerics", "batch"):
        if names := [each.name for each in tuned.rejected if each.why.endswith(f"--allow {kind}")]:
            notes.append(f"--allow {kind} would also try {', '.join(names)}.")
    terminal.show_lines(console, [Line(plain(note), "aside") for note in notes])


def write_report(tuned: Tuned, name: str, folder: Folder) -> None:
    from orchestrator.report import pictures
    from orchestrator.report.page import TEMPLATES

    def figures() -> list[Any]:
        from orchestrator.report.charts.tuned import before_and_after

        return [before_and_after(tuned)]

    drawn = pictures.draw(figures, as_png=True)
    rejected = [{"change": each.name, "value": each.value, "why": each.why} for each in tuned.rejected]
    html = TEMPLATES.get_template("tuned.html").render(
        name=name,
        block=_answer(tuned, name),
        drawn=drawn,
        rejected=Grid.of(rejected),
        warnings=tuned.warnings,
        version=__version__,
    )
    folder.write("report.html", plain(html).encode())
    drawn.store(folder, ["tune"])
    folder.write("tune.json", dumps(tuned.to_json()).encode() + b"\n")


def _answer(tuned: Tuned, name: str) -> Block:
    subject = plain(f"{name}, {counted(tuned.workers, 'worker')}")
    before, after = (rate(each, tuned.unit) for each in (tuned.before_samples_per_s, tuned.after_samples_per_s))
    suggested = [line for each in tuned.suggestions for line in _suggestion(each)]
    if suggested:
        suggested.insert(0, Line("Faster, but not proved to keep training the same, so not in the patch:"))
    if not tuned.changes:
        answer = "no change was proved both safe and faster" if suggested else "no change was found to be faster"
        return Block(subject, answer, (Line(f"the whole run: {before}"), *suggested))
    gain = with_interval(tuned.gain, tuned.gain_low, tuned.gain_high)
    lines = [Line(f"the whole run: {before} before, {after} after")]
    lines += [line for change in tuned.changes for line in _change(change, alone=len(tuned.changes) == 1)]
    if tuned.patch and tuned.patch_folder:
        diff = Folder(tuned.output).read("tune.patch").decode(errors="replace").splitlines()
        shown = [line for line in diff if line.startswith(("+", "-")) and not line.startswith(("+++ b/", "--- a/"))]
        lines.append(Line("The patch:"))
        lines += [Line(plain(line), "code", 1) for line in shown[:_MOST_PATCH_LINES]]
        home = os.path.relpath(tuned.patch_folder)
        command = f"patch -p1{f' -d {shlex.quote(home)}' * (home != '.')} < {shlex.quote(tuned.patch)}"
        lines += [Line("Apply it with:"), Line(plain(command), "code", 1)]
    for title, words in (("Set:", [f"{key}={value}" for key, value in tuned.env.items()]), ("Pass:", tuned.args)):
        lines += [Line(title), Line(plain(shlex.join(words)), "code", 1)] * bool(words)
    return Block(subject, f"{gain} with {counted(len(tuned.changes), 'change')}", (*lines, *suggested))


def _suggestion(each: Suggestion) -> Iterator[Line]:
    place = each.file and f"{each.file}:{each.line}"
    parts = [f"{each.name}={each.value}", place, with_interval(each.gain, each.gain_low, each.gain_high)]
    yield Line(plain(", ".join(filter(None, parts))), depth=1)
    yield Line(plain(f"Right only if {each.only_if}."), depth=2)
    if each.obstacle:
        yield Line(plain(f"Not proved, since {each.obstacle}."), "aside", 2)
    yield Line(plain(each.advice), "aside", 2)


def _change(change: Kept, alone: bool) -> Iterator[Line]:
    parts: list[Any] = [f"{change.name}={change.value}", change.file and f"{change.file}:{change.line}"]
    parts += [not alone and f"{with_interval(change.gain, change.gain_low, change.gain_high)} over the others alone"]
    yield Line(plain(", ".join(filter(None, [*parts, "changes the numerics" * change.changes_numerics]))), "good")
    yield from [Line(plain(change.advice), "aside", 1)] * bool(change.advice)
    if change.lines_to_add:
        yield Line("The patch cannot hold it. Add:", depth=1)
        yield from (Line(plain(line), "code", 2) for line in change.lines_to_add)
