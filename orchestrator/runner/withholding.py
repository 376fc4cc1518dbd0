"""Learns a sweep's secrets from the user's files, and takes them out of each trial's result as it arrives."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from orchestrator.secrets import in_settings, redact, remember_files, remember_values
from orchestrator.spec.result import Result
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.script_line import script_words
from orchestrator.sweep.sources import shell_scripts, sources
from orchestrator.sweep.trials import config_files, entry_files
from orchestrator.trial.frames import is_users

R = TypeVar("R", bound=Result)

# Tracebacks and warnings name a file, and then quote one of its lines.
_QUOTED_FILE = re.compile(r'File "([^"\n]{1,500}\.py)", line \d|^([^:\n]{1,500}\.py):\d+: \w', re.MULTILINE)


class Withholding:
    """Redacts the secrets in trials' results.

    Constructing it learns the secrets in the sweep and its files, so do that before anything is stored or shown.
    """

    def __init__(self, sweep: Sweep) -> None:
        self._base_dir = sweep.base_dir
        self._read: set[Path] = set()
        line = sweep.script or ""
        settings = [f"{name}={value}" for name, values in (sweep.env | sweep.params).items() for value in values]
        remember_values(in_settings("\n".join([line, *settings]), prose=True))
        named = [word.rpartition("=")[2] for word in script_words(line)]
        self._learn([*sources(*entry_files(sweep)), *shell_scripts(line, sweep.base_dir), *config_files(sweep), *named])

    def redacted(self, result: R) -> R:
        """Learn the secrets in the variables and files that the trial used, and return it with its error redacted."""
        remember_values(result.secrets)
        quoted = {"".join(names) for names in _QUOTED_FILE.findall(f"{result.error}\n{result.log}")}
        self._learn([*result.read, *filter(is_users, quoted)])
        return replace(result, error=result.error and redact(result.error))

    def _learn(self, names: Iterable[str | Path]) -> None:
        """Remember the secrets in those of these files that have not been read yet."""
        new = {self._base_dir / name for name in names} - self._read
        self._read |= new
        if any(path.suffix == ".py" for path in new):  # A secret may pass between a new module and an earlier one.
            new |= {path for path in self._read if path.suffix == ".py"}
        remember_files(new)
