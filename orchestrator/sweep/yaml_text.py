"""Reads YAML as people mean it, and notes the line of each key.

PyYAML follows YAML 1.1, where 1e-3 is text, 010 is 8, 1:30 is 90 and `no` is false; it also lets a repeated key win
silently. So it only parses here, and the values are made by YAML 1.2's rules. ruamel.yaml, which follows 1.2, is
no way out: the loader that keeps lines is several times slower, refuses a tab after a colon, and still makes dates.
"""

import re
from itertools import pairwise
from typing import Any, NamedTuple

import yaml

from orchestrator.errors import InputError
from orchestrator.sweep.values import SWITCHES, Key, quoted

MAX_DEPTH = 20
MAX_VALUES = 200_000

TEXT_KEYS = ("env", "name", "script", "workload", "accelerator_type")
"""Values under these keys stay as they were typed: `010` and `1.10` are not made numbers."""

_TAG_PREFIX = "tag:yaml.org,2002:"
_SUPPORTED_TAGS = ("untagged", "str", "int", "float", "bool", "null", "seq", "map")
_INTEGER = re.compile(r"[-+]?\d+(_\d{3})*", re.ASCII)
_FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII)
_LONGEST_NUMBER = 99


class _Parser(getattr(yaml, "CBaseLoader", yaml.BaseLoader)):  # type: ignore[misc]
    """A loader that resolves no types, so that a scalar with no tag can be told from one tagged `!!str`."""

    DEFAULT_SCALAR_TAG = "untagged"


class YamlError(InputError):
    """A mistake in YAML text, with its line, counted from 1."""

    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        self.line = line


class Switch(str):
    """An unquoted yes, no, on or off. It is kept as text until its context shows whether it is a truth value."""


class Document(NamedTuple):
    value: Any
    lines: dict[Key, int]
    """The line of each key."""


def parse(text: str, under: Key = ()) -> Document:
    """Parse `text`, or raise YamlError. `under` is the sweep's key whose value it is, if it is not a whole file."""
    try:
        _check_size(text)
        root = yaml.compose(text, Loader=_Parser)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except (yaml.YAMLError, UnicodeError):
        raise YamlError("it holds control characters. Save it as plain UTF-8 text.", 1) from None
    if root is None:
        return Document(None, {})
    builder = _Builder()
    value = builder.build(root, under, depth=0)
    return Document(value, builder.lines)


def _check_size(text: str) -> None:
    """Refuse text that is too deep or too long before it is composed, which recurses in C and could crash."""
    depth = 0
    for count, event in enumerate(yaml.parse(text, Loader=_Parser)):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise _too_large(event)


def _too_large(where: Any) -> YamlError:
    limits = f"over {MAX_VALUES:,} values or {MAX_DEPTH} levels, once its aliases are filled in"
    return YamlError(f"this holds {limits}. List fewer values.", where.start_mark.line + 1)


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> YamlError:
    """Turn PyYAML's error into one that has the line of the mistake and a way out."""
    context = error.context or ""
    unclosed = error.context_mark and ("flow" in context or "quoted" in context)
    lacks_colon = error.context_mark and "simple key" in context
    # PyYAML notices these two only on a later line, so the line on which they began is reported.
    mark = error.context_mark if unclosed or lacks_colon else error.problem_mark
    number = mark.line + 1 if mark else 1
    line = "".join(text.split("\n")[number - 1 : number])
    indentation = line.removesuffix(line.lstrip())

    if "\t" in indentation:
        advice = "Indent with spaces, not tabs."
    elif "another document" in (error.problem or ""):
        advice = "Keep one sweep in a file."
    elif unclosed:
        advice = "Close each bracket and quote, and put commas between values."
    else:
        advice = "Write `key: value`, indent neighbours alike, and quote a value that holds ': ' or starts with a sign."
    return YamlError(f"not valid YAML ({error.problem}). {advice}", number)


class _Builder:
    """Turns PyYAML's nodes into plain values. It counts them as it goes, since aliases can multiply a small file."""

    def __init__(self) -> None:
        self.lines: dict[Key, int] = {}
        self._count = 0

    def build(self, node: yaml.Node, key: Key, depth: int) -> Any:
        self._count += 1 + len(node.value) // 10  # A long text counts as many, since aliases repeat it too.
        if self._count > MAX_VALUES or depth > MAX_DEPTH:
            raise _too_large(node)
        tag = node.tag.removeprefix(_TAG_PREFIX)
        if tag not in _SUPPORTED_TAGS:
            raise YamlError(f"the tag {quoted(node.tag)} is not supported. Write the plain value.", _line(node))

        if isinstance(node, yaml.MappingNode):
            return self._build_mapping(node, key, depth)
        if isinstance(node, yaml.SequenceNode):
            _refuse_thousands_separator(node)
            return [self.build(item, key, depth + 1) for item in node.value]

        is_quoted = tag == "untagged" and getattr(node, "style", None)
        if tag == "str" or is_quoted:
            return node.value
        value = scalar(node.value)
        if value is not None and key and key[0] in TEXT_KEYS:
            return node.value
        return value

    def _build_mapping(self, node: yaml.MappingNode, key: Key, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        written: dict[str, Any] = {}
        seen_at: dict[str, int] = {}
        for name_node, value_node in node.value:
            name = name_node.value
            line = _line(name_node)
            if not isinstance(name, str):
                raise YamlError("a key must be a plain name. Quote a value that starts with a brace.", line)
            if name in seen_at:
                raise YamlError(
                    f"key {quoted(name)} is repeated from line {seen_at[name]}. "
                    "Keep one, with all its values in a list.",
                    line,
                )
            seen_at[name] = line
            self.lines[(*key, name)] = line
            if name == "<<":
                merged = _merge(self.build(value_node, key, depth + 1), line)
            else:
                written[name] = self.build(value_node, (*key, name), depth + 1)
        return merged | written


def _merge(sources: Any, line: int) -> dict[str, Any]:
    """Combine the mapping or mappings under a `<<` key. As YAML has it, an earlier one wins."""
    if not isinstance(sources, list):
        sources = [sources]
    merged: dict[str, Any] = {}
    for source in sources:
        if not isinstance(source, dict):
            raise YamlError("<< merges mappings only.", line)
        merged = source | merged
    return merged


def scalar(text: str) -> Any:
    """Return the value of an unquoted word: None, a truth value, a `Switch`, a number, or the text itself."""
    word = text.lower()
    if word in ("", "~", "null"):
        return None
    if word in ("true", "false"):
        return SWITCHES[word]
    if word in SWITCHES:
        return Switch(text)
    if len(word) > _LONGEST_NUMBER:
        return text
    if _INTEGER.fullmatch(word):
        return int(word)
    if _FLOAT.fullmatch(word):
        return float(word)
    return text


def _refuse_thousands_separator(node: yaml.SequenceNode) -> None:
    """Refuse `[1,024]`, which YAML reads as 1 and 24. With a space after the comma, two values are meant."""
    for left, right in pairwise(node.value):
        if not (isinstance(left, yaml.ScalarNode) and isinstance(right, yaml.ScalarNode)):
            continue
        joined = f"{left.value},{right.value}"
        if re.fullmatch(r"\d{1,3},0\d\d", joined) and right.start_mark.index == left.end_mark.index + 1:
            raise YamlError(f"{joined} would be two values. Write {joined.replace(',', '')}.", _line(right))


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
