"""YAML as people mean it, with the line of each key.

PyYAML follows YAML 1.1, where 1e-3 is text, 010 is 8, 1:30 is 90 and `no` is false; it also lets a repeated key win
silently. So it only parses here, and the values are made by YAML 1.2's rules.
"""

import re
from typing import Any

import yaml

from orchestrator.errors import InputError
from orchestrator.sweep.values import SWITCHES, Key, quoted

MAX_DEPTH = 20
MAX_VALUES = 200_000

AS_TYPED = ("env", "name", "script", "workload", "accelerator_type")
_TAG = "tag:yaml.org,2002:"


class _Parser(getattr(yaml, "CBaseLoader", yaml.BaseLoader)):  # type: ignore[misc]
    DEFAULT_SCALAR_TAG = "untagged"


class YamlError(InputError):
    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        self.line = line


class Switch(str):
    """An unquoted yes, no, on or off, which only its neighbours show to be a word or a truth value."""


def parse(text: str, under: Key = ()) -> tuple[Any, dict[Key, int]]:
    """The value of `text`, which stands at the key `under`, and the line of each key in it."""
    try:
        _check_shape(text)
        root = yaml.compose(text, Loader=_Parser)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except (yaml.YAMLError, UnicodeError):
        raise YamlError("it holds control characters. Save it as plain UTF-8 text.", 1) from None
    builder = _Builder()
    return (builder.build(root, under, 0) if root else None), builder.lines


def _check_shape(text: str) -> None:
    """Before composing, which recurses in C."""
    depth = 0
    for count, event in enumerate(yaml.parse(text, Loader=_Parser)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise _too_large(event)


def _too_large(where: Any) -> YamlError:
    limits = f"over {MAX_VALUES:,} values or {MAX_DEPTH} levels, once its aliases are filled in"
    return YamlError(f"this holds {limits}. List fewer values.", where.start_mark.line + 1)


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> YamlError:
    unclosed = error.context_mark and re.search("flow|quoted|simple key", error.context or "")
    mark = error.context_mark if unclosed else error.problem_mark
    number = mark.line + 1 if mark else 1
    line = "".join(text.split("\n")[number - 1 : number])
    if "\t" in line[: len(line) - len(line.lstrip())]:
        advice = "Indent with spaces, not tabs."
    elif "another document" in (error.problem or ""):
        advice = "Keep one sweep in a file."
    elif unclosed and "simple key" not in (error.context or ""):
        advice = "Close each bracket and quote, and put commas between values."
    else:
        advice = "Write `key: value`, indent neighbours alike, and quote a value that holds ': ' or starts with a sign."
    return YamlError(f"not valid YAML ({error.problem}). {advice}", number)


class _Builder:
    def __init__(self) -> None:
        self.lines: dict[Key, int] = {}
        self._count = 0

    def build(self, node: yaml.Node, key: Key, depth: int) -> Any:
        self._count += 1 + len(node.value) // 10  # A long text counts as many, since aliases repeat it too.
        if self._count > MAX_VALUES or depth > MAX_DEPTH:
            raise _too_large(node)
        if node.tag.removeprefix(_TAG) not in ("untagged", "str", "int", "float", "bool", "null", "seq", "map"):
            raise YamlError(f"the tag {quoted(node.tag)} is not supported. Write the plain value.", _line(node))
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key, depth)
        if isinstance(node, yaml.SequenceNode):
            _refuse_thousands(node)
            return [self.build(item, key, depth + 1) for item in node.value]
        if node.tag == f"{_TAG}str" or (node.tag == "untagged" and getattr(node, "style", None)):
            return node.value
        value = scalar(node.value)
        return node.value if value is not None and key and key[0] in AS_TYPED else value

    def _mapping(self, node: yaml.MappingNode, key: Key, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for name_node, value_node in node.value:
            name, line = name_node.value, _line(name_node)
            if not isinstance(name, str):
                raise YamlError("a key must be a plain name. Quote a value that starts with a brace.", line)
            if name in lines:
                raise YamlError(
                    f"key {quoted(name)} is repeated from line {lines[name]}. Keep one, with all its values in a list.",
                    line,
                )
            lines[name] = self.lines[(*key, name)] = line
            if name != "<<":
                own[name] = self.build(value_node, (*key, name), depth + 1)
                continue
            sources = self.build(value_node, key, depth + 1)
            for source in sources if isinstance(sources, list) else [sources]:
                if not isinstance(source, dict):
                    raise YamlError("<< merges mappings only.", line)
                merged = source | merged
        return merged | own


def scalar(text: str) -> Any:
    """The value of an unquoted word."""
    word = text.lower()
    if word in ("", "~", "null"):
        return None
    if word in SWITCHES:
        return SWITCHES[word] if word in ("true", "false") else Switch(text)
    if len(word) < 100 and re.fullmatch(r"[-+]?\d+(_\d{3})*", word, re.ASCII):
        return int(word)
    if len(word) < 100 and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", word, re.ASCII):
        return float(word)
    return text


def _refuse_thousands(node: yaml.SequenceNode) -> None:
    for before, item in zip(node.value, node.value[1:], strict=False):
        joined = f"{before.value},{item.value}" if isinstance(before.value, str) and isinstance(item.value, str) else ""
        if re.fullmatch(r"\d{1,3},0\d\d", joined) and item.start_mark.index == before.end_mark.index + 1:
            raise YamlError(f"{joined} would be two values. Write {joined.replace(',', '')}.", _line(item))


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
