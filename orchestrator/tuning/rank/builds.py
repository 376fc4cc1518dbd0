"""Notes each call that builds something which a remedy can change, and makes a trial's edits to it."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from orchestrator.entry_points import Layer
from orchestrator.hooks.builders import Builder, Construction
from orchestrator.hooks.origins import CallSpan, Origin
from orchestrator.settings.watch import SettingsWatch
from orchestrator.spec.setting import Call
from orchestrator.spec.tuning import Built, Edit, Survey, Tuning, digest
from orchestrator.tuning.rank.proofs.program import Program, Running, users_modules


class Builds:
    """Records each loader, optimizer, wrapper or the like that the job builds, and applies the trial's edits."""

    def __init__(self, tuning: Tuning, home: Path, folder: Path, root: str) -> None:
        """`home` is the sweep's folder, `folder` the script's, and `root` what the file guard puts before both."""
        self.tuning = tuning
        if folder.is_relative_to(home):
            self.survey = Survey(folder=str(folder.relative_to(home)))
        else:
            self.survey = Survey(folder=str(folder).replace(root, ""))
        self.proofs: list[Callable[[Program], None]] = []
        """The functions that `prove` calls. Each adds its findings to the survey."""
        self.stacks: dict[str, list[Running]] = {}
        """The user's frames at the first `setup`, and at the first `step`."""
        self.settings: SettingsWatch | None = None
        self._folder = folder
        self._root = root
        self._by_origin: dict[Origin, Built] = {}

    def follow(self, builder: Builder, then: Callable[[Built, Construction], object] | None = None) -> None:
        """Hook a constructor, to record its arguments and apply this trial's edits. `then` runs after each call."""
        builder.before(Layer.TUNING, self._note_and_edit)
        if then:
            builder.after(Layer.TUNING, lambda construction: then(self.built(construction.origin), construction))

    def built(self, origin: Origin, called: str = "") -> Built:
        """Return the survey's record of what this origin builds, which is made on first use."""
        if origin not in self._by_origin:
            self._by_origin[origin] = Built(origin.kind, origin.number, called, self.call_at(origin.span))
            self.survey.built.append(self._by_origin[origin])
        return self._by_origin[origin]

    def call_at(self, span: CallSpan | None) -> Call | None:
        """Return a call's position with its file relative to the script's folder, and record the file's digest."""
        return Call(self._note_file(span.file), span.line, span.end_line, span.end_byte) if span else None

    def edits(self, kind: str, number: int) -> list[Edit]:
        return [edit for edit in self.tuning.edits if edit.kind == kind and edit.number == number]

    def run_statements(self, built: Built, model: Any = None) -> None:
        """Execute an object's edits that are statements and not arguments, with `model` in place of `{model}`."""
        for edit in self.edits(built.kind, built.number):
            if not edit.keyword:
                exec(f"{edit.imports}\n{edit.code.replace('{model}', 'model')}", {"model": model})

    def program(self) -> Program:
        """Parse the user's imported modules and the script itself into a `Program`."""
        namespaces = [running.frame.f_globals for stack in self.stacks.values() for running in stack]
        return Program([*users_modules(), *(names for names in namespaces if "__file__" in names)])

    def prove(self) -> None:
        """Run the proofs. Source that cannot be parsed leaves the survey without findings, so nothing is patched."""
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            program = self.program()
            for proof in self.proofs:
                proof(program)
            for file in program.files:  # A change to any of them may undo a proof.
                self._note_file(file)

    def _note_and_edit(self, construction: Construction) -> None:
        """Record a constructor's plain arguments as facts, then replace those that this trial's edits set."""
        built = self.built(construction.origin, construction.called)
        built.facts = plain_values(construction.given) | built.facts
        args, kwargs = construction.args, construction.kwargs
        first_position = 1 if construction.is_method else 0
        for edit in self.edits(built.kind, built.number):
            if edit.position is not None and first_position + edit.position < len(args):
                position = first_position + edit.position
                args[position] = value_of(edit, args[position])
            elif edit.keyword:
                kwargs[edit.keyword] = value_of(edit, kwargs.get(edit.keyword))

    def _note_file(self, path: str) -> str:
        """Return a file's path relative to the script's folder and, in a survey, record its digest."""
        file = os.path.relpath(path.replace(self._root, ""), str(self._folder).replace(self._root, ""))
        if self.tuning.survey and file not in self.survey.digests:
            with contextlib.suppress(OSError):
                self.survey.digests[file] = digest(Path(path).read_bytes())
        return file


def value_of(edit: Edit, old: Any = None) -> Any:
    """Evaluate an edit's code and return the argument's new value. `old` is what `{old}` stands for."""
    names = {"old": old}
    exec(edit.imports, names)
    return eval(edit.code.replace("{old}", "old"), names)


def plain_values(values: dict[str, Any]) -> dict[str, Any]:
    """Keep the numbers, booleans and Nones, which can be stored and hold no secret."""
    return {name: value for name, value in values.items() if isinstance(value, bool | int | float | None)}


def names_in(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """Yield each name that the frame's code can use, with its value: locals, attributes of `self`, then globals."""
    local_variables = dict(frame.f_locals)
    yield from local_variables.items()
    attributes = dict(getattr(local_variables.get("self"), "__dict__", {}))
    attributes |= attributes.get("_modules", {})  # A torch module keeps its submodules there.
    for name, value in attributes.items():
        yield f"self.{name}", value
    for name, value in list(frame.f_globals.items()):
        if name not in local_variables:
            yield name, value
