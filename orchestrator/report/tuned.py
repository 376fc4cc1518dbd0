"""Shows what `tune` found, in the terminal and as a page. Its notes may be `Note`s or already sentences."""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from rich.text import Text

from orchestrator import __version__
from orchestrator.analysis.labels import plain, rate, with_interval
from orchestrator.quantities import counted
from orchestrator.remedies.remedy import ALLOWABLE
from orchestrator.report import terminal
from orchestrator.report.document import dumps
from orchestrator.report.text import Block, Grid, Line
from orchestrator.report.wording import word, worded
from orchestrator.results.folder import Folder
from orchestrator.tuning.tuned import PATCH_FILE, Kept, Rejected, Suggestion, Tuned

_MOST_PATCH_LINES = 40
_NEVER_TIMED = ("tune.out_of_budget", "tune.not_allowed", "tune.not_safe")


def show(tuned: Tuned, name: str, *, as_json: bool) -> None:
    """Print the answer of `tune`."""
    tuned = worded(tuned)
    terminal.warn([word(warning) for warning in tuned.warnings])
    if as_json:
        print(dumps(tuned.to_json()))
        return
    console = terminal.standard_output()
    block = _answer(tuned, name)
    console.print(Text.assemble(f"{block.subject}:  ", (block.answer, "bold")))
    terminal.show_lines(console, block.lines)

    chosen = {change.name for change in tuned.changes} | {suggestion.name for suggestion in tuned.suggestions}
    rejections = [rejection for rejection in tuned.rejected if rejection.name not in chosen]
    remarks = [*_tried_in_vain(rejections), *_never_tried(rejections)]
    terminal.show_lines(console, [Line(plain(remark), "aside") for remark in remarks])


def write_report(tuned: Tuned, name: str, folder: Folder) -> None:
    """Write the answer of `tune` into its folder: as a page, a chart and JSON."""
    from orchestrator.report import pictures
    from orchestrator.report.page import TEMPLATES

    def figures() -> list[Any]:
        from orchestrator.report.charts.tuned import before_and_after

        return [before_and_after(tuned)]

    tuned = worded(tuned)
    drawn = pictures.draw(figures, as_png=True)
    rows = [{"change": rejection.name, "value": rejection.value, "why": rejection.why} for rejection in tuned.rejected]
    html = TEMPLATES.get_template("tuned.html").render(
        name=name,
        block=_answer(tuned, name),
        drawn=drawn,
        rejected=Grid.of(rows),
        warnings=tuned.warnings,
        version=__version__,
    )
    folder.write("report.html", plain(html).encode())
    drawn.store(folder, ["tune"])
    folder.write("tune.json", dumps(tuned.to_json()).encode() + b"\n")


def _tried_in_vain(rejections: Iterable[Rejected]) -> Iterator[str]:
    """Yield a sentence for each group of timed but rejected changes: no use, unconfirmed, or changing the results."""
    useless, unconfirmed, changing = set(), set(), set()
    for rejection in rejections:
        if rejection.why.code == "tune.unconfirmed":
            unconfirmed.add(rejection.name)
        elif rejection.why.code == "tune.changes_results":
            changing.add(rejection.name)
        elif rejection.why.code not in _NEVER_TIMED:
            useless.add(rejection.name)
    for heading, names in (
        ("Tried in vain", useless - unconfirmed - changing),
        ("Looked faster, but needs a larger --budget to confirm", unconfirmed),
        ("Faster, but not safe, since a seeded run ended otherwise", changing),
    ):
        if names:
            yield f"{heading}: {', '.join(sorted(names))}."


def _never_tried(rejections: Iterable[Rejected]) -> Iterator[str]:
    """Sum up the changes that were unsafe, by obstacle, and those that were not allowed, by what would allow them."""
    unsafe = defaultdict(list)
    not_allowed = defaultdict(list)
    for rejection in rejections:
        if rejection.why.code == "tune.not_safe":
            unsafe[rejection.why.values["obstacle"]].append(rejection.name)
        elif rejection.why.code == "tune.not_allowed":
            not_allowed[rejection.why.values["kind"]].append(rejection.name)
    for obstacle, names in unsafe.items():
        yield f"Not safe, since {obstacle}: {', '.join(names)}."
    for kind in ALLOWABLE:
        if kind in not_allowed:
            yield f"--allow {kind} would also try {', '.join(not_allowed[kind])}."


def _answer(tuned: Tuned, name: str) -> Block:
    """Return the headline, and under it the rates, the changes, how to apply them, and the suggestions."""
    subject = plain(f"{name}, {counted(tuned.workers, 'worker')}")
    before = rate(tuned.before_samples_per_s, tuned.unit)
    after = rate(tuned.after_samples_per_s, tuned.unit)
    if tuned.changes:
        gain = with_interval(tuned.gain, tuned.gain_low, tuned.gain_high)
        headline = f"{gain} with {counted(len(tuned.changes), 'change')}"
        lines = [Line(f"the whole run: {before} before, {after} after")]
    else:
        headline = _why_no_change(tuned)
        lines = [Line(f"the whole run: {before}")]
    for change in tuned.changes:
        lines += _change(change, alone=len(tuned.changes) == 1)
    lines += _patch(tuned)
    lines += _settings(tuned)
    if tuned.suggestions:
        lines.append(Line("Faster, but not proved to keep training the same, so not in the patch:"))
    for suggestion in tuned.suggestions:
        lines += _suggestion(suggestion)
    return Block(subject, headline, tuple(lines))


def _why_no_change(tuned: Tuned) -> str:
    """Return the headline of an answer without changes. It claims no more than was timed."""
    if tuned.suggestions:
        return "no change was proved both safe and faster"
    reasons = {rejection.why.code for rejection in tuned.rejected}
    if "tune.unconfirmed" in reasons:
        return "the budget ran out before a change was confirmed"
    if "tune.out_of_budget" in reasons:
        tried_some = reasons.difference(_NEVER_TIMED)
        return "the budget ran out before " + ("every change was tried" if tried_some else "any change was tried")
    if reasons.issubset(_NEVER_TIMED):
        return "nothing was tried, since no change that is safe and allowed applies to this job"
    return "no change was found to be faster"


def _patch(tuned: Tuned) -> Iterator[Line]:
    """Yield the lines that the patch changes, and the command that applies it."""
    if not tuned.patch or not tuned.patch_folder:
        return
    diff = Folder(tuned.output).read(PATCH_FILE).decode(errors="replace").splitlines()
    changed = [line for line in diff if line.startswith(("+", "-")) and not line.startswith(("+++ b/", "--- a/"))]
    yield Line("The patch:")
    for line in changed[:_MOST_PATCH_LINES]:
        yield Line(plain(line), "code", 1)
    command = ["patch", "-p1"]
    folder = os.path.relpath(tuned.patch_folder)
    if folder != ".":
        command += ["-d", folder]
    yield Line("Apply it with:")
    yield Line(plain(f"{shlex.join(command)} < {shlex.quote(tuned.patch)}"), "code", 1)


def _settings(tuned: Tuned) -> Iterator[Line]:
    """Yield the variables to set and the arguments to pass."""
    if tuned.env:
        yield Line("Set:")
        yield Line(plain(shlex.join(f"{name}={value}" for name, value in tuned.env.items())), "code", 1)
    if tuned.unset:
        yield Line("Unset:")
        yield Line(plain(" ".join(tuned.unset)), "code", 1)
    if tuned.args:
        yield Line("Pass:")
        yield Line(plain(shlex.join(tuned.args)), "code", 1)


def _change(change: Kept, alone: bool) -> Iterator[Line]:
    parts = _setting_and_place(change)
    if not alone:
        parts.append(f"{with_interval(change.gain, change.gain_low, change.gain_high)} over the others alone")
    if change.changes_numerics:
        parts.append("changes the numerics")
    yield Line(plain(", ".join(parts)), "good")
    if change.advice:
        yield Line(plain(word(change.advice)), "aside", 1)
    if change.lines_to_add:
        yield Line("The patch cannot hold it. Add:", depth=1)
    for line in change.lines_to_add:
        yield Line(plain(line), "code", 2)


def _suggestion(suggestion: Suggestion) -> Iterator[Line]:
    gain = with_interval(suggestion.gain, suggestion.gain_low, suggestion.gain_high)
    yield Line(plain(", ".join([*_setting_and_place(suggestion), gain])), depth=1)
    yield Line(plain(f"Right only if {word(suggestion.only_if)}."), depth=2)
    if suggestion.obstacle:
        yield Line(plain(f"Not proved, since {word(suggestion.obstacle)}."), "aside", 2)
    yield Line(plain(word(suggestion.advice)), "aside", 2)


def _setting_and_place(change: Kept | Suggestion) -> list[str]:
    parts = [f"without {change.name}" if change.value is None else f"{change.name}={change.value}"]
    if change.file:
        parts.append(f"{change.file}:{change.line}")
    return parts
