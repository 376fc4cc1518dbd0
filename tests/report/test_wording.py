"""Every note that the package makes has a sentence, which needs just the values that the note is given."""

import ast
import inspect
import pickle
import string
from pathlib import Path

import orchestrator
from orchestrator.analysis.advice import Goal
from orchestrator.report.wording import is_warning, word, worded, wording_of
from orchestrator.results.stored_notes import note_of, would_not_fit
from orchestrator.spec.footprint import WOULD_NOT_FIT
from orchestrator.spec.note import Note

PACKAGE = Path(orchestrator.__file__).parent


def notes_made():
    """Yield the place, the code and the keywords of each `Note("area.name", ...)` in the package."""
    for file in PACKAGE.rglob("*.py"):
        source = file.read_text()
        if "orchestrator.spec.note" not in source:
            continue
        for call in ast.walk(ast.parse(source)):
            is_note = isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and call.func.id == "Note"
            if is_note and isinstance(call.args[0], ast.Constant):
                yield f"{file}:{call.lineno}", call.args[0].value, {keyword.arg for keyword in call.keywords}


def fault_in(code, keywords):
    try:
        wording = wording_of(code)
    except (KeyError, ImportError):
        return "has no wording"
    if None in keywords:  # The values are given as **values.
        return None
    if isinstance(wording, str):
        fields = {field for _, field, _, _ in string.Formatter().parse(wording) if field}
        missing = {field.partition(".")[0].partition("[")[0] for field in fields} - keywords
        return f"lacks {sorted(missing)}" if missing else None
    try:
        inspect.signature(wording).bind(**dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    return None


def test_every_code_has_wording_that_fits_its_values():
    faults = {f"{place} {code}": fault_in(code, keywords) for place, code, keywords in notes_made()}
    assert {place: fault for place, fault in faults.items() if fault} == {}


def test_a_note_is_a_value():
    note = Note("advice.too_close", share=0.05, other=1)
    assert note == Note("advice.too_close", other=1, share=0.05)
    assert len({note, pickle.loads(pickle.dumps(note))}) == 1
    assert note["share"] == 0.05


def test_a_note_is_worded_with_its_values():
    note = Note("advice.too_close", share=0.05)
    assert "within 5% of" in word(note)
    assert is_warning(note)


def test_an_answer_is_worded_throughout_and_keeps_its_codes():
    note = Note("advice.too_close", share=0.05)
    untouched = Goal(samples=1)
    answer = worded({"notes": (note,), "goal": untouched})
    assert answer["notes"] == (word(note),)
    assert answer["notes"][0].code == note.code
    assert answer["goal"] is untouched


def test_the_stored_sentence_on_a_rehearsals_link_is_recognised_on_reading():
    sentence = word(Note("trial.assumes_link_between_nodes", link="10Gbit"))
    assert note_of(sentence).code == "stored.link_between_nodes"


def test_the_stored_error_of_a_point_that_would_not_fit_is_recognised_on_reading():
    assert would_not_fit(f"{WOULD_NOT_FIT}: it needs about 9 GB, and a worker has 8 GB.")
    assert not would_not_fit(None)
