"""Remembers the secrets in the user's files, so that they are withheld from all that a job prints."""

import contextlib
from collections.abc import Iterable
from importlib.util import decode_source
from pathlib import Path

from orchestrator.decoding import decode
from orchestrator.secrets.marks import remember_values
from orchestrator.secrets.settings import in_settings
from orchestrator.secrets.source import find_in_sources

MAX_BYTES = 2**20
MAX_DATA_BYTES = 2**15
_SETTINGS = (".sh", ".bash", ".sbatch", ".slurm", ".env", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin")
_DATA_OR_SETTINGS = (".json", ".jsonnet", ".args", ".txt", "")
"""Data are full of ids that look random, and a vocabulary holds the word "password"."""


def remember_files(paths: Iterable[Path]) -> None:
    """Remember the secrets in those files that are Python, shell or settings, and that can be read."""
    sources = []
    for path in paths:
        with contextlib.suppress(OSError, ValueError, SyntaxError):
            if not path.is_file() or path.stat().st_size > MAX_BYTES:
                continue
            if path.suffix == ".py":
                sources.append(decode_source(path.read_bytes()))
            elif path.suffix in _SETTINGS or path.name.startswith(".env"):
                remember_values(in_settings(decode(path.read_bytes()) or ""))
            elif path.suffix in _DATA_OR_SETTINGS and path.stat().st_size <= MAX_DATA_BYTES:
                remember_values(_in_data(path.stem, decode(path.read_bytes()) or ""))
    find_in_sources(sources)


def _in_data(name: str, text: str) -> set[str]:
    """Return the secrets in a file that may be data, by name or known format only, not by looking random.

    `name` is the file's stem, which serves as the name if the file holds a single word.
    """
    if len(text.split()) == 1 and not text.startswith("{"):  # As in hf_token.txt.
        return in_settings(f"{name}={text}")
    return {value for value in in_settings(text, prose=True, by_look=False) if not value.isdigit()}
