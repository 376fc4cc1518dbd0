"""From a confirmed search to what the user must do: a patch, lines to add, variables and arguments."""

import ast
import contextlib
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from orchestrator.analysis.ratios import Ratio
from orchestrator.remedies import no_sync, patch
from orchestrator.remedies.remedy import Change, changed, lines_to_add
from orchestrator.remedies.table import REMEDIES
from orchestrator.secrets import redact, shown
from orchestrator.spec.tuning import PROVED, Call, Edit
from orchestrator.sweep.script_line import script_argv
from orchestrator.tuning.bench import Bench
from orchestrator.tuning.search import OutOfTime, Search
from orchestrator.tuning.tuned import Kept, Rejected, Suggestion, Tuned

PATCH = "tune.patch"


def answer(
    search: Search,
    confirmed: tuple[list[float], dict[str, Ratio], Ratio] | str,
    suggested: dict[str, Ratio],
    bench: Bench,
    rate: float,
) -> Tuned:
    space, folder = bench.space, bench.store.folder
    tuned = Tuned(str(folder), space.case.point.workers, bench.unit, rate, rate)
    if folder.exists(PATCH):
        folder.delete(PATCH)
    if not isinstance(confirmed, str):
        (before, after), shares, gain = confirmed
        changes, written = space.changes(search.best), bench.patch(search.best)
        keys = {key: value for change in changes for key, value in change.keys.items()}
        flags = [edit for edit in written.left if _is_flag(edit, bench)]
        left = [edit for edit in written.left if edit not in flags]
        tuned = replace(
            tuned,
            before_samples_per_s=before,
            after_samples_per_s=after,
            gain=gain.value,
            gain_low=gain.low or gain.value,
            gain_high=gain.high or gain.value,
            changes=tuple(_kept(change, shares[change.name], left, bench) for change in changes),
            env={key[4:]: shown(key, value) for key, value in keys.items() if key.startswith("env.")},
            args=tuple(map(redact, (*_arguments(changes, bench), *(word for edit in flags for word in _flag(edit))))),
        )
        if written.diff:
            folder.write(PATCH, written.diff)
            home = Path(bench.sweep.base_dir, space.diagnosis.survey.folder)
            tuned = replace(tuned, patch=f"{folder}/{PATCH}", patch_folder=str(home))
    chosen = {**search.best, **{name: search.promising[name] for name in suggested}}
    suggestions = [_suggestion(name, gain, search, bench) for name, gain in suggested.items()]
    tuned = replace(tuned, suggestions=tuple(sorted(suggestions, key=lambda each: -each.gain)))
    rejected = [
        Rejected(name, shown(name, value), search.in_vain.get((name, index), "not tried: the budget ran out"))
        for name, dimension in search.dimensions.items()
        for index, value in enumerate(dimension.values)
        if name not in chosen or ((name, index) in search.in_vain and chosen[name] != value)
    ]
    rejected += [
        Rejected(name, None, f"not tried: it needs --allow {kind}")
        for kind, names in space.not_allowed.items()
        for name in names
    ]
    return replace(tuned, rejected=(*rejected, *space.unsafe), warnings=tuple(dict.fromkeys(bench.warnings)))


def _kept(change: Change, share: Ratio, left: list[Edit], bench: Bench) -> Kept:
    name, remedy = change.name, None if change.name in bench.space.own else REMEDIES[change.name]
    numerics = bool(remedy and remedy.changes)
    if not remedy:  # The user's own value may change anything.
        numerics = True
        with contextlib.suppress(OutOfTime):
            numerics = bench.apart({name: change.value}, {}) != PROVED
    at = _place(change, bench)
    lines = [line for edit in change.edits if edit in left for line in _lines(edit, bench)]
    return Kept(
        name,
        shown(name, change.value),
        share.value,
        share.low,
        share.high,
        numerics,
        at.file if at else None,
        at.line if at else None,
        remedy.advice.format(value=change.value) if remedy else "",
        tuple(dict.fromkeys(lines)),
    )


def _suggestion(name: str, gain: Ratio, search: Search, bench: Bench) -> Suggestion:
    value, remedy, needs = search.promising[name], REMEDIES.get(name), search.dimensions[name].needs
    change = remedy.change(bench.space.case, value) if remedy else None
    at = _place(change, bench) if change else None
    if remedy and change and change.finding != PROVED:
        only_if, obstacle = remedy.condition.only_if, change.finding.why
    else:
        only_if = "a run of your own ends with the same weights as without it"
        obstacle = search.unchecked.get(name) or search.unchecked.get(needs or "", "")
    advice = remedy.advice.format(value=value) if remedy else ""
    if needs and needs not in search.best:
        advice += f" It needs {needs}, and its gain comes on top of that."
    file, line = (at.file, at.line) if at else (None, None)
    return Suggestion(name, shown(name, value), gain.value, gain.low, gain.high, file, line, only_if, obstacle, advice)


def _place(change: Change, bench: Bench) -> Call | None:
    return next((at for edit in change.edits if (at := patch.target(edit, bench.space.diagnosis.survey).at)), None)


def _lines(edit: Edit, bench: Bench) -> Iterator[str]:
    """For `no_sync` only the very line that was proved will do."""
    built = patch.target(edit, bench.space.diagnosis.survey)
    if built.facts.get("sync_when"):
        yield redact(f"{no_sync.line(built)}  # before the forward pass")
    else:
        yield from lines_to_add(edit)


def _arguments(changes: list[Change], bench: Bench) -> Iterator[str]:
    """For a script the words of its line that change, each with its flag. For a job, the flags of `run`."""
    line, point = bench.sweep.script, bench.space.case.point
    if not line:
        for key, value in (
            item for change in changes for item in change.keys.items() if not item[0].startswith("env.")
        ):
            yield from ("--set", f"{key}={value}")
        return
    old, new = script_argv(line, point), script_argv(line, changed(point, changes))
    for index, word in enumerate(new):
        if word != old[index]:
            flag = old[index - 1] if index and "=" not in word else ""
            yield from [flag, word] if flag.startswith("-") and "=" not in flag else [word]


def _is_flag(edit: Edit, bench: Bench) -> bool:
    """Hugging Face's parser takes each of its arguments from the command line."""
    return edit.kind == "hugging_face" and bool(patch.target(edit, bench.space.diagnosis.survey).facts["parsed"])


def _flag(edit: Edit) -> list[str]:
    return [f"--{edit.keyword}", shlex.quote(str(ast.literal_eval(edit.code)))]
