"""One file of the user's, and the few edits that remedies make to it. LibCST keeps all else byte for byte."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import libcst as cst
import libcst.matchers as m
from libcst.metadata import MetadataWrapper, ParentNodeProvider, PositionProvider, QualifiedNameProvider

from orchestrator.spec.tuning import Call, digest

_TIGHT = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


class Unsafe(Exception):
    """The edit cannot be written with certainty."""


class Source(cst.CSTTransformer):
    def __init__(self, original: bytes) -> None:
        self.original = original
        self._tree = MetadataWrapper(cst.parse_module(original))
        self.positions, self.parents = self._tree.resolve(PositionProvider), self._tree.resolve(ParentNodeProvider)
        self._arguments: dict[cst.CSTNode, list[Callable[[cst.Call], cst.Call]]] = defaultdict(list)
        self._around: dict[cst.CSTNode, tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
        self._imported: list[cst.CSTNode] = []

    @classmethod
    def read(cls, path: Path, expected: str | None) -> "Source":
        try:
            source = cls(path.read_bytes())
        except (OSError, ValueError, SyntaxError, cst.ParserSyntaxError):
            raise Unsafe from None
        if digest(source.original) != expected or source.patched() != source.original:
            raise Unsafe
        return source

    def patched(self) -> bytes:
        return self._tree.module.visit(self).bytes

    def code(self, node: cst.CSTNode) -> str:
        return self._tree.module.code_for_node(node)

    def call(self, at: Call) -> cst.Call:
        line = self._tree.module.code.replace("\r\n", "\n").split("\n")[at.end_line - 1]
        end = (at.end_line, len(line.encode()[: at.end_byte].decode(errors="replace")))
        for node in m.findall(self._tree.module, m.Call()):
            if (self.positions[node].end.line, self.positions[node].end.column) == end:
                return cst.ensure_type(node, cst.Call)
        raise Unsafe

    def names_of(self, call: cst.Call) -> set[str]:
        """What is called, as written and as imported."""
        imported: Any = self._tree.resolve(QualifiedNameProvider)[call.func]
        names = [self.code(call.func), *(each.name for each in (imported() if callable(imported) else imported))]
        return {name.rpartition(".")[2] for name in names}

    def statements(self, node: cst.CSTNode) -> Iterator[cst.BaseStatement]:
        """Those that hold it, the innermost first."""
        while parent := self.parents.get(node):
            if isinstance(node, cst.BaseStatement) and isinstance(parent, cst.IndentedBlock | cst.Module):
                yield node
            node = parent

    def assigned_to(self, call: cst.Call) -> str:
        assignment = self.parents[call]
        if not (isinstance(assignment, cst.Assign) and isinstance(self.parents[assignment], cst.SimpleStatementLine)):
            raise Unsafe
        return self.code(assignment.targets[0].target)

    def insert(self, beside: cst.CSTNode, code: str, after: bool = False) -> None:
        self._around[next(self.statements(beside))][after].extend(cst.parse_module(f"{code}\n").body)

    def need(self, call: cst.Call, wanted: Any) -> None:
        """Imports it just before the top-level statement that needs it: the order of imports can matter."""
        top, name = list(self.statements(call))[-1], _bound(wanted.body[0].names[0])
        earlier = [*self._tree.module.body[: self._tree.module.body.index(top)], *self._around[top][0]]
        lines = [line for line in earlier if isinstance(line, cst.SimpleStatementLine)]
        if not any(_bound(alias) == name for line in lines for alias in m.findall(line, m.ImportAlias())):
            self._around[top][0].insert(0, wanted)

    def set_argument(self, call: cst.Call, keyword: str, position: int | None, code: str) -> None:
        if position is not None and any(each.star == "*" for each in call.args):
            raise Unsafe
        if "{old}" in code and _index(call, keyword, position) is None:
            raise Unsafe

        def edit(now: cst.Call) -> cst.Call:
            args, index = list(now.args), _index(now, keyword, position)
            old = "" if index is None else self.code(args[index].value)
            simple = index is None or isinstance(args[index].value, cst.Name | cst.Attribute | cst.Call | cst.Subscript)
            value = cst.parse_expression(code.replace("{old}", old if simple else f"({old})"))
            unpacked = [number for number, each in enumerate(args) if each.star == "**"]
            if index is not None:
                args[index] = args[index].with_changes(value=value)
            elif len(unpacked) > 1:
                args = _appended(now, cst.Arg(value, cst.Name(keyword), _TIGHT))
            elif unpacked:  # It may hold the same keyword.
                given = args[unpacked[0]].value
                merged = (
                    given if m.matches(given, m.Call(m.Name("dict"))) else cst.Call(cst.Name("dict"), [cst.Arg(given)])
                )
                kept = [each for each in merged.args if not (each.keyword and each.keyword.value == keyword)]  # type: ignore[attr-defined]
                merged = merged.with_changes(args=[*kept, cst.Arg(value, cst.Name(keyword), _TIGHT)])
                args[unpacked[0]] = args[unpacked[0]].with_changes(value=merged)
            else:
                args = _appended(now, cst.Arg(value, cst.Name(keyword), _TIGHT))
            return now.with_changes(args=args)

        self._arguments[call].append(edit)

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        for edit in self._arguments.get(original_node, ()):
            updated_node = edit(updated_node)
        before, after = self._around.get(original_node, ([], []))
        if before:  # Blank lines stay above what is added, and comments with what they describe.
            lines = list(updated_node.leading_lines)
            blank = max((number + 1 for number, line in enumerate(lines) if not line.comment), default=0)
            before = [before[0].with_changes(leading_lines=lines[:blank]), *before[1:]]
            updated_node = updated_node.with_changes(leading_lines=lines[blank:])
        return cst.FlattenSentinel([*before, updated_node, *after]) if before or after else updated_node


def _index(call: cst.Call, keyword: str, position: int | None) -> int | None:
    for number, each in enumerate(call.args):
        if each.keyword.value == keyword if each.keyword else number == position and not each.star:
            return number
    return None


def _appended(call: cst.Call, new: cst.Arg) -> list[cst.Arg]:
    """Where each argument has a line of its own, so does the new one."""
    if not call.args:
        return [new]
    *others, last = call.args
    between = others[-1].comma if others else cst.Comma(whitespace_after=call.whitespace_before_args)
    gap = between.whitespace_after if isinstance(between, cst.Comma) else None
    ending = last.comma.whitespace_after if isinstance(last.comma, cst.Comma) else last.whitespace_after_arg
    if not (isinstance(gap, cst.ParenthesizedWhitespace) and isinstance(ending, cst.ParenthesizedWhitespace)):
        moved = new.with_changes(comma=last.comma, whitespace_after_arg=last.whitespace_after_arg)
        return [
            *others,
            last.with_changes(comma=cst.MaybeSentinel.DEFAULT, whitespace_after_arg=cst.SimpleWhitespace("")),
            moved,
        ]
    # A comment stays on the line that it was on.
    comma = cst.Comma(whitespace_after=ending.with_changes(last_line=gap.last_line))
    closing = ending.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=())
    trailing = isinstance(last.comma, cst.Comma)
    new = (
        new.with_changes(comma=cst.Comma(whitespace_after=closing))
        if trailing
        else new.with_changes(whitespace_after_arg=closing)
    )
    return [*others, last.with_changes(comma=comma, whitespace_after_arg=cst.SimpleWhitespace("")), new]


def _bound(alias: Any) -> str:
    return str(alias.evaluated_alias or alias.evaluated_name.partition(".")[0])
