"""Sorts the ranks' files into starts, and the starts into runs.

A start is one launch of all ranks. Its files may lie in one folder, or in one for each task. A run is the starts of
one job at one size that follow each other in the same folders.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.recording import reading

MOST_APART_S = 1800
"""Ranks wait no longer for each other by default, and the nodes' clocks differ by far less."""


class _File(NamedTuple):
    path: Path
    folder: Path
    opened_at: float


@dataclass(eq=False)
class Start:
    job: str
    processes: int
    opened_at: float
    paths: dict[int, Path] = field(default_factory=dict)
    """By rank."""
    folders: set[Path] = field(default_factory=set)
    forks_trainers: bool = False

    def add(self, rank: int, file: _File) -> None:
        self.paths[rank] = file.path
        self.folders.add(file.folder)


def starts_in(folders: Sequence[Path]) -> list[Start]:
    """Return the starts whose files lie in these folders, the earliest first."""
    alike: dict[tuple[Any, ...], dict[int, list[_File]]] = defaultdict(lambda: defaultdict(list))
    parent_files = set()
    for folder in folders:
        for path in reading.files_in(folder):
            facts = reading.first_facts(path)
            if facts:
                parent_files.add(facts.get("parent_file"))
                key = (facts["job"], facts["processes"], *facts["rendezvous"])
                alike[key][facts["rank"]].append(_File(path, folder, facts["opened_at"]))

    every: list[Start] = []
    for (job, processes, *_), files_by_rank in alike.items():
        starts: list[Start] = []
        for rank in sorted(files_by_rank):
            for file in _join_nearest(starts, rank, files_by_rank[rank]):
                starts.append(Start(job, processes, file.opened_at))
                starts[-1].add(rank, file)
        every += starts
    for start in every:
        start.forks_trainers = any(path.name in parent_files for path in start.paths.values())
    return sorted(every, key=lambda start: start.opened_at)


def _join_nearest(starts: list[Start], rank: int, files: list[_File]) -> list[_File]:
    """Add each of one rank's files to the start that is nearest in time, in its own folder if there is one there.

    Return the files that belong to none of the starts.
    """

    def distance(pair: tuple[Start, _File]) -> tuple[bool, float]:
        start, file = pair
        return file.folder not in start.folders, abs(start.opened_at - file.opened_at)

    left = dict.fromkeys(files)
    for start, file in sorted(product(starts, files), key=distance):
        if file in left and rank not in start.paths and abs(start.opened_at - file.opened_at) < MOST_APART_S:
            start.add(rank, file)
            del left[file]
    return list(left)
