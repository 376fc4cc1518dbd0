"""The secrets that this process has seen, and the marks, such as `<secret-1a2b3c>`, that replace them."""

import hashlib
import json
import re
from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import quote

from orchestrator.secrets.looks import random_parts

WITHHELD = re.compile(r"<secret-[0-9a-f]{6}>")
SHORTEST_SOUGHT = 6
_UNMISTAKABLE = 12
"""So many characters of a secret are no accident, whatever stands beside them."""

# A job may print a secret with nothing to mark it, so those seen under a name are also sought by value.
seen: set[str] = set()


def remember_values(values: Iterable[str]) -> None:
    """Add these values to the known secrets, so that `redact` replaces them wherever they turn up."""
    seen.update(filter(could_be_secret, values))


def could_be_secret(value: str) -> bool:
    """Return False for what is never a secret: empty, 0, 1, true, false, none, null, a mark or a `{placeholder}`."""
    switch = value.lower() in ("", "0", "1", "true", "false", "none", "null")
    return not switch and not WITHHELD.match(value) and not re.fullmatch(r"\{[\w.]+\}", value)


def withhold(secret: str) -> str:
    """Remember the secret and return its mark. A value that cannot be a secret is returned unchanged."""
    if not could_be_secret(secret):
        return secret
    seen.add(secret)
    return mark(secret)


@lru_cache(maxsize=1024)
def mark(secret: str) -> str:
    """Return the text that replaces a secret: `<secret-xxxxxx>`, with six hex digits of its hash."""
    # Stable, so that a resumed run agrees; slow to try and so short that countless values share each mark.
    digest = hashlib.pbkdf2_hmac("sha256", secret.encode(errors="replace"), b"scaling-orchestrator", 20_000)
    return f"<secret-{digest[:3].hex()}>"


def replace_values(text: str, secrets: Iterable[str]) -> str:
    """Return the text with each secret replaced by its mark, even where it is escaped or truncated."""
    sought = sorted(secret for secret in secrets if len(secret) >= SHORTEST_SOUGHT)
    sought.sort(key=len, reverse=True)  # One secret may be part of a longer one.
    for secret in sought:
        for spelling in _spellings(secret):
            if spelling in text and len(secret) >= _UNMISTAKABLE:
                text = text.replace(spelling, mark(secret))
            elif spelling in text:
                text = re.sub(rf"(?<![A-Za-z0-9<]){re.escape(spelling)}(?![A-Za-z0-9])", mark(secret), text)
    for secret in sought:
        for part in _long_random_parts(secret):
            text = _replace_ends(text, part, secret)
    return text


@lru_cache(maxsize=4096)
def _spellings(secret: str) -> tuple[str, ...]:
    in_url = quote(secret, safe="", errors="replace")
    return tuple(dict.fromkeys([secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], in_url]))


@lru_cache(maxsize=4096)
def _long_random_parts(secret: str) -> tuple[str, ...]:
    return tuple(part for part in random_parts(secret) if len(part) > _UNMISTAKABLE)


def _replace_ends(text: str, part: str, secret: str) -> str:
    """Replace each long prefix or suffix of `part`, a random piece of `secret`, by the secret's mark.

    A truncated message may hold only one end of a secret.
    """
    if part[:_UNMISTAKABLE] in text or part[-_UNMISTAKABLE:] in text:
        for length in range(len(part), _UNMISTAKABLE - 1, -1):
            text = text.replace(part[:length], mark(secret)).replace(part[-length:], mark(secret))
    return text
