"""What a value's own characters tell: whether it is made of words, is a path, or looks random."""

import re
import string
from collections.abc import Iterator

_RUN = re.compile(r"[A-Za-z0-9+/_-]{16,}={0,2}")
_PART = re.compile(r"[A-Za-z0-9]+={0,2}")
_PIECE = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_HEXADECIMAL = re.compile(r"(?=.*\d)(?=.*[a-df])[0-9a-f]{16,}", re.I)
_UUID = re.compile(r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b", re.I)
_GENERATED_PASSWORD = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[!@#$^&*])[\w!@#$%^&*+=?-]{14,}")
_CHOSEN_PASSWORD = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d\d)[A-Za-z\d@-]{10,}")
_PLAIN_PART = re.compile(r"[A-Za-z]*\d*[A-Za-z]{0,2}")
_PATH = re.compile(r"(?:~|\.{1,2})?/[a-z.][\w.-]*(?:/\S*)?|[\w./-]+\.(?:json|ya?ml|txt|pem|key|env|toml|ini|cfg)")
_SHORTEST_RANDOM_PART = 12


def random_parts(text: str) -> Iterator[str]:
    """Yield the substrings that look like random keys, UUIDs or generated passwords, leaving out file paths."""
    if len(text) < 100 and _GENERATED_PASSWORD.fullmatch(text) and not _is_wordy(text):
        yield text
        return
    for word in text.split():
        for run in _RUN.findall(word):
            if "://" not in word and any(_is_folder(name) for name in run.split("/")[:-1]):
                continue
            parts = [part for part in _PART.finditer(run) if not _is_folder(part[0])]
            suspects = [part[0].rstrip("=") for part in parts]
            if any(map(_is_folder, _PART.findall(run))):  # Beside a word, lower-case letters are an abbreviation.
                suspects = [suspect for suspect in suspects if not re.fullmatch("[a-z]+", suspect)]
            if uuids := _UUID.findall(run):
                yield from uuids
            elif any(map(_is_random, suspects)):
                yield run[parts[0].start() : parts[-1].end()]


def is_plain(value: str) -> bool:
    """Return whether the value is built as names are, like `encoder.layer1.weight` or `imagenet1k`."""
    if _CHOSEN_PASSWORD.fullmatch(value):
        return False
    return all(_PLAIN_PART.fullmatch(part) for part in re.split(r"[_./@=-]", value))


def is_path(value: str) -> bool:
    return bool(_PATH.fullmatch(value))


def _is_folder(name: str) -> bool:
    """Return whether a string looks like a folder's name: lower-case words, joined by `_` or `-`."""
    return bool(re.fullmatch(r"[a-z]{3,12}(?:[_-][a-z]+)*", name)) and any(map(_is_word, _PIECE.findall(name)))


def _is_random(part: str) -> bool:
    """Return whether a run of letters and digits is long hexadecimal, or long, varied and not made of words."""
    if _HEXADECIMAL.fullmatch(part):
        return True
    varied = len(set(part)) >= 8 and sum(map(str.isalpha, part)) >= 5
    is_alphabet = string.ascii_lowercase in part.lower()
    return len(part) >= _SHORTEST_RANDOM_PART and varied and not is_alphabet and not _is_wordy(part)


def _is_wordy(text: str) -> bool:
    """Return whether at least half the text is pronounceable words, with few numbers and fragments between."""
    pieces = _PIECE.findall(text)
    in_words = sum(len(piece) for piece in pieces if _is_word(piece))
    numbers = sum(piece.isdigit() for piece in pieces)
    scraps = sum(piece.isalpha() and not _is_word(piece) for piece in pieces)
    return in_words >= len(text) / 2 and len(text) / len(pieces) >= 2.8 and numbers < 4 and scraps < 5


def _is_word(piece: str) -> bool:
    """Return whether the letters could be pronounced."""
    vowels = len(re.findall("[aeiouy]", piece, re.I))
    return len(piece) >= 3 and vowels >= len(piece) / 5 and not re.search("[^aeiouy]{5}|[jq][^aeiouy]", piece, re.I)
