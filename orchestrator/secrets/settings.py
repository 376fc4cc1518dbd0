"""Finds the secrets in text that has no syntax tree: shell scripts, files of settings, comments and strings."""

import re
from collections import defaultdict
from collections.abc import Iterator

from orchestrator.secrets.looks import random_parts
from orchestrator.secrets.names import Hint, fits, hint_of, names_checksum
from orchestrator.secrets.text import VALUE, by_shape

_NAME = re.compile(
    r"""(?<![\w.-])(?:--(?P<flag>[\w.-]{1,80})(?: |\\\n)+(?!-)"""
    r"""|(?P<name>[\w.-]{1,80})['"]?(?P<sign>:[-=]|[ \t]{0,80}=[ \t]{0,80}|(?: is)?:(?:[ \t]{1,80}|(?=['"]))| is ))"""
)
# What follows each of these is a secret, though no name says so.
_COMMAND = re.compile(
    r"""\b(?:wandb|swanlab|comet) login(?: +--[\w-]+(?:=\S+)?)* +(?!-)"""
    r"""|\b(?:sshpass|login\b.{0,200}?) -p *|\b(?:curl|wget)\b.{0,200}? (?:-u|--user) ['"]?[^\s:]{1,200}:"""
    r"""|\bBearer (?=\$)|\baws configure set \w*(?:secret|token)\w* +"""
)
_MENTION = re.compile(r"(?i)\b(?:password|secret|token|key) +(\S{0,200}\w)")
_VARIABLE = re.compile(r"\$\{?(?P<name>\w+)(?::?[-=](?P<default>[^}]*))?\}?")
_CODE = re.compile(r"(?:[A-Za-z_]\w*)?[.(\[].*|[a-z]+(?:_[a-z]+)+")


def in_settings(text: str, *, prose: bool = False, by_look: bool = True) -> set[str]:
    """Return the secrets in the text, found by a preceding name or command, or by a known token format.

    With `by_look`, strings that look random count too. With `prose`, an ordinary word or code after a name is not taken
    for its value, as in "invalid token: expected a number".
    """
    assigned = _assignments(text, prose)
    secrets: set[str] = set()
    for hint, suspect in _suspects(text, assigned, prose):
        secrets.update(value for value in _expanded(suspect, assigned) if fits(hint, value))
    if by_look:
        random_looking = set(random_parts(text))
        for name, values in assigned.items():
            if names_checksum(name):
                random_looking.difference_update(values)
        secrets |= random_looking
    return secrets


def _assignments(text: str, prose: bool) -> dict[str, list[str]]:
    """Return the values that the text gives to each name or flag."""
    assigned: dict[str, list[str]] = defaultdict(list)
    for named in _NAME.finditer(text):
        name = named["flag"] or named["name"]
        value = VALUE.match(text, named.end())
        if not value or (prose and value["bare"] and _is_prose(name, named["sign"] or "", value["bare"])):
            continue
        assigned[name].append(_unquoted(value))
    return assigned


def _suspects(text: str, assigned: dict[str, list[str]], prose: bool) -> Iterator[tuple[Hint, str]]:
    """Yield each value that its shape, its name, a command or a mention suggests is a secret, with how strongly."""
    for shaped in by_shape(text):
        yield Hint.SECRET, shaped
    for name, values in assigned.items():
        hint = hint_of(name)
        if hint:
            yield from ((hint, value) for value in values)
    for command in _COMMAND.finditer(text):
        argument = VALUE.match(text, command.end())
        if argument:
            yield Hint.TOKEN if prose else Hint.SECRET, _unquoted(argument)
    for mention in _MENTION.finditer(text):
        yield Hint.KEY, mention[1]


def _unquoted(value: re.Match[str]) -> str:
    return value["double"] or value["single"] or value["bare"].rstrip(")}`")


def _is_prose(name: str, sign: str, value: str) -> bool:
    """Return whether what follows a name is an ordinary word or code, and so no value of it."""
    value = value.rstrip(".:!?)`")
    is_word = "=" not in sign and value.isalpha() and len(value) < 16
    return is_word or value.lower() == name.lower() or bool(_CODE.fullmatch(value))


def _expanded(value: str, assigned: dict[str, list[str]]) -> Iterator[str]:
    """Yield the value itself or, if it starts with a shell variable, that variable's default and assigned values."""
    waiting, followed = [value], set()
    while waiting:
        value = waiting.pop()
        if variable := _VARIABLE.match(value):
            waiting += filter(None, [(variable["default"] or "").strip("'\"")])
            if variable["name"] not in followed:
                followed.add(variable["name"])
                waiting += assigned.get(variable["name"], [])
        elif not value.startswith(("$(", "`", "${")):
            yield value
