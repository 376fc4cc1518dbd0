"""One file of the user's, and the few edits that remedies make to it. LibCST keeps all else byte for byte."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import libcst as cst
import libcst.matchers as m
from libcst.metadata import MetadataWrapper, ParentNodeProvider, PositionProvider, QualifiedNameProvider

from orchestrator.remedies.arguments import index_of, with_argument
from orchestrator.spec.setting import Call
from orchestrator.spec.tuning import digest


class Unsafe(Exception):
    """The edit cannot be written with certainty."""


class Source(cst.CSTTransformer):
    """A parsed file. Edits are noted against the nodes of its original tree, and `patched` applies them all."""

    def __init__(self, original: bytes) -> None:
        self.original = original
        self._tree = MetadataWrapper(cst.parse_module(original))
        self._positions = self._tree.resolve(PositionProvider)
        self._parents = self._tree.resolve(ParentNodeProvider)
        self._call_edits: dict[cst.CSTNode, list[Callable[[cst.Call], cst.Call]]] = defaultdict(list)
        self._dropped: set[cst.CSTNode] = set()
        self._before: dict[cst.CSTNode, list[Any]] = defaultdict(list)
        self._after: dict[cst.CSTNode, list[Any]] = defaultdict(list)

    @classmethod
    def read(cls, path: Path, surveyed_digest: str | None) -> "Source":
        """Parse a file. Raise `Unsafe` if that fails, it has changed since the survey, or it does not round-trip."""
        try:
            source = cls(path.read_bytes())
        except (OSError, ValueError, SyntaxError, cst.ParserSyntaxError):
            raise Unsafe from None
        if digest(source.original) != surveyed_digest or source.patched() != source.original:
            raise Unsafe
        return source

    def patched(self) -> bytes:
        return self._tree.module.visit(self).bytes

    def code(self, node: cst.CSTNode) -> str:
        return self._tree.module.code_for_node(node)

    def call(self, at: Call) -> cst.Call:
        """Return the call node whose closing bracket is at `at`, or raise `Unsafe`."""
        line = self._tree.module.code.replace("\r\n", "\n").split("\n")[at.end_line - 1]
        column = len(line.encode()[: at.end_byte].decode(errors="replace"))  # Python counts bytes, LibCST characters.
        for node in m.findall(self._tree.module, m.Call()):
            end = self._positions[node].end
            if end.line == at.end_line and end.column == column:
                return cst.ensure_type(node, cst.Call)
        raise Unsafe

    def names_of(self, call: cst.Call) -> set[str]:
        """Return the name of what is called, as it is written and as it was imported."""
        imported: Any = self._tree.resolve(QualifiedNameProvider)[call.func]
        if callable(imported):  # LibCST resolves names lazily.
            imported = imported()
        paths = [self.code(call.func), *(qualified.name for qualified in imported)]
        return {path.rpartition(".")[2] for path in paths}

    def statements(self, node: cst.CSTNode) -> Iterator[cst.BaseStatement]:
        """Yield the statements that hold a node, the innermost first."""
        while node in self._parents:
            parent = self._parents[node]
            if isinstance(node, cst.BaseStatement) and isinstance(parent, cst.IndentedBlock | cst.Module):
                yield node
            node = parent

    def assigned_to(self, call: cst.Call) -> str:
        """Return the `target` of `target = call(...)`. Raise `Unsafe` if the call is used in any other way."""
        assignment = self._parents[call]
        if isinstance(assignment, cst.Assign) and isinstance(self._parents[assignment], cst.SimpleStatementLine):
            return self.code(assignment.targets[0].target)
        raise Unsafe

    def insert(self, beside: cst.CSTNode, code: str, after: bool = False) -> None:
        """Insert code before or after the statement that holds a node."""
        inserted = self._after if after else self._before
        inserted[next(self.statements(beside))] += cst.parse_module(f"{code}\n").body

    def add_import(self, call: cst.Call, code: str) -> None:
        """Insert an import, unless its name is imported already.

        It goes just before the top-level statement that holds the call, since the order of imports can matter.
        """
        wanted = cst.parse_statement(code)
        top = list(self.statements(call))[-1]
        body = self._tree.module.body
        earlier = [*body[: body.index(top)], *self._before[top]]
        if not any(_imported_names(wanted)[0] in _imported_names(statement) for statement in earlier):
            self._before[top].insert(0, wanted)

    def set_argument(self, call: cst.Call, keyword: str, position: int | None, code: str) -> None:
        """Set a call's argument to `code`, in which `{old}` stands for the argument as it was."""
        if position is not None and any(argument.star == "*" for argument in call.args):
            raise Unsafe  # The unpacked sequence may hold it.
        if "{old}" in code and index_of(call, keyword, position) is None:
            raise Unsafe
        edit = partial(with_argument, keyword=keyword, position=position, code=code, code_of=self.code)
        self._call_edits[call].append(edit)

    def drop(self, call: cst.Call) -> None:
        """Take out a call that is a line of its own, or that a `with` enters. Raise `Unsafe` for any other."""
        parent = self._parents[call]
        arguments_act = any(m.findall(argument, m.Call() | m.NamedExpr()) for argument in call.args)
        if arguments_act:
            raise Unsafe
        if isinstance(parent, cst.WithItem) and not parent.asname:
            self._call_edits[call].append(lambda _: cst.Call(cst.parse_expression("contextlib.nullcontext")))
            self.add_import(call, "import contextlib")
        elif isinstance(parent, cst.Expr):
            self._dropped.add(parent)
        else:
            raise Unsafe

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        """Apply the edits that were noted against a node. LibCST calls this for each one."""
        if original_node in self._dropped:
            return cst.RemoveFromParent()  # LibCST leaves `pass` in a block that is then empty.
        for edit in self._call_edits.get(original_node, ()):
            updated_node = edit(updated_node)
        before = self._before.get(original_node, [])
        after = self._after.get(original_node, [])
        if not before and not after:
            return updated_node
        if before:  # Blank lines stay above what is added, and comments with what they describe.
            leading = list(updated_node.leading_lines)
            first_comment = max((index + 1 for index, line in enumerate(leading) if not line.comment), default=0)
            before = [before[0].with_changes(leading_lines=leading[:first_comment]), *before[1:]]
            updated_node = updated_node.with_changes(leading_lines=leading[first_comment:])
        return cst.FlattenSentinel([*before, updated_node, *after])


def _imported_names(statement: cst.CSTNode) -> list[str]:
    """Return the names that a statement is sure to bind by importing, so none under an `if` or a `try`."""
    if not isinstance(statement, cst.SimpleStatementLine):
        return []
    aliases: Any = m.findall(statement, m.ImportAlias())
    return [alias.evaluated_alias or alias.evaluated_name.partition(".")[0] for alias in aliases]
