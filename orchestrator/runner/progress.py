"""What a running sweep tells whoever watches it."""

import math
from typing import Protocol

from orchestrator.results.rows import TrialRow
from orchestrator.spec.note import Note


class Progress(Protocol):
    def say(self, note: Note) -> None: ...

    def expect(self, trials: int, at_most: bool = False, within_s: float = math.inf) -> None:
        """Announce that about `trials` trials remain, or `at_most` so many, and that `within_s` of budget is left."""

    def finished(self, row: TrialRow) -> None: ...
