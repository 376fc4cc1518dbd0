"""Python source without its secrets: only literals and comments are withheld, so the code stays readable."""

import ast
import re
import warnings
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from orchestrator.secrets.literals import LiteralSecrets, secret_literals
from orchestrator.secrets.looks import random_parts
from orchestrator.secrets.marks import SHORTEST_SOUGHT, WITHHELD, mark, remember_values
from orchestrator.secrets.settings import in_settings
from orchestrator.secrets.text import redact_known

Span = tuple[int, int]
"""The start and the end of a secret, in characters."""

# A tree has no comments, and does not say where the quotes are in strings that stand side by side.
_COMMENT_OR_STRING = re.compile(
    r"(?P<comment>#[^\n]*)|(?P<formatted>\b[rR]?[fF][rR]?)?"
    r"(?:(?P<triple>'''|\"\"\")(?P<long>(?:\\.|[^\\])*?)(?P=triple)|(?P<quote>['\"])(?P<short>(?:\\.|[^\\\n])*?)(?P=quote))",
    re.DOTALL,
)
_OUTSIDE_FIELDS = re.compile(r"\{(?:[^{}]|\{[^{}]*\})*\}|(?P<text>[^{}]+)")
_SCHEME = re.compile(r"(?i)^(?:bearer|basic|token)(?: +|$)")
# What may stand before and after one line of a longer statement.
_COMPLETIONS = (
    *[("", after) for after in ("", " pass", ")", "))", "]", "}", "): pass", "\ndef f(): pass")],
    *[("f(", ")"), ("f(", ""), ("f(f(", ""), ("{", "}"), ("{", ""), ("def f(", "): pass"), ("def f(", " pass")],
)


class Listing:
    """Gives the lines of one Python file without their secrets. Making one also remembers those secrets."""

    def __init__(self, source: str) -> None:
        self._lines = source.split("\n")
        self._spans: dict[int, list[Span]] = defaultdict(list)
        starts = _line_starts(source)
        for start, end in find_in_sources([source])[0]:
            index = bisect_right(starts, start) - 1
            self._spans[index].append((start - starts[index], end - starts[index]))

    def __len__(self) -> int:
        return len(self._lines)

    def line(self, number: int) -> str:
        """Return a line, counted from 1, with a mark for each secret."""
        return _marked(self._lines[number - 1], self._spans[number - 1])

    def holds_secret(self, number: int) -> bool:
        line = self._lines[number - 1]
        return bool(self._spans[number - 1]) or redact_known(line) != line


def redact_lines(lines: Sequence[str]) -> list[str]:
    """Return separate lines of source, redacted without their files. A secret found in one is marked in all."""
    spans = {line: _remembered(line, _in_line(line)) for line in set(lines)}
    redacted = {line: _marked(line, its_spans) for line, its_spans in spans.items()}
    return [redacted[line] for line in lines]


def find_in_sources(sources: Sequence[str]) -> list[list[Span]]:
    """Remember the secrets in these Python sources, and return each one's spans. No span crosses a line's end."""
    trees = [_parse(source) for source in sources]
    literals = secret_literals([tree for tree in trees if tree])
    spans_of_sources = []
    for source, tree in zip(sources, trees, strict=True):
        if tree:
            spans = list(_in_tree(source, tree, literals))
        else:  # The traceback of a syntax error quotes a line too.
            spans = []
            for start, line in zip(_line_starts(source), source.split("\n"), strict=False):
                spans += _shifted(_in_line(line), start)
        spans_of_sources.append(_remembered(source, spans))
    return spans_of_sources


def _in_tree(source: str, tree: ast.AST, literals: dict[ast.expr, LiteralSecrets]) -> Iterator[Span]:
    """Yield where the secrets of a parsed source stand: those in its literals, and then those in its comments."""
    tokens = list(_COMMENT_OR_STRING.finditer(source))
    yield from _in_literals(source, tree, literals, tokens)
    for token in tokens:
        yield from _in_comment(token)


def _in_literals(
    source: str, tree: ast.AST, literals: dict[ast.expr, LiteralSecrets], tokens: list[re.Match[str]]
) -> Iterator[Span]:
    """Yield where the tree's secret literals stand. `tokens` are the source's strings and comments, in order."""
    line_starts = _line_starts(source)
    token_ends = [token.end() for token in tokens]
    for node in ast.walk(tree):
        if not (isinstance(node, ast.expr) and node in literals and node.end_lineno and node.end_col_offset):
            continue
        secrets = literals[node]
        remember_values(_SCHEME.sub("", value.strip()) for value in secrets.values)
        start = _offset(source, line_starts, node.lineno, node.col_offset)
        end = _offset(source, line_starts, node.end_lineno, node.end_col_offset)
        spelled = source[start:end]
        if not secrets.is_whole and all(value in spelled for value in secrets.values):
            yield from _shifted(_occurrences(spelled, secrets.values), start)
        elif isinstance(node, ast.Constant) and isinstance(node.value, int):
            yield start, end
        else:  # All of it is secret, or escapes hide which part is: withhold all that stands between its quotes.
            for token in tokens[bisect_right(token_ends, start) : bisect_right(token_ends, end + 2)]:
                if token.start() < end:
                    yield from _contents(token)


def _offset(source: str, line_starts: list[int], line: int, column_bytes: int) -> int:
    """Convert a syntax tree's position, whose column counts UTF-8 bytes, to an index into the source."""
    line_start = line_starts[line - 1]
    before = source[line_start : line_starts[line]].encode(errors="replace")[:column_bytes]
    return line_start + len(before.decode(errors="replace"))


def _in_comment(token: re.Match[str]) -> list[Span]:
    """Return the spans of the secrets in a comment token, or none if the token is a string."""
    comment = (token["comment"] or "").lstrip("# ")
    if not comment:
        return []
    spans = _occurrences(comment, in_settings(comment, prose=True))
    if "'" in comment or '"' in comment:  # It may be code that was put aside.
        spans += _in_line(comment.partition(" #")[0])
    return _shifted(spans, token.end() - len(comment))


def _in_line(line: str) -> list[Span]:
    """Return the spans of the secrets in one line, read as code if it can be made to parse, and else as text."""
    code = line.strip().removesuffix("\\")
    indent = len(line) - len(line.lstrip())
    for before, after in _COMPLETIONS:
        statement = before + code + after
        tree = _parse(statement)
        if tree and ("'" in code or '"' in code or "#" in code):
            return _shifted(list(_in_tree(statement, tree, secret_literals([tree]))), indent - len(before))
        if tree:  # It is plain code, or the middle of a long string.
            return _occurrences(line, set(random_parts(line)))
    return _occurrences(line, in_settings(line, prose=True))


def _contents(token: re.Match[str]) -> Iterator[Span]:
    """Yield the spans between a string token's quotes, leaving out the fields of an f-string."""
    if token["comment"]:
        return
    start, end = token.span("long" if token["triple"] else "short")
    if token["formatted"]:
        yield from (part.span() for part in _OUTSIDE_FIELDS.finditer(token.string, start, end) if part["text"])
    else:
        yield start, end


def _remembered(source: str, spans: list[Span]) -> list[Span]:
    """Split the spans by line, remember each piece's source text as a secret, and return the pieces' spans.

    A traceback quotes a secret as the source spells it.
    """
    pieces = []
    for start, end in spans:
        for piece in re.compile(r"\S(?:.*\S)?").finditer(source, start, end):
            secret = _SCHEME.sub("", piece[0])
            if not re.search(r"\w", secret) or WITHHELD.search(secret):
                continue
            first, last = piece.end() - len(secret), piece.end()
            pieces.append((first, last))
            quoted = source[max(0, first - 1) : last + 1]
            is_quoted = quoted[0] == quoted[-1] and quoted[0] in "'\""
            remember_values([quoted if len(secret) < SHORTEST_SOUGHT and is_quoted else secret])
    return pieces


def _marked(line: str, spans: list[Span]) -> str:
    """Return the line with a mark in place of each span, and of each secret that is known from elsewhere."""
    pieces, done = [], 0
    for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
        if end > done:
            pieces += [line[done:start], mark(line[start:end])]
            done = end
    return redact_known("".join(pieces) + line[done:])


def _parse(source: str) -> ast.AST | None:
    with warnings.catch_warnings(action="ignore"):  # The user's own Python says what is wrong with the source.
        try:
            return ast.parse(source)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None


def _occurrences(text: str, values: set[str]) -> list[Span]:
    return [match.span() for value in values for match in re.finditer(re.escape(value), text)]


def _shifted(spans: list[Span], by: int) -> list[Span]:
    return [(start + by, end + by) for start, end in spans]


def _line_starts(source: str) -> list[int]:
    return [0, *accumulate(len(line) + 1 for line in source.split("\n"))]
