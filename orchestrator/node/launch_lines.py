"""Caches the training process that each script command line starts, so that a node finds that out only once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestrator.spec.launch import Launch, plain_launch
from orchestrator.trial.trial import Trial


@dataclass(frozen=True)
class _Followed:
    words: tuple[str, ...]
    circumstances: str
    launch: Launch


class LaunchLines:
    """The command lines that one node has run, each with the training process that it was found to start."""

    def __init__(self) -> None:
        self._followed: list[_Followed] = []

    def add(self, trial: Trial[Any], folder: Path, launch: Launch) -> None:
        self._followed.append(_Followed(trial.target.launch_line, _circumstances(trial, folder, launch), launch))

    def launch_of(self, trial: Trial[Any], folder: Path) -> Launch | None:
        """Return the training process that the trial's command line starts, or None if it must be run to tell."""
        words = trial.target.launch_line
        if not words:
            return Launch()
        plain = None if trial.target.always_follow_line else plain_launch(words, folder)
        if plain:
            return plain
        for followed in self._followed:
            if followed.circumstances == _circumstances(trial, folder, followed.launch):
                launch = _with_other_arguments(followed, words)
                if launch:
                    return launch
        return None


def _with_other_arguments(followed: _Followed, words: tuple[str, ...]) -> Launch | None:
    """Return a cached launch adapted to the command `words`, or None unless only the script's arguments differ.

    A shell script could have done anything with its arguments, so its line must be the very same.
    """
    launch = followed.launch
    passed_on = 0 if launch.files else _common_suffix_length(followed.words, launch.argv[1:])
    fixed = len(followed.words) - passed_on
    if len(words) != len(followed.words) or words[:fixed] != followed.words[:fixed]:
        return None
    return replace(launch, argv=launch.argv[: len(launch.argv) - passed_on] + words[fixed:])


def _circumstances(trial: Trial[Any], folder: Path, launch: Launch) -> str:
    """Return a cache key of what else decides a command's effect: folder, variables, and a shell script's GPU count."""
    gpus = trial.resources.workers if launch.files and trial.resources.on_gpu else ""
    return f"{folder} {trial.resources.env} {trial.resources.launcher_threads} {gpus}"


def _common_suffix_length(one: Sequence[str], other: Sequence[str]) -> int:
    length = 0
    while length < min(len(one), len(other)) and one[-1 - length] == other[-1 - length]:
        length += 1
    return length
