"""Notes each call that builds something which a remedy can change, and makes a trial's edits to it."""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from orchestrator.patching import around
from orchestrator.profiling import stacks
from orchestrator.spec.tuning import Built, Call, Edit, Survey, Tuning, digest
from orchestrator.tuning.rank.proofs.program import Program, Running, users_modules

PLAIN = (bool, int, float, type(None))


class Builds:
    def __init__(self, tuning: Tuning, home: Path, folder: Path, root: str) -> None:
        self.tuning, self._folder = tuning, folder
        inside = folder.is_relative_to(home)
        self.survey = Survey(folder=str(folder.relative_to(home)) if inside else str(folder).replace(root, ""))
        self._root = root
        self.proofs: list[Callable[[Program], None]] = []
        """Each adds its findings to the survey."""
        self.stacks: dict[str, list[Running]] = {}
        """The user's frames at the first `setup`, and at the first `step`."""

    def program(self) -> Program:
        started = [each.frame.f_globals for stack in self.stacks.values() for each in stack]
        return Program([*users_modules(), *(space for space in started if "__file__" in space)])

    def prove(self) -> None:
        """Run the proofs. Source that cannot be parsed leaves the survey without findings, so nothing is patched."""
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            program = self.program()
            for proof in self.proofs:
                proof(program)
            for file in program.files:  # A change to any of them may undo a proof.
                self._note_file(file)

    def here(self, kind: str, called: str = "") -> Built:
        """What the user's present call builds."""
        at = self.call_in(next(iter(frames()), None))
        alike = self.survey.of(kind)
        if not (built := next((each for each in alike if each.at == at), None)):
            self.survey.built.append(built := Built(kind, len(alike), called, at))
        return built

    def call_in(self, frame: FrameType | None) -> Call | None:
        place = frame and inspect.getframeinfo(frame, 0).positions
        if not (frame and place and place.lineno and place.end_lineno):
            return None
        return Call(
            self._note_file(frame.f_code.co_filename), place.lineno, place.end_lineno, place.end_col_offset or 0
        )

    def _note_file(self, path: str) -> str:
        """Keep a file's digest, and return its name from the script's folder."""
        file = os.path.relpath(path.replace(self._root, ""), str(self._folder).replace(self._root, ""))
        if self.tuning.survey and file not in self.survey.digests:
            with contextlib.suppress(OSError):
                self.survey.digests[file] = digest(Path(path).read_bytes())
        return file

    def edits(self, built: Built) -> list[Edit]:
        return [edit for edit in self.tuning.edits if (edit.kind, edit.number) == (built.kind, built.number)]

    def run_statements(self, built: Built, model: Any = None) -> None:
        for edit in self.edits(built):
            if not edit.keyword:
                exec(f"{edit.imports}\n{edit.code.replace('{model}', 'model')}", {"model": model})

    def value(self, edit: Edit, old: Any = None) -> Any:
        names = {"old": old}
        exec(edit.imports, names)
        return eval(edit.code.replace("{old}", "old"), names)

    def watch(
        self,
        kind: str,
        owner: Any,
        name: str = "__init__",
        then: Callable[[Built, Any, dict[str, Any]], object] | None = None,
        same_as: Callable[[dict[str, Any]], Built | None] = lambda _: None,
    ) -> None:
        """`then` gets the object, and its arguments by name. `same_as` knows a library's copy of the user's object."""
        method = inspect.isclass(owner)

        def call(original: Any, /, *given: Any, **named: Any) -> Any:
            arguments = _by_name(original, given, named)
            built = same_as(arguments) or self.here(kind, type(given[0]).__name__ if name == "__init__" else name)
            built.facts = {key: value for key, value in arguments.items() if isinstance(value, PLAIN)} | built.facts
            args = list(given)
            for edit in self.edits(built):
                if edit.position is not None and edit.position + method < len(args):
                    args[edit.position + method] = self.value(edit, args[edit.position + method])
                elif edit.keyword:
                    named[edit.keyword] = self.value(edit, named.get(edit.keyword))
            result = original(*args, **named)
            if then:
                then(built, args[0], arguments)
            return result

        around(owner, name, call)


def frames() -> list[FrameType]:
    """The user's, the innermost first."""
    return stacks.own(stacks.outward(inspect.currentframe()))


def names_in(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """What that frame's code can refer to."""
    yield from list(frame.f_locals.items())
    own = vars(frame.f_locals["self"]) if hasattr(frame.f_locals.get("self"), "__dict__") else {}
    yield from ((f"self.{name}", value) for name, value in (own | own.get("_modules", {})).items())
    yield from ((name, value) for name, value in list(frame.f_globals.items()) if name not in frame.f_locals)


def _by_name(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    with contextlib.suppress(TypeError, ValueError):  # The call itself will say what is wrong with it.
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments | bound.kwargs
    return {}
