"""Keeps values that look like secrets, by their name or by their shape, out of whatever is stored or shown."""

import hashlib
import os
import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any

WITHHELD = re.compile(r"<secret-[0-9a-f]{6}>")

_ALWAYS = {"password", "passwd", "passphrase", "secret", "secrets", "credential", "credentials", "authorization"}
_AS_LAST_WORD = ("token", "apikey", "password", "secret")
_KEYS = {"api", "access", "private", "secret", "auth", "account", "license", "signing", "encryption", "ssh", "master"}
_TOKENIZER_WORDS = {"pad", "eos", "bos", "unk", "sep", "cls", "mask", "per", "next", "stop", "start", "end", "max"}
_POINTERS = {"file", "path", "dir", "name", "mode", "length"}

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
    )
]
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


def redact(text: str) -> str:
    """The text with each secret replaced by a mark, which is the same for the same secret."""
    text = redact_evident(text)
    in_environment = {value for name, value in os.environ.items() if _is_secret(name, value)}
    for secret in sorted(_seen | in_environment, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SOUGHT and secret in text:
            text = re.sub(rf"(?<![A-Za-z0-9<]){re.escape(secret)}(?![A-Za-z0-9])", _mark(secret), text)
    return text


def redact_evident(text: str) -> str:
    """Only the secrets that the text itself gives away, by name or shape, so the result is the same in any process."""
    for shape in _SHAPES:
        text = shape.sub(_replace, text)
    return _redact_assignments(text)


def _redact_assignments(text: str) -> str:
    pieces, done = [], 0
    for named in _NAME.finditer(text):
        name = named["flag"] or named["name"]
        if named.start() < done or not _names_secret(name):
            continue
        value = _VALUE.match(text, named.end())
        if not value or not value.lastgroup or not _is_secret(name, value[value.lastgroup]):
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
    count = name.lower().endswith("token") and re.fullmatch(r"[\d.]{1,9}", value)  # As in ntoken: 50000.
    return _names_secret(name) and _could_be_secret(value) and not count


@lru_cache(maxsize=4096)
def _names_secret(name: str) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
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
        or (variable and last in ("key", "pass", "pwd", "pat", "auth"))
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
