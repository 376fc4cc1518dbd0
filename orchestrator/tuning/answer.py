"""From a confirmed search to what the user must do: a patch, lines to add, variables and arguments."""

import ast
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.analysis.ratios import Ratio
from orchestrator.remedies import no_sync, patch
from orchestrator.remedies.edits import lines_to_add
from orchestrator.remedies.remedy import Change
from orchestrator.results.folder import Folder
from orchestrator.runner.dispatcher import BudgetSpent
from orchestrator.secrets import redact, shown
from orchestrator.spec.launch import UNSET
from orchestrator.spec.note import Note
from orchestrator.spec.setting import Call, Where
from orchestrator.spec.tuning import PROVED, Edit, Survey
from orchestrator.sweep.script_line import script_argv
from orchestrator.tuning.bench import Baseline, Bench
from orchestrator.tuning.candidates import Candidate
from orchestrator.tuning.confirmation import Confirmed
from orchestrator.tuning.experiments.notes import fix_for
from orchestrator.tuning.seeded import PASSED
from orchestrator.tuning.space import Space
from orchestrator.tuning.standings import Standings
from orchestrator.tuning.tuned import PATCH_FILE, Kept, Rejected, Suggestion, Tuned


def answer(
    bench: Bench,
    folder: Folder,
    baseline: Baseline,
    standings: Standings,
    confirmed: Confirmed | None,
    suggested: Mapping[str, Ratio],
) -> Tuned:
    """Return the result of `tune`, and write its patch into the folder in place of any earlier one.

    `confirmed` is None if no change held up. `suggested` has the gains of the unproved changes, by name.
    """
    space = bench.space
    suggestions = [_suggestion(name, gain, standings, space) for name, gain in suggested.items()]
    warnings: list[Note | str] = list(dict.fromkeys(baseline.warnings))
    if not standings.finished:
        warnings.append(Note("tune.search_cut_short", folder=str(folder)))
    unchanged = Tuned(
        output=str(folder),
        workers=space.case.point.workers,
        unit=baseline.unit,
        before_samples_per_s=baseline.rate,
        after_samples_per_s=baseline.rate,
        rejected=(*_rejected(standings, suggested), *space.not_allowed, *space.unsafe),
        warnings=tuple(warnings),
        suggestions=tuple(sorted(suggestions, key=lambda suggestion: -suggestion.gain)),
        basis=space.case.point.basis,
    )
    if folder.exists(PATCH_FILE):
        folder.delete(PATCH_FILE)
    if not confirmed:
        return unchanged
    return _with_changes(unchanged, standings.best, confirmed, bench, folder)


def _with_changes(unchanged: Tuned, best: Candidate, confirmed: Confirmed, bench: Bench, folder: Folder) -> Tuned:
    """Add the confirmed changes to an answer, with their gains and the ways to apply them."""
    survey = bench.space.survey
    changes = bench.space.changes(best)
    written = bench.patch(best)
    flags = [edit for edit in written.left if _is_flag(edit, survey)]
    by_hand = [edit for edit in written.left if edit not in flags]
    tuned = replace(
        unchanged,
        before_samples_per_s=confirmed.rate_before,
        after_samples_per_s=confirmed.rate_after,
        gain=confirmed.gain.value,
        gain_low=confirmed.gain.low or confirmed.gain.value,
        gain_high=confirmed.gain.high or confirmed.gain.value,
        changes=tuple(_kept(change, confirmed.gain_by_change[change.name], by_hand, bench) for change in changes),
        env=_variables(changes),
        unset=tuple(key.removeprefix("env.") for key, value in _keys(changes).items() if value == UNSET),
        args=_arguments(best, flags, bench),
    )
    if not written.diff:
        return tuned
    folder.write(PATCH_FILE, written.diff)
    return replace(tuned, patch=f"{folder}/{PATCH_FILE}", patch_folder=str(Path(bench.sweep.base_dir, survey.folder)))


def _rejected(standings: Standings, suggested: Collection[str]) -> Iterator[Rejected]:
    """Yield, with a reason, each value of a setting that was neither kept nor suggested.

    For a setting that was, yield only its other values that were tried and rejected.
    """
    chosen = {**standings.best, **{name: standings.promising[name] for name in suggested}}
    for choice in standings.dimensions.choices():
        value = standings.dimensions.value(choice)
        why = standings.rejected.get(choice)
        if choice.name not in chosen or (why and value != chosen[choice.name]):
            yield Rejected(choice.name, shown(choice.name, value), why or Note("tune.out_of_budget"))


def _kept(change: Change, gain: Ratio, by_hand: Sequence[Edit], bench: Bench) -> Kept:
    """Describe a confirmed change for the user. `by_hand` are the edits that the patch could not hold."""
    survey = bench.space.survey
    remedy = bench.space.remedy(change.name)
    place = _place(change, bench.space)
    lines: list[str] = []
    for edit in change.edits:
        if edit in by_hand and not bench.space.setting(change.name):
            lines += _lines(edit, survey)
    return Kept(
        name=change.name,
        value=shown(change.name, change.value),
        gain=gain.value,
        gain_low=gain.low,
        gain_high=gain.high,
        changes_numerics=bool(remedy.changes) if remedy else _alters_a_seeded_run(change, bench),
        file=place.file if place else None,
        line=place.line if place else None,
        advice=_advice(change, bench.space),
        lines_to_add=tuple(dict.fromkeys(lines)),
    )


def _alters_a_seeded_run(change: Change, bench: Bench) -> bool:
    """Return whether a value from the user's lists fails to reproduce the seeded run, or time ran out to check."""
    try:
        return bench.compare_seeded({change.name: change.value}) != PASSED
    except BudgetSpent:
        return True


def _suggestion(name: str, gain: Ratio, standings: Standings, space: Space) -> Suggestion:
    """Describe a faster but unproved change for the user, with the condition under which it is right."""
    value = standings.promising[name]
    remedy = space.remedy(name)
    change = space.change(name, value)
    needs = standings.dimensions[name].needs

    only_if: Note | str
    obstacle: Note | str
    if remedy and change.finding != PROVED:
        only_if = remedy.condition.only_if
        obstacle = change.finding.why
    else:  # Nothing speaks against it, but no seeded run could vouch for it, or for the change that it needs.
        only_if = Note("tune.check_it_yourself")
        obstacle = standings.unchecked.get(name) or standings.unchecked.get(needs or "") or ""

    advice = _advice(change, space)
    if needs and needs not in standings.best:
        advice = Note("tune.advice_with_need", advice=advice, needs=needs)
    place = _place(change, space)
    return Suggestion(
        name=name,
        value=shown(name, value),
        gain=gain.value,
        gain_low=gain.low,
        gain_high=gain.high,
        file=place.file if place else None,
        line=place.line if place else None,
        only_if=only_if,
        obstacle=obstacle,
        advice=advice,
    )


def _advice(change: Change, space: Space) -> Note | str:
    setting = space.setting(change.name)
    if setting:
        return Note("settings.as_advice", fix=fix_for(setting))
    remedy = space.remedy(change.name)
    return remedy.advice.format(value=change.value) if remedy else ""


def _place(change: Change, space: Space) -> Call | Where | None:
    """Return where the setting that a change resets is made, or else the first call in the source that it edits."""
    setting = space.setting(change.name)
    if setting:
        return setting.where
    places = [patch.target(edit, space.survey).at for edit in change.edits]
    return next((place for place in places if place), None)


def _lines(edit: Edit, survey: Survey) -> list[str]:
    """Return the lines that the user must add. For `no_sync`, only the very line that was proved will do."""
    built = patch.target(edit, survey)
    if built.facts.get("sync_when"):
        return [redact(f"{no_sync.line(built)}  # before the forward pass")]
    return list(lines_to_add(edit))


def _keys(changes: Sequence[Change]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for change in changes:
        keys |= change.keys
    return keys


def _variables(changes: Sequence[Change]) -> dict[str, str]:
    keys = {key: value for key, value in _keys(changes).items() if value != UNSET}
    return {key.removeprefix("env."): shown(key, value) for key, value in keys.items() if key.startswith("env.")}


def _arguments(best: Candidate, flags: Sequence[Edit], bench: Bench) -> tuple[str, ...]:
    """Return the arguments that apply `best`: a script's changed words, or a job's `--set`s, and then `flags`.

    `flags` are the edits that Hugging Face's parser takes from the command line.
    """
    space = bench.space
    words = []
    if bench.sweep.script:
        old_line = script_argv(bench.sweep.script, space.case.point)
        new_line = script_argv(bench.sweep.script, space.point(best))
        words += _changed_words(old_line, new_line)
    else:
        for key, value in _keys(space.changes(best)).items():
            if not key.startswith("env."):
                words += ["--set", f"{key}={value}"]
    for edit in flags:
        words += [f"--{edit.keyword}", shlex.quote(str(ast.literal_eval(edit.code)))]
    return tuple(redact(word) for word in words)


def _changed_words(old: Sequence[str], new: Sequence[str]) -> list[str]:
    """Return the words in which two command lines differ, each after the flag that it is the value of."""
    words = []
    for index, word in enumerate(new):
        if word == old[index]:
            continue
        previous = old[index - 1] if index else ""
        if previous.startswith("-") and "=" not in previous and "=" not in word:
            words.append(previous)
        words.append(word)
    return words


def _is_flag(edit: Edit, survey: Survey) -> bool:
    """Tell whether an edit is to an argument that Hugging Face's parser takes from the command line."""
    return edit.kind == "hugging_face" and bool(patch.target(edit, survey).facts["parsed"])
