"""Redacts running text and a sweep's settings: by a secret's shape, by the name before it, and by its value."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, lru_cache, partial
from typing import Any

from orchestrator.secrets import marks
from orchestrator.secrets.marks import could_be_secret, mark, replace_values, withhold
from orchestrator.secrets.names import HINTS, is_secret, is_secret_to_a_hash, names_secret

# In each, the group `secret` is what is withheld. Repeats are bounded, since logs hold very long lines.
_SHAPES = [
    re.compile(pattern)
    for pattern in (
        r"(?P<secret>-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z))",
        r"://[^\s/:@]{0,200}:(?P<secret>[^\s/]{1,500})@",
        r"https?://(?P<secret>[\w-]{20,500})@",
        r"\b[Bb]earer (?P<secret>[\w.~+/=-]{12,})",
        r"(?i)authorization['\"]?: ['\"]?(?:basic|token) (?P<secret>[\w.~+/=-]+)",
        r"(?i)[?&](?:x-amz-|x-goog-)?sig(?:nature)?=(?P<secret>[\w%+/=-]{8,})",
        r"hooks\.slack\.com/services/(?P<secret>[\w/]+)",
        r"\b(?P<secret>(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{35}|(?:hf|gh[pousr]|npm)_[A-Za-z0-9]{20,}"
        r"|(?:github_pat_|glpat-|xox[abprs]-|sk-|sk_live_|wandb_v1_|pypi-AgE)[\w-]{16,}"
        r"|eyJ[\w-]{8,2000}\.[\w-]{8,}\.[\w-]*)",
        # A URL's password may hold a slash, but `host:8265/a@b` is a port and a path.
        r"""://[^\s/:@\[]{0,200}:(?!\d{1,5}/)(?P<secret>[^\s@'"]{1,500})@""",
    )
]
_COLOUR = re.compile(r"(?:\x1b|\\x1b)\[[\d;]{0,40}[A-Za-z]")
_BREAK = "\ufffe"  # Unicode keeps this for a program's own use.
VALUE = re.compile(r""""(?P<double>[^"\n]{1,2000})"|'(?P<single>[^'\n]{1,2000})'|(?P<bare>[^\s'"&,;]{1,2000})""")
_NAME = re.compile(r"""(?<![\w.-])(?:--(?P<flag>[\w.-]{1,80}) +(?!-)|(?P<name>[\w.-]{1,80})['"]?(?: ?= ?|: ))""")
_JSON_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')


def shown(name: str, value: Any) -> Any:
    """Return what may be stored or shown of the setting `name`: its value, with a mark for each secret."""
    if isinstance(value, Mapping):
        return {key: shown(name if names_secret(name) else str(key), item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(shown(name, item) for item in value)
    if is_secret(name, str(value)):
        return withhold(str(value))
    return redact(value) if isinstance(value, str) else value


def remember(name: str, value: Any) -> None:
    """Add a setting's secrets to the known ones, so that `redact` replaces them wherever they turn up."""
    shown(name, value)


def found_in(environ: Mapping[str, str]) -> list[str]:
    """Return the secrets in environment variables: whole values by their name, and parts by a known format."""
    return [secret for name, value in environ.items() for secret in _in_variable(name, value)]


def redact(text: str) -> str:
    """Return the text with each secret replaced by a mark, which is the same for the same secret."""
    # A colour code ends in a letter, which would otherwise seem to start the next word.
    text = _redact(_COLOUR.sub(rf"\g<0>{_BREAK}", text), is_secret)
    return redact_known(text).replace(_BREAK, "")


def redact_known(text: str) -> str:
    """Replace only the values that are known to be secrets. In code, `token=args.token` stays."""
    return replace_values(text, marks.seen.union(found_in(os.environ)))


def redact_json(document: str) -> str:
    """Return a JSON document with each of its strings redacted, so that it stays valid JSON."""
    return json_redactor()(document)


def json_redactor() -> Callable[[str], str]:
    """Return a `redact_json` for the successive pieces of one document, which looks at each distinct string once."""

    @cache
    def redacted(literal: str) -> str:
        text = json.loads(literal, strict=False)
        shown_text = redact(text)
        return literal if shown_text == text else json.dumps(shown_text)

    return partial(_JSON_STRING.sub, lambda literal: redacted(literal[0]))


def redact_evident(text: str) -> str:
    """Redact text that is about to be hashed, so that no secret can be guessed from the hash.

    Only what the text itself gives away counts, by name or shape, so the result is the same in every process.
    """
    return _redact(text, is_secret_to_a_hash)


def by_shape(text: str) -> Iterator[str]:
    """Yield the secrets that need no name: the tokens of known services, a URL's password and the like."""
    return filter(could_be_secret, (match["secret"] for shape in _SHAPES for match in shape.finditer(text)))


@lru_cache(maxsize=4096)
def _in_variable(name: str, value: str) -> tuple[str, ...]:
    """Return a variable's whole value if that is a secret, or else the parts of it that have a secret's format."""
    if is_secret(name, value):
        return (value,)
    return tuple(dict.fromkeys(by_shape(value)))


def _redact(text: str, judge: Callable[[str, str], bool]) -> str:
    """Mark the secrets that have a known shape, and then each value that `judge(name, value)` takes for one."""
    for shape in _SHAPES:
        text = shape.sub(_withhold_match, text)
    pieces = []
    done = 0
    for named in _NAME.finditer(text):
        if named.start() < done:
            continue
        span = _secret_after(named, judge)
        if not span:
            continue
        start, end = span
        secret = text[start:end]
        pieces += [text[done:start], mark(secret)]
        done = end
        if named["flag"] or named["name"].startswith("--"):  # A job may print its arguments without their flags.
            marks.seen.add(secret)
    return "".join(pieces) + text[done:]


def _secret_after(named: re.Match[str], judge: Callable[[str, str], bool]) -> tuple[int, int] | None:
    """Return where the value after a name stands, without its quotes, if that value is a secret."""
    name = named["flag"] or named["name"]
    if not (names_secret(name) or name.lower().endswith(HINTS)):
        return None
    value = VALUE.match(named.string, named.end())
    if not value or not value.lastgroup or not judge(name, value[value.lastgroup]):
        return None
    # After a colon, a plain word is more likely prose, as in "invalid token: expected a number".
    bare = value["bare"] or ""
    if named[0].endswith(": ") and bare.isalpha() and len(bare) < 16:
        return None
    return value.span(value.lastgroup)


def _withhold_match(match: re.Match[str]) -> str:
    start, end = match.span("secret")
    return match.string[match.start() : start] + withhold(match["secret"]) + match.string[end : match.end()]
