"""Finds where the user made a setting: in a call, on the command line, in a config file or elsewhere in the source."""

import ast
import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path

from orchestrator.hooks.call_source import call_at, tree_of
from orchestrator.hooks.origins import CallSpan
from orchestrator.secrets import Listing, redact, redact_lines
from orchestrator.spec.profile import LONGEST_LINE
from orchestrator.spec.setting import Call, Where

LARGEST_FILE_BYTES = 300_000
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".gin", ".env")
SHELL_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")


class Places:
    """Searches the files that a job has read. Make it once they have been, and it names them relative to `folder`."""

    def __init__(self, files: Iterable[str], folder: Path, as_user_knows: Callable[[str], str]) -> None:
        self._paths = list(dict.fromkeys(files))
        self._folder = as_user_knows(str(folder))
        self._as_user_knows = as_user_knows

    def of_argument(self, name: str, value: object, span: CallSpan | None) -> Where | None:
        """Return where an argument gets its value, or None if nothing of the user's mentions it.

        A value that is written out in the call is set there. Otherwise a flag outranks a config file, as it does in
        every parser, and that outranks the line that only passes the value on.
        """
        call = call_at(span) if span else None
        keyword = next((each for each in call.keywords if each.arg == name), None) if call else None
        in_call = self.at(span.file, keyword.lineno) if span and keyword else None
        if keyword and not _only_passes_on(keyword.value):
            return in_call
        assignment = rf"(?<![\w-]){re.escape(name)}['\"]?\s*[:=]\s*['\"]?(?i:{re.escape(str(value))})\b"
        from_outside = self.of_flag(name) or self.search(assignment, _CONFIG_SUFFIXES)
        return from_outside or in_call or self.search(assignment, (".py",))

    def of_flag(self, name: str) -> Where | None:
        """Return the flag that sets `name`, as argparse, Hydra or Lightning's CLI spell it, with its line if any."""
        spellings = re.compile(rf"(?:--|\+*(?=.*=))(?:[\w.-]+\.|no[-_])?{name.replace('_', '[-_]')}(?:=.*)?")
        for word in sys.argv[1:]:
            if spellings.fullmatch(word):
                flag = word.partition("=")[0]
                in_script = self.search(rf"{re.escape(flag)}(?![\w-])", SHELL_SUFFIXES)
                return in_script or Where(code=redact(word), flag=flag)
        return None

    def of_variable(self, name: str) -> Where:
        """Return the line that sets an environment variable. There is none if the job inherits it."""
        in_python = self.search(rf"\b{name}\b['\"]?\s*(\]\s*=[^=]|[,:=]\s*['\"])", (".py",))
        return in_python or self.search(rf"\b{name}\s*[=:]", (*SHELL_SUFFIXES, *_CONFIG_SUFFIXES)) or Where()

    def search(self, pattern: str, suffixes: tuple[str, ...]) -> Where | None:
        """Return the first line, in the files with these suffixes, that matches outside a comment."""
        matcher = re.compile(pattern)
        for path, number, text in self._lines:
            if path.endswith(suffixes) and matcher.search(text):
                return self.at(path, number)
        return None

    def at(self, path: str, line: int) -> Where:
        """Return a line of a file, without its secrets."""
        text = _text(path)
        lines = text.split("\n")
        if line > len(lines):
            code = ""
        elif path.endswith(".py"):
            code = Listing(text).line(line)
        else:
            [code] = redact_lines([redact(lines[line - 1])])
        return Where(self._relative(path), line, code.strip()[:LONGEST_LINE])

    def of_call(self, span: CallSpan | None) -> Where:
        return self.at(span.file, span.line) if span else Where()

    def call(self, span: CallSpan) -> Call:
        return Call(self._relative(span.file), span.line, span.end_line, span.end_byte)

    def _relative(self, path: str) -> str:
        return os.path.relpath(self._as_user_knows(path), self._folder)

    @cached_property
    def _lines(self) -> list[tuple[str, int, str]]:
        return list(self._read_lines())

    def _read_lines(self) -> Iterator[tuple[str, int, str]]:
        for path in self._paths:
            if path.endswith((".py", *_CONFIG_SUFFIXES, *SHELL_SUFFIXES)):
                for number, text in enumerate(_text(path).split("\n"), 1):
                    yield path, number, text.partition("#")[0]


def callee_at(span: CallSpan | None) -> str:
    """Return the last name of what the call at a span calls, such as `Trainer` for `L.Trainer(...)`."""
    call = call_at(span) if span else None
    return ast.unparse(call.func).rpartition(".")[2] if call else ""


def entered_call(span: CallSpan | None, word: str) -> CallSpan | None:
    """If a span is that of a `with`, return that of the call which it enters and whose name has `word` in it."""
    for node in ast.walk(tree_of(span.file)) if span else ():
        if span and isinstance(node, ast.With) and node.lineno <= span.line < node.body[0].lineno:
            for call in (item.context_expr for item in node.items):
                if isinstance(call, ast.Call) and word in ast.unparse(call.func):
                    return CallSpan(span.file, call.lineno, call.end_lineno or 0, call.end_col_offset or 0)
    return None


def _only_passes_on(expression: ast.expr) -> bool:
    """Return whether an expression only fetches a value, as `args.debug`, `cfg["debug"]` and `cfg.get("debug")` do."""
    if isinstance(expression, ast.Call):
        return isinstance(expression.func, ast.Attribute) and expression.func.attr == "get"
    return isinstance(expression, ast.Name | ast.Attribute | ast.Subscript)


def _text(path: str) -> str:
    """Return a file's text. A large one is data and not settings, and counts as empty."""
    with contextlib.suppress(OSError):
        if Path(path).is_file() and Path(path).stat().st_size <= LARGEST_FILE_BYTES:
            return Path(path).read_text(errors="replace")
    return ""
