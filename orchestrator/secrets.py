"""Keeps values that look like secrets, by their name or by their shape, out of whatever is stored or shown."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any

WITHHELD = re.compile(r"<secret-[0-9a-f]{6}>")

_ALWAYS = {"password", "passwd", "passphrase", "secret", "secrets", "credential", "credentials", "authorization"}
_AS_LAST_WORD = ("token", "apikey", "password", "secret")
_KEYS = {"api", "access", "private", "secret", "auth", "account", "license", "signing", "encryption", "ssh", "master"}
_TOKENIZER_WORDS = {"pad", "eos", "bos", "unk", "sep", "cls", "mask", "per", "next", "stop", "start", "end", "max"}
_POINTERS = {"file", "path", "dir", "name", "mode", "length"}

# These also end harmless names, such as `sort_key` and `num_pass`, so the word before or the value decides.
_HINTS = ("key", "pass", "pwd", "pat", "auth")
_SERVICE = re.compile(r"wandb|hf|huggingface|openai|anthropic|comet|neptune|mlflow|kaggle|git(hub|lab)|aws|azure|gcp")
_LOGIN = re.compile(r"db|database|(my)?sql|pg|postgres|redis|mongo|smtp|s?ftp|ssh|proxy|registry|user|admin|root|login")
_RANDOM = re.compile(r"(?![/.~])\S{0,200}?(?=[A-Za-z]{0,99}\d)(?=\d{0,99}[A-Za-z])[A-Za-z\d]{16}")

# In each, the group `secret` is what is withheld. Repeats are bounded, since logs hold very long lines.
_EVIDENT_SHAPES = [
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
    )
]
# A URL's password may hold a slash, but `host:8265/a@b` is a port and a path.
_SHAPES = [*_EVIDENT_SHAPES, re.compile(r"""://[^\s/:@\[]{0,200}:(?!\d{1,5}/)(?P<secret>[^\s@'"]{1,500})@""")]
_COLOUR = re.compile(r"(?:\x1b|\\x1b)\[[\d;]{0,40}[A-Za-z]")
_BREAK = "\ufffe"  # Unicode keeps this for a program's own use.
_VALUE = re.compile(r""""(?P<double>[^"\n]{1,2000})"|'(?P<single>[^'\n]{1,2000})'|(?P<bare>[^\s'"&,;]{1,2000})""")
_NAME = re.compile(r"""(?<![\w.-])(?:--(?P<flag>[\w.-]{1,80}) +(?!-)|(?P<name>[\w.-]{1,80})['"]?(?: ?= ?|: ))""")
_SHORTEST_SOUGHT = 6

# A job may print a secret with nothing to mark it, so those seen under a name are also sought by value.
_seen: set[str] = set()


def shown(name: str, value: Any) -> Any:
    """What may be stored of the setting `name`: its value, of the same type, less any secret."""
    if isinstance(value, Mapping):
        return {key: shown(name if _names_secret(name) else str(key), item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(shown(name, item) for item in value)
    if _is_secret(name, str(value)):
        return _withhold(str(value))
    return redact(value) if isinstance(value, str) else value


def remember(name: str, value: Any) -> None:
    """From now on, `redact` finds this setting's secrets wherever their values turn up."""
    shown(name, value)


def found_in(environ: Mapping[str, str]) -> list[str]:
    """The secrets among these variables: whole values by their names, and parts, such as a URL's password, by shape."""
    return [secret for name, value in environ.items() for secret in _in_variable(name, value)]


def remember_values(values: Iterable[str]) -> None:
    """From now on, `redact` finds these secrets wherever they turn up."""
    _seen.update(filter(_could_be_secret, values))


def redact(text: str) -> str:
    """The text with each secret replaced by a mark, which is the same for the same secret."""
    # A colour code ends in a letter, which would otherwise seem to start the next word.
    text = _redact(_COLOUR.sub(rf"\g<0>{_BREAK}", text), _SHAPES, _is_secret)
    for secret in sorted(_seen.union(found_in(os.environ)), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SOUGHT and secret in text:
            text = re.sub(rf"(?<![A-Za-z0-9<]){re.escape(secret)}(?![A-Za-z0-9])", _mark(secret), text)
    return text.replace(_BREAK, "")


def redact_evident(text: str) -> str:
    """Only the secrets that the text itself gives away, by name or shape, so the result is the same in any process.

    Stored point ids are hashes of the result, so it must never change: new rules go in `_SHAPES` and `_is_secret`.
    """
    return _redact(text, _EVIDENT_SHAPES, _is_evident)


@lru_cache(maxsize=4096)
def _in_variable(name: str, value: str) -> tuple[str, ...]:
    if _is_secret(name, value):
        return (value,)
    parts = (match["secret"] for shape in _SHAPES for match in shape.finditer(value))
    return tuple(dict.fromkeys(filter(_could_be_secret, parts)))


def _redact(text: str, shapes: list[re.Pattern[str]], is_secret: Callable[[str, str], bool]) -> str:
    for shape in shapes:
        text = shape.sub(_replace, text)
    pieces, done = [], 0
    for named in _NAME.finditer(text):
        name = named["flag"] or named["name"]
        if named.start() < done or not (_names_secret(name) or name.lower().endswith(_HINTS)):
            continue
        value = _VALUE.match(text, named.end())
        if not value or not value.lastgroup or not is_secret(name, value[value.lastgroup]):
            continue
        # After a colon, a plain word is more likely prose, as in "invalid token: expected a number".
        if named[0].endswith(": ") and value["bare"] and value["bare"].isalpha() and len(value["bare"]) < 16:
            continue
        pieces += [text[done : value.start(value.lastgroup)], _mark(value[value.lastgroup])]
        done = value.end(value.lastgroup)
        if named["flag"] or named["name"].startswith("--"):
            _seen.add(value[value.lastgroup])
    return "".join(pieces) + text[done:]


def _replace(match: re.Match[str]) -> str:
    start, end = match.span("secret")
    return match.string[match.start() : start] + _withhold(match["secret"]) + match.string[end : match.end()]


def _is_secret(name: str, value: str) -> bool:
    before, last = ("", "", *_words(name))[-2:]
    of_account = _SERVICE.fullmatch(before) or (last != "key" and _LOGIN.fullmatch(before))
    if last in _HINTS and (of_account or _RANDOM.match(value)):
        return _could_be_secret(value)
    return _is_evident(name, value)


def _is_evident(name: str, value: str) -> bool:
    count = name.lower().endswith("token") and re.fullmatch(r"[\d.]{1,9}", value)  # As in ntoken: 50000.
    return _names_secret(name) and _could_be_secret(value) and not count


@lru_cache(maxsize=4096)
def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


@lru_cache(maxsize=4096)
def _names_secret(name: str) -> bool:
    words = _words(name)
    if not words or words[-1] in _POINTERS:
        return False
    last, before = words[-1], words[-2] if len(words) > 1 else ""
    if last == "token" and before in _TOKENIZER_WORDS:
        return False
    variable = name.rpartition(".")[2].isupper() and bool(before) and before != "env"
    return (
        not _ALWAYS.isdisjoint(words)
        or last.endswith(_AS_LAST_WORD)
        or any(first in _KEYS and second == "key" for first, second in pairwise(words))
        or (variable and last in _HINTS)
    )


def _could_be_secret(value: str) -> bool:
    switch = value.lower() in ("", "0", "1", "true", "false", "none", "null")
    return not switch and not WITHHELD.match(value) and not re.fullmatch(r"\{[\w.]+\}", value)


def _withhold(secret: str) -> str:
    if not _could_be_secret(secret):
        return secret
    _seen.add(secret)
    return _mark(secret)


@lru_cache(maxsize=1024)
def _mark(secret: str) -> str:
    # Stable, so that a resumed run agrees; slow to try and so short that countless values share each mark.
    digest = hashlib.pbkdf2_hmac("sha256", secret.encode(errors="replace"), b"scaling-orchestrator", 20_000)
    return f"<secret-{digest[:3].hex()}>"
