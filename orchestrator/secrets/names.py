"""Judges by the name of a variable, flag, keyword or dictionary key whether its value is a secret."""

import re
from enum import Enum
from functools import lru_cache
from itertools import pairwise

from orchestrator.secrets.looks import is_path, is_plain, random_parts
from orchestrator.secrets.marks import could_be_secret

_ALWAYS = {"password", "passwd", "passphrase", "secret", "secrets", "credential", "credentials", "authorization"}
_AS_LAST_WORD = ("token", "apikey", "password", "secret")
_KEYS = {"api", "access", "private", "secret", "auth", "account", "license", "signing", "encryption", "ssh", "master"}
_TOKENIZER_WORDS = {"pad", "eos", "bos", "unk", "sep", "cls", "mask", "per", "next", "stop", "start", "end", "max"}
_POINTERS = {"file", "path", "dir", "name", "mode", "length"}

# These also end harmless names, such as `sort_key` and `num_pass`, so the word before or the value decides.
HINTS = ("key", "pass", "pwd", "pat", "auth")
_SERVICE = re.compile(r"wandb|hf|huggingface|openai|anthropic|comet|neptune|mlflow|kaggle|git(hub|lab)|aws|azure|gcp")
_LOGIN = re.compile(r"db|database|(my)?sql|pg|postgres|redis|mongo|smtp|s?ftp|ssh|proxy|registry|user|admin|root|login")
_RANDOM = re.compile(r"(?![/.~])\S{0,200}?(?=[A-Za-z]{0,99}\d)(?=\d{0,99}[A-Za-z])[A-Za-z\d]{16}")

# Source has many more names than a sweep, and more of them only stand near a secret.
_ABBREVIATIONS = {"pw", "pwd", "creds", "cookie", "cookies", "passcode", "passwords"}
_BESIDE_A_SECRET = {"user", "username", "email", "host", "region", "type", "url", "prompt", "field", "column", "help"}
_CHECKSUMS = {"revision", "commit", "sha", "md", "hash", "checksum", "digest"}
_KIND_OF_SECRET = re.compile(
    r"(?i)basic|bearer|digest|oauth|(?:api|access|auth|secret)?_?(?:key|token|secret|password)"
)
_NO_VALUE = re.compile(r"[\W_]*|<.*>|\[\S*\]|--?[a-z][a-z-]*|%(?:\(\w+\))?[\d.]*[a-z]|\{[^{}]*\}")


class Hint(Enum):
    """Says how strongly a name suggests that its value is a secret."""

    SECRET = "Any value is a secret."
    TOKEN = "The value is a secret, unless it is a word of a vocabulary."
    KEY = "The value is a secret, unless it is built as names are."


def is_secret(name: str, value: str) -> bool:
    """Return whether a variable, or a setting of a sweep, holds a secret."""
    if not could_be_secret(value):
        return False
    if _last_word(name) in HINTS and (_is_of_account(name) or _RANDOM.match(value)):
        return True
    is_a_count = name.lower().endswith("token") and re.fullmatch(r"[\d.]{1,9}", value)  # As in ntoken: 50000.
    return names_secret(name) and not is_a_count


def is_secret_to_a_hash(name: str, value: str) -> bool:
    """Return whether a value must be kept out of a hash that is stored.

    Under a name that only hints at a secret, such as `--wandb-key`, a long random value may stay: it cannot be guessed.
    """
    if not is_secret(name, value):
        return False
    cannot_be_guessed = _RANDOM.match(value) and any(random_parts(value))
    return names_secret(name) or not cannot_be_guessed


@lru_cache(maxsize=4096)
def names_secret(name: str) -> bool:
    """Return whether the name alone implies a secret, as `api_key` does, or in capitals `ANY_KEY` and `ANY_PASS`."""
    before, last = ("", "", *words(name))[-2:]
    is_variable = name.rpartition(".")[2].isupper() and bool(before) and before != "env"
    return _spells_secret(name) or (is_variable and last in HINTS)


@lru_cache(maxsize=4096)
def hint_of(name: str) -> Hint | None:
    """Return how strongly a name in source or in a file of settings suggests a secret, if it does at all.

    Capitals count for nothing here, since `LABEL_KEY` in source is a constant and no variable of the environment.
    """
    last = _last_word(name)
    if is_beside_a_secret(name):
        return None
    if _spells_secret(name):
        return Hint.TOKEN if last.endswith("token") and not _is_of_account(name) else Hint.SECRET
    if last in _ABBREVIATIONS or last == "auth" or words(name) == ["pass"] or (last in HINTS and _is_of_account(name)):
        return Hint.SECRET
    if last == "keys" and _spells_secret(name[:-1]):
        return Hint.SECRET
    return Hint.KEY if last in (*HINTS, "keys", "tokens") else None


def fits(hint: Hint, value: str) -> bool:
    """Return whether a literal counts as a secret under a name with this hint. Paths and placeholders never do."""
    value = value.strip()
    names_a_variable = bool(re.fullmatch(r"[A-Z]+(_[A-Z]+)+", value)) and names_secret(value)
    if not could_be_secret(value) or _NO_VALUE.fullmatch(value):
        return False
    if _KIND_OF_SECRET.fullmatch(value) or names_a_variable or is_path(value):
        return False
    if hint is Hint.TOKEN:
        is_word = len(value) < 6 or (len(value) < 9 and value.isalpha()) or re.fullmatch(r"[\d.]{1,9}", value)
        return not is_word and not re.search("[ <|]", value)
    if hint is Hint.KEY:
        return bool(re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w!@#$%^&*+=/.-]{8,}", value)) and not is_plain(value)
    return True


def is_beside_a_secret(name: str) -> bool:
    """Return whether a name is that of a harmless companion of a secret, such as `user` or `password_file`."""
    return _last_word(name) in _BESIDE_A_SECRET or _last_word(name) in _POINTERS


def names_checksum(name: str) -> bool:
    """Return whether a name, such as `revision` or `sha256`, is that of a public value which looks random."""
    return _last_word(name) in _CHECKSUMS and not hint_of(name)


@lru_cache(maxsize=4096)
def words(name: str) -> list[str]:
    """Split a name in any style, such as `apiKey` or `API_KEY`, into its words, in lower case."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def _last_word(name: str) -> str:
    return "".join(words(name)[-1:])


def _spells_secret(name: str) -> bool:
    """Return whether the name's words say "secret" outright, unlike `pad_token` or `password_file`."""
    before, last = ("", "", *words(name))[-2:]
    if last in _POINTERS or (last == "token" and before in _TOKENIZER_WORDS):
        return False
    return (
        not _ALWAYS.isdisjoint(words(name))
        or last.endswith(_AS_LAST_WORD)
        or any(first in _KEYS and second == "key" for first, second in pairwise(words(name)))
    )


def _is_of_account(name: str) -> bool:
    """Return whether the word before the last names a service or a login, as in `wandb_key` or `db_pass`."""
    before, last = ("", "", *words(name))[-2:]
    return bool(_SERVICE.fullmatch(before) or (last != "key" and _LOGIN.fullmatch(before)))
